"""A JAX primitive for code that transformations must not look inside.

The wrapped function is traced only when the program is lowered. That gives it four things:

- float64 and int64, whether or not the user has enabled them;
- the name of the platform, to choose tile shapes by;
- real branches and bounded memory under `vmap`, whose lanes run one after another;
- loops of data-dependent length under `grad`, when they are written as a `Call.drive`.

The derivative and the transpose of a call are calls again, so every mode and order of differentiation works.
"""

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jaxpr_rec._core import meshes
from jaxpr_rec._core.pytree import is_concrete, rebuilder

_platform: ContextVar[str] = ContextVar("platform")
_is_differentiated: ContextVar[bool] = ContextVar("is_differentiated", default=False)


def platform() -> str:
    """The platform that the running call is being compiled for: "cpu", "tpu" or "gpu"."""
    return _platform.get(None) or jax.default_backend()


def is_differentiated() -> bool:
    """Whether the running call is being traced for its derivative, so that its loops need a fixed length."""
    return _is_differentiated.get()


@contextlib.contextmanager
def wide_types() -> Iterator[None]:
    """The settings that the library's inner code is traced under, whatever the user's are."""
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision("highest"),
    ):
        yield


def is_eager(inputs: Any) -> bool:
    """Whether a computation on these would run now. Inside the user's `jit` even one on concrete values would not."""
    return is_concrete((inputs, _probe(True)))


_probe = jax.jit(jnp.logical_not)


class Role(enum.Enum):
    """How an array of a call is divided up."""

    ROWS = enum.auto()  # an entry for each query
    COLUMNS = enum.auto()  # an entry for each sample
    WHOLE = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Call:
    """A function from a flat list of arrays to another, and how to run it."""

    function: Callable[..., Sequence[Array]]
    roles: tuple[Role, ...]
    out_roles: tuple[Role, ...]
    out_types: tuple[Any, ...]
    # Applies `function` to pieces of the arguments and adds up the results. None: apply it once, to all of them.
    drive: Callable[["Call", Sequence[Array]], Sequence[Array]] | None = None
    # (arguments, results) -> arrays with the results' derivatives in the arguments, for when `function` has none.
    surrogate: Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]] | None = None
    lanes: int = 1  # how many lanes of a vmap may run side by side

    def __call__(self, *arguments: Array) -> list[Array]:
        return _call_p.bind(*meshes.varying_alike(arguments), call=self)

    def __repr__(self) -> str:
        return "Call"


def in_float64(
    function: Callable[..., Any],
    whole: Any,
    rows: Any = None,
    *,
    out: Any = None,
    surrogate: Callable[..., Any] | None = None,
    lanes: int = 1,
) -> Any:
    """Compute `function(whole)` or `function(whole, rows)` with 64-bit types enabled. Call it under `jit`.

    The function must not close over traced values, and must narrow its results to types that the caller has.

    Args:
        function: Maps pytrees of arrays to a pytree of arrays.
        whole: Its first argument.
        rows: Its second, if row i of every result depends on row i of these arrays and on no other row.
            A `vmap` over them alone then becomes one longer call.
        out: The results' shapes and types, to save a trace.
        surrogate: Takes the arguments and then the results, and returns a pytree like the results whose
            derivative in the arguments is that of `function`.
        lanes: How many lanes of any other `vmap` may run side by side.
    """
    arguments = (whole,) if rows is None else (whole, rows)
    if out is None:
        with wide_types(), _plain_types([jax.typeof(leaf) for leaf in jax.tree.leaves(arguments)]) as plain:
            out = jax.eval_shape(function, *jax.tree.map(lambda leaf: plain(jax.typeof(leaf)), arguments))
        out = jax.tree.map(lambda t: jax.ShapeDtypeStruct(t.shape, t.dtype), out)
    leaves, rebuild = jax.tree.leaves(arguments), rebuilder(arguments)
    out_types, rebuild_out = jax.tree.leaves(out), rebuilder(out)
    n_whole = len(jax.tree.leaves(whole))

    def flat_surrogate(leaves: Sequence[Array], results: Sequence[Array]) -> list[Array]:
        assert surrogate is not None
        return jax.tree.leaves(surrogate(*rebuild(leaves), rebuild_out(results)))

    call = Call(
        lambda *leaves: jax.tree.leaves(function(*rebuild(leaves))),
        (Role.WHOLE,) * n_whole + (Role.ROWS,) * (len(leaves) - n_whole),
        (Role.WHOLE if rows is None else Role.ROWS,) * len(out_types),
        tuple(out_types),
        surrogate=surrogate and flat_surrogate,
        lanes=lanes,
    )
    return rebuild_out(call(*map(jnp.asarray, leaves)))


