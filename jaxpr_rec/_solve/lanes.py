"""Many small sequential fits at once, each in its own lane of the processor's vectors."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from jaxpr_rec._core.opaque import is_differentiated


def with_lanes_last(function: Callable[[Any, tuple[int, ...]], Any], arrays: Any, lanes: tuple[int, ...] = ()) -> Any:
    """`function(arrays, ())`. Under any `vmap` it is `function(arrays, (count,))`, with the lanes as a last axis.

    `vmap` alone would put them first, where a loop over rows reads them one number at a time. An array that the
    lanes share has 1 there. Each result must have all the lanes. For use inside `in_float64`.
    """
    if is_differentiated():  # a custom rule has no reverse mode
        return function(arrays, lanes)
    batched, before = custom_vmap(lambda arrays: function(arrays, lanes)), math.prod(lanes)

    @batched.def_vmap
    def _(size: int, are_mapped: Any, arrays: Any) -> tuple[Any, Any]:
        def merged(array: Array, is_mapped: bool) -> Array:
            array = array if lanes else array[..., None]
            if not is_mapped and array.shape[-1] == 1:
                return array
            array = jnp.moveaxis(array, 0, -2) if is_mapped else array[..., None, :]
            return jnp.broadcast_to(array, (*array.shape[:-2], size, before)).reshape(*array.shape[:-2], -1)

        def split(array: Array) -> Array:
            return jnp.moveaxis(array.reshape(*array.shape[:-1], size, *lanes), array.ndim - 1, 0)

        results = with_lanes_last(function, jax.tree.map(merged, arrays, are_mapped[0]), (size * before,))
        return jax.tree.map(split, results), jax.tree.map(lambda _: True, results)

    return batched(arrays)
