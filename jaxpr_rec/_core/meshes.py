"""What the types of arrays say about the devices that they are spread over."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec


def mesh_of(types: Sequence[Any]) -> AbstractMesh | None:
    """The mesh that any of these array types lives on."""
    return next((t.sharding.mesh for t in types if not t.sharding.mesh.empty), None)


def free_axes(mesh: AbstractMesh | None) -> tuple[Any, ...]:
    """The axes over which the library may divide work: those that the user's own `shard_map` has not taken."""
    if mesh is None:
        return ()
    return tuple(name for name, size in mesh.shape.items() if size > 1 and name not in mesh.manual_axes)


def is_spread(tree: Any) -> bool:
    return bool(free_axes(mesh_of([jax.typeof(leaf) for leaf in jax.tree.leaves(tree) if not _is_local(leaf)])))


def _is_local(leaf: Any) -> bool:
    """Ten times quicker to tell than its type."""
    if isinstance(leaf, jax.core.Tracer):
        return False
    return not isinstance(getattr(leaf, "sharding", None), NamedSharding)


def is_in_host_memory(leaf: Any) -> bool:
    """Whether NumPy can read it where it lies."""
    devices: Any = leaf.sharding.device_set if isinstance(leaf, jax.Array) else None
    return devices is None or [device.platform for device in devices] == ["cpu"]


def without_explicit_axes(mesh: AbstractMesh) -> AbstractMesh:
    """The mesh with the compiler in charge of its Explicit axes, on which sorts, gathers and scans would raise."""
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto)) if mesh.explicit_axes else mesh


def result_type(result: Any, arguments: Sequence[Any]) -> Any:
    """The full type of a result. Unless it says otherwise, its rows lie where an argument's as many rows do."""
    mesh = mesh_of(arguments)
    if mesh is None:
        return jax.core.ShapedArray(result.shape, result.dtype)
    if getattr(result, "sharding", None) is not None and not result.sharding.mesh.empty:
        spec = result.sharding.spec
    else:
        split = (t.sharding.spec[0] for t in arguments if t.shape and t.shape[:1] == result.shape[:1])
        first = next((axes for axes in split if axes is not None), None)
        spec = PartitionSpec(*[first, *[None] * len(result.shape)][: len(result.shape)])
    full = jax.core.ShapedArray(result.shape, result.dtype, sharding=NamedSharding(mesh, spec))
    varying = max((t.manual_axis_type for t in arguments), key=lambda kind: len(kind.varying))
    return full.update(manual_axis_type=varying)


def varying_alike(arrays: Sequence[Array]) -> Sequence[Array]:
    """Inside a `shard_map`, mark each array as varying over every axis that any does. That makes gradients add up."""
    own = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    every = frozenset().union(*own)
    return [a if axes == every else lax.pcast(a, tuple(every - axes), to="varying") for a, axes in zip(arrays, own)]
