"""Stochastic approximation: the Robbins-Monro iteration, and the running means that are its linear case."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.checks import Check, finite, require
from jaxpr_rec._core.columns import keeps_columns, remembers_columns
from jaxpr_rec._core.data import Data, make_data
from jaxpr_rec._core.precise import Precise, as_precise, on_device
from jaxpr_rec._core.pytree import pytree, static
from jaxpr_rec._core.report import Report, Status, warn_unless_converged
from jaxpr_rec._core.settings import FRACTION, POSITIVE, Settings, make_settings
from jaxpr_rec._core.sizes import with_absent_rows
from jaxpr_rec._core.wide import first_fault, wide
from jaxpr_rec._solve.driver import verdict


def gain_settings(rate: Any, decay: Any) -> dict[str, tuple[Any, ...]]:
    """Keywords for `make_settings`."""
    return {"rate": (rate, POSITIVE), "decay": (decay, FRACTION)}


@pytree
class Clock:
    """Where a stream of weighted rows has got to. Its methods are for use inside `in_float64`."""

    rows: Precise  # of positive weight
    weight: Precise  # their total
    reach: Precise  # the share of a running mean that the rows have, and that its start at 0 has lost
    concentration: Precise  # the sum of their squared shares of the mean: 1 over Kish's effective size

    @classmethod
    def start(cls) -> "Clock":
        """It has the types of a clock that has run, so that one compiled update serves both."""
        return cls(*(Precise(jnp.zeros(())) for _ in range(4)))

    def gains(self, weights: Array, settings: Settings) -> Array:
        """a_n = rate / n^decay, times each row's weight over the mean weight so far."""
        totals, rows = self.weight.wide() + jnp.cumsum(weights), self.rows.wide() + jnp.cumsum(weights > 0)
        speed = settings.get("rate", 1) * rows.clip(1) ** (1 - settings.get("decay", 1))
        return speed * _ratio(weights, totals)

    def advanced(self, weights: Array, settings: Settings | None = None) -> tuple["Clock", Array, Array]:
        """The clock after these rows, and the shares of the new mean that the old mean and each of them have.

        m ← m + a_n (x_n - m) is linear, so a batch needs no loop. With no settings the mean is the plain one.
        """
        weight = self.weight.wide() + weights.sum()
        if settings is None or (settings["rate"] is None and settings["decay"] is None):
            kept, shares, reach = _ratio(self.weight.wide(), weight), _ratio(weights, weight), jnp.ones(())
        else:
            gains = self.gains(weights, settings).clip(max=1)
            survival = jnp.append(lax.cumprod(1 - gains, reverse=True), 1)
            kept, shares = self.reach.wide() * survival[0], gains * survival[1:]
            reach = kept + shares.sum()
            kept, shares = _ratio(kept, reach), _ratio(shares, reach)
        concentration = kept**2 * self.concentration.wide() + shares @ shares
        return (
            Clock(*map(Precise, (self.rows.wide() + (weights > 0).sum(), weight, reach, concentration))),
            kept,
            shares,
        )


def _ratio(part: Array, whole: Array) -> Array:
    unit = lax.stop_gradient(jnp.where(whole > 0, whole, 1))  # the derivative squares the divisor
    return part / unit / jnp.where(whole > 0, whole / unit, 1)


def batch(x: Any, weights: Any, d: int, report: Report) -> Data:
    """More rows for a model of d features, checked. One row may come without its first axis."""
    if np.ndim(report.status):
        raise ValueError("This model holds the lanes of a vmap. Call its methods under jax.vmap too.")
    x = as_precise(x, "x")
    if x.shape == (() if d == 1 else (d,)):
        x, weights = x.reshape(1, d), None if weights is None else as_precise(weights, "weights").reshape(-1)
    data = make_data(x, weights)
    if data.x.shape[1] != d:
        raise ValueError(f"x must have {d} feature(s), like the rows before it, but has shape {x.shape}.")
    x, weights = with_absent_rows(data.x, data.weights)
    return dataclasses.replace(data, x=x, weights=weights)


@pytree
class Root:
    """The state of a Robbins-Monro iteration, made by `robbins_monro`."""

    report: Report
    _last: Any  # a pytree of `Precise`
    _mean: Any  # the same, or None without averaging
    _clock: Clock
    _settings: Settings
    _args: Any
    _function: Callable[..., Any] = static()
    _row_shape: tuple[int, ...] = static()

    _shown = ("value", "steps", "report")

    @property
    def value(self) -> Any:
        """The estimate of the root, shaped like `start`."""
        return _over(Precise.read, self._last if self._mean is None else self._mean)

    @property
    def steps(self) -> Any:
        return self._clock.rows.read()

    @keeps_columns
    def update(self, x: Any, weights: Any = None) -> "Root":
        """Take a step for each further row, as if it had followed the others in one call."""
        data = batch(x, weights, (*self._row_shape, 1)[0], self.report)
        found = _advance(self, data, self._settings, is_new=False)
        warn_unless_converged(found.report)
        return found


