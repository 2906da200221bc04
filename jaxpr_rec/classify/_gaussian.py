"""The Bayes rule for Gaussian classes: linear when they share a covariance, and quadratic when they do not."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.columns import remembers_columns
from jaxpr_rec._core.data import Data
from jaxpr_rec._core.labels import Labels, labelled
from jaxpr_rec._core.precise import Precise
from jaxpr_rec._core.pytree import is_concrete, pytree
from jaxpr_rec._core.report import Status
from jaxpr_rec._core.settings import FRACTION, Settings, make_settings
from jaxpr_rec._core.wide import by_rows, spoiled, wide
from jaxpr_rec._solve.linalg import Whitening, reciprocal, safe_sqrt
from jaxpr_rec._solve.scatter import Scatter, scatter
from jaxpr_rec._solve.shrinkage import shrinkage_amount
from jaxpr_rec.classify._class_gaussians import Gaussians, left_out_log_likelihoods
from jaxpr_rec.classify._decision import BayesRule, Decision, decision_settings
from jaxpr_rec.classify._fisher import Fisher, discriminant
from jaxpr_rec.classify._linear import Linear
from jaxpr_rec.parametric._moments import Moments, as_scatter, one_lane, require_alike, require_fitted


class Boundary(NamedTuple):
    """g(x) = xᵀ quadratic x + linear · x + constant, which is positive on the side of the second class."""

    quadratic: Any
    linear: Any
    constant: Any


@pytree
class GaussianRule(BayesRule):
    """What `SharedGaussian` and `Quadratic` have in common."""

    _gaussians: Gaussians = dataclasses.field(kw_only=True)

    @property
    def means(self) -> Any:
        """(c, d)."""
        return _in_units(self._gaussians)[0].read()

    @property
    def covariances(self) -> Any:
        """(c, d, d), as the rule uses them: unbiased, and then shrunk."""
        return _in_units(self._gaussians)[1].read()

    @property
    def shrinkage(self) -> Any:
        """The amount that was used."""
        return self._gaussians.shrinkage.read()

    def mahalanobis(self, x: Any) -> Array:
        """The distance √((x - μ_i)ᵀ Σ_i⁻¹ (x - μ_i)) from each class, (m, c). It is infinite for one of no weight."""
        rows, shape = self._rows(x)
        return _mahalanobis(self._gaussians, rows).reshape(*shape, len(self._labels))

    def boundary(self, pair: tuple[int, int] | None = None) -> Boundary:
        """The second class's score less the first's, as a polynomial in x. Priors and a loss are in its constant.

        With more than two classes, `pair` gives the places of two in `classes`.
        """
        places = np.array(one_lane(self)._pair_with_boundary(pair), np.int32)
        return Boundary(*(part.read() for part in _boundary(self._gaussians, self._decision, places)))

    def _left_out_scores(self, data: Data) -> Array:
        return _left_out_scores(self._gaussians, self._decision, data)


@pytree
class SharedGaussian(GaussianRule, Fisher):
    """Made by `fit_lda`. With a loss matrix and more than two classes, `coef` gives the posterior and not the rule."""

    @property
    def covariance(self) -> Any:
        """The one that all classes share, (d, d)."""
        return self.covariances[..., 0, :, :]

    def _log_joint(self, x: Precise) -> Any:
        scores = Linear._scores(self, x)
        return scores if self._decision.loss is None else self._decision.without_stakes(scores)

    def _scores(self, x: Precise) -> Array:
        is_linear = self._decision.loss is None or len(self._weights) == 2
        return Linear._scores(self, x) if is_linear else super()._scores(x)

    def _boundary(self, pair: tuple[int, int] | None) -> Any:
        self._pair_with_boundary(pair)
        return super()._boundary(pair)


@pytree
class Quadratic(GaussianRule):
    """Made by `fit_qda`."""

    @property
    def n_features(self) -> int:
        return self._gaussians.whitenings.shape[-1]

    def _log_joint(self, x: Precise) -> Array:
        return _log_joint((self._gaussians, self._decision), x)


@remembers_columns
def fit_lda(
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    n_classes: int | None = None,
    priors: Any = None,
    loss: Any = None,
    shrinkage: Any = 0.0,
) -> SharedGaussian:
    """Gaussian classes with one covariance Σ = S_w/(N - c): g_i(x) = μ_iᵀ Σ⁻¹ (x - μ_i/2) + log P_i.

    Args:
        x, y, weights, n_classes, shrinkage: As in `fit_fisher`.
        priors: One for each class, in the order of `classes` or by label. By default their shares of the weight.
        loss: (c, c), where loss[i, j] is the cost of deciding class i when j is true. `predict` then takes the least
            risk, and `predict_proba` is still the posterior.

    >>> x, y = [1, 2, 3, 5, 6, 7], ["well"] * 3 + ["ill"] * 3
    >>> print(pr.classify.fit_lda(x, y).predict(3.5), pr.classify.fit_lda(x, y, loss=[[0, 1], [20, 0]]).predict(3.5))
    well ill

    Duda and Hart (1973), Pattern classification and scene analysis, chapter 2.
    """
    data, labels = labelled(x, y, weights, n_classes)
    return _fitted(scatter(data), data, labels, priors, loss, shrinkage, None)


@remembers_columns
def fit_qda(
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    n_classes: int | None = None,
    priors: Any = None,
    loss: Any = None,
    shrinkage: Any = 0.0,
    pooling: Any = 0.0,
) -> Quadratic:
    """Gaussian classes with Σ_i = S_i/(N_i - 1): g_i(x) = -½ (x - μ_i)ᵀ Σ_i⁻¹ (x - μ_i) - ½ log det Σ_i + log P_i.

    A class that does not vary in k directions gets k samples' worth of the pooled variances, which `report` counts.

    Args:
        x, y, weights, n_classes, priors, loss: As in `fit_lda`.
        shrinkage: From 0 to 1, of each Σ_i towards its diagonal, where 1 is naive Bayes. One number, one for each
            class, or "auto" for Ledoit and Wolf's estimates.
        pooling: From 0 to 1, of each Σ_i towards the shared covariance, before it is shrunk. 1 is `fit_lda`.

    >>> print(pr.classify.fit_qda([-1, 0, 1, -9, 0, 9], [0, 0, 0, 1, 1, 1]).predict([-5, 0, 5]))
    [1 0 1]

    Friedman (1989), Regularized discriminant analysis.
    """
    data, labels = labelled(x, y, weights, n_classes)
    return _fitted(scatter(data, "classes"), data, labels, priors, loss, shrinkage, 0.0 if pooling is None else pooling)


def lda_from_moments(
    moments: Sequence[Moments] | Mapping[Any, Moments], *, priors: Any = None, loss: Any = None, shrinkage: Any = 0.0
) -> SharedGaussian:
    """`fit_lda` from the `parametric.moments` of each class: a list for classes 0 to c - 1, or a dict by label.

    >>> streams = {"low": pr.parametric.moments([1, 2]).update(3), "high": pr.parametric.moments([7, 9])}
    >>> print(pr.classify.lda_from_moments(streams).predict([4, 6]))
    ['low' 'high']
    """
    return _fitted(*_of_classes(moments), priors, loss, shrinkage, None)


def qda_from_moments(
    moments: Sequence[Moments] | Mapping[Any, Moments],
    *,
    priors: Any = None,
    loss: Any = None,
    shrinkage: Any = 0.0,
    pooling: Any = 0.0,
) -> Quadratic:
    """`fit_qda` from the moments of each class, as in `lda_from_moments`. Diagonal moments give naive Bayes."""
    return _fitted(*_of_classes(moments), priors, loss, shrinkage, 0.0 if pooling is None else pooling)


def _of_classes(moments: Any) -> tuple[Scatter, None, Labels]:
    if not isinstance(moments, Sequence | Mapping) or len(moments) < 2:
        raise ValueError("moments must be a list or a dict, with the moments of each of at least two classes.")
    labels = Labels.of(np.array(sorted(moments))) if isinstance(moments, Mapping) else Labels.numbered(len(moments))
    parts = [moments[label] for label in (sorted(moments) if isinstance(moments, Mapping) else labels.values)]
    require_alike(parts, "moments")
    return as_scatter(*parts), None, labels


def _fitted(
    moments: Scatter, data: Data | None, labels: Labels, priors: Any, loss: Any, shrinkage: Any, pooling: Any
) -> Any:
    shrinkage = 0.0 if shrinkage is None else shrinkage_amount(shrinkage, data, moments)
    settings = make_settings(
        shrinkage=(shrinkage, FRACTION, *([] if pooling is None else [(), (len(labels),)])),
        pooling=(pooling, FRACTION),
        **decision_settings(priors, loss, labels),
    )
    model = _fit(moments, settings)
    if data is None and is_concrete(model):
        require_fitted(model.report, "moments")
    return model._with_labels(labels)


@wide
def _fit(moments: Scatter, settings: Settings) -> GaussianRule:
    weights, (c, d) = moments.weights.wide(), moments.means.shape
    gaussians, decision = (
        Gaussians.of(moments, settings["shrinkage"], settings["pooling"]),
        Decision.of(settings, weights),
    )
    model: GaussianRule = Quadratic(gaussians.report, _gaussians=gaussians, _decision=decision)
    if settings["pooling"] is None:
        white = Whitening(gaussians.whitenings.wide()[0], jnp.ones(d, bool))
        fields = discriminant(moments, white, min(d, c - 1), decision.log_priors + decision.log_stakes())
        model = SharedGaussian(gaussians.report, *fields, _gaussians=gaussians, _decision=decision)
    return spoiled(model, jnp.where((weights > 0).sum() >= 2, Status.OK, Status.BAD_LABELS))


@by_rows
def _log_joint(model: tuple[Gaussians, Decision], x: Precise) -> Array:
    return model[1].joint(model[0].log_likelihoods(model[0].moments.frame.of(x)))


@by_rows
def _mahalanobis(model: Gaussians, x: Precise) -> Array:
    distances = safe_sqrt(model.squared_distances(model.moments.frame.of(x)))
    return jnp.where(model.moments.weights.wide() == 0, np.inf, distances)


@wide
def _left_out_scores(model: Gaussians, decision: Decision, data: Data) -> Array:
    return decision.left_out_scores(left_out_log_likelihoods(model, data), data)


@wide
def _in_units(model: Gaussians) -> tuple[Precise, Precise]:
    """The model may have leading axes."""
    frame, means = model.moments.frame, model.moments.means.wide()
    units = reciprocal(frame.scale.wide())[..., None, :]
    covariances = model.covariances.wide() * units[..., None] * units[..., None, :]
    covariances = jnp.broadcast_to(covariances, (*means.shape, means.shape[-1]))
    return Precise(frame.origin.wide()[..., None, :] + means * units), Precise(covariances)


@wide
def _boundary(model: Gaussians, decision: Decision, places: Array) -> list[Precise]:
    frame, own = model.moments.frame, places % len(model.whitenings)
    origin, scale, whitenings = frame.origin.wide(), frame.scale.wide(), model.whitenings.wide()[own]
    means = jnp.einsum("kd,kde->ke", model.moments.means.wide()[places], whitenings)
    heights = (decision.log_priors + decision.log_stakes())[places] + model.log_volumes.wide()[own]
    whitenings = whitenings * scale[:, None]
    terms = (
        -whitenings @ whitenings.mT / 2,
        jnp.einsum("kde,ke->kd", whitenings, means),
        heights - (means**2).sum(1) / 2,
    )
    quadratic, linear, constant = (second - first for first, second in terms)  # in x - origin
    bent = quadratic @ origin
    return [*map(Precise, (quadratic, linear - 2 * bent, constant + (bent - linear) @ origin))]
