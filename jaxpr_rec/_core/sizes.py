"""Eager calls with a changing number of rows, on programs that are compiled for only a few numbers."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpr_rec._core.checks import require_key
from jaxpr_rec._core.meshes import is_spread
from jaxpr_rec._core.opaque import is_eager
from jaxpr_rec._core.precise import Precise, aligned_copy, as_precise, done_reading

_MOST_COPIED = 2**20  # rows, beyond which a copy would cost much memory


def may_pad(model: Any, rows: Any) -> bool:
    """Whether the call runs now, on rows that NumPy can reach without a transfer."""
    is_on_host = jax.default_backend() == "cpu" or all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(rows))
    return is_on_host and is_eager((model, rows)) and not is_spread((model, rows))


def rounded_up(m: int) -> int:
    """To one of two sizes in each doubling, or of eight where the padding itself takes time."""
    return m + -m % (1 << max(0, m.bit_length() - (2 if m < 2**16 else 4)))


def in_few_sizes(
    function: Callable[..., Any], model: Any, *rows: Precise, shape: tuple[int, ...], skips_nan: bool = False
) -> Any:
    """`function(model, *rows)`, with the first axis of each result turned into `shape`.

    Eager calls add rows of zeros, or of NaN if the function passes over those at less cost.
    """
    m, size = len(rows[0]), rounded_up(len(rows[0]))
    if size == m or not may_pad(model, rows):
        found = done_reading((model, rows), function(model, *rows))
        return found if shape == (m,) else jax.tree.map(lambda a: a.reshape((*shape, *a.shape[1:])), found)
    longer = (_with_nan(part, size) if skips_nan else padded(part, size) for part in rows)
    return first_rows(function(model, *longer), shape)


def draws(function: Callable[..., Any], model: Any, key: jax.Array, n: int, **static: Any) -> Any:
    """`function(model, key, n=n)`, whose first rows must be the same however many more it is asked for."""
    require_key(key)
    size = rounded_up(n) if may_pad(model, key) and jax.config.values.get("jax_threefry_partitionable", True) else n
    found = function(model, key, n=size, **static)
    return found if size == n else first_rows(found, (n,))


def first_rows(found: Any, shape: tuple[int, ...]) -> Any:
    """As many as fill `shape`. NumPy cuts them, because JAX would compile for each number."""

    def first(array: Any) -> np.ndarray:
        return np.asarray(array)[: math.prod(shape)].reshape((*shape, *array.shape[1:]))

    if isinstance(found, Precise) and found.bits is not None:  # which users read as NumPy
        return Precise(bits=first(found.bits))
    return jax.tree.map(lambda array: jax.device_put(first(array)), found)


def with_absent_rows(rows: Any, weights: Precise | None) -> tuple[Any, Precise | None]:
    """A pytree of rows and their weights. Eager calls get more of both, with zero weight."""
    n = len(jax.tree.leaves(rows)[0])
    if n == rounded_up(n) or n > _MOST_COPIED or not may_pad(None, (rows, weights)):
        return rows, weights
    weights = Precise(np.ones(n, np.float32)) if weights is None else weights
    return padded((rows, weights), rounded_up(n))


def exp(logs: jax.Array) -> jax.Array:
    """`jnp.exp`, which compiles nothing for a new shape."""
    if not may_pad(None, logs):
        return jnp.exp(logs)
    with np.errstate(over="ignore", under="ignore"):
        return jax.device_put(np.exp(np.asarray(logs)))


def padded(rows: Any, size: int) -> Any:
    """A pytree of rows on the host, with rows of zeros added to make `size`."""
    return jax.tree.map(lambda array: array if len(array) == size else aligned_copy(np.asarray(array), size), rows)


def _with_nan(rows: Precise, size: int) -> Precise:
    def pad(array: Any) -> np.ndarray:
        return aligned_copy(np.asarray(array), size, 255)  # which is NaN in a float of any width, and in `Precise.bits`

    is_whole = rows.bits is None and not jnp.issubdtype(rows.value.dtype, jnp.floating)
    return jax.tree.map(pad, as_precise(np.asarray(rows.value), "q") if is_whole else rows)
