"""A `gaussian_kde` to use in place of that of `scipy.stats` or `jax.scipy.stats`."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpr_rec._core.checks import as_column
from jaxpr_rec._core.precise import Precise, as_precise, on_device
from jaxpr_rec._core.pytree import is_concrete
from jaxpr_rec.density import Parzen, fit_parzen
from jaxpr_rec.parametric import moments

_LEAVES = ("_samples", "_weights", "_kde", "_data_covariance", "factor")


class gaussian_kde:
    """A Gaussian Parzen estimate whose window has the covariance of the data times a factor squared.

    Points are columns, as in SciPy. Results are float64 NumPy arrays if the data set was on the host, and JAX arrays
    if it was a JAX array or anything is traced. The object is a pytree.

    Args:
        dataset: (d, n), or (n,) for one feature.
        bw_method: The factor: "scott" (the default), "silverman", a number, or a function of this object.
        weights: One for each point.

    >>> from jaxpr_rec.interop.scipy import gaussian_kde
    >>> print(gaussian_kde([0, 1, 2, 3, 4])(2).round(4))
    [0.1951]

    Scott (1992), Multivariate Density Estimation.
    """

    _weights: Precise | None = None

    def __init__(self, dataset: Any, bw_method: Any = None, weights: Any = None) -> None:
        self.dataset = dataset
        self.n, self.d = self._samples.shape
        if self.n * self.d < 2:
            raise ValueError("dataset must have more than one element.")
        if self.d > self.n:
            raise ValueError(
                f"Number of dimensions is greater than number of samples: {self.d} against {self.n}. Each column of "
                "dataset is a point, so it may need transposing."
            )
        self._weights = on_device(as_column(weights, self.n, "weights"))
        self.set_bandwidth(bw_method)

    def __init_subclass__(cls) -> None:
        _register(cls)

    @property
    def dataset(self) -> Any:
        return self._given(self._samples.read()).T

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        self._is_on_host = not isinstance(dataset, jax.Array | Precise)
        self._samples = on_device(_as_rows(dataset, "dataset"))
        self._data_covariance: Any = None

    @property
    def weights(self) -> Any:
        """Scaled to add up to 1."""
        weights = self._given(np.ones(self.n) if self._weights is None else self._weights.read())
        return weights / weights.sum()

    @property
    def neff(self) -> Any:
        """Kish's effective number of points."""
        return self.n if self._weights is None else 1 / (self.weights**2).sum()

    @property
    def covariance(self) -> Any:
        """The window's."""
        return self._given(self._kde.bandwidth_matrix)

    @property
    def inv_cov(self) -> Any:
        covariance = self.covariance
        return covariance.__array_namespace__().linalg.inv(covariance)

    def scotts_factor(self) -> Any:
        return self.neff ** (-1 / (self.d + 4))

    def silverman_factor(self) -> Any:
        return (self.neff * (self.d + 2) / 4) ** (-1 / (self.d + 4))

    def covariance_factor(self) -> Any:
        """The factor by the chosen method. A subclass may replace it."""
        return self.scotts_factor()

    def set_bandwidth(self, bw_method: Any = None) -> None:
        """Choose the factor again, in place."""
        if isinstance(bw_method, str):
            if bw_method not in ("scott", "silverman"):
                raise ValueError(f"bw_method must be 'scott', 'silverman', a number or a function, not {bw_method!r}.")
            self._use(self.scotts_factor if bw_method == "scott" else self.silverman_factor)
        elif callable(bw_method):
            self._use(partial(bw_method, self))
        elif bw_method is not None:
            if np.ndim(bw_method) or (is_concrete(bw_method) and not 0 < bw_method < math.inf):
                raise ValueError(f"bw_method must be one positive number, a name or a function, not {bw_method!r}.")
            self._use(partial(_itself, bw_method))
        self._compute_covariance()

    def logpdf(self, x: Any) -> Any:
        """The log density at the columns of (d, m), or at one point."""
        points = _as_rows(x, "points")
        if points.shape == (self.d, 1):
            points = points.reshape(1, self.d)
        if points.shape[1] != self.d:
            raise ValueError(f"points have dimension {points.shape[1]}, dataset has dimension {self.d}.")
        return self._given(self._kde.logpdf(points))

    def evaluate(self, points: Any) -> Any:
        """The density. See `logpdf`."""
        return _exp(self.logpdf(points))

    def pdf(self, x: Any) -> Any:
        return self.evaluate(x)

    __call__ = evaluate

    def integrate_gaussian(self, mean: Any, cov: Any) -> Any:
        """∫ p(x) N(x; mean, cov) dx, which is the density at the mean under a window that is wider by cov."""
        mean, cov = as_precise(mean, "mean"), as_precise(cov, "cov")
        if math.prod(mean.shape) != self.d or math.prod(cov.shape) != self.d**2:
            raise ValueError(f"mean and cov must have dimension {self.d}, but have shapes {mean.shape}, {cov.shape}.")
        widened = self._with_window(self.covariance + cov.reshape(self.d, self.d).read())
        return _exp(self._given(widened.logpdf(mean.reshape(1, self.d))))[0]

    def integrate_kde(self, other: "gaussian_kde") -> Any:
        """∫ p(x) q(x) dx."""
        if other.d != self.d:
            raise ValueError(f"other must have dimension {self.d}, but has {other.d}.")
        widened = self._with_window(self.covariance + other.covariance)
        return (_exp(self._given(widened.logpdf(as_precise(other.dataset.T, "other")))) * other.weights).sum()

    def integrate_box_1d(self, low: Any, high: Any) -> Any:
        """The probability from low to high, and its negative if they are the other way round."""
        if self.d != 1:
            raise ValueError(f"integrate_box_1d needs one feature, but dataset has {self.d}. Use integrate_box.")
        return self.integrate_box(low, high)

    def integrate_box(self, low_bounds: Any, high_bounds: Any, maxpts: Any = None, *, rng: Any = None) -> Any:
        """The probability of a box. It takes no random points, so `maxpts` and `rng` have nothing to steer."""
        low, high = (as_precise(corner, "each corner").reshape(1, -1).read() for corner in (low_bounds, high_bounds))
        xp: Any = np if is_concrete((low, high)) else jnp
        chance = self._given(self._kde.probability(xp.minimum(low, high), xp.maximum(low, high)))
        return chance[0] * xp.where(low > high, -1, 1).prod()

    def resample(self, size: Any = None, seed: Any = None, *, key: Any = None, shape: Any = None) -> Any:
        """Draws as columns: `resample(size, seed)` as in SciPy, or `resample(key, shape)` as in JAX."""
        if isinstance(size, jax.Array) and not (size.shape == () and jnp.issubdtype(size.dtype, jnp.integer)):
            key, shape = size, seed if shape is None else shape
        if key is None:
            source = np.random.random if seed is None else np.random.default_rng(seed).random  # NumPy's own by default
            key, shape = jax.random.key(int(source() * 2**31)), (int(self.neff if size is None else size),)
        shape = tuple(shape or ())
        return self._given(self._kde.sample(key, math.prod(shape))).T.reshape(self.d, *shape)

    def marginal(self, dimensions: Any) -> "gaussian_kde":
        """The estimate for these dimensions alone, with the same factor."""
        kept = np.atleast_1d(dimensions)
        if kept.dtype.kind not in "iu":
            raise ValueError(f"Elements of `dimensions` must be integers, not {kept}.")
        if (is_outside := (kept < -self.d) | (kept >= self.d)).any():
            raise ValueError(f"Dimensions {kept[is_outside]} are invalid for a distribution in {self.d} dimensions.")
        if len(set(kept % self.d)) < len(kept):
            raise ValueError("All elements of `dimensions` must be unique.")
        columns = jax.tree.map(lambda a: a[:, kept].swapaxes(0, 1), self._samples)
        part = gaussian_kde(columns, self.factor, self._weights)
        part._is_on_host = self._is_on_host
        return part

    def __repr__(self) -> str:
        return f"{type(self).__name__}(d={self.d}, n={self.n})"

    def _compute_covariance(self) -> None:
        """Programs written for SciPy call this after they replace `covariance_factor`."""
        if self._data_covariance is None:
            self._data_covariance = as_precise(
                moments(self._samples, weights=self._weights, counts=False).covariance(), "dataset"
            )
        factor = self.covariance_factor()
        self.factor = np.float64(factor) if is_concrete(factor) else factor
        try:
            self._kde = self._with_window(self._data_covariance.read() * self.factor**2)
        except ValueError as error:
            raise np.linalg.LinAlgError(
                "The data appears to lie in a lower-dimensional subspace, so its covariance is singular. Drop the "
                "redundant rows of dataset, or give density.fit_parzen a bandwidth."
            ) from error

    def _use(self, method: Any) -> None:
        vars(self)["covariance_factor"] = method

    def _with_window(self, covariance: Any) -> Parzen:
        return fit_parzen(self._samples, bandwidth_matrix=covariance, weights=self._weights)

    def _given(self, values: Any) -> Any:
        if self._is_on_host and is_concrete(values):
            return np.array(values, np.float64)
        return jnp.asarray(values)


def _itself(value: Any) -> Any:
    return value


def _exp(values: Any) -> Any:
    return values.__array_namespace__().exp(values)


def _as_rows(columns: Any, name: str) -> Precise:
    columns = as_precise(columns, name)
    if columns.ndim > 2:
        raise ValueError(f"{name} must have shape (d, n) or (n,), but has shape {columns.shape}.")
    if columns.ndim < 2:
        return columns.reshape(math.prod(columns.shape), 1)
    return jax.tree.map(lambda a: a.swapaxes(0, 1), columns)


def _register(cls: type[gaussian_kde]) -> None:
    def flatten(kde: gaussian_kde) -> tuple[list[Any], tuple[int, int, bool]]:
        return [getattr(kde, name) for name in _LEAVES], (kde.d, kde.n, kde._is_on_host)

    def unflatten(static: tuple[int, int, bool], leaves: Any) -> gaussian_kde:
        kde = object.__new__(cls)
        vars(kde).update(zip(_LEAVES, leaves))
        kde.d, kde.n, kde._is_on_host = static
        kde._use(partial(_itself, kde.factor))
        return kde

    jax.tree_util.register_pytree_node(cls, flatten, unflatten)


_register(gaussian_kde)
