"""Newton's method for logistic and softmax regression. For use inside `in_float64`.

A large problem is first solved roughly: on whitened rows in float32, with conjugate gradients for each step. That
is almost always enough. If it cannot be trusted, and for every small problem, the float64 iteration has the last word.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpr_rec._core.data import Data
from jaxpr_rec._core.meshes import is_spread
from jaxpr_rec._core.report import Status
from jaxpr_rec._core.wide import block_rows
from jaxpr_rec._solve.driver import RUNNING, Run, iterate, verdict
from jaxpr_rec._solve.linalg import whitening
from jaxpr_rec._solve.newton import Map, conjugate_gradients, damped_factor, inverse, step_length
from jaxpr_rec._solve.scatter import Frame
from jaxpr_rec.classify._entropy import Regression, bent, over_classes
from jaxpr_rec.classify._linear import with_ones
from jaxpr_rec.classify._model import centred

# From the chances of each row and a gradient g to H⁻¹g, and whether that is accurate.
Solver = Callable[[Array, Array], tuple[Array, Any]]

_SMALL = 20_000  # rows times weights
_ROUGH_STEPS = 40
_NO_GAIN = 1e-10  # of the criterion with no features
_ROUNDING = 1e-15  # of the criterion


def is_small(n: int, shape: tuple[int, int]) -> bool:
    return n * math.prod(shape) <= _SMALL


def is_too_wide(n: int, d: int) -> bool:
    """Whether a matrix over the features would cost more than the passes over the rows that it saves."""
    return d > 128 and d**2 > 64 * n


def in_float32(data: Data, frame: Frame, C: Array, gram: Array) -> Regression:
    """The problem for `roughly`. Its rows are whitened before they are rounded, so that no direction is lost."""
    problem, factor, white = Regression.of(data, frame, C), None, None
    if gram.ndim == 2:
        factor = damped_factor(gram)
        white = jax.scipy.linalg.solve_triangular(factor[1:, 1:], jnp.eye(len(gram) - 1), lower=True).T

    def rows(block: Data) -> Array:
        z = frame.of_data(block)
        return with_ones((z if white is None else z @ white).astype(jnp.float32))

    return problem._replace(Y=_by_blocks(rows, data), weights=problem.weights.astype(jnp.float32), factor=factor)


def roughly(problem: Regression, gram: Array, start: Array, limit: int, tolerance: Array) -> Run:
    """The run's status is `RUNNING` unless its result can be trusted. `gram` is the mean of y yᵀ, or its diagonal."""

    def solve(chances: Array, gradient: Array) -> tuple[Array, Array]:
        guess = _among(problem, _separable_inverse(problem, chances, gram))
        return conjugate_gradients(partial(_product, problem, chances), gradient, guess, 0.1, 200)

    run = _descend(problem, solve, start, min(limit, _ROUGH_STEPS), tolerance)
    is_trusted = (run.status == Status.OK) & _sees_every_column(problem, run.state, tolerance)
    status = jnp.where(is_trusted, Status.OK, RUNNING).astype(jnp.int32)
    return Run(jnp.where(jnp.isfinite(run.state).all(), run.state, start), run.steps, status)


def exactly(problem: Regression, live: Array | None, start: Array, limit: int, tolerance: Array, **options: Any) -> Run:
    """`live` projects weights onto the directions that the rows or the penalty determine."""

    def solve(chances: Array, gradient: Array) -> tuple[Array, Any]:
        guess, is_exact = _best_inverse(problem, chances, live)
        if is_exact:
            return guess(gradient), True
        accuracy = ((gradient * guess(gradient)).sum() ** 0.25).clip(1e-3, 0.1)
        return conjugate_gradients(partial(_product, problem, chances), gradient, guess, accuracy, 2000)

    return _descend(problem, solve, _among(problem, lambda a: a, live)(start), limit, tolerance, **options)


