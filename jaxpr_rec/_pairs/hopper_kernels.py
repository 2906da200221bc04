"""Mosaic GPU kernels that reduce a function of pairs over one tile. They know nothing of Gaussians.

Rows and columns are pytrees of arrays shaped (..., size), with sizes that are multiples of 128. A block of threads
takes some rows and one span of the columns, and sums them in float32 in two short levels. Spans are added in float64.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu

from jaxpr_rec._core import tuning
from jaxpr_rec._core.pytree import rebuilder
from jaxpr_rec._pairs.tiles import ceil_div

mg: Any = mosaic_gpu  # whose signatures differ in the older JAX that types may be checked against
Terms = Callable[..., Sequence[Array]]

_THREADS = 128
_STEP = 64  # columns in the inner level of a sum, and most steps in the outer level
_UNROLL = 8
_BLOCKS = 2048  # to aim for in a launch: many for each of an H100's 132 cores


def fold(terms: Terms, count: int, rows: Any, columns: Any, whole: Any, largest: bool) -> Array:
    """(count, rows) sums or maxima of `terms(rows, column, whole)`. Each thread keeps a few rows in registers."""
    m, n = _size(rows), _size(columns)
    held = count * 2 + sum(math.prod(a.shape[:-1]) for a in jax.tree.leaves(rows))  # registers for each row
    height = _THREADS * _divisor(m // _THREADS, min(8, 128 // held))
    steps = _steps(m // height, n)
    combine = jnp.maximum if largest else jnp.add

    def body(rows: Any, columns: Any, whole: Any, out: Any) -> None:
        mine, span = pl.ds(lax.axis_index("rows") * height, height), lax.axis_index("span")
        own, constants = _read(rows, lambda ref, at: ref[(*at, mine)]), _scalars(whole)
        start = [jnp.full(height, -jnp.inf if largest else 0, jnp.float32)] * count

        def add_column(j: Array, totals: list[Array]) -> list[Array]:
            return list(map(combine, totals, terms(own, _read(columns, lambda ref, at: ref[(*at, j)]), constants)))

        def step(i: Array, totals: list[Array]) -> list[Array]:
            def add_few(k: Array, sums: list[Array]) -> list[Array]:
                for u in range(_UNROLL):
                    sums = add_column((span * steps + i) * _STEP + k * _UNROLL + u, sums)
                return sums

            return list(map(combine, totals, _loop(_STEP // _UNROLL, add_few, start)))

        for k, total in enumerate(_loop(steps, step, start)):
            out[span, k, mine] = total

    spans = n // (steps * _STEP)
    return _join(_launch(body, (m // height, spans), (spans, count, m), (), rows, columns, whole), largest)


def fold_products(terms: Terms, count: int, rows: Any, columns: Any, whole: Any, largest: bool) -> Array:
    """`fold` of `terms(product, rows, columns, whole)`, where each side is (its `halves`, a pytree of vectors)."""
    height = 128 if count == 1 else 64  # as many as stay in registers
    combine = jnp.maximum if largest else jnp.add

    def start() -> list[Array]:
        return [mg.layout_cast(jnp.full(height, -jnp.inf if largest else 0, jnp.float32), _along(0))] * count

    def add(totals: list[Array], found: Sequence[Array], _: Any) -> list[Array]:
        return [combine(total, a.max(1) if largest else a.sum(1)) for total, a in zip(totals, found)]

    def write(out: Any, mine: Any, totals: list[Array]) -> None:
        for k, total in enumerate(totals):
            out[k, mine] = total

    out = (count, _size(rows[1]))
    return _join(_over_products(terms, rows, columns, whole, [], height, out, start, add, write), largest)


def weigh_products(terms: Terms, rows: Any, columns: Any, values: Array) -> Array:
    """(count, rows) sums over the columns of the one term times (count, columns) values, as a second product.

    Terms and values can be of any size, so they are split into bfloat16, which has float32's range. The values keep
    all 24 bits, because sums of them cancel. A term's 16 bits serve all values alike, so its error does not grow.
    """
    height, width, is_interpreted = 64, ceil_div(len(values), 8) * 8, _is_interpreted()
    pieces: list[Array] = []
    rest = jnp.pad(values, ((0, width - len(values)), (0, 0)))
    for _ in range(3):
        piece = lax.reduce_precision(rest, 8, 7)
        pieces, rest = [*pieces, piece.astype(jnp.bfloat16)], rest - piece

    def start() -> Array:
        return mg.layout_cast(jnp.zeros((height, width), jnp.float32), mg.Layout.WGMMA)

    def add(total: Array, found: Sequence[Array], pieces: Any) -> Array:
        high = found[0].astype(jnp.bfloat16)
        low = (found[0] - high.astype(jnp.float32)).astype(jnp.bfloat16)

        def multiply(high: Any, low: Any) -> Array:
            return _product([(high, pieces[2]), *((a, pieces[k]) for k in (1, 0) for a in (low, high))])

        return total + (_from_shared_memory(multiply, high, low) if is_interpreted else multiply(high, low))

    def write(out: Any, mine: Any, total: Array) -> None:
        out[mine] = total

    out = (_size(rows[1]), width)
    return _join(_over_products(terms, rows, columns, None, pieces, height, out, start, add, write)).T[: len(values)]


def halves(points: Array) -> tuple[list[Array], Array]:
    """Two float16 (size, width) arrays and a unit for each of the (d, size) points: point = (high + low) · unit.

    The unit is a power of two that brings the point's largest coordinate to 2^13, so float16's range is no limit.
    """
    largest = jnp.maximum(jnp.abs(points).max(axis=0), np.float32(2.0**-30))
    binade = lax.bitcast_convert_type(largest, jnp.int32) & np.int32(0x7F800000)
    unit = lax.bitcast_convert_type(binade, jnp.float32) * np.float32(2.0**-13)
    scaled = jnp.pad((points / unit).T, ((0, 0), (0, -len(points) % 16)))
    high = lax.reduce_precision(scaled, 5, 10)  # a cast there and back could be optimised away
    return [high.astype(jnp.float16), (scaled - high).astype(jnp.float16)], unit


def _over_products(
    terms: Terms,
    rows: Any,
    columns: Any,
    whole: Any,
    values: list[Array],
    height: int,
    out: tuple[int, ...],
    start: Callable[[], Any],
    add: Callable[..., Any],
    write: Callable[..., None],
) -> Array:
    """Stream the columns through shared memory, and `add` up the terms of each (height, step) patch of pairs."""
    m, n, width = _size(rows[1]), _size(columns[1]), rows[0][0].shape[1]
    steps = _steps(m // height, n)

    def body(rows: Any, columns: Any, values: Any, whole: Any, out: Any, high: Any, low: Any, arrived: Any) -> None:
        mine, span = pl.ds(lax.axis_index("rows") * height, height), lax.axis_index("span")
        for source, copy in zip(rows[0], (high, low)):
            mg.copy_gmem_to_smem(source.at[mine], copy, arrived)
        own = jax.tree.map(lambda ref: mg.load(ref.at[mine], layout=_along(0), optimized=False), rows[1])
        constants = _scalars(whole)
        mg.barrier_wait(arrived)
        vectors, rebuild = jax.tree.leaves(columns[1]), rebuilder(columns[1])

        def step(_: Any, their_high: Any, their_low: Any, *rest: Any) -> Any:
            # Tensor cores truncate to the size of the running sum, so the small products go first.
            product = _product([(low, their_high), (high, their_low), (high, their_high)])
            theirs = rebuild([mg.load(ref, layout=_along(1)) for ref in rest[: len(vectors)]])
            found = terms(product, _spread(own, product.shape, 0), _spread(theirs, product.shape, 1), constants)
            return add(rest[-1], found, rest[len(vectors) : -1])

        first = span * steps
        specs = [mg.BlockSpec((_STEP, width), lambda j: (first + j, 0), transforms=_swizzled(width))] * 2
        specs += [mg.BlockSpec((_STEP,), lambda j: (first + j,))] * len(vectors)
        specs += [mg.BlockSpec((a.shape[0], _STEP), lambda j: (0, first + j), transforms=_swizzled(64)) for a in values]
        run = mg.emit_pipeline(step, grid=(steps,), in_specs=specs, max_concurrent_steps=2, init_carry=start())
        write(out.at[span], mine, run(*columns[0], *vectors, *values))

    half = mg.SMEM((height, width), jnp.float16, transforms=_swizzled(width))
    spans, scratch = n // (steps * _STEP), (half, half, mg.Barrier(num_arrivals=2))
    return _launch(body, (m // height, spans), (spans, *out), scratch, rows, columns, values, whole)


def _product(factors: Sequence[tuple[Any, Any]]) -> Array:
    """Σ a bᵀ on the tensor cores."""

    def multiply(total: Any) -> Array:
        for a, b in factors:
            mg.wgmma(total, a, b.transpose((1, 0)))
        return total[...]

    return pl.run_scoped(multiply, mg.ACC(tuple(side.shape[0] for side in factors[0]), jnp.float32))


def _from_shared_memory(function: Callable[..., Array], *factors: Array) -> Array:
    """The hardware takes a product's first factor from registers, but the interpreter does not."""

    def run(*copies: Any) -> Array:
        for copy, factor in zip(copies, factors):
            copy[...] = factor
        mg.commit_smem()
        return function(*copies)

    return pl.run_scoped(run, *(mg.SMEM(a.shape, a.dtype, transforms=_swizzled(a.shape[1])) for a in factors))


