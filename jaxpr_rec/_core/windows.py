"""Window functions, and the constants that make them densities."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core import quadrature
from jaxpr_rec._core.checks import one_of

Curve = Callable[[Array], Array]


@dataclasses.dataclass(frozen=True, repr=False)
class Window:
    """The shape φ of a Parzen window, up to a constant factor. `custom_window` makes one from your own function."""

    name: str
    curve: Curve  # φ(u), but see `of_square` and `is_log`
    log_moment: Callable[[int], float]  # p -> log ∫ r^p (φ(r) + φ(-r))/2 dr, over r > 0
    radius: float = math.inf  # φ is zero beyond it
    of_square: bool = False  # `curve` takes u², so the radial form needs no square root and stays smooth at 0
    is_log: bool = False  # `curve` gives log φ
    decreasing: bool = True  # φ never rises with |u|
    radial: bool = False  # φ(|u|) in d dimensions, and not Π φ(u_k)
    polynomial: tuple[float, ...] | None = None  # φ on its support, by rising powers of |u|

    def __repr__(self) -> str:
        return f"{'radial ' if self.radial else ''}{self.name}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A built-in window is known by its identity, so a copy or a pickle of one is its name."""
        return (built_in, (self.name, self.radial)) if self.is_built_in else super().__reduce_ex__(protocol)

    @property
    def is_built_in(self) -> bool:
        return dataclasses.replace(self, radial=False) == WINDOWS.get(self.name)

    @property
    def is_round(self) -> bool:
        """Whether it depends on the length of u alone."""
        return self.radial or self is GAUSSIAN

    def along_axis(self, u: Array) -> Array:
        return self.curve(u * u if self.of_square else u)

    def at_square(self, square: Array) -> Array:
        return self.curve(square if self.of_square else root(square))

    def log_mass(self, d: int) -> float:
        """The log of the window's integral in d dimensions."""
        if self.radial:
            return math.log(2) + d / 2 * math.log(math.pi) - math.lgamma(d / 2) + self.log_moment(d - 1)
        return d * (math.log(2) + self.log_moment(0))

    def deviation(self, d: int) -> float:
        """The window's standard deviation along an axis."""
        d = d if self.radial else 1
        return math.sqrt(math.exp(self.log_moment(d + 1) - self.log_moment(d - 1)) / d)


def built_in(name: str, radial: bool) -> Window:
    return dataclasses.replace(WINDOWS[name], radial=True) if radial else WINDOWS[name]


def as_window(window: Any, radial: bool, d: int) -> Window:
    """The window that a user's arguments name."""
    if not isinstance(window, Window):
        if callable(window):
            window = custom_window(window)
        else:
            one_of("window", window, WINDOWS)
            window = WINDOWS[window]
    if not radial or d == 1 or window is GAUSSIAN:  # the two forms agree
        return window
    if not window.decreasing and not quadrature.is_symmetric(linear_curve(window), window.radius):
        raise ValueError("radial=True needs a window with φ(-u) = φ(u). Use the product form for this one.")
    if window.log_moment(d - 1) == math.inf:
        raise ValueError(f"The radial form of this window has no finite integral in {d} dimensions. Use radial=False.")
    return dataclasses.replace(window, radial=True)


@functools.lru_cache(maxsize=64)
def custom_window(function: Curve, *, log: bool = False) -> Window:
    """Make a window from an elementwise JAX function φ(u) ≥ 0. It is scaled to integrate to 1 for you.

    Passing the function itself as `window=` does the same. Call this to pass `log=True`, which says that the
    function gives log φ(u): far tails then stay finite where φ would underflow.

    >>> import jax.numpy as jnp, jaxpr_rec as pr
    >>> logistic = pr.density.custom_window(lambda u: -2 * jnp.logaddexp(u / 2, -u / 2), log=True)
    >>> print(f"{pr.density.fit_parzen([0.0], 1.0, window=logistic).logpdf(2000.0):.1f}")
    -2000.0
    """
    peak = quadrature.peak(function, log)

    def curve(u: Array) -> Array:
        """With a peak near 1, like the built-in windows, so that a product over the axes stays in range."""
        return function(u) - peak if log else function(u) / peak

    density = (lambda u: jnp.exp(curve(u))) if log else curve
    radius = quadrature.support_radius(density)
    log_moment = functools.cache(functools.partial(quadrature.log_moment, density, radius))
    if not math.isfinite(log_moment(0)):
        raise ValueError("window must have a finite integral. Check that it falls to zero in its tails.")
    name = getattr(function, "__name__", "custom")
    return Window(name, curve, log_moment, math.inf if log else radius, is_log=log, decreasing=False)


@functools.lru_cache(maxsize=64)
def self_overlap(window: Window, d: int) -> tuple[Window, float]:
    """(ψ, c) such that ∫ φ(t) φ(t + u) dt is the window ψ with bandwidth c. Least squares needs it for ∫ p²."""
    if window is GAUSSIAN:
        return window, math.sqrt(2)
    name, radius = f"{window.name} overlap", 2 * window.radius
    if window is EXPONENTIAL:
        return dataclasses.replace(custom_window(_exponential_overlap, log=True), name=name, decreasing=True), 1.0
    if window in _OVERLAPS:
        curve = functools.partial(_within, _OVERLAPS[window], radius)
    else:
        distances, values = quadrature.overlap_table(linear_curve(window), window.radius, d if window.radial else 1)
        curve, radius = functools.partial(_from_table, values, distances[-1]), float(distances[-1])
    log_moment = functools.cache(functools.partial(quadrature.log_moment, curve, radius))
    return Window(name, curve, log_moment, radius, decreasing=window.decreasing, radial=window.radial), 1.0


