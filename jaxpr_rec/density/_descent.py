"""One bandwidth for each axis, or a matrix, by gradient descent on a leave-one-out criterion."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxpr_rec._core.precise import Precise
from jaxpr_rec._core.report import Report, Status
from jaxpr_rec._core.wide import wide
from jaxpr_rec._core.windows import GAUSSIAN
from jaxpr_rec._pairs.log_density import log_density
from jaxpr_rec._pairs.mixture import Mixture
from jaxpr_rec._pairs.request import Queries, Request
from jaxpr_rec._solve.descent import as_optimizer
from jaxpr_rec._solve.driver import RUNNING, iterate, verdict
from jaxpr_rec.density import _ties
from jaxpr_rec.density._neighbourhood import by_likelihood
from jaxpr_rec.density._reference import effective_size
from jaxpr_rec.density._scoring import Rows
from jaxpr_rec.density._survey import points_and_shares, survey

_PILOT_ROWS = 1024
_FAR = 1000.0  # first bandwidths from every other row: such an outlier alone would set the likelihood's optimum
_COLLAPSE = math.log(1 / 4)  # of the first bandwidths: tied data that descends so far is chasing its ties
_NARROWEST = math.log(1e-5)
_RATE = 0.05  # for an optimiser that is given as a function of its rate


class Options(NamedTuple):
    rule: str
    counts: bool
    is_matrix: bool
    optimizer: Any
    steps: int
    dtype: Any


class Solution(NamedTuple):
    root: Precise  # (d, d): L, with H = L Lᵀ
    report: Report
    # What the derivative needs.
    origin: Precise
    unit: Precise
    parameters: Precise
    is_free: Array
    is_scored: Array
    is_untied: Array


class _Task(NamedTuple):
    """Samples in units of the first bandwidths. The parameters are d log bandwidths, and then a matrix's shears."""

    request: Request
    points: Array
    shares: Array
    own: Array | None  # the share that each row leaves out, if it is not all of its own
    options: Options

    def unmixing(self, parameters: Array) -> Array:
        """L⁻¹, which is lower triangular."""
        d = self.points.shape[1]
        shears = jnp.eye(d).at[np.tril_indices(d, -1)].set(parameters[d:]) if self.options.is_matrix else jnp.eye(d)
        return jnp.exp(-parameters[:d, None]) * shears

    def log_densities(self, parameters: Array, widening: float, skip: Array | None) -> Array:
        d = self.points.shape[1]
        points, bandwidth, log_volume = self.points, jnp.exp(parameters), jnp.zeros(())
        if self.options.is_matrix:
            points, bandwidth, log_volume = points @ self.unmixing(parameters).T, jnp.ones(()), parameters[:d].sum()
        weights = Precise(self.shares)
        status = np.int32(Status.OK)
        mixture = Mixture(Precise(points), Precise(widening * bandwidth), None, None, weights, None, status, GAUSSIAN)
        request = dataclasses.replace(self.request, mixture=mixture)
        return log_density(request, Queries(Precise(points), skip, self.shares > 0)).value.wide()[:, 0] - log_volume

    def loss(self, parameters: Array, is_scored: Array, is_first: Any = False) -> tuple[Array, Array]:
        """The criterion, as a log so that it has no units. At the start it also finds the rows that are outliers."""
        n, d = self.points.shape
        logs = self.log_densities(parameters, 1.0, jnp.arange(n, dtype=jnp.int32))
        if self.own is not None:  # the row's other copies stay
            peak = -parameters[:d].sum() - d / 2 * math.log(2 * math.pi)
            copies = self.shares - self.own
            mixed = jnp.logaddexp(logs + jnp.log1p(-self.shares), peak + jnp.log(jnp.where(copies > 0, copies, 1)))
            logs = jnp.where(copies > 1e-9 * self.own, mixed - jnp.log1p(-self.own), logs)
        is_scored = jnp.where(is_first, logs > -(_FAR**2) / 2, is_scored)
        if self.options.rule == "likelihood":
            return -self.shares @ jnp.where(is_scored, logs, 0), is_scored
        squares = self.log_densities(parameters, math.sqrt(2), None)
        square, mean = (
            jax.nn.logsumexp(jnp.where(self.shares > 0, a, -jnp.inf), b=self.shares) for a in (squares, logs)
        )
        # -log(2·mean - ∫p²), carried on along its tangent where that difference nears 0.
        excess = 2 * jnp.exp(mean - square) - 1
        is_positive = excess > 0.1
        return -square - jnp.where(
            is_positive, jnp.log(jnp.where(is_positive, excess, 1) / 0.1), excess / 0.1 - 1
        ), is_scored


def _tasks(request: Request, origin: Array, unit: Array, options: Options) -> tuple[Callable[[Any], _Task], Array]:
    """The task with each row's twins left out with it, or without that. And whether any row has a twin."""
    points, shares = points_and_shares(request.mixture)
    points = (points - origin) / unit
    fixed, weights = jax.tree.map(lambda a: Precise(lax.stop_gradient(a)), (points, shares))
    plain = Mixture(fixed, Precise(jnp.ones((1, len(unit)))), None, None, weights, None, np.int32(0), GAUSSIAN)
    untied = _ties.untie(plain, Rows(fixed, weights, None, jnp.arange(len(points), dtype=jnp.int32)))
    merged = jax.nn.softmax(untied.merged[0].wide())
    size = effective_size(request.mixture, options.counts)
    own = jnp.minimum(shares, 1 / size)

    def task(is_untied: Array) -> _Task:
        left_out = jnp.where(is_untied, merged, own) if options.counts else None
        return _Task(request, points, jnp.where(is_untied, merged, shares), left_out, options)

    return task, (untied.share > 0) | (options.counts & (shares * size > 1 + 1e-9).any())


