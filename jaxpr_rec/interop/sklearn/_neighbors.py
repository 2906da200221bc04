"""Kernel densities and nearest neighbours."""

from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxpr_rec import density
from jaxpr_rec._core.checks import one_of, whole_number
from jaxpr_rec._core.precise import precise
from jaxpr_rec._pairs.nearest import nearest
from jaxpr_rec.interop.sklearn._base import Adapter, Classifier, as_weights, estimator, key_from, only

# Our window, and its bandwidth for one of scikit-learn's. Its tophat leaves out the edge, and our box does not.
_WINDOWS = {
    "gaussian": ("gaussian", 1),
    "tophat": ("box", 2 - 2e-9),
    "epanechnikov": ("epanechnikov", 1),
    "exponential": ("exponential", 1),
    "linear": ("triangular", 1),
    "cosine": ("cosine", 1),
}
_TREES = "auto", "ball_tree", "kd_tree"


@estimator
class KernelDensity(Adapter):
    """`density.fit_parzen` with a radial window. As in scikit-learn, "scott" and "silverman" assume unit variance."""

    _: KW_ONLY
    bandwidth: Any = 1.0
    algorithm: str = only(*_TREES)
    kernel: str = only(*_WINDOWS)
    metric: str = only("euclidean", "l2", "minkowski")
    atol: float = 0
    rtol: float = 0
    breadth_first: bool = True
    leaf_size: int = 40
    metric_params: Any = only(None)

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        self._refuse_unsupported()
        X = validate_data(self, X)
        (n, d), (window, factor), self.bandwidth_ = X.shape, _WINDOWS[self.kernel], self.bandwidth
        if isinstance(self.bandwidth, str):
            one_of("bandwidth, if it is not a number,", self.bandwidth, ("scott", "silverman"))
            self.bandwidth_ = (n if self.bandwidth == "scott" else n * (d + 2) / 4) ** (-1 / (d + 4))
        bandwidth, weights = np.multiply(factor, self.bandwidth_), as_weights(sample_weight, n)
        self.model_ = density.fit_parzen(X, bandwidth, window=window, radial=True, weights=weights)
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """The log density of each row."""
        X = self._queries(X)
        return np.array(self.model_.logpdf(X, tolerance=min(self.rtol, 1.0) if self.rtol > 1e-4 else None), float)

    def score(self, X: Any, y: Any = None) -> float:
        return self.score_samples(X).sum()

    def sample(self, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        check_is_fitted(self)
        return np.array(self.model_.sample(key_from(random_state), n_samples), float)


@estimator
class KNeighborsClassifier(Classifier):
    """A vote among the neighbours that `nearest` finds."""

    n_neighbors: int = 5
    _: KW_ONLY
    weights: str | None = only("uniform", "distance", None)
    algorithm: str = only(*_TREES, "brute")
    leaf_size: int = 30
    p: float = only(2)
    metric: str = only("minkowski", "euclidean", "l2")
    metric_params: Any = only(None)
    n_jobs: int | None = None

    def _fit(self, X: np.ndarray, index: np.ndarray, weights: None) -> None:
        whole_number("n_neighbors", self.n_neighbors)
        self._samples, self._index, self.n_samples_fit_ = precise(X), index, len(X)

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """The distances and the indices of the neighbours. With no X, those of each training row but for itself."""
        check_is_fitted(self)
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        found = nearest(self._samples if X is None else self._queries(X), self._samples, k + (X is None))
        distances, indices = np.array(found[0], float), np.array(found[1], np.intp)
        if X is None:  # a row that has more than k twins may not be among them
            is_other = indices != np.arange(len(indices))[:, None]
            is_other[is_other.all(axis=1), -1] = False
            distances, indices = (a[is_other].reshape(-1, k) for a in (distances, indices))
        return (distances, indices) if return_distance else indices

    def predict_proba(self, X: Any) -> np.ndarray:
        distances, indices = self.kneighbors(X)
        m, c, sizes = len(indices), len(self.classes_), np.ones_like(distances)
        if self.weights == "distance":
            np.divide(distances[:, :1], distances, out=sizes, where=distances > 0)
        votes = np.bincount((c * np.arange(m)[:, None] + self._index[indices]).ravel(), sizes.ravel(), m * c)
        return votes.reshape(m, c) / sizes.sum(axis=1, keepdims=True)

    _scores = predict_proba
