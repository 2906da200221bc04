"""One tile of Gaussian terms on a Hopper GPU: their sum, their largest exponent, a sweep, or weighted sums.

A tile is given as for direct differences whatever d is, and a pair's exponent is
`columns.level - columns.scale · distance² - rows.level`. Error bounds and derivatives are the caller's.
"""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from jaxpr_rec._core import tuning
from jaxpr_rec._core.opaque import platform
from jaxpr_rec._core.pytree import rebuilder
from jaxpr_rec._pairs import tiles
from jaxpr_rec._pairs.exp2 import PRODUCT_FROM, Side, by_differences, without_own
from jaxpr_rec._pairs.tiles import Shape

_MOST_FEATURES = 128  # that fit in shared memory
_RATES_AT_ONCE = 8


class _Vectors(NamedTuple):
    """What a point adds to the product of its halves with another's."""

    unit: Array
    level: Array
    key: Any
    stretch: Any  # with a factor for each sample: that sample's scale, or a query's squared norm


def applies(dtype: Any, d: int) -> bool:
    """Whether the user has asked for these kernels, and they can take such points."""
    kernel = tuning.current().kernel
    is_chosen = kernel == "interpret" or (kernel == "hopper" and platform() == "gpu")
    return is_chosen and dtype == jnp.float32 and d <= _MOST_FEATURES


def tile_shape(m: int, n: int, columns: int = 2**18) -> Shape:
    """A tile is one launch. Both sides are whole blocks of threads, since a transpose swaps them."""

    def side(total: int, most: float) -> int:
        size = tiles.even_size(total, max(128, int(most)))
        unit = 128 if size <= 2**11 else 1024 if size <= 2**15 else 4096
        return tiles.ceil_div(size, unit) * unit

    # The host decides after each row tile whether to go on, so few samples need tall tiles.
    scale = tuning.current().tile_scale
    return Shape(side(m, max(8192 * min(scale, 1), 2**29 * scale / max(n, 512))), 1, 1, side(n, columns * scale))


def largest(rows: Side, columns: Side) -> Array:
    """Each row's largest exponent."""
    return _fold(lambda exponent, *_: [exponent], 1, rows, columns, is_maximum=True)[0]


def sums(rows: Side, columns: Side, lift: int) -> Array:
    """Σ 2^(exponent + lift) for each row. The lift goes into a level, which saves an instruction for each pair."""
    if rows.level is None:
        columns = columns._replace(level=columns.level + lift)
    else:
        rows = rows._replace(level=rows.level - lift)
    return _fold(lambda exponent, *_: [jnp.exp2(exponent)], 1, rows, columns)[0]


def swept_sums(rows: Side, columns: Side, levels: Array, rates: Array) -> Array:
    """Σ 2^(level + rate · exponent) for each rate and row, where the levels are the columns'."""
    size = tiles.even_size(len(rates), _RATES_AT_ONCE)

    def terms(exponent: Array, level: Array, rates: Sequence[Array]) -> list[Array]:
        return [jnp.exp2(level + rate * exponent) for rate in rates]

    found = lax.map(lambda group: _fold(terms, size, rows, columns, levels, group), tiles.cut(rates, size))
    return lax.collapse(found, 0, 2)[: len(rates)]


def weighted_sums(reference: Callable[[Any, Array], Array], cap: float, tile: Any, values: Array) -> Array:
    """(count, rows) sums of (count, columns) values times 2^min(exponent, cap), where `tile` starts with the sides.

    Slopes in the values, forward or reverse, are kernels again. Slopes in the tile, which only second derivatives
    need, are those of `reference(tile, values)`: the same sums in plain JAX.
    """
    leaves, rebuild = jax.tree.leaves(tile), rebuilder(tile)
    m, n = (side.points.shape[-1] for side in tile[:2])

    def kernel(is_transposed: bool, leaves: Sequence[Array], values: Array) -> Array:
        rows, columns, *_ = rebuild(leaves)
        return _weigh(rows, columns, cap, values, is_transposed).astype(values.dtype)

    def plain(is_transposed: bool, leaves: Sequence[Array], values: Array) -> Array:
        forward = partial(reference, rebuild(leaves))
        if not is_transposed:
            return forward(values)
        return jax.vjp(forward, jnp.zeros((len(values), n), values.dtype))[1](values)[0]

    return _linear_p.bind(values, *leaves, kernel=kernel, plain=plain, sizes=(m, n), is_transposed=False)


def _kernels() -> ModuleType:
    if jax.__version_info__ < (0, 11, 2):
        raise ValueError(f"The Hopper kernels need JAX 0.11.2 or newer, not {jax.__version__}. Use kernel='xla'.")
    from jaxpr_rec._pairs import hopper_kernels  # Pallas is slow to import

    return hopper_kernels