class _Search(NamedTuple):
    trial: Array
    best: Array
    value: Array
    memory: Any
    is_free: Array
    is_scored: Array


def _descend(task: _Task, floor: Array, curvature: Array, may_collapse: Array, status: Array) -> Any:
    """Projected descent that scores one point in each step, so that the pair engine is compiled only once."""
    options, d = task.options, task.points.shape[1]
    is_default = options.optimizer is None
    optimizer = optax.chain(optax.scale_by_lbfgs(), optax.scale(-1))
    optimizer = optimizer if is_default else as_optimizer(options.optimizer, _RATE)
    tolerance, noise = (1e-7, 1e-11) if options.dtype == jnp.float64 else (1e-3, 2e-6)

    def step(search: _Search, count: Array) -> tuple[_Search, Array]:
        trial = search.trial
        (value, is_scored), slope = jax.value_and_grad(task.loss, has_aux=True)(trial, search.is_scored, count == 0)
        is_free = (trial > floor) | (slope < 0)
        slope = jnp.where(is_free, slope, 0) / curvature
        change, memory = optimizer.update(slope, search.memory, trial)
        if is_default:
            change = jnp.where(is_free, jnp.where(change @ slope < 0, change, -jnp.sign(slope) * abs(change)), 0)
            change /= jnp.maximum(abs(change[:d]).max(), 1)
        onward = _Search(jnp.maximum(trial + change, floor), trial, value, memory, is_free, is_scored)
        is_better = (value <= search.value + noise * (1 + abs(value))) | (not is_default)
        back = search._replace(trial=(2 * search.best + trial) / 3)
        search = jax.tree.map(lambda a, b: jnp.where(is_better, a, b), onward, back)
        is_still = abs(search.trial - search.best if is_default else slope).max() < tolerance
        status = verdict(is_still, search.value, search.trial)
        return search, jnp.where(may_collapse & (search.best[:d].mean() < _COLLAPSE), Status.TIES.value, status)

    start, everything = jnp.maximum(floor, 0), jnp.ones(len(task.points), bool)
    first = _Search(start, start, jnp.array(np.inf), optimizer.init(start), floor < start, everything)
    return iterate(step, first, options.steps, status=status, is_heavy=True)


def _solve(request: Request, *, options: Options) -> Solution:
    mixture = request.mixture
    n, d = mixture.samples.shape
    found, counts = survey(mixture, options.counts, _PILOT_ROWS), options.counts and n <= _PILOT_ROWS
    axes = found.columns(counts)
    least = found.least(axes)
    unit, curvature = by_likelihood(found.few, axes, least, found.size, counts, 256)
    floor = jnp.maximum(jnp.log(least / unit), _NARROWEST)
    floor = jnp.concatenate([floor, jnp.full(d * (d - 1) // 2 * options.is_matrix, -jnp.inf)])
    task, has_ties = _tasks(request, axes.origin, unit, options)
    is_sound = (mixture.status(least_rows=2) == Status.OK) & (unit > 0).all()

    def attempt(_: Any, count: Array) -> tuple[Any, Array]:
        run = _descend(task(count > 0), floor, curvature, has_ties & (count == 0), jnp.where(is_sound, RUNNING, 0))
        return run.state._replace(memory=None), jnp.where(run.status == Status.TIES, RUNNING, run.status)

    run = iterate(attempt, _Search(floor, floor, curvature, None, floor > 0, jnp.ones(n, bool)), 2, is_heavy=True)
    search = run.state
    parameters = jnp.where(run.status == Status.OK, search.trial, search.best)
    root = _root(task(False), unit, parameters) * jnp.where(run.status == Status.DIVERGED, jnp.nan, 1)
    numbers = Precise(axes.origin), Precise(unit), Precise(parameters)
    return Solution(Precise(root), Report(run.status), *numbers, search.is_free, search.is_scored, run.steps > 1)


def _root(task: _Task, unit: Array, parameters: Array) -> Array:
    if not task.options.is_matrix:
        return jnp.diag(unit * jnp.exp(parameters))
    return unit[:, None] * jax.scipy.linalg.solve_triangular(task.unmixing(parameters), jnp.eye(len(unit)), lower=True)


def _newton_step(request: Request, solution: Solution, *, options: Options) -> Solution:
    """From the optimum, which gives it its derivatives. A bandwidth on its floor has none."""
    unit, parameters, is_free = solution.unit.wide(), solution.parameters.wide(), solution.is_free
    task = _tasks(request, solution.origin.wide(), unit, options)[0](solution.is_untied)

    def slope(parameters: Array, points: Array, shares: Array, own: Any) -> Array:
        moved = task._replace(points=points, shares=shares, own=own)
        return is_free * jax.grad(lambda parameters: moved.loss(parameters, solution.is_scored)[0])(parameters)

    data = task.points, task.shares, task.own
    curvature = jax.jacfwd(slope)(parameters, *lax.stop_gradient(data)) * is_free + jnp.diag(~is_free)
    change = jnp.linalg.solve(curvature, slope(parameters, *data))
    return solution._replace(root=Precise(_root(task, unit, parameters - (change - lax.stop_gradient(change)))))


descend = wide(_solve, surrogate=_newton_step, lanes=1)
