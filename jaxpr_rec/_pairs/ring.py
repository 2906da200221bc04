"""Work divided among devices. The samples stay where they are, and everything here runs inside `in_float64`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxpr_rec._core.meshes import free_axes


def device_count() -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in _axes())


def around(meet: Callable[..., Any], merge: Callable[[Any, Any], Any], rows: Any, columns: Any, whole: Any) -> Any:
    """Merge `meet(rows, columns, index, whole)` over all shards of the columns, for all rows.

    Each device keeps its shard of the columns, and the shards of rows pass from device to device with their
    results. `index` numbers a shard's columns, and is -1 for padding. Results may have spare rows at the end.
    """
    axes, count = _axes(), device_count()
    onward = [(device, (device + 1) % count) for device in range(count)]

    def on_device(rows: Any, columns: Any, whole: Any) -> Any:
        def step(carry: Any, turn: Array) -> Any:
            rows, so_far = carry
            found = meet(rows, *columns, whole)
            so_far = jax.tree.map(lambda a, b: jnp.where(turn == 0, a, b), found, merge(so_far, found))
            return lax.ppermute((rows, so_far), axes, onward), None

        start = jax.tree.map(jnp.zeros_like, jax.eval_shape(meet, rows, *columns, whole))
        return lax.scan(step, (rows, start), jnp.arange(count))[0][1]

    split, shared = PartitionSpec(axes), PartitionSpec()
    mapped = jax.shard_map(
        on_device, in_specs=(split, split, shared), out_specs=split, axis_names=set(axes), check_vma=False
    )
    return mapped(_padded(rows), _numbered(columns), whole)


def total(function: Callable[..., Array], columns: Any, whole: Any) -> Array:
    """The sum of `function(columns, index, whole)` over the shards of the columns."""
    axes = _axes()

    def on_device(columns: Any, whole: Any) -> Array:
        return lax.psum(function(*columns, whole), axes)

    split, shared = PartitionSpec(axes), PartitionSpec()
    mapped = jax.shard_map(on_device, in_specs=(split, shared), out_specs=shared, axis_names=set(axes), check_vma=False)
    return mapped(_numbered(columns), whole)


def divided(array: Array) -> Array:
    """The array with its rows divided among the devices."""
    return lax.with_sharding_constraint(array, PartitionSpec(_axes()))


def _axes() -> tuple[Any, ...]:
    return free_axes(jax.sharding.get_abstract_mesh())


def _padded(tree: Any) -> Any:
    """Rows of zeros at the end, so that every device gets as many."""
    return jax.tree.map(lambda a: jnp.pad(a, [(0, -len(a) % device_count())] + [(0, 0)] * (a.ndim - 1)), tree)


def _numbered(columns: Any) -> tuple[Any, Array]:
    n = len(jax.tree.leaves(columns)[0])
    index = jnp.arange(n + -n % device_count(), dtype=jnp.int32)
    return _padded(columns), jnp.where(index < n, index, -1)