def one_more_step(problem: Regression, live: Array | None, a: Array) -> Array:
    """a - H⁻¹g. From the optimum it goes nowhere, and has the optimum's derivatives."""
    chances, residuals = problem.at(problem.scores(a))
    guess, is_exact = _best_inverse(*lax.stop_gradient((problem, chances, live)))

    def solve(product: Map, right: Array) -> Array:
        return guess(right) if is_exact else jax.scipy.sparse.linalg.cg(product, right, M=guess, tol=1e-9)[0]

    product = partial(_product, problem, chances)
    return a - lax.custom_linear_solve(product, problem.pulled_back(residuals, a), solve, symmetric=True)


def live_directions(problem: Regression, gram: Array) -> tuple[Array | None, Any]:
    """`live`, and how many directions it drops. With a penalty there are none."""
    if gram.ndim == 1:
        return None, None
    white = whitening(lax.stop_gradient(gram))
    axes = jnp.linalg.eigh(lax.stop_gradient(gram))[1] * (~white.is_live & ~problem.penalty.any())
    return jnp.eye(len(gram)) - axes @ axes.T, jnp.where(problem.penalty.any(), 0, white.dropped)


def _sees_every_column(problem: Regression, a: Array, tolerance: Array) -> Array:
    """Whether the rows that still matter have a fair share of each column's variance, and not a few far outliers.

    An outlier with less than this share of the curvature has a gradient that conjugate gradients may have overlooked.
    """
    bends, least = _bends(problem, problem.at(problem.scores(a))[0]), jnp.sqrt(0.2 * tolerance * len(problem.Y))
    z = problem.Y[:, 1:] if problem.factor is None else problem.Y @ problem.factor[1:].T.astype(jnp.float32)
    squares, usual = jnp.stack([bends, problem.weights]) @ z**2
    return (squares - (bends @ z) ** 2 >= least.clip(1e-4, 0.3) * usual).all()