def _run(*arguments: Array, call: Call) -> Sequence[Array]:
    with wide_types():
        # Without the barrier XLA would fold data that the user's jit closes over, slowly, while it compiles.
        arguments = lax.optimization_barrier(arguments)
        return call.drive(call, arguments) if call.drive else call.function(*arguments)


@contextlib.contextmanager
def _plain_types(types: Sequence[Any]) -> Iterator[Callable[[Any], Any]]:
    """Trace with the compiler in charge of sharding. Yields the function that takes the rest out of a type."""
    mesh = meshes.mesh_of(types)
    if mesh is None:
        yield lambda t: t
        return
    mesh = meshes.without_explicit_axes(mesh)
    with jax.sharding.use_abstract_mesh(mesh):
        yield lambda t: jax.core.ShapedArray(
            t.shape, t.dtype, t.weak_type, sharding=NamedSharding(mesh, PartitionSpec())
        )


def _lower(name: str, context: Any, *arguments: Any, call: Call) -> Any:
    def run(*arguments: Array) -> Sequence[Array]:
        return [
            lax.with_sharding_constraint(result, t.sharding.spec) if t.sharding.mesh.explicit_axes else result
            for result, t in zip(_run(*arguments, call=call), context.avals_out)
        ]

    token = _platform.set(name)
    try:
        with jax.enable_x64(True), _plain_types(context.avals_in) as plain:
            inner = context.replace(
                avals_in=[*map(plain, context.avals_in)], avals_out=[*map(plain, context.avals_out)]
            )
            return mlir.lower_fun(run, multiple_results=True)(inner, *arguments)
    finally:
        _platform.reset(token)


def _pick(items: Sequence[Any], places: Sequence[int]) -> tuple[Any, ...]:
    return tuple(items[i] for i in places)


def _put(items: Sequence[Any], places: Sequence[int], values: Sequence[Any]) -> list[Any]:
    replacements = dict(zip(places, values, strict=True))
    return [replacements.get(i, item) for i, item in enumerate(items)]


def _derive(call: Call, function: Any, roles: Any, out_roles: Any, out_types: Any) -> Call:
    return Call(function, roles, out_roles, out_types, drive=call.drive, lanes=call.lanes)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> tuple[list[Array], list[Any]]:
    results = call(*primals)
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    moving = [i for i, t in enumerate(tangents) if not isinstance(t, ad.Zero) and t.dtype != jax.dtypes.float0]
    smooth = [i for i, result in enumerate(results) if jnp.issubdtype(result.dtype, jnp.floating)]
    if not moving or not smooth:
        return results, zeros
    saved, saved_roles = (results, call.out_roles) if call.surrogate else ([], ())
    n_primals, n_known = len(primals), len(primals) + len(saved)

    def slope(*arguments: Array) -> Sequence[Array]:
        point, saved = arguments[:n_primals], arguments[n_primals:n_known]

        def move(*moved: Array) -> Sequence[Array]:
            there = _put(point, moving, moved)
            return _pick(call.surrogate(there, saved) if call.surrogate else call.function(*there), smooth)

        token = _is_differentiated.set(True)
        try:
            return jax.jvp(move, _pick(point, moving), arguments[n_known:])[1]
        finally:
            _is_differentiated.reset(token)

    roles = call.roles + saved_roles + _pick(call.roles, moving)
    linear = _derive(call, slope, roles, _pick(call.out_roles, smooth), _pick(call.out_types, smooth))
    return results, _put(zeros, smooth, linear(*primals, *saved, *_pick(tangents, moving)))


