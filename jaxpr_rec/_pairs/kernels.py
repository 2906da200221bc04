"""Mercer kernels, and their sums Σ_j β_j K(q, x_j) over pairs. For use inside `in_float64`.

Points come already centred and multiplied by √γ. Queries have their features first, and samples have them last.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.opaque import is_differentiated
from jaxpr_rec._core.precise import Precise
from jaxpr_rec._core.pytree import pytree, static
from jaxpr_rec._pairs import tiles
from jaxpr_rec._pairs.exp2 import LOG2_E, exp2
from jaxpr_rec._pairs.tiles import Shape, Walk, ceil_div, cut, over_pairs, select

_TILE = Shape(rows=2048, steps=2, unroll=8, lanes=32)
_FEW_PAIRS = 2**18  # which need no loop, and so compile quickly
_FAR = 2.0**12  # a squared norm from which even float64 takes differences, and no product


@pytree
class Kernel:
    """K(a, b): "linear", "rbf", "poly", "sigmoid", or a function of two points or of two matrices of rows."""

    parameters: Precise | None  # coef0, or the function's third argument
    form: str | Callable[..., Array] = static()
    degree: int = static(default=1)
    takes_matrices: bool = static(default=False)
    is_rough: bool = static(default=False)  # take the quicker exponential, which has only five digits in float32

    def matrix(self, x: Array, q: Array) -> Array:
        """(n, m), in float64."""
        if callable(self.form):
            form, more = self.form, () if self.parameters is None else (self.parameters.wide(),)
            if self.takes_matrices:
                return form(x, q.T, *more).astype(float)
            return jax.vmap(lambda a: jax.vmap(lambda b: form(a, b, *more), 1)(q))(x).astype(float)

        def by_product() -> Array:
            return self.link(jnp.matmul(*self.features(x, q)))

        def by_differences() -> Array:
            return jnp.exp(-((x[:, :, None] - q) ** 2).sum(axis=1))

        if self.form != "rbf":
            return by_product()
        return by_differences() if len(q) <= 2 else lax.cond(_squares(q).max() > _FAR, by_differences, by_product)

    def features(self, x: Array, q: Array) -> tuple[Array, Array]:
        """Matrices whose product `link` turns into K."""
        ones = jnp.ones_like(q[:1])
        if self.form == "rbf":
            left = jnp.column_stack([2 * x, -_squares(x.T), -jnp.ones(len(x))])
            return left, jnp.vstack([q, ones, _squares(q)])
        if self.parameters is None:
            return x, q
        return jnp.column_stack([x, jnp.full(len(x), self.parameters.wide())]), jnp.vstack([q, ones])

    def link(self, products: Array) -> Array:
        if self.form == "rbf":
            return exp2(products * LOG2_E) if self.is_rough and products.dtype == jnp.float32 else jnp.exp(products)
        return jnp.tanh(products) if self.form == "sigmoid" else products**self.degree

    def rounding(self, x_square: Array, q_square: Array) -> Array:
        """About the error of a value in float32, between points with at most these squared norms."""
        if self.form == "rbf":  # a sample that is far from the query adds nothing, whatever its norm
            size = (32 if self.is_rough else 1) + 2 * q_square
        else:
            size = jnp.sqrt(x_square * q_square) + (0 if self.parameters is None else abs(self.parameters.wide()))
            size = jnp.where(jnp.maximum(x_square, q_square) < 1e30, self.degree * (1 + size) ** self.degree, np.inf)
        return size * 2.0**-24


class Gram(NamedTuple):
    """The kernel matrix of some points, which is never formed whole."""

    kernel: Kernel
    x: Array  # (n, d)
    queries: Array  # x, from `in_tiles`
    n_rows: Array | None  # of the first rows, which are the only ones that matter
    may_round: bool  # whether float32 may serve where it is enough

    @classmethod
    def of(cls, kernel: Kernel, x: Array, n_rows: Array | None = None, may_round: bool = False) -> "Gram":
        return cls(kernel, x, in_tiles(x.T), n_rows, may_round)

    def block(self, rows: Any) -> Array:
        return self.kernel.matrix(self.x[rows], self.x[rows].T)

    def times(
        self, beta: Array, rows: Any = slice(None), *, allowed: Any = None, is_rough: bool = False, used: Any = None
    ) -> Array:
        """K[:, rows] β, with about the error that is `allowed`."""
        used, allowed = beta != 0 if used is None else used, allowed if self.may_round else None
        kernel = dataclasses.replace(self.kernel, is_rough=is_rough)
        sums = kernel_sums(kernel, self.queries, self.x[rows], beta[None], used, allowed, self.n_rows)
        return sums[0, : len(self.x)]

    def among(self, is_chosen: Array) -> tuple["Gram", Array]:
        """The matrix with the chosen rows in front, and the row in each of its places. Past them that is n."""
        n = len(self.x)
        chosen = select(is_chosen, n)
        rows = jnp.where(chosen.in_use, chosen.order, n)[0]
        return Gram.of(self.kernel, self.x[chosen.order[0]], chosen.total, self.may_round), rows


def in_tiles(q: Array) -> Array:
    """(d, m) queries as `kernel_sums` takes them."""
    return cut(q, tiles.even_size(q.shape[1], tiles.scaled(_TILE.rows, 32), 16))


def kernel_sums(
    kernel: Kernel, queries: Array, x: Array, coefficients: Array, used: Array, allowed: Any = None, count: Any = None
) -> Array:
    """The (k, m) sums for (k, n) coefficients, with m padded to whole tiles.

    Args:
        kernel: K.
        queries: From `in_tiles`.
        x: (n, d) samples.
        coefficients: Zero for each sample that is not `used`.
        used: (n,). The others cost nothing.
        allowed: The error up to which a tile may be computed in float32.
        count: Only this many of the first queries are needed.
    """
    (_, row_tiles, rows), n = queries.shape, len(x)
    if row_tiles * rows * n <= _FEW_PAIRS:
        return coefficients @ kernel.matrix(x, lax.collapse(queries, 1))
    lanes = _TILE.lanes if len(coefficients) == 1 else _TILE.lanes // 4  # many classes have few samples each
    lanes = min(tiles.scaled(lanes, 2), ceil_div(n, _TILE.steps * _TILE.unroll))
    shape = dataclasses.replace(_TILE, rows=rows, lanes=lanes)
    chosen = select(used, shape.columns)
    is_quick = None
    if allowed is not None and not callable(kernel.form) and not is_differentiated():
        # Roundings are independent, so they add as squares.
        length = jnp.sqrt((coefficients**2).sum(axis=1).max())
        errors = length * kernel.rounding(_squares(x.T).max(), _squares(queries).max(axis=1, keepdims=True))
        is_quick = errors <= allowed

    def tile(rows: tuple[Array, Any], columns: tuple[Array, Array], whole: tuple[Kernel, Array, Array]) -> Array:
        (q, is_quick), (places, in_use), (kernel, x, coefficients) = rows, columns, whole
        x, coefficients = x[places], jnp.where(in_use, coefficients[:, places], 0)

        def exact() -> Array:
            return coefficients @ kernel.matrix(x, q)

        def quick() -> Array:
            return _in_float32(kernel, x, q, coefficients, shape)

        return exact() if is_quick is None else lax.cond(is_quick[0], quick, exact)

    walk = _every_pair(row_tiles if count is None else ceil_div(count, rows), chosen.tiles_in_use)
    out = (len(coefficients), row_tiles, rows)
    sums = over_pairs(
        walk, tile, (queries, is_quick), (chosen.order, chosen.in_use), (kernel, x, coefficients), out=out
    )
    return lax.collapse(sums, 1)


def _every_pair(row_tiles: Any, column_tiles: Array) -> Walk:
    """`tiles.every_pair` with both counts traced."""

    def run(counts: Array, visit: tiles.Visit, carry: Any) -> Any:
        zero = np.int32(0)
        return lax.fori_loop(zero, counts[0], lambda row, sums: lax.fori_loop(zero, counts[1], visit(row), sums), carry)

    return Walk(run, jnp.array([row_tiles, column_tiles], jnp.int32))


def _in_float32(kernel: Kernel, x: Array, q: Array, coefficients: Array, shape: Shape) -> Array:
    left, right, coefficients = (a.astype(jnp.float32) for a in (*kernel.features(x, q), coefficients))
    if len(coefficients) > 1:
        return (coefficients @ kernel.link(left @ right)).astype(float)

    def terms(block: tuple[Array, Array]) -> list[Array]:
        products = (block[0] @ right).reshape(shape.unroll, shape.lanes, -1)
        return [kernel.link(products[u]) * block[1][u] for u in range(shape.unroll)]

    blocks = left.reshape(shape.steps, -1, len(right)), coefficients.reshape(shape.steps, shape.unroll, -1, 1)
    return tiles.fold_steps(terms, blocks).astype(float).sum(axis=0, keepdims=True)


def _squares(points: Array) -> Array:
    return (points * points).sum(axis=0)
