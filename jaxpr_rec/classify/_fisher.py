"""Fisher's linear discriminant, and its form for many classes."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxpr_rec._core.checks import one_of, whole_number
from jaxpr_rec._core.columns import remembers_columns
from jaxpr_rec._core.labels import labelled
from jaxpr_rec._core.precise import Precise
from jaxpr_rec._core.pytree import pytree
from jaxpr_rec._core.report import FitReport, Status
from jaxpr_rec._core.settings import FRACTION, POSITIVE, Settings, make_settings
from jaxpr_rec._core.wide import by_rows, wide
from jaxpr_rec._solve.linalg import Whitening, eigh, whitening, whitening_within
from jaxpr_rec._solve.scatter import Frame, Scatter, scatter
from jaxpr_rec._solve.shrinkage import shrinkage_amount, shrunk
from jaxpr_rec.classify._decision import Decision
from jaxpr_rec.classify._linear import Linear, machine, require_two_classes


@pytree
class Fisher(Linear):
    """The directions that separate the classes best, and the classifier that works along them."""

    shares: Array  # (k,): each direction's part of the separation of the classes, the largest first
    _directions: Precise  # (d, k), on z

    @property
    def directions(self) -> Any:
        """As the columns of (d, k), in the units of x. Along each, the pooled variance within classes is 1."""
        return self._frame.scale.read()[..., None] * self._directions.read()

    def transform(self, x: Any) -> Array:
        """The coordinates (x - mean) · directions, (m, k). The first class's mean has none that is negative."""
        rows, shape = self._rows(x)
        return _transform((self._frame, self._directions), rows).reshape(*shape, self._directions.shape[1])


@remembers_columns
def fit_fisher(
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    n_classes: int | None = None,
    threshold: str = "prior",
    priors: Any = None,
    shrinkage: Any = 0.0,
    n_directions: int | None = None,
) -> Fisher:
    """Maximise J_F. For two classes w = S_w⁻¹(m1 - m2), and for c classes S_B w = λ S_w w has up to c - 1 solutions.

    Args:
        x: Samples, (n, d), or (n,) for one feature.
        y: A label for each row.
        weights: One for each row. A row of zero weight is absent, even if it holds NaN.
        n_classes: Says that the labels are 0 to n_classes - 1. Traced labels need it.
        threshold: Where to cut. "midpoint" is halfway between the projected means, and "mean" is their mean weighted
            by the sizes of the two classes. "prior" moves the midpoint by the log of the priors' ratio, which is the
            Bayes rule for Gaussian classes with one covariance.
        priors: For "prior", one for each class. By default their shares of the weight.
        shrinkage: From 0 to 1, of S_w towards its diagonal, or "auto" for Ledoit and Wolf's estimate.
        n_directions: Keep and classify along this many, and by default all min(d, c - 1).

    >>> print(pr.classify.fit_fisher([2, 2, 5, 5], [0, 0, 1, 1]).predict([3.4, 3.6]))
    [0 1]

    Fisher (1936), The use of multiple measurements in taxonomic problems.
    """
    one_of("threshold", threshold, ("midpoint", "mean", "prior"))
    data, labels = labelled(x, y, weights, n_classes)
    most = min(data.x.shape[1], len(labels) - 1)
    count = most if n_directions is None else whole_number("n_directions", n_directions)
    if count > most:
        raise ValueError(f"n_directions must be at most min(d, c - 1) = {most}, but is {count}.")
    if threshold == "mean":
        require_two_classes(labels, "threshold='mean'")
    if priors is not None and threshold != "prior":
        raise ValueError(f"priors goes with threshold='prior', and threshold={threshold!r} would ignore it.")
    moments = scatter(data)
    settings = make_settings(
        shrinkage=(shrinkage_amount(shrinkage, data, moments), FRACTION),
        priors=(labels.arranged(priors, "priors"), POSITIVE, (len(labels),)),
    )
    return _fit(moments, settings, threshold=threshold, count=count)._with_labels(labels)


def unbiased(size: Array, means: Any) -> Array:
    """The factor on a covariance of `size` samples about this many fitted means."""
    return size / jnp.maximum(size - means, 1)


def pooled_whitening(moments: Scatter, shrinkage: Array) -> tuple[Array, Whitening, FitReport]:
    """S_w/(N - c), shrunk, and its whitening. For use inside `in_float64`, like `discriminant`."""
    factor = unbiased(moments.sizes.wide().sum(), (moments.shares() > 0).sum())
    within = shrunk(moments.pooled(), shrinkage) * factor
    total = whitening(within + moments.between())
    white, floored = whitening_within(within, total)
    return within, white, FitReport(Status.OK, dropped=total.dropped, floored=floored)


def discriminant(moments: Scatter, white: Whitening, count: int, lifts: Array | None) -> tuple[Any, ...]:
    """The fields of a `Fisher` after its report.

    The nearest mean wins, once `lifts` are added to the scores. With None the cut is at the mean of all rows.
    """
    shares, means = moments.shares(), (moments.means.wide() - moments.centre()) @ white.matrix
    ratios, axes = eigh((means.T * shares) @ means)
    axes = axes[:, :count] * jnp.where(means[0] @ axes[:, :count] < 0, -1, 1)
    directions, means = white.matrix @ axes, means @ axes

    heights = jnp.zeros(len(means)) if lifts is None else jnp.where(shares > 0, lifts, 0) - (means**2).sum(axis=1) / 2
    slopes = means @ directions.T
    weights = machine(jnp.column_stack([heights - slopes @ moments.centre(), slopes]), shares > 0)
    ratios = ratios.clip(0)
    return moments.frame, weights, ratios[:count] / jnp.where(ratios[0] == 0, 1, ratios.sum()), Precise(directions)


@wide
def _fit(moments: Scatter, settings: Settings, *, threshold: str, count: int) -> Fisher:
    _, white, report = pooled_whitening(moments, settings["shrinkage"])
    log_priors = Decision.of(settings, moments.weights.wide()).log_priors
    lifts = {"prior": log_priors, "midpoint": jnp.zeros_like(log_priors), "mean": None}[threshold]
    return Fisher(report, *discriminant(moments, white, count, lifts))


@by_rows
def _transform(model: tuple[Frame, Precise], x: Precise) -> Array:
    return model[0].of(x) @ model[1].wide()