def _by_blocks(function: Callable[[Data], Array], data: Data) -> Array:
    """`function(data)`, which acts row by row, with temporaries the size of one block. The last two overlap."""
    n, size = len(data.x), block_rows(data.x.shape[1]) // 4
    if n <= 4 * size or is_spread(data):
        return function(data)

    def fill(i: Array, result: Array) -> Array:
        block = function(data.rows(lambda rows: lax.dynamic_slice_in_dim(rows, i * size, size)))
        return lax.dynamic_update_slice_in_dim(result, block, i * size, 0)

    return lax.fori_loop(0, -(-n // size), fill, jnp.zeros_like(jax.eval_shape(function, data)))


def _descend(problem: Regression, solve: Solver, start: Array, limit: int, tolerance: Array, **options: Any) -> Run:
    dtype, penalty = problem.Y.dtype, problem.penalty
    shares = jnp.zeros(len(problem.is_present), dtype).at[problem.labels].add(problem.weights)
    no_gain = jnp.where(penalty.any(), -jnp.inf, _NO_GAIN * (shares * (1 - shares)).sum())

    def mean(values: Array) -> Array:
        return (over_classes(values) @ problem.weights).astype(float)

    def step(a: Array, _: Array) -> tuple[Array, Array]:
        scores = problem.scores(a)
        chances, residuals = problem.at(scores)
        gradient = problem.pulled_back(residuals, a)
        move, is_solved = solve(chances, -gradient)
        change, gain = problem.scores(move), -(gradient * move).sum()

        def slopes(length: Array) -> tuple[Array, Array]:
            chances, residuals = problem.at(scores + length.astype(dtype) * change)
            first = mean(residuals * change) + (penalty * (a + length * move) * move).sum()
            return first, mean(bent(chances, change) * change) + (penalty * move**2).sum()

        # If a Newton step moves no margin by 1, a finite optimum exists. Towards infinity every step does.
        is_short = mean((abs(change) > 0.25 + 1e-3 * abs(scores)).astype(dtype)) == 0
        size = mean(abs(residuals)) / 2 + (penalty * a**2).sum() / 2  # at most the criterion, and needs no log
        status = verdict(is_solved & (gain / 2 <= tolerance * size) & (is_short | (gain <= _ROUNDING * size)), gain)
        status = jnp.where(~is_short & (gain <= no_gain), Status.NO_MAXIMUM, status)
        status = jnp.where(is_solved | (dtype == jnp.float64), status, Status.NOT_CONVERGED)  # too hard to do roughly
        return a + step_length(slopes, -gain, is_short) * move, status

    return iterate(step, start, limit, is_heavy=True, **options)


def _product(problem: Regression, chances: Array, move: Array) -> Array:
    return problem.pulled_back(bent(chances, problem.scores(move)), move)


def _bends(problem: Regression, chances: Array) -> Array:
    """Each row's share of the curvature."""
    bends = problem.weights * over_classes(chances * (1 - chances))
    return bends / bends.sum().clip(jnp.finfo(bends.dtype).tiny)


def _among(problem: Regression, function: Map, live: Array | None = None) -> Map:
    """The map, confined to weights that sum to zero over the classes, as the least of equivalent ones do."""

    def confined(a: Array) -> Array:
        a = a if live is None else a @ live
        return a if len(a) == 1 else centred(a.T, problem.is_present).T

    return lambda a: confined(function(confined(a)))


def _separable_inverse(problem: Regression, chances: Array, gram: Array) -> Map:
    """The inverse of a Hessian in which every row has the mean of diag P - PPᵀ, and the rows spread as in `gram`."""
    penalty = problem.penalty if gram.ndim == 1 else jnp.diag(problem.penalty)
    if len(chances) == 1:
        solve = inverse((chances * (1 - chances))[0] @ problem.weights * gram + penalty)
        return lambda v: solve(v[0])[None]
    pairs = ((chances * problem.weights) @ chances.T).astype(float) * (1 - jnp.eye(len(chances)))
    sizes, axes = jnp.linalg.eigh(jnp.diag(pairs.sum(axis=1)) - pairs)
    solvers = jax.vmap(lambda size: inverse(size * gram + penalty))(sizes.clip(1e-6 * sizes[-1]))
    return lambda v: axes @ jax.vmap(lambda solve, row: solve(row))(solvers, axes.T @ v)


def _best_inverse(problem: Regression, chances: Array, live: Array | None) -> tuple[Map, bool]:
    """The inverse of the Hessian, if that is affordable, and otherwise one near it."""
    (k, width), n, bends = problem.shape, len(problem.Y), _bends(problem, chances)
    # About the rows that still matter, because an outlier may have left those far from the mean and close together.
    centre = (bends @ problem.Y).at[0].set(0)
    Y, size = problem.Y - centre, k * width
    is_exact = (size <= 1024 and n * size**2 <= 2**33) or (k == 1 and not is_too_wide(n, width - 1))
    if is_exact and k > 1:
        spread = (chances.T[:, :, None] * Y[:, None]).reshape(n, size)
        is_own = jnp.eye(k)[:, None, :, None]
        pairs = ((spread.T * problem.weights) @ spread).reshape(k, width, k, width) * (1 - is_own)
        hessian = (is_own * pairs.sum(axis=2, keepdims=True) - pairs).reshape(size, size)
        whole = inverse(hessian + jnp.diag(jnp.tile(problem.penalty, k)))
        solve: Map = lambda v: whole(v.ravel()).reshape(k, width)  # noqa: E731
    else:
        is_diagonal = not is_exact and is_too_wide(n, width - 1)
        solve = _separable_inverse(problem, chances, bends @ Y**2 if is_diagonal else (Y.T * bends) @ Y)

    def about_the_origin(v: Array) -> Array:
        move = solve(v - v[:, :1] * centre)
        return move.at[:, 0].add(-move @ centre)

    return _among(problem, about_the_origin, live), is_exact
