"""The core of a fit or a method: a jitted function whose body has float64, whatever the user has enabled."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.opaque import in_float64, is_differentiated, is_eager, platform
from jaxpr_rec._core.precise import Precise, as_precise, done_reading, float_type, on_device, pack
from jaxpr_rec._core.progress import with_bar
from jaxpr_rec._core.report import Report, Screened, Status
from jaxpr_rec._core.sizes import may_pad, padded, rounded_up

Function = Callable[..., Any]

_BYTES_SIDE_BY_SIDE = 2**28  # of arguments, over all the lanes of a vmap that run at once
_VALUES_IN_A_BLOCK = 2**19
_LARGE = 2**22


def wide(function: Function, *, surrogate: Function | None = None, lanes: int | Function | None = None) -> Function:
    """Compile `function(*pytrees, **static)` with 64-bit types enabled. Its keywords are static.

    Floats in its result are narrowed to the user's type, except those wrapped as `Precise(array)`, which keep their
    digits. If an argument is `Screened` and has a bad status, they all turn to NaN, as do their derivatives,
    and each `Report` in the result takes that status.

    Args:
        function: It must not call a jitted function that asks for `platform` or `is_differentiated`.
        surrogate: Takes the arguments, then the result, then the keywords. It returns a pytree like the result whose
            first derivative in the arguments is that of `function`: one Newton step from an optimum, for example.
        lanes: How many lanes of a `vmap` may run side by side, or a function of the arguments that says so.
            By default, as many as have 256 MiB of arguments.
    """

    @functools.partial(jax.jit, static_argnums=(1, 2))
    def run(arguments: tuple[Any, ...], keywords: tuple[tuple[str, Any], ...], dtype: np.dtype) -> Any:
        static = dict(keywords)

        def narrowed(inner: Function) -> Function:
            return lambda *given: _narrow(_screened(functools.partial(inner, **static), *given), dtype)

        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arguments))
        count = lanes(*arguments, **static) if callable(lanes) else lanes or _BYTES_SIDE_BY_SIDE // max(size, 1)
        slopes = None if surrogate is None else narrowed(surrogate)
        return in_float64(narrowed(function), arguments, surrogate=slopes, lanes=max(count, 1))

    @functools.wraps(function)
    def call(*arguments: Any, **static: Any) -> Any:
        keywords, dtype = tuple(sorted(static.items())), float_type()
        if not any(map(_is_large_on_host, jax.tree.leaves(arguments))) or not is_eager(arguments):
            return done_reading(arguments, run(arguments, keywords, dtype))
        with jax.enable_x64(True):
            arguments = jax.tree.map(_moved, arguments, is_leaf=lambda node: isinstance(node, Precise))
            return run(arguments, keywords, dtype)

    return call


def by_rows(function: Function) -> Function:
    """Like `wide`, for `function(model, rows, **static)` whose result has a row for each row of a `Precise`.

    A row that is not finite gets NaN. Eager calls go in blocks of a few fixed sizes, so that a new number of rows
    seldom compiles anything, and memory stays small.
    """

    @functools.partial(jax.jit, static_argnums=(2, 3, 4))
    def run(model: Any, rows: Precise, keywords: tuple[tuple[str, Any], ...], dtype: np.dtype, packs: bool) -> Any:
        def inner(model: Any, rows: Precise) -> Any:
            factor = jnp.where(jnp.isfinite(rows.wide()).all(axis=1), 1.0, np.nan)
            result = function(model, rows, **dict(keywords))
            result = _map_floats(lambda a: (a.T * factor).T, result)
            return _narrow(result, dtype) if packs or not isinstance(result, Precise) else result

        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves((model, rows)))
        return in_float64(inner, model, rows, lanes=max(1, _BYTES_SIDE_BY_SIDE // max(size, 1)))

    @functools.wraps(function)
    def call(model: Any, rows: Precise, **static: Any) -> Any:
        keywords, m, dtype = tuple(sorted(static.items())), len(rows), float_type()
        if not m:  # one row stands in, to give the shapes
            found = call(model, jax.tree.map(lambda a: np.zeros((1, *a.shape[1:]), a.dtype), rows), **static)
            return jax.tree.map(lambda a: a[:0], found)
        if not may_pad(model, rows):
            return done_reading(rows, run(model, rows, keywords, dtype, True))
        size = min(max(64, rounded_up(m)), block_rows(rows.shape[1]))
        rows = jax.tree.map(np.asarray, _plain(rows))
        starts = range(0, m, size)
        starts = with_bar(starts, "Scoring") if len(starts) > 8 else starts  # type: ignore[assignment]
        with jax.enable_x64(True):
            parts = [run(model, padded(rows[start : start + size], size), keywords, dtype, False) for start in starts]
        found = jax.tree.map(lambda *blocks: _joined(blocks)[:m], *parts)
        is_wide = isinstance(found, Precise) and dtype != np.float64  # on the host its bits are only a view
        return as_precise(found.value, "x") if is_wide else jax.tree.map(jax.device_put, found)

    return call


def _joined(blocks: tuple[Array, ...]) -> np.ndarray:
    return np.asarray(blocks[0]) if len(blocks) == 1 else np.concatenate(blocks)


def block_rows(d: int) -> int:
    """How many rows of d features to handle at once: a power of two."""
    return 1 << max(6, (_VALUES_IN_A_BLOCK // d).bit_length() - 1)


def first_fault(*statuses: Any) -> Array:
    """The first of these that is not OK."""
    return functools.reduce(lambda a, b: jnp.where(a == Status.OK, b, a), statuses, jnp.int32(0)).astype(jnp.int32)


def spoiled(tree: Any, status: Any) -> Any:
    """The tree, unless the status is a fault: then its floats are NaN and its reports take that status."""

    def amend(node: Any) -> Any:
        if isinstance(node, Report):
            return dataclasses.replace(node, status=first_fault(status, node.status))
        return _map_floats(functools.partial(_poisoned, status), node)

    return jax.tree.map(amend, tree, is_leaf=lambda node: isinstance(node, Report | Precise))


def _poisoned(status: Any, array: Array) -> Array:
    """A product, because selecting NaN would leave a silent zero derivative."""
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    return array * jnp.where(status == Status.OK, 1, np.nan).astype(array.dtype) if is_float else array


def _screened(function: Function, arguments: tuple[Any, ...], *result: Any) -> Any:
    statuses = [argument.status for argument in arguments if isinstance(argument, Screened)]  # type: ignore[attr-defined]
    if not statuses:
        return function(*arguments, *result)
    status = first_fault(*statuses)
    if is_differentiated():  # a mask on the way back could turn NaN into 0
        arguments = jax.tree.map(functools.partial(_poisoned, status), arguments)
    return spoiled(function(*arguments, *result), status)


def _is_large_on_host(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.size > _LARGE


def _moved(node: Any) -> Any:
    """By a copy that is three times quicker than jit's."""
    return on_device(_plain(node) if isinstance(node, Precise) and _is_large_on_host(node.bits) else node)


def _plain(numbers: Precise) -> Precise:
    """As float64, which is quicker to read than its bits, for a call under `enable_x64`."""
    return numbers if platform() == "tpu" else Precise(numbers.read(), rest=numbers.rest)


def _map_floats(change: Function, tree: Any) -> Any:
    def visit(node: Any) -> Any:
        if isinstance(node, Precise):
            return Precise(change(node.wide()), rest=node.rest)
        node = jnp.asarray(node)
        return change(node) if jnp.issubdtype(node.dtype, jnp.floating) else node

    return jax.tree.map(visit, tree, is_leaf=lambda node: isinstance(node, Precise))


def _narrow(tree: Any, dtype: np.dtype) -> Any:
    def visit(node: Any) -> Any:
        if isinstance(node, Precise):
            return dataclasses.replace(pack(node.wide(), dtype), rest=node.rest)
        node = jnp.asarray(node)
        if jnp.issubdtype(node.dtype, jnp.floating):
            return node.astype(dtype)
        return node.astype(jnp.int32) if node.dtype == jnp.int64 else node

    return jax.tree.map(visit, tree, is_leaf=lambda node: isinstance(node, Precise))