def _fold(
    finish: Callable[..., list[Array]],
    count: int,
    rows: Side,
    columns: Side,
    extra: Any = None,
    whole: Any = None,
    is_maximum: bool = False,
) -> Array:
    """Reduce the `count` arrays of `finish(exponent, the column's extra, whole)` over the columns."""
    if len(rows.points) < PRODUCT_FROM:

        def terms(row: Side, column: tuple[Side, Any], whole: Any) -> list[Array]:
            return finish(by_differences(row, column[0]), column[1], whole)

        return _kernels().fold(terms, count, rows, (columns, extra), whole, is_maximum)

    def of_product(product: Array, row: _Vectors, column: tuple[_Vectors, Any], whole: Any) -> list[Array]:
        return finish(_by_product(product, row, column[0]), column[1], whole)

    queries, (halves, vectors) = _factors(rows, columns)
    return _kernels().fold_products(of_product, count, queries, (halves, (vectors, extra)), whole, is_maximum)


def _weigh(rows: Side, columns: Side, cap: float, values: Array, is_transposed: bool) -> Array:
    """The transpose is the same kernel with the sides swapped: each thread then keeps samples and meets queries."""

    def in_order(a: Any, b: Any) -> tuple[Any, Any]:
        return (b, a) if is_transposed else (a, b)

    def term(exponent: Array) -> Array:
        return jnp.exp2(tiles.smaller(exponent, np.float32(cap)))

    if len(rows.points) >= PRODUCT_FROM:

        def of_product(product: Array, kept: _Vectors, met: _Vectors, _: None) -> list[Array]:
            return [term(_by_product(product, *in_order(kept, met)))]

        return _kernels().weigh_products(of_product, *in_order(*_factors(rows, columns)), values)

    def terms(kept: Side, met: tuple[Side, Sequence[Array]], _: None) -> list[Array]:
        share = term(by_differences(*in_order(kept, met[0])))
        return [share * value for value in met[1]]

    kept, met = in_order(rows, columns)
    return _kernels().fold(terms, len(values), kept, (met, values), None, False)


def _factors(rows: Side, columns: Side) -> tuple[tuple[list[Array], _Vectors], ...]:
    """Only q · x goes through the tensor cores. Norms and levels, which can be of any size, stay in float32."""
    (q, q_unit), (x, x_unit) = (_kernels().halves(side.points[:, 0]) for side in (rows, columns))
    q_norm, x_norm = ((side.points[:, 0].astype(jnp.float64) ** 2).sum(axis=0) for side in (rows, columns))
    shift = jnp.zeros_like(q_norm) if rows.level is None else rows.level
    if columns.scale is None:
        vectors = (
            _Vectors(q_unit, shift + q_norm, rows.key, None),
            _Vectors(2 * x_unit, columns.level - x_norm, columns.key, None),
        )
    else:
        vectors = (
            _Vectors(q_unit, shift, rows.key, q_norm),
            _Vectors(2 * x_unit * columns.scale, columns.level - columns.scale * x_norm, columns.key, columns.scale),
        )
    return tuple(zip((q, x), jax.tree.map(lambda a: a.astype(jnp.float32) if a.dtype == jnp.float64 else a, vectors)))


def _by_product(product: Array, row: _Vectors, column: _Vectors) -> Array:
    exponent = product * column.unit * row.unit + column.level
    if row.stretch is not None:
        exponent -= row.stretch * column.stretch
    return without_own(exponent - row.level, row.key, column.key)


# JAX cannot transpose a kernel, and its custom transposes have no second derivatives. Hence a primitive.


def _run(values: Array, *tile: Array, kernel: Any, is_transposed: bool, **_: Any) -> Array:
    return kernel(is_transposed, tile, values)


def _type(values: Any, *_: Any, sizes: tuple[int, int], is_transposed: bool, **__: Any) -> Any:
    return jax.core.ShapedArray((values.shape[0], sizes[is_transposed]), values.dtype)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Array]:
    (values, *tile), (d_values, *d_tile) = primals, tangents
    moving = {i: tangent for i, tangent in enumerate(d_tile) if not isinstance(tangent, ad.Zero)}

    def move(moved: dict[int, Array]) -> Array:
        return params["plain"](params["is_transposed"], [moved.get(i, a) for i, a in enumerate(tile)], values)

    slopes = [] if isinstance(d_values, ad.Zero) else [_linear_p.bind(d_values, *tile, **params)]
    if moving:
        slopes.append(jax.jvp(move, ({i: tile[i] for i in moving},), (moving,))[1])
    return _linear_p.bind(*primals, **params), functools.reduce(jnp.add, slopes)


def _transpose(cotangent: Any, _: Any, *tile: Array, is_transposed: bool, **params: Any) -> list[Any]:
    pulled = _linear_p.bind(ad.instantiate_zeros(cotangent), *tile, is_transposed=not is_transposed, **params)
    return [pulled, *[None] * len(tile)]


_linear_p = Primitive("jaxpr_rec_weighted_sums")
_linear_p.def_impl(_run)
_linear_p.def_abstract_eval(_type)
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
mlir.register_lowering(_linear_p, mlir.lower_fun(_run, multiple_results=False))
