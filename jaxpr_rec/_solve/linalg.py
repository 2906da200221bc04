"""Linear algebra on covariances that may be singular. For use inside `in_float64`, on standardised features."""

from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

# A variance below this share of the largest is taken for the rounding of float64 sums, whatever their length.
_ROUNDING = 1e-14
LEAST_SHARE = 1e-12  # of the total variance, in any direction, that a class is taken to have


class Whitening(NamedTuple):
    """W with Wᵀ S W = I on the directions in which S has variance. Its other columns are 0."""

    matrix: Array  # (d, d)
    is_live: Array  # (d,), for each column
    log_volume: Any = None  # log |det W| over the live columns, which is -½ log det S

    @property
    def dropped(self) -> Array:
        return (~self.is_live).sum(dtype=jnp.int32)

    def solve(self, right: Array) -> Array:
        """S⁺ right."""
        return self.matrix @ (self.matrix.T @ right)


def whitening(covariance: Array) -> Whitening:
    """Its derivatives are finite even where eigenvalues repeat."""
    variances, axes = jnp.linalg.eigh(lax.stop_gradient(covariance))
    is_live = variances > _ROUNDING * max(len(variances), 8) * variances[-1]
    stretches = lax.rsqrt(jnp.where(is_live, variances, 1))
    return _refined(Whitening(axes * stretches * is_live, is_live, jnp.log(stretches).sum()), covariance, ~is_live)


def whitening_within(within: Array, total: Whitening) -> tuple[Whitening, Array]:
    """Whiten a class's covariance on the directions in which all the samples vary, and count those that it lacks.

    They are what separates the classes best, so each gets a tiny variance where a pseudo-inverse would drop it.
    """
    base = lax.stop_gradient(total.matrix)
    # Dead directions get a variance that no other has, so that they do not mix with any.
    variances, axes = jnp.linalg.eigh(base.T @ lax.stop_gradient(within) @ base - jnp.diag(~total.is_live))
    is_live = variances > -0.5
    least = jnp.maximum(LEAST_SHARE, _ROUNDING * ((base @ axes) ** 2).sum(axis=0))
    raised = jnp.maximum(variances, least)
    stretches = lax.rsqrt(jnp.where(is_live, raised, 1))
    log_volume = lax.stop_gradient(total.log_volume) + jnp.log(stretches).sum()
    rough = Whitening(base @ axes * stretches * is_live, is_live, log_volume)
    white = _refined(rough, within, jnp.where(is_live, 1 - variances / raised, 1))
    return white, (is_live & (variances < least)).sum(dtype=jnp.int32)


def _refined(rough: Whitening, covariance: Array, missing: Array) -> Whitening:
    """What `rough` leaves is the identity up to rounding. Its Cholesky factor carries the derivatives."""
    factor = jnp.linalg.cholesky(rough.matrix.T @ covariance @ rough.matrix + jnp.diag(missing))
    matrix = jax.scipy.linalg.solve_triangular(factor, rough.matrix.T, lower=True).T
    return Whitening(matrix, rough.is_live, rough.log_volume - jnp.log(factor.diagonal()).sum())


@jax.custom_jvp
def eigh(matrix: Array) -> tuple[Array, Array]:
    """Eigenvalues from the largest down, and eigenvectors as columns. Equal eigenvalues give no NaN derivatives."""
    values, vectors = jnp.linalg.eigh(matrix)
    return values[::-1], vectors[:, ::-1]


@eigh.defjvp
def _eigh_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    values, vectors = eigh(*primals)
    turned = vectors.T @ (tangents[0] + tangents[0].T) @ vectors / 2
    gaps = values - values[:, None]
    is_apart = abs(gaps) > 1e-12 * abs(values).max()
    return (values, vectors), (turned.diagonal(), vectors @ (turned * (is_apart / jnp.where(is_apart, gaps, 1))))


def squared_norms(rows: Array) -> Array:
    """XLA adds a few columns up to four times faster than it reduces short rows."""
    return reduce(jnp.add, rows.T**2) if rows.shape[1] <= 6 else (rows**2).sum(axis=1)


def safe_sqrt(value: Array) -> Array:
    """The root, with 0 and a zero derivative where the value is not positive. NaN stays NaN."""
    return jnp.where(value <= 0, 0, jnp.sqrt(jnp.where(value <= 0, 1, value)))


def reciprocal(value: Array) -> Array:
    """1/value, with 0 and a zero derivative where the value is 0."""
    return jnp.where(value == 0, 0, 1 / jnp.where(value == 0, 1, value))


def as_matrix(covariance: Array, d: int) -> Array:
    """An exactly symmetric (d, d), from a matrix, its diagonal or one variance."""
    return (covariance + covariance.T) / 2 if covariance.ndim == 2 else covariance * jnp.eye(d)
