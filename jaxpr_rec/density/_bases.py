"""Orthonormal functions of one variable t.

Each is a polynomial in some u(t) times an envelope, and comes from a recurrence that is normalised at every step:
φ_{i+1} = (a_i u + b_i) φ_i - c_i φ_{i-1}. Raw polynomials and their factorials would overflow.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.checks import one_of, whole_number
from jaxpr_rec._core.precise import Precise, as_precise
from jaxpr_rec._core.sizes import in_few_sizes
from jaxpr_rec._core.wide import wide

Table = np.ndarray

MOST_TERMS = 512  # beyond which the envelope underflows before the last function has died away


class Basis(NamedTuple):
    """Its methods are for use inside `in_float64`."""

    ends: int  # how many are finite: t is any number, or from 0 up, or from 0 to 1
    recurrence: Callable[[Table], tuple[Any, Any, Any]]  # i -> a_i, b_i, c_i
    integrals: Callable[[Table], Table]  # i -> ∫ φ_i
    curve: Callable[[Table, int], tuple[Table, Table]]  # s from 0 to 1, terms -> t and dt/ds, even in the oscillations
    variable: Callable[[Array], Array] = lambda t: t
    log_first: Callable[[Array], Array] = jnp.zeros_like  # log φ_0

    def values(self, t: Array, terms: int, log_first: Array | None = None) -> Array:
        """φ_0 to φ_{terms - 1} along a first axis, or their multiples if `log_first` is given."""
        u, first = self.variable(t), jnp.exp(self.log_first(t) if log_first is None else log_first)

        def step(pair: tuple[Array, Array], abc: Array) -> tuple[tuple[Array, Array], Array]:
            return (pair[1], (abc[0] * u + abc[1]) * pair[1] - abc[2] * pair[0]), pair[1]

        return lax.scan(step, (jnp.zeros_like(first), first), self._steps(terms), unroll=2)[1]

    def total(self, coefficients: Array, t: Array, log_first: Array) -> Array:
        """Σ coefficients[i] φ_i by Clenshaw's recurrence, which keeps no table. `log_first` is as in `values`."""
        u, steps = self.variable(t), self._steps(len(coefficients) + 1)
        zero = jnp.zeros(jnp.broadcast_shapes(coefficients.shape[1:], t.shape))

        def step(pair: tuple[Array, Array], given: tuple[Array, ...]) -> tuple[tuple[Array, Array], None]:
            coefficient, abc, next_c = given
            return (coefficient + (abc[0] * u + abc[1]) * pair[0] - next_c * pair[1], pair[0]), None

        pair = lax.scan(step, (zero, zero), (coefficients, steps[:-1], steps[1:, 2]), reverse=True, unroll=16)[0]
        return pair[0] * jnp.exp(log_first)

    def _steps(self, terms: int) -> Any:
        return np.stack(np.broadcast_arrays(*self.recurrence(np.arange(terms, dtype=float))), axis=1)

    def rule(self, count: int, terms: int) -> tuple[Table, Table]:
        """Nodes and weights that integrate a sum of so many terms, and the kinks that clipping leaves in it."""
        t, slope = self.curve((np.arange(count) + 0.5) / count, terms)
        return t, slope / count


def _hermite_integrals(i: Table) -> Table:
    ratios = np.where((i % 2 == 0) & (i > 0), np.sqrt(np.abs(i - 1) / np.maximum(i, 1)), 1)
    return math.sqrt(2) * math.pi**0.25 * np.cumprod(ratios) * (i % 2 == 0)


def _hermite_curve(s: Table, terms: int) -> tuple[Table, Table]:
    reach = math.sqrt(2 * terms + 1) + 4  # the last turning point, and the decay beyond it
    return reach * (2 * s - 1), np.full_like(s, 2 * reach)


def _laguerre_curve(s: Table, terms: int) -> tuple[Table, Table]:
    reach = 4 * terms + 14 * terms ** (1 / 3) + 16
    return reach * s**2, 2 * reach * s


def _legendre_recurrence(i: Table) -> tuple[Any, Any, Any]:
    before, after = (j / np.sqrt(np.abs(4 * j**2 - 1)) for j in (i, i + 1))
    return 2 / after, -1 / after, before / after


BASES = {
    "hermite": Basis(
        0,
        lambda i: (np.sqrt(2 / (i + 1)), 0, np.sqrt(i / (i + 1))),
        _hermite_integrals,
        _hermite_curve,
        variable=lambda t: t.clip(-1e3, 1e3),  # no envelope could keep the powers of a larger t in range
        log_first=lambda t: -(t**2) / 2 - math.log(math.pi) / 4,
    ),
    "laguerre": Basis(
        1,
        lambda i: (-1 / (i + 1), (2 * i + 1) / (i + 1), i / (i + 1)),
        lambda i: 2 * (-1.0) ** i,
        _laguerre_curve,
        variable=lambda t: t.clip(0, 1e9),
        log_first=lambda t: -t / 2,
    ),
    "legendre": Basis(
        2,
        _legendre_recurrence,
        lambda i: 1.0 * (i == 0),
        lambda s, terms: (np.sin(np.pi / 2 * s) ** 2, np.pi / 2 * np.sin(np.pi * s)),
    ),
    "cosine": Basis(
        2,
        lambda i: (np.where(i == 0, math.sqrt(2), 2), 0, np.where(i == 1, math.sqrt(2), 1)),
        lambda i: 1.0 * (i == 0),
        lambda s, terms: (s, np.ones_like(s)),
        variable=lambda t: jnp.cos(np.pi * t),
    ),
}


def basis_functions(basis: str, t: Any, terms: int) -> Array:
    """The orthonormal functions φ_0 to φ_{terms - 1} of `fit_series` at t, along a last axis, and 0 off their support.

    "hermite":   H_i(t) exp(-t²/2) / √(2ⁱ i! √π)
    "laguerre":  L_i(t) exp(-t/2), for t ≥ 0
    "legendre":  √(2i + 1) P_i(2t - 1), for t from 0 to 1
    "cosine":    1, then √2 cos(π i t), for t from 0 to 1

    >>> print(f"{pr.density.basis_functions('hermite', 3.0, 30)[29]:.5f}")
    -0.13167

    Szegő (1939), Orthogonal Polynomials.
    """
    one_of("basis", basis, BASES)
    if whole_number("terms", terms) > MOST_TERMS:
        raise ValueError(f"terms must be at most {MOST_TERMS}, but is {terms}.")
    t, functions = as_precise(t, "t"), functools.partial(_functions, name=basis, terms=int(terms))
    return in_few_sizes(functions, None, t.reshape(math.prod(t.shape)), shape=t.shape)


@wide
def _functions(_: None, given: Precise, *, name: str, terms: int) -> Array:
    t, basis = given.wide(), BASES[name]
    is_outside = (t < 0) & (basis.ends > 0) | (t > 1) & (basis.ends > 1)
    return jnp.moveaxis(basis.values(jnp.where(is_outside, 0, t), terms) * ~is_outside, 0, -1)


def nodes_per_axis(d: int) -> int:
    """Of a product rule that finds the mass of a series' negative part."""
    return {1: 4096, 2: 512, 3: 96}.get(d, int(2 ** (22 / d)))