def _swizzled(width: int) -> tuple[Any, ...]:
    """How the tensor cores want rows of this many 16-bit numbers to lie in shared memory."""
    run = math.gcd(width, 64)
    return mg.TilingTransform((8, run)), mg.SwizzleTransform(2 * run)


def _along(axis: int) -> Any:
    """The layout of a vector that runs along one axis of a product."""
    return mg.Layout.WGMMA.reduce(1 - axis)


def _spread(vectors: Any, shape: tuple[int, ...], axis: int) -> Any:
    return jax.tree.map(lambda a: mg.layout_cast(lax.broadcast_in_dim(a, shape, (axis,)), mg.Layout.WGMMA), vectors)


def _read(refs: Any, load: Callable[[Any, tuple[int, ...]], Array]) -> Any:
    """Load along each array's last axis. Its other axes become nested lists, as registers cannot be indexed."""

    def nest(ref: Any, at: tuple[int, ...] = ()) -> Any:
        return load(ref, at) if len(at) == ref.ndim - 1 else [nest(ref, (*at, i)) for i in range(ref.shape[len(at)])]

    return jax.tree.map(nest, refs)


def _scalars(refs: Any) -> Any:
    return jax.tree.map(lambda ref: [ref[i] for i in range(ref.shape[0])], refs)