def linear_curve(window: Window) -> Curve:
    """φ itself along an axis, whatever form `curve` has."""
    return (lambda u: jnp.exp(window.along_axis(u))) if window.is_log else window.along_axis


# At a corner these three have the slope that a central difference gives.
@jax.custom_jvp
def _size(u: Array) -> Array:
    return jnp.abs(u)


@jax.custom_jvp
def _positive_part(v: Array) -> Array:
    return jnp.where(v > 0, v, 0)


def root(square: Array) -> Array:
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


_size.defjvps(lambda du, _, u: jnp.sign(u) * du)
_positive_part.defjvps(lambda dv, _, v: (jnp.sign(v) + 1) / 2 * dv)


def horner(coefficients: Any, v: Any) -> Any:
    """The polynomial with these coefficients, by rising powers."""
    return functools.reduce(lambda total, c: total * v + c, coefficients[-2::-1], coefficients[-1])


def _box(square: Array) -> Array:
    # The margin keeps a sample that is exactly on the edge inside, although u was rounded.
    return jnp.where(square <= 0.25 * (1 + 2.0**-50), jnp.ones_like(square), 0)


def _parabola_power(name: str, k: int) -> Window:
    return Window(
        name,
        lambda square: _positive_part(1 - square) ** k,
        lambda p: math.lgamma((p + 1) / 2) + math.lgamma(k + 1) - math.lgamma((p + 3) / 2 + k) - math.log(2),
        radius=1.0,
        of_square=True,
        polynomial=tuple(map(float, (np.polynomial.Polynomial([1, 0, -1]) ** k).coef)),
    )


# cos(πu/2) / (1 - u²) as a series in u²: far faster than a cosine, and relatively accurate up to the edge.
_COSINE_TERMS = [(-((math.pi / 2) ** 2)) ** k / math.factorial(2 * k) for k in range(20)]
_COSINE_QUOTIENT = [-math.fsum(_COSINE_TERMS[k + 1 :]) for k in range(9)]


def _cosine(square: Array) -> Array:
    inside = _positive_part(1 - square)
    return inside * horner(_COSINE_QUOTIENT, 1 - inside)


def _cosine_log_moment(p: int) -> float:
    terms = ((-1) ** k * (math.pi / 2) ** (2 * k + 1) / math.perm(p + 2 * k + 2, 2 * k + 2) for k in range(12))
    return math.log(math.fsum(terms))


GAUSSIAN = Window(
    "gaussian",
    lambda square: -0.5 * square,
    lambda p: (p - 1) / 2 * math.log(2) + math.lgamma((p + 1) / 2),
    of_square=True,
    is_log=True,
)
EXPONENTIAL = Window("exponential", lambda u: -_size(u), lambda p: math.lgamma(p + 1), is_log=True)
BOX = Window("box", _box, lambda p: -math.log(p + 1) - (p + 1) * math.log(2), 0.5, of_square=True, polynomial=(1.0,))
TRIANGULAR = Window(
    "triangular",
    lambda u: _positive_part(1 - _size(u)),
    lambda p: -math.log((p + 1) * (p + 2)),
    1.0,
    polynomial=(1, -1),
)
EPANECHNIKOV = _parabola_power("epanechnikov", 1)
BIWEIGHT = _parabola_power("biweight", 2)
TRIWEIGHT = _parabola_power("triweight", 3)
COSINE = Window("cosine", _cosine, _cosine_log_moment, 1.0, of_square=True)
WINDOWS = {w.name: w for w in (BOX, GAUSSIAN, EXPONENTIAL, TRIANGULAR, EPANECHNIKOV, BIWEIGHT, TRIWEIGHT, COSINE)}

# Each window's overlap with itself at a distance s, up to a constant factor.
_OVERLAPS: dict[Window, Curve] = {
    BOX: lambda s: 1 - s,
    TRIANGULAR: lambda s: (2 - s) ** 3 - 4 * _positive_part(1 - s) ** 3,
    EPANECHNIKOV: lambda s: (2 - s) ** 3 * horner((4, 6, 1), s),
    BIWEIGHT: lambda s: (2 - s) ** 5 * horner((16, 40, 36, 10, 1), s),
    TRIWEIGHT: lambda s: (2 - s) ** 7 * horner((320, 1120, 1616, 1176, 404, 70, 5), s),
    COSINE: lambda s: (2 - s) * jnp.cos(math.pi / 2 * s) + 2 / math.pi * jnp.sin(math.pi / 2 * s),
}


def _exponential_overlap(u: Array) -> Array:
    return jnp.log1p(_size(u)) - _size(u)


def _within(curve: Curve, radius: float, u: Array) -> Array:
    inside = _size(u) < radius
    return jnp.where(inside, _positive_part(curve(jnp.where(inside, _size(u), 0))) / curve(jnp.zeros((), u.dtype)), 0)


def _from_table(values: np.ndarray, radius: float, u: Array) -> Array:
    place = jnp.minimum(_size(u) / radius, 1) * (len(values) - 1)
    left = jnp.minimum(place.astype(jnp.int32), len(values) - 2)
    table = jnp.asarray(values)
    return table[left] + (place - left) * (table[left + 1] - table[left])
