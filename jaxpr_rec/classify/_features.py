"""Generalised discriminants, g(x) = a · φ(x): any learner on a map of the features."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.checks import as_samples, require_room, whole_number
from jaxpr_rec._core.columns import remembers_columns
from jaxpr_rec._core.data import make_data
from jaxpr_rec._core.precise import Precise, as_precise
from jaxpr_rec._core.pytree import pytree, static
from jaxpr_rec._core.wide import by_rows
from jaxpr_rec._solve.scatter import Frame, scatter
from jaxpr_rec.classify._model import Classifier
from jaxpr_rec.classify._mse import fit_mse


@pytree
class Generalized(Classifier):
    """A classifier that acts on φ(x). `base` is that classifier, and `transform` is φ."""

    base: Classifier
    _frame: Frame | None
    _features: Any = static()
    _n_features: int = static()

    @property
    def n_features(self) -> int:
        return self._n_features

    def transform(self, x: Any) -> Any:
        """φ(x), (m, k)."""
        rows, shape = self._rows(x)
        mapped = _mapped(self._features, self._frame, rows)
        return mapped.read().reshape(*shape, mapped.shape[1])

    def _scores(self, x: Precise) -> Array:
        return self.base.scores(_mapped(self._features, self._frame, x))


@remembers_columns
def fit_generalized(
    x: Any,
    y: Any,
    *,
    features: int | Callable[[Any], Any] = 2,
    base: Callable[..., Classifier] = fit_mse,
    weights: Any = None,
    n_classes: int | None = None,
    standardize: bool = True,
    **options: Any,
) -> Generalized:
    """Fit `base` to φ(x), so that a linear discriminant draws a curved boundary.

    Args:
        x, y, weights, n_classes: As in `fit_fisher`.
        features: A degree, for all products of the features up to it. Or your own map from (m, d) to (m, k).
        base: The learner. It also gets the other `options`.
        standardize: Take products of z-scores. They span the same polynomials, and keep their digits at any offset.
            Without it the weights of `base` are the coefficients of x1, x2, ..., x1², x1·x2, ..., in that order.

    >>> xor = [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> print(pr.classify.fit_generalized(xor, [0, 1, 1, 0]).predict(xor))
    [0 1 1 0]

    Duda, Hart and Stork (2001), Pattern Classification, chapter 5.
    """
    x, frame = as_samples(x), None
    if not callable(features):
        features = whole_number("features, if it is not a function,", features)
        count = math.comb(x.shape[1] + features, features) - 1
        require_room(f"{count:,} products", 12 * count * (len(x) + count), "Lower the degree, or use fit_svm.")
        frame = scatter(make_data(x, weights), "diagonal").frame if standardize else None
    model = base(_mapped(features, frame, x), y, weights=weights, n_classes=n_classes, **options)
    fitted = Generalized(model.report, model, frame, features, x.shape[1], _temperature=model._temperature)
    return fitted._with_labels(model._labels)


def _mapped(features: Any, frame: Frame | None, x: Precise) -> Precise:
    if not callable(features):
        return _products(frame, x, degree=features)
    mapped = as_samples(as_precise(features(x.read()), "features(x)"), "features(x)")
    if len(mapped) != len(x):
        raise ValueError(f"features must return one row for each of the {len(x)} rows, not shape {mapped.shape}.")
    return mapped


@by_rows
def _products(frame: Frame | None, x: Precise, *, degree: int) -> Precise:
    z = (x.wide() if frame is None else frame.of(x)).T  # whole rows are gathered faster than columns
    choices = (itertools.combinations_with_replacement(range(len(z)), k + 1) for k in range(degree))
    columns = (math.prod(z[factor] for factor in np.array(list(chosen)).T) for chosen in choices)
    return Precise(jnp.concatenate(list(columns)).T)