def _loop(count: int, step: Callable[[Array, Any], Any], start: Any) -> Any:
    return lax.fori_loop(np.int32(0), np.int32(count), step, start)


def _size(side: Any) -> int:
    return jax.tree.leaves(side)[0].shape[-1]


def _divisor(number: int, most: int) -> int:
    return max(k for k in range(1, max(1, most) + 1) if number % k == 0)


def _steps(row_blocks: int, columns: int) -> int:
    """The steps in a span. The fewer the rows, the more spans it takes to keep every core busy."""
    blocks = 2 if _is_interpreted() else _BLOCKS
    return _divisor(columns // _STEP, min(_STEP, row_blocks * (columns // _STEP) // blocks))


def _join(spans: Array, largest: bool = False) -> Array:
    return spans.max(axis=0) if largest else spans.sum(axis=0, dtype=jnp.float64)


def _is_interpreted() -> bool:
    return tuning.current().kernel == "interpret"


def _launch(
    body: Callable[..., None], grid: tuple[int, int], shape: tuple[int, ...], scratch: Any, *inputs: Any
) -> Any:
    """Run `body(*inputs, out, *scratch)` on references, once for each block of rows and span of columns."""
    leaves, rebuild = jax.tree.leaves(inputs), rebuilder(inputs)
    out = jax.ShapeDtypeStruct(shape, jnp.float32)

    def jaxpr_rec_tile(*refs: Any) -> None:  # the name that a profiler shows
        body(*rebuild(refs[: len(leaves)]), *refs[len(leaves) :])

    def run(interpret: Any, *leaves: Array) -> Array:
        options = mg.CompilerParams(approx_math=True, lowering_semantics=mg.LoweringSemantics.Warpgroup)
        with jax.enable_x64(False):
            return mg.kernel(
                jaxpr_rec_tile,
                out_type=out,
                scratch_types=scratch,
                grid=grid,
                grid_names=("rows", "span"),
                compiler_params=options,
                interpret=interpret,
            )(*leaves)

    if not _is_interpreted():
        return run(None, *leaves)
    # The interpreter has ordered effects, which the engine's primitive cannot carry. So it runs as its own program.
    return jax.pure_callback(jax.jit(functools.partial(run, mg.InterpretGPUParams())), out, *leaves)