@remembers_columns
def robbins_monro(
    function: Callable[..., Any],
    start: Any,
    x: Any,
    *,
    weights: Any = None,
    rate: Any = 1.0,
    decay: Any = None,
    average: bool = False,
    args: tuple[Any, ...] = (),
) -> Root:
    """Seek the root of E g(θ, x) by θ ← θ - a_n g(θ, x_n), with a_n = rate / n^decay, one row at a time.

    It converges if g rises through the root, as the gradient of a loss does, and decay is above 1/2. The report
    says if the iterates left the finite numbers. It cannot say how near the root they are.

    Args:
        function: g(θ, row, *args), shaped like θ. It runs in float64, and must close over no traced value.
        start: The first θ: a number, an array, or a dict or tuple of them.
        x: The observations, (n, d), or (n,) for scalars.
        weights: Multiply each gain by the row's weight over the mean weight so far. A row of zero weight is skipped.
        rate: In units of θ over units of g. With decay 1, it must exceed 1/2 over the slope of E g at the root
            for the error to fall as 1/√n.
        decay: From 0, a constant gain that follows drift, to 1. By default 1, or 2/3 with `average`.
        average: Estimate θ by the mean of the iterates, weighted by their step numbers so that the start is soon
            forgotten. That is nearly as good as the best `rate`, without knowing it.
        args: More arguments for `function`. They may be traced.

    >>> print(pr.density.robbins_monro(lambda mean, x: mean - x, 0.0, [1.0, 2.0, 6.0]).value)
    3.0

    Robbins and Monro (1951), A stochastic approximation method. Polyak and Juditsky (1992), Acceleration of
    stochastic approximation by averaging.
    """
    x = as_precise(x, "x")
    start = jax.tree.map(lambda leaf: as_precise(leaf, "start"), start, is_leaf=lambda n: isinstance(n, list | Precise))
    for leaf in jax.tree.leaves(start, is_leaf=_is_precise):
        require([Check(Status.BAD_SETTING, "start must be finite, but entry {row} is not.", finite, (leaf,))])
    settings = on_device(make_settings(**gain_settings(rate, (2 / 3 if average else 1.0) if decay is None else decay)))
    mean = start if average else None
    root = Root(Report(np.int32(Status.OK)), start, mean, None, settings, on_device(args), function, x.shape[1:])  # type: ignore[arg-type]
    found = _advance(root, make_data(x, weights), settings, is_new=True)
    warn_unless_converged(found.report)
    return found


def _is_precise(node: Any) -> bool:
    return isinstance(node, Precise)


def _over(function: Callable[..., Any], tree: Any) -> Any:
    return jax.tree.map(function, tree, is_leaf=_is_precise)


@wide
def _advance(root: Root, data: Data, settings: Settings, *, is_new: bool) -> Root:
    clock, weights = Clock.start() if is_new else root._clock, data.row_weights()
    # An absent row may hold NaN, which would reach the derivative through its zero gain.
    rows = jnp.where(weights[:, None] > 0, data.x.wide(), lax.stop_gradient(data.x[data.heaviest()].wide()))
    pulls = (weights > 0) * 2 / (clock.rows.wide() + jnp.cumsum(weights > 0) + 1)

    def step(state: tuple[Any, Any], given: tuple[Array, Array, Array]) -> tuple[Any, None]:
        (last, mean), (row, gain, pull) = state, given
        found = root._function(last, row.reshape(root._row_shape), *root._args)
        if jax.tree.map(jnp.shape, found) != jax.tree.map(jnp.shape, last):
            raise ValueError(f"function must return the shape of start, but returns {jax.tree.map(jnp.shape, found)}.")
        last = jax.tree.map(lambda theta, g: theta - gain * g, last, found)
        return (last, None if mean is None else jax.tree.map(lambda m, t: m + pull * (t - m), mean, last)), None

    state = lax.scan(
        step, _over(Precise.wide, (root._last, root._mean)), (rows, clock.gains(weights, settings), pulls)
    )[0]
    status = first_fault(root.report.status, verdict(True, state))
    last, mean = jax.tree.map(Precise, state)
    return dataclasses.replace(root, report=Report(status), _last=last, _mean=mean, _clock=clock.advanced(weights)[0])
