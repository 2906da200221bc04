"""Integrals of a window that is known only as a function. They run on the host, once for each window."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_PROBES = np.concatenate([[0.0], 2.0 ** np.arange(-30, 40, 1 / 16)])  # where support and tails are looked for
_TABLE_SIZE = 2049
_NEGLIGIBLE = 1e-10  # of the peak


def peak(function: Callable[..., Any], log: bool) -> float:
    """About the largest value of a window, or of its log. Raises if it is not a usable window."""
    try:
        both_sides = np.stack([_evaluate(function, _PROBES), _evaluate(function, -_PROBES)])
    except (TypeError, ValueError, jax.errors.UnexpectedTracerError) as error:
        raise ValueError(
            f"window must be an elementwise function, written with jax.numpy, that closes over no traced value: {error}"
        ) from error
    if both_sides.shape != (2, len(_PROBES)):
        raise ValueError("window must be elementwise: it must return one value for each entry of its argument.")
    usable = (both_sides < math.inf) & (both_sides >= (-math.inf if log else 0))
    if not usable.all():
        side, probe = np.argwhere(~usable)[0]
        where = _PROBES[probe] * (-1) ** side
        wanted = "must not be NaN or +inf" if log else "must be finite and not negative"
        raise ValueError(f"window {wanted}, but at u={where:.3g} it is {both_sides[side, probe]}.")
    if both_sides.max() == (-math.inf if log else 0):
        raise ValueError("window must be positive somewhere, but is zero at every u that was tried.")
    return float(both_sides.max())


def support_radius(function: Callable[..., Any]) -> float:
    """The |u| beyond which the window is zero, or infinity."""
    last = int(np.flatnonzero(_evaluate(function, _PROBES) + _evaluate(function, -_PROBES))[-1])
    if last == len(_PROBES) - 1:
        return math.inf
    inside, outside = _PROBES[last : last + 2]
    for _ in range(50):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if _evaluate(function, [middle, -middle]).any() else (inside, middle)
    return float(outside)


def is_symmetric(function: Callable[..., Any], radius: float) -> bool:
    probes = _PROBES[radius * 0.999 > _PROBES] * 0.9993  # off the round numbers, where half-open steps differ
    return np.allclose(_evaluate(function, probes), _evaluate(function, -probes), rtol=1e-9, atol=0)


def log_moment(function: Callable[..., Any], radius: float, power: int) -> float:
    """log ∫ r^power (φ(r) + φ(-r))/2 dr over r > 0, or infinity if the integral diverges."""
    from scipy import integrate  # a slow import, which the built-in windows do without

    with jax.enable_x64(True), np.errstate(divide="ignore"):
        even = jax.jit(lambda r: (1.0 * function(r) + function(-r)) / 2).lower(np.float64(0)).compile()
        # Each octave's share of the integral, roughly, says which octaves to integrate and how to scale them.
        heights = np.log(_evaluate(function, _PROBES[1:]) + _evaluate(function, -_PROBES[1:]))
        shares = heights + (power + 1) * np.log(_PROBES[1:])
        top = shares.max()
        if top == -math.inf or shares[-1] > top - 20:
            return -math.inf if top == -math.inf else math.inf
        start, end = _PROBES[1:][shares > top - 40][[0, -1]]
        end = min(2 * end, radius)
        edges = [0.0, *(edge for edge in _PROBES[1::16] if max(start, end * 2.0**-50) <= edge < end), end]

        def integrand(r: float) -> float:
            return float(np.exp(np.log(even(np.float64(r))) + power * np.log(r) - top))

        pieces = (
            integrate.quad(integrand, a, b, epsabs=1e-14, epsrel=1e-13, limit=200, full_output=True)[0]
            for a, b in itertools.pairwise(edges)
        )
        return float(top) + math.log(math.fsum(pieces))


def overlap_table(function: Callable[..., Any], radius: float, d: int) -> tuple[np.ndarray, np.ndarray]:
    """Even steps s, and ∫ φ(t) φ(t + s) dt over its value at 0, for a 1-D window or a radial one in d dimensions."""
    heights = np.maximum(_evaluate(function, _PROBES), _evaluate(function, -_PROBES))
    with np.errstate(divide="ignore"):
        masses = np.log(heights) + (d - 1) * np.log(np.maximum(_PROBES, _PROBES[1]))
    reach = min(radius, 1.05 * _PROBES[masses > masses.max() + math.log(_NEGLIGIBLE)][-1])
    if reach > 100 * _PROBES[masses > masses.max() - 1][-1]:
        raise ValueError("This window's tails are too heavy for criterion='least_squares'. Use 'likelihood'.")
    steps = np.linspace(0, 2 * reach, _TABLE_SIZE)
    overlaps = [
        _line_overlap(function, reach, s) if d == 1 else _radial_overlap(function, reach, s, d)
        for s in np.array_split(steps, 16)
    ]
    values = np.concatenate(overlaps)
    return steps, values / values[0]


def _line_overlap(function: Callable[..., Any], reach: float, steps: np.ndarray) -> np.ndarray:
    s = steps[:, None]
    nodes, weights = panel_rule(panels=64)
    # A window's corner or jump, if it has one inside, is usually at 0: split the range where either factor is there.
    edges = [-reach + 0 * s, np.clip(-s, -reach, reach - s), np.clip(0 * s, -reach, reach - s), reach - s]
    total = np.zeros(len(steps))
    for start, end in itertools.pairwise(edges):
        t = start + (end - start) * nodes
        total += (end - start)[:, 0] * ((_evaluate(function, t) * _evaluate(function, t + s)) @ weights)
    return total


def _radial_overlap(function: Callable[..., Any], reach: float, steps: np.ndarray, d: int) -> np.ndarray:
    """Polar coordinates about one centre, over the half space that is nearer the other: there both are in reach."""
    s = steps[:, None, None]
    (nodes, weights), (turns, turn_weights) = panel_rule(panels=16), panel_rule(panels=6)
    # The square removes the root singularity of the angle's range at r = s/2.
    r = s / 2 + (reach - s / 2) * nodes[:, None] ** 2
    widest = np.arccos(np.minimum(s / (2 * r), 1))
    angle = widest * turns
    other = np.sqrt(np.maximum(r**2 + s**2 - 2 * r * s * np.cos(angle), 0))
    around = (_evaluate(function, other) * np.sin(angle) ** (d - 2)) @ turn_weights
    along = (_evaluate(function, r) * (r / reach) ** (d - 1) * widest * (reach - s / 2))[..., 0]
    return (around * along) @ (weights * nodes)


def panel_rule(panels: int) -> tuple[np.ndarray, np.ndarray]:
    """Composite Gauss-Legendre nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(8)
    return ((np.arange(panels)[:, None] + (nodes + 1) / 2) / panels).ravel(), np.tile(weights, panels) / (2 * panels)


def _evaluate(function: Callable[..., Any], u: Any) -> np.ndarray:
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return np.asarray(function(jax.numpy.asarray(u, np.float64)), np.float64)


def mass_table(function: Callable[..., Any], radius: float, power: int) -> tuple[float, np.ndarray, np.ndarray]:
    """A scale s, edges s·sinh(t) at even steps in t, and the share of ∫ |u|^power φ(u) du between each two."""
    probes = _PROBES[1:]
    with np.errstate(divide="ignore"):
        shares = np.log(_evaluate(function, probes) + _evaluate(function, -probes)) + (power + 1) * np.log(probes)
        scale, end = probes[shares.argmax()], min(radius, 1.05 * probes[shares > shares.max() - 45][-1])
        edges = scale * np.sinh(np.linspace(-1, 1, 2**15 + 1) * np.arcsinh(end / scale))
        nodes, weights = panel_rule(panels=1)
        u = edges[:-1, None] + np.diff(edges)[:, None] * nodes
        logs = np.log(_evaluate(function, u)) + power * np.log(abs(u))
    masses = np.diff(edges) * (np.exp(logs - logs.max()) @ weights)
    return float(scale), edges, masses / masses.sum()
