"""A loop of tiny steps as one piece of machine code. For use inside `in_float64`."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxpr_rec._core.opaque import is_differentiated, platform


def as_one_kernel(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, which on a CPU runs on one thread with no dispatch between its operations.

    XLA does this by itself only for loops that touch under a kilobyte. The function must return arrays, and use no
    sort, scatter, random bits or linear algebra.
    """
    if platform() != "cpu" or is_differentiated():
        return function(*arguments)
    result = jax.jit(lambda *arguments: function(*arguments))(*arguments)
    return set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")
