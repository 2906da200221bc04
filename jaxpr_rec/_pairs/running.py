"""Sums in n log n for one feature and the built-in windows other than the Gaussian, from running sums.

Over sorted samples, the exponential window is a recurrence. A compact window splits, on each side of the query,
into a few products of a function of the query and a function of the sample. Samples are measured from the start
of their own cell, one radius wide, so those functions stay small whatever the span of the data.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.windows import BOX, COSINE, EXPONENTIAL, Window, horner
from jaxpr_rec._pairs import costs
from jaxpr_rec._pairs.problem import Problem, relative

_EPS = 2.0**-53


def least_queries(problem: Problem) -> float:
    """The fewest queries for which running sums could pay, or infinity if they do not apply."""
    _, n, d = problem.sizes
    window = problem.window
    if d > 1 or problem.sharpness is not None or not (window.polynomial or window in (COSINE, EXPONENTIAL)):
        return math.inf
    return costs.running_sums(problem) / (n * costs.exact_pair(problem))


def sample_order(problem: Problem) -> Array:
    return jnp.argsort(lax.stop_gradient(relative(problem.samples, problem.origin)[0]), stable=False)


def sums(problem: Problem, order: Array, for_slopes: bool = False) -> tuple[Array, Array]:
    """For one bandwidth: the sums, and bounds on their errors."""
    window = problem.window
    scale = problem.inverse[0] / (1 if window is EXPONENTIAL else window.radius)
    q, x = (
        jnp.clip(relative(parts, problem.origin)[0] * scale, -1e200, 1e200)
        for parts in (problem.queries, problem.samples)
    )
    weights = problem.weights.linear
    total = jnp.exp(problem.log_weight)
    if window is EXPONENTIAL:
        result = _exponential(q, x[order], weights[order])
        errors = 4 * _EPS * (jnp.abs(q) + 1000) * result + 1e-280
    else:
        result, in_reach = _compact(window, q, x[order], weights[order], for_slopes)
        # A coordinate's rounding moves each term in reach, and a running sum's rounding moves them all.
        errors = 8 * _EPS * (jnp.abs(q) + 2) * in_reach + 64 * _EPS * _growth(window) * total
    return result - problem.left_out, lax.stop_gradient(errors)


def _compact(window: Window, q: Array, x: Array, weights: Array, for_slopes: bool) -> tuple[Array, Array]:
    """The sums for a window of radius 1, and the weight in reach of each query."""
    fixed_q, fixed_x = lax.stop_gradient((q, x))
    cell = jnp.floor(fixed_q)
    moments = jnp.stack([weights, *(weights * f for f in _of_sample(window, x - jnp.floor(fixed_x)))], axis=1)
    running = jnp.pad(jnp.cumsum(moments, axis=0), ((1, 0), (0, 0)))
    reach = 1 + 8 * _EPS * (jnp.abs(fixed_q) + 1) if window is BOX else 1  # a sample on the box's edge is inside
    # Each stretch between two edges is (its cell less the query's, the sign of q - x).
    edges, stretches = [fixed_q - reach, cell, cell + 1, fixed_q + reach], [(-1, 1), (0, 1), (1, -1)]
    if not window.of_square:  # the window has a corner at 0, where ties get no slope
        edges[2:2], stretches[2:2] = [fixed_q, jnp.nextafter(fixed_q, jnp.inf) + 1e-300], [(0, 0), (0, -1)]
    at_edges = running[jnp.searchsorted(fixed_x, jnp.stack(edges))]
    if for_slopes and window is not BOX:  # a sample on the window's edge adds nothing, but half its slope
        ends = np.array([0, len(edges) - 1])
        past = running[jnp.searchsorted(fixed_x, jnp.stack([edges[0], edges[-1]]), side="right")]
        at_edges = at_edges.at[ends].set((at_edges[ends] + past) / 2)
    result = sum(
        coefficient * (at_edges[i + 1, :, k] - at_edges[i, :, k])
        for i, (shift, sign) in enumerate(stretches)
        for k, coefficient in enumerate(_of_query(window, q - (cell + shift), sign))
    )
    return jnp.asarray(result), at_edges[-1, :, 0] - at_edges[0, :, 0]


def _of_sample(window: Window, t: Array) -> list[Array]:
    """φ(sign · (a - t)) is `_of_query` at a, times 1 and these."""
    if window.polynomial is None:
        return [jnp.cos(math.pi / 2 * t), jnp.sin(math.pi / 2 * t)]
    return [t**k for k in range(1, len(window.polynomial))]


def _of_query(window: Window, a: Array, sign: int) -> list[Array | float]:
    if window.polynomial is None:
        return [0.0, *_of_sample(window, a)]
    polynomial = np.polynomial.Polynomial(window.polynomial)
    return [
        horner(polynomial.deriv(k).coef, sign * a) * (-sign) ** k / math.factorial(k) for k in range(len(polynomial))
    ]


def _growth(window: Window) -> float:
    """A bound on the sum of the sizes of `_of_query`, since |a| + t ≤ 3."""
    return 2.0 if window.polynomial is None else float(horner(np.abs(window.polynomial), 3.0))


def _exponential(q: Array, x: Array, weights: Array) -> Array:
    def join(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return left[0] * right[0], left[1] * right[0] + right[1]

    # Row 0 sums the samples up to each sample as seen from it, and row 1 does the same from the other end.
    positions = jnp.stack([x, -x[::-1]])
    decays = jnp.exp(-jnp.diff(positions, prepend=positions[:, :1]))
    totals = lax.associative_scan(join, (decays, jnp.stack([weights, weights[::-1]])), axis=1)[1]

    def from_side(row: int, q: Array, count: Array) -> Array:
        last = jnp.maximum(count - 1, 0)
        return jnp.where(count > 0, totals[row, last] * jnp.exp(jnp.where(count > 0, positions[row, last] - q, 0)), 0)

    # Ties with the query count half on each side, which gives them no slope.
    fixed_q, fixed_x = lax.stop_gradient((q, x))
    below = jnp.searchsorted(fixed_x, jnp.stack([fixed_q, jnp.nextafter(fixed_q, jnp.inf) + 1e-300]))
    return (from_side(0, q, below) + from_side(1, -q, len(x) - below)).mean(axis=0)
