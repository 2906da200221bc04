"""The Bayes rule with an estimated density for each class."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.columns import remembers_columns
from jaxpr_rec._core.data import Data
from jaxpr_rec._core.density import Density
from jaxpr_rec._core.labels import labelled
from jaxpr_rec._core.opaque import is_eager
from jaxpr_rec._core.precise import Precise, on_device
from jaxpr_rec._core.pytree import is_concrete, pytree, static
from jaxpr_rec._core.report import FitReport, Status
from jaxpr_rec._core.settings import Settings, make_settings
from jaxpr_rec._core.wide import first_fault, wide
from jaxpr_rec._solve.linalg import safe_sqrt
from jaxpr_rec._solve.scatter import scatter_inside
from jaxpr_rec.classify._decision import BayesRule, Decision, decision_settings
from jaxpr_rec.classify._model import with_module
from jaxpr_rec.density import fit_parzen, select_bandwidth

_LEAST_PADDED = 64  # rows, so that all small classes share one compiled program


@pytree
class Bayes(BayesRule):
    """Made by `fit_bayes`. Without a loss matrix the scores are the logs of the posterior probabilities."""

    _densities: tuple[Density, ...]
    _places: tuple[Any, ...]  # for each class, the training row of each of its samples, or n for padding
    _n_features: int = static()

    @property
    def densities(self) -> tuple[Density, ...]:
        """p(x|i), in the order of `classes`. That of a class with no weight means nothing."""
        return self._densities

    @property
    def n_features(self) -> int:
        return self._n_features

    def _log_joint(self, x: Precise) -> Any:
        xp, *columns = with_module(*_each(lambda density: density.logpdf(_plain(x)), self._densities, x))
        return _less_evidence(self._decision.joint(_less_top(xp.stack(columns, axis=-1), self._decision)))

    def _left_out_scores(self, data: Data) -> Array | None:
        return _left_out(self, data) if all(hasattr(density, "loo_logpdf") for density in self._densities) else None


@remembers_columns
def fit_bayes(
    x: Any,
    y: Any,
    *,
    density: Callable[..., Density] | None = None,
    weights: Any = None,
    n_classes: int | None = None,
    priors: Any = None,
    loss: Any = None,
) -> Bayes:
    """Estimate p(x|i) from the rows of each class, and decide by P(i|x) ∝ P_i p(x|i).

    Where every class has density 0, the priors decide.

    Args:
        x: Samples, (n, d), or (n,) for one feature.
        y: A label for each row.
        density: Any `fit(x, *, weights)` that returns a density, such as `parametric.fit_gaussian` or
            `functools.partial(density.fit_parzen, bandwidth=0.5)`. By default each class gets a Parzen estimate with
            its own "auto" bandwidths. If a class is constant in some column, no rule can set those. All classes then
            share Scott's bandwidths for the pooled deviations, and `report.floored` counts such columns.
        weights: One for each row. A row of zero weight is absent, even if it holds NaN.
        n_classes: Says that the labels are 0 to n_classes - 1. Traced labels need it.
        priors: One for each class. By default their shares of the weight.
        loss: (c, c), of deciding the row's class when the column's is true. By default 1 for each error.

    >>> from functools import partial
    >>> parzen = partial(pr.density.fit_parzen, bandwidth=0.5)
    >>> print(pr.classify.fit_bayes([0, 1, 5, 9, 10], [0, 0, 1, 0, 0], density=parzen).predict([2, 4, 8]))
    [0 1 0]

    Duda and Hart (1973), Pattern Classification and Scene Analysis, chapters 2 and 4.
    """
    if density is not None and not callable(density):
        raise ValueError(f"density must be a function like density.fit_parzen, not {density!r}.")
    data, labels = labelled(x, y, weights, n_classes)
    report, decision = _decide(data, make_settings(**decision_settings(priors, loss, labels)))
    if density is None:
        shared, dropped, floored = _shared_bandwidth(data)
        density = partial(_parzen, shared=shared, is_shared=with_module(dropped)[1] + with_module(floored)[1] > 0)
        report = dataclasses.replace(report, dropped=dropped, floored=floored)
    # The library's own estimators ignore padding. A user's may not expect weights that were not given.
    is_ours = getattr(getattr(density, "func", density), "__module__", "").startswith("jaxpr_rec.")
    places = _places(data, may_pad=is_ours)
    densities = tuple(_each(partial(_estimate, density), _samples(data, places), ()))
    statuses = [getattr(getattr(found, "report", None), "status", 0) for found in densities]
    report = dataclasses.replace(report, status=_first_fault(report.status, decision.log_priors, statuses))
    return Bayes(report, densities, places, data.x.shape[1], _decision=decision)._with_labels(labels)


@wide
def _decide(data: Data, settings: Settings) -> tuple[FitReport, Decision]:
    return FitReport(Status.OK), Decision.of(settings, data.class_weights())


@jax.jit
def _first_fault(status: Array, log_priors: Array, statuses: list[Any]) -> Array:
    return first_fault(status, *jnp.where(log_priors > -np.inf, jnp.array(statuses), 0))


@wide
def _shared_bandwidth(data: Data) -> tuple[Precise, Array, Array]:
    """With how many columns are constant in all the rows, and how many others in some class."""
    moments, is_live = scatter_inside(data, "diagonal"), data.row_weights() > 0
    scale, within, d = moments.frame.scale.wide(), moments.within.wide(), data.x.shape[1]
    z, classes = lax.stop_gradient(moments.frame.of_data(data)), jnp.where(is_live, data.index, data.n_classes)
    low, high = (extreme(z, classes, data.n_classes) for extreme in (jax.ops.segment_min, jax.ops.segment_max))
    deviations = jnp.where(within > 0, safe_sqrt(within), 1) / jnp.where(scale > 0, scale, np.inf)
    # A constant column adds the same to every class's log density, whatever its bandwidth.
    deviations = jnp.where(scale > 0, deviations, jnp.where(scale.any(), deviations.max(), 1))
    size = is_live.sum() / (moments.shares() > 0).sum()
    return Precise(deviations * size ** (-1 / (d + 4))), (scale == 0).sum(), ((low == high) & (scale > 0)).any(0).sum()


def _parzen(x: Any, *, weights: Any, shared: Precise, is_shared: Any) -> Density:
    if is_concrete(is_shared):
        return fit_parzen(x, shared if is_shared else "auto", weights=weights)
    own = lax.cond(is_shared, shared.read, lambda: select_bandwidth(x, weights=weights).reshape(-1))
    return fit_parzen(x, own, weights=weights)


def _estimate(density: Callable[..., Density], sample: tuple[Precise, Any]) -> Density:
    x, weights = _plain(sample[0]), sample[1]
    wants_none = weights is None and "weights" not in inspect.signature(density).parameters
    return density(x) if wants_none else density(x, weights=weights)


def _places(data: Data, may_pad: bool) -> tuple[Any, ...]:
    n, c = len(data.x), data.n_classes
    if not is_concrete(data.index):
        return tuple(jnp.where(data.index == k, jnp.arange(n), n) for k in range(c))
    is_known = data.weights is not None and is_concrete(data.weights)
    is_live = np.asarray(data.weights.read()) > 0 if is_known else True  # type: ignore[union-attr]
    members = [np.flatnonzero((np.asarray(data.index) == k) & is_live).astype(np.int32) for k in range(c)]
    most = max(map(len, members))

    def padded(rows: np.ndarray) -> np.ndarray:
        """Each new size is a compilation, so classes within a factor of 4 share one."""
        size = most
        while size // 4 >= max(len(rows), _LEAST_PADDED):
            size //= 4
        return np.pad(rows, (0, size - len(rows)), constant_values=n) if may_pad or not len(rows) else rows

    return tuple(map(padded, members))


def _samples(data: Data, places: Sequence[Any]) -> list[tuple[Precise, Any]]:
    """Each class's rows and weights. One that has no weight borrows the others', so that its fit succeeds."""
    n = len(data.x)
    if data.weights is None and is_concrete(places) and all((rows < n).all() for rows in places):
        return [(data.x[rows], None) for rows in places]
    xp, weights, *places = with_module(np.ones(n, np.float32) if data.weights is None else data.weights.read(), *places)
    x = data.x if xp is np else on_device(data.x)
    live = np.flatnonzero(weights > 0) if xp is np else jnp.flatnonzero(weights > 0, size=n)
    samples = []
    for rows in places:
        is_own = rows < n
        own = xp.where(is_own, rows, rows.min() % n)
        is_empty, borrowed = ~(is_own & (weights[own] > 0)).any(), live[np.arange(len(rows)) % len(live)]
        rows = xp.where(is_empty, borrowed, own)
        samples.append((x[rows], weights[rows] * (is_own | is_empty)))
    return samples


def _plain(x: Precise) -> Any:
    """An ordinary array, which any estimator can read, unless that would lose digits."""
    return x.read() if x.rest is None and (x.bits is None or is_concrete(x)) else x


def _each(function: Callable[[Any], Any], items: Sequence[Any], others: Any) -> list[Any]:
    """While tracing, items that are alike go through one loop, so that `function` is compiled once."""
    if is_eager((items, others)) or len({_signature(item) for item in items}) > 1:
        return [function(item) for item in items]
    found = lax.map(function, jax.tree.map(lambda *leaves: jnp.stack(leaves), *items))
    return [jax.tree.map(lambda leaves: leaves[k], found) for k in range(len(items))]  # noqa: B023


def _signature(item: Any) -> Any:
    leaves, structure = jax.tree.flatten(item)
    is_numeric = all(hasattr(leaf, "dtype") for leaf in leaves)
    return (structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)) if is_numeric else id(item)


def _less_top(log_densities: Any, decision: Decision) -> Any:
    """Far from all samples the logs are so large that float32 would lose the priors in adding them."""
    xp, log_densities, log_priors = with_module(log_densities, decision.log_priors)
    top = xp.where(log_priors > -np.inf, log_densities, -np.inf).max(axis=-1, keepdims=True)
    return log_densities - xp.where(top > -np.inf, top, 0)


def _less_evidence(joint: Any) -> Any:
    xp, joint = with_module(joint)
    return joint - xp.log(xp.exp(joint).sum(axis=-1, keepdims=True))


@jax.jit
def _left_out(model: Bayes, data: Data) -> Array:
    """Compiled whole, so that absent rows and a class of one row give NaN, which is masked, and raise nothing."""

    def column(given: tuple[Any, Array]) -> Array:
        density, places = given
        values = density.logpdf(_plain(data.x))
        return values.at[places].set(density.loo_logpdf(), mode="drop") if len(places) > 1 else values

    columns = _each(column, list(zip(model._densities, model._places)), data)
    return _left_out_scores(model._decision, jnp.stack(columns, axis=-1), data)


_left_out_scores = wide(Decision.left_out_scores)