def _transpose(cotangents: Sequence[Any], *arguments: Any, call: Call) -> list[Any]:
    linear = [i for i, argument in enumerate(arguments) if ad.is_undefined_primal(argument)]
    live = [i for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]
    blank = [None] * len(arguments)
    if not live:
        return blank
    types = tuple(arguments[i].aval for i in linear)
    origin = _put(arguments, linear, [ad.zeros_like_aval(t) for t in types])

    def pull_back(*values: Array) -> Sequence[Array]:
        point, seeds = values[: len(blank)], values[len(blank) :]
        _, vjp = jax.vjp(lambda *moved: _pick(call.function(*_put(point, linear, moved)), live), *_pick(point, linear))
        return vjp(seeds)

    transposed = _derive(call, pull_back, call.roles + _pick(call.out_roles, live), _pick(call.roles, linear), types)
    return _put(blank, linear, transposed(*origin, *_pick(cotangents, live)))


def _batch(arguments: Sequence[Array], axes: Sequence[int | None], *, call: Call) -> tuple[list[Array], list[int]]:
    mapped = [i for i, axis in enumerate(axes) if axis is not None]
    lanes = [jnp.moveaxis(arguments[i], axes[i] or 0, 0) for i in mapped]
    arguments, size = _put(arguments, mapped, lanes), len(lanes[0])
    if not call.drive and size and set(_pick(call.roles, mapped) + call.out_roles) == {Role.ROWS}:
        results = _as_more_rows(call, arguments, mapped, size)
    elif call.lanes > 1:
        results = _side_by_side(call, mapped, size)(*arguments)
    else:
        results = lax.map(lambda lane: call(*_put(arguments, mapped, lane)), lanes)
    return results, [0] * len(results)


def _as_more_rows(call: Call, arguments: Sequence[Array], mapped: Sequence[int], size: int) -> list[Array]:
    def merge(i: int, array: Array) -> Array:
        return lax.collapse(array if i in mapped else lax.broadcast(array, (size,)), 0, 2)

    merged = [merge(i, array) if call.roles[i] is Role.ROWS else array for i, array in enumerate(arguments)]
    types = tuple(jax.ShapeDtypeStruct((size * t.shape[0], *t.shape[1:]), t.dtype) for t in call.out_types)
    results = dataclasses.replace(call, out_types=types, lanes=max(1, call.lanes // size))(*merged)
    return [result.reshape(size, *t.shape) for result, t in zip(results, call.out_types)]


def _side_by_side(call: Call, mapped: Sequence[int], size: int) -> Call:
    """The call with a leading axis on its mapped arguments and on its results, `call.lanes` entries at a time."""

    def over_lanes(function: Callable[..., Any], arguments: Sequence[Array], *more: Any) -> Sequence[Array]:
        def one(lane: Any) -> Any:
            return function(_put(arguments, mapped, lane[0]), *lane[1:])

        return lax.map(one, (_pick(arguments, mapped), *more), batch_size=min(size, call.lanes))

    return Call(
        lambda *arguments: over_lanes(lambda lane: call.function(*lane), arguments),
        (Role.WHOLE,) * len(call.roles),
        (Role.WHOLE,) * len(call.out_roles),
        tuple(jax.ShapeDtypeStruct((size, *t.shape), t.dtype) for t in call.out_types),
        surrogate=call.surrogate and partial(over_lanes, jax.checkpoint(call.surrogate)),
        lanes=max(1, call.lanes // max(size, 1)),
    )


_call_p = Primitive("jaxpr_rec_call")
_call_p.multiple_results = True
_call_p.def_impl(_run)
_call_p.def_abstract_eval(lambda *types, call: [meshes.result_type(t, types) for t in call.out_types])
ad.primitive_jvps[_call_p] = _jvp
ad.primitive_transposes[_call_p] = _transpose
batching.primitive_batchers[_call_p] = _batch
mlir.register_lowering(_call_p, partial(_lower, "gpu"))
mlir.register_lowering(_call_p, partial(_lower, "cpu"), platform="cpu")
mlir.register_lowering(_call_p, partial(_lower, "tpu"), platform="tpu")
