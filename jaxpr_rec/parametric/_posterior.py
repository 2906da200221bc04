"""The posterior of a few parameters of any model, by quadrature."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp

from jaxpr_rec._core.checks import require_room, whole_number
from jaxpr_rec._core.columns import remembers_columns
from jaxpr_rec._core.data import Data
from jaxpr_rec._core.density import Density
from jaxpr_rec._core.precise import Precise, on_device
from jaxpr_rec._core.pytree import is_concrete, pytree, static
from jaxpr_rec._core.report import FitReport, Status, warn_unless_converged
from jaxpr_rec._core.settings import Settings
from jaxpr_rec._core.wide import by_rows, first_fault, spoiled, wide
from jaxpr_rec._solve.driver import RUNNING, iterate
from jaxpr_rec.parametric._family import Family, as_settings, flat, make_family
from jaxpr_rec.parametric._gaussian import checked_queries
from jaxpr_rec.parametric._moments import one_lane

_NODES = {1: 256, 2: 64, 3: 36, 4: 28}  # along each axis, by the number of parameters
_NEGLIGIBLE = 20.0  # nats below the peak
_AGREEMENT = 2e-3  # between two rules: of the evidence, and of the mean and deviation in deviations
_ROWS_AT_ONCE, _NODES_AT_ONCE = 2048, 256


@pytree
class Posterior(Density):
    """Weighted nodes that stand for p(θ | samples), made by `fit_posterior`. As a density it is p(x | samples)."""

    report: FitReport
    _nodes: Precise  # (k, p)
    _log_weights: Precise  # (k,), normalised
    _mean: Precise
    _covariance: Precise
    _log_evidence: Precise
    _args: tuple[Any, ...]
    _family: Family = static()

    _shown = ("mean", "standard_deviations", "report")

    @property
    def mean(self) -> Any:
        """The estimate under squared loss, shaped like the parameters."""
        return self._family.tree(self._mean.read())

    @property
    def covariance(self) -> Any:
        """(p, p), in the order of `jax.tree.leaves(mean)`."""
        return self._covariance.read()

    @property
    def standard_deviations(self) -> Any:
        """Shaped like the parameters."""
        return self._family.tree(self.covariance.diagonal(0, -2, -1) ** 0.5)

    @property
    def log_evidence(self) -> Any:
        """log ∫ p(samples | θ) p(θ) dθ over the bounds."""
        return self._log_evidence.read()

    def expectation(self, function: Callable[[Any], Any]) -> Any:
        """The posterior mean of `function(params)`, an array. The nodes resolve only a smooth function."""
        return _expectation(one_lane(self)._nodes, self._log_weights, function=function, family=self._family).read()

    def logpdf(self, q: Any) -> Array:
        rows, shape = checked_queries(self, q, self._family.n_features)
        return _predictive((self._nodes, self._log_weights, self._args), rows, family=self._family).reshape(shape)


@remembers_columns
def fit_posterior(
    logpdf: Callable[..., Any],
    bounds: tuple[Any, Any],
    x: Any,
    *,
    log_prior: Callable[..., Any] | None = None,
    weights: Any = None,
    args: tuple[Any, ...] = (),
    nodes: int | None = None,
) -> Posterior:
    """Integrate p(θ | samples) ∝ p(θ) Π p(x | θ)^w, for up to four parameters.

    A Gauss-Legendre grid closes in on the mass, however narrow it is. If a coarser rule then disagrees, as it may for
    a thin ridge or for sharp peaks far apart, the report says that the fit did not converge: raise `nodes`.

    Args:
        logpdf, x, weights, args: As in `fit_likelihood`.
        bounds: (low, high), each a pytree like the parameters. They must be finite, and may be very wide.
        log_prior: `log_prior(params, *args)`. By default the prior is uniform within the bounds.
        nodes: Along each axis. By default 256, 64, 36 or 28, for one to four parameters.

    >>> from jax.scipy.stats import bernoulli
    >>> print(f"{pr.parametric.fit_posterior(lambda p, x: bernoulli.logpmf(x, p), (0, 1), [1, 1, 0]).mean:.4f}")
    0.6000

    Naylor and Smith (1982), Applications of a method for the efficient computation of posterior distributions.
    """
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(f"bounds must be (low, high), each shaped like the parameters, not {bounds!r}.")
    if not (log_prior is None or callable(log_prior)):
        raise ValueError(f"log_prior must be a function of the parameters, not {log_prior!r}.")
    family, low, data = make_family(logpdf, bounds[0], "bounds[0]", x, weights)
    structure, high = as_settings(bounds[1], "bounds[1]")
    if (structure, tuple(high.values[key].shape for key, _ in high.ranges)) != (family.structure, family.shapes):
        raise ValueError("bounds must be (low, high), with the same structure and shapes in both.")
    p = family.n_parameters
    if p not in _NODES:
        raise ValueError(f"bounds has {p} parameters, and quadrature can take at most 4. See fit_likelihood.")
    nodes = _NODES[p] if nodes is None else whole_number("nodes", nodes, 16)
    require_room(f"{nodes}^{p} nodes", 32 * (p + 1) * nodes**p, "Use fewer.")
    found = _fit(data, low, high, tuple(args), family=family, log_prior=log_prior, count=nodes)
    posterior = Posterior(*found, on_device(tuple(args)), family)  # type: ignore[call-arg]
    status = np.asarray(posterior.report.status) if is_concrete(posterior.report) else None
    if status == Status.BAD_LIMITS:
        raise ValueError("bounds must be (low, high), with each low below its high.")
    if status == Status.OUT_OF_BOUNDS:
        raise ValueError("No parameters that were tried give x a finite density. Move the bounds, or narrow them.")
    warn_unless_converged(posterior.report)
    return posterior


class _Rule(NamedTuple):
    axes: Array  # (p, count)
    nodes: Array  # (count^p, p)
    log_weights: Array


def _rule(box: Array, count: int) -> _Rule:
    points, weights = np.polynomial.legendre.leggauss(count)
    axes, p = box[0][:, None] + (box[1] - box[0])[:, None] * (points + 1) / 2, box.shape[1]
    nodes = jnp.stack(jnp.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, p)
    log_weights = sum(jnp.meshgrid(*[jnp.log(weights / 2)] * p, sparse=True)) + jnp.log(box[1] - box[0]).sum()
    return _Rule(axes, nodes, log_weights.ravel())


def _closer(box: Array, limits: Array, axes: Array, heights: Array) -> Array:
    """The box around the nodes that have mass. It grows where they reach its side."""
    p, count = axes.shape
    profiles = jnp.stack([jnp.moveaxis(heights, k, 0).reshape(count, -1).max(axis=1) for k in range(p)])
    sides = jnp.pad(profiles, ((0, 0), (1, 1)), mode="edge")
    before, after = sides[:, :-2], sides[:, 2:]
    # A peak between two nodes may rise above the nearer by as much as that stands above its neighbours.
    is_peak = (profiles >= jnp.maximum(before, after)) & (profiles > -np.inf)
    has_mass = jnp.where(is_peak, 2 * profiles - jnp.minimum(before, after), profiles) > heights.max() - _NEGLIGIBLE
    width = box[1] - box[0]
    edges = jnp.column_stack([box[0] - width, axes, box[1] + width])
    low, high = edges[np.arange(p), has_mass.argmax(axis=1)], edges[np.arange(p), -1 - has_mass[:, ::-1].argmax(axis=1)]
    return jnp.stack([low, high]).clip(*limits)


def _agree(one: tuple[Array, ...], other: tuple[Array, ...]) -> Array:
    """Each is a mean, a covariance and a log evidence."""
    deviations = jnp.sqrt(one[1].diagonal())
    gaps = (other[0] - one[0]) / deviations, jnp.sqrt(other[1].diagonal()) / deviations - 1, other[2] - one[2]
    return (abs(jnp.hstack(gaps)) < _AGREEMENT).all()


@wide
def _fit(data: Data, low: Settings, high: Settings, args: Any, *, family: Family, log_prior: Any, count: int) -> Any:
    limits = jnp.stack([flat(low), flat(high)])

    def heights_at(nodes: Array) -> Array:
        def height(vector: Array) -> Array:
            value = family.summed(lambda f: f(vector), data, args, _ROWS_AT_ONCE)
            if log_prior is None:
                return value - jnp.log(limits[1] - limits[0]).sum()
            return value + jnp.sum(log_prior(family.tree(vector), *args))

        heights = lax.map(jax.checkpoint(height), nodes, batch_size=_NODES_AT_ONCE)
        return jnp.where(jnp.isnan(heights), -np.inf, heights)

    def summary(box: Array, rule: _Rule, heights: Array) -> tuple[Array, ...]:
        log_masses = heights + rule.log_weights
        log_evidence = logsumexp(log_masses)
        masses, offsets = jax.nn.softmax(log_masses), rule.nodes - box[0]
        mean = masses @ offsets
        covariance = ((offsets - mean).T * masses) @ (offsets - mean)
        return rule.nodes, log_masses - log_evidence, box[0] + mean, covariance, log_evidence

    def zoom(state: tuple[Array, Any], _: Array) -> tuple[tuple[Array, Any], Array]:
        box, rule = state[0], _rule(state[0], coarse)
        heights = lax.stop_gradient(heights_at(rule.nodes))
        new = lax.stop_gradient(_closer(box, limits, rule.axes, heights.reshape((coarse,) * box.shape[1])))
        # Nodes crowd towards a box's sides, so a side closes in on an edge of the support until it hardly moves.
        is_settled = (abs(new - box) < 0.1 * (box[1] - box[0])).all()
        status = jnp.where(jnp.isfinite(heights.max()), jnp.where(is_settled, Status.OK, RUNNING), Status.OUT_OF_BOUNDS)
        return (new, summary(box, rule, heights)[2:]), status

    def integrate(state: tuple[Any, Any], step: Array) -> tuple[tuple[Any, Any], Array]:
        """The last rule that closed in is check enough. An edge of the support needs more closing in."""
        box = jnp.where(state[0][0] == limits, limits, lax.stop_gradient(state[0][0]))
        rule = _rule(box, count)
        found = summary(box, rule, heights_at(rule.nodes))
        closed = lax.cond(_agree(found[2:], state[0][1]), lambda: state[0], lambda: zoom((box, None), step)[0])
        onward = jnp.where(jnp.isneginf(found[1]).any(), RUNNING, Status.NOT_CONVERGED)
        status = jnp.where(_agree(found[2:], closed[1]), Status.OK, onward)
        return ((closed[0].clip(*box), closed[1]), found), status

    coarse, p = count * 7 // 8, limits.shape[1]
    moments = jnp.zeros(p), jnp.zeros((p, p)), jnp.zeros(())
    run = iterate(zoom, (lax.stop_gradient(limits), moments), 40, is_heavy=True)
    last = iterate(integrate, (run.state, (jnp.zeros((count**p, p)), jnp.zeros(count**p), *moments)), 8, is_heavy=True)
    report, found = FitReport(first_fault(run.status, last.status), run.steps), last.state[1]
    fault = jnp.where(run.status == Status.OUT_OF_BOUNDS, run.status, Status.OK)
    return spoiled((report, *map(Precise, found)), jnp.where((limits[0] < limits[1]).all(), fault, Status.BAD_LIMITS))


@wide
def _expectation(nodes: Precise, log_weights: Precise, *, function: Callable[[Any], Any], family: Family) -> Precise:
    masses = jnp.exp(log_weights.wide())
    possible = jnp.where(masses[:, None] == 0, nodes.wide()[masses.argmax()], nodes.wide())
    return Precise(jnp.tensordot(masses, jax.vmap(lambda v: jnp.asarray(function(family.tree(v)), float))(possible), 1))


@by_rows
def _predictive(model: tuple[Precise, Precise, Any], q: Precise, *, family: Family) -> Array:
    log_weights = model[1].wide()
    nodes = jnp.where(log_weights[:, None] == -np.inf, model[0].wide()[log_weights.argmax()], model[0].wide())

    def at(row: Array) -> Array:
        return logsumexp(log_weights + jax.vmap(lambda v: family.log_densities(v, row[None], model[2])[0])(nodes))

    return lax.map(jax.checkpoint(at), q.wide(), batch_size=max(1, _ROWS_AT_ONCE * _NODES_AT_ONCE // len(nodes)))
