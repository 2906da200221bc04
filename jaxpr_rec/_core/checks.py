"""Input checks, written once: they raise on concrete values, and give a status on traced ones."""

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from jaxpr_rec._core.meshes import is_in_host_memory
from jaxpr_rec._core.precise import Precise, as_precise
from jaxpr_rec._core.pytree import is_concrete
from jaxpr_rec._core.report import Status


class Check(NamedTuple):
    """A condition on some inputs.

    `holds` gets their values as NumPy or JAX arrays, so it uses operators and methods only. It returns booleans
    with rows along the first axis. `complaint` may name the first `{row}` in which one is false.
    The check is skipped when its first input is None.
    """

    status: Status
    complaint: str
    holds: Callable[..., Any]
    inputs: tuple[Precise | None, ...]


def require(checks: Iterable[Check]) -> None:
    """Raise a ValueError for the first check that fails, among those whose inputs are concrete."""
    for check in checks:
        if check.inputs[0] is None or not is_concrete(check.inputs):
            continue
        with jax.ensure_compile_time_eval():
            holds = check.holds(*(None if value is None else _inspect(value) for value in check.inputs))
            if not holds.all():
                if not getattr(holds, "is_fully_addressable", True):
                    holds = multihost_utils.process_allgather(holds, tiled=True)
                row = int(np.argwhere(np.atleast_1d(~np.asarray(holds)))[0, 0])
                raise ValueError(check.complaint.format(row=row))


def status_of(checks: Iterable[Check]) -> Array:
    """The status of the first check that fails. For use inside `in_float64`."""
    status = jnp.int32(Status.OK)
    for check in reversed([check for check in checks if check.inputs[0] is not None]):
        holds = check.holds(*(None if value is None else value.wide() for value in check.inputs))
        status = jnp.where(holds.all(), status, jnp.int32(check.status))
    return status


def finite(values: Any) -> Any:
    return jnp.isfinite(values) if isinstance(values, jax.Array) else np.isfinite(values)


def positive(values: Any) -> Any:
    return (values > 0) & (values < math.inf)


def one_of(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """A count that sets a shape or the length of a loop."""
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or not least <= value < 2**31:
        raise ValueError(f"{name} must be a whole number, at least {least} and not traced, but is {value!r}.")
    return int(value)


def require_key(key: Any, is_optional: bool = False) -> None:
    is_typed = isinstance(key, jax.Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) and not key.ndim
    is_raw = isinstance(key, jax.Array | np.ndarray) and key.dtype == np.uint32 and key.ndim == 1
    if not (is_typed or is_raw or (is_optional and key is None)):
        raise ValueError(f"key must be like jax.random.key(0), not {key!r}.")


def require_room(what: str, size: int, remedy: str) -> None:
    """Refuse at once a request of `size` bytes that the device cannot hold."""
    try:
        if size > (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2**62):
            raise MemoryError
        np.empty(size if jax.default_backend() == "cpu" else 0, np.uint8)  # reserves the pages, and touches none
    except MemoryError:
        raise ValueError(f"{what} would need {size / 2**30:,.1f} GiB, which is more than there is. {remedy}") from None


def as_samples(x: Any, name: str = "x") -> Precise:
    """Samples as n rows of d features."""
    x = as_precise(x, name)
    if x.ndim not in (1, 2) or 0 in x.shape:
        raise ValueError(f"{name} must have shape (n, d) or (n,), with at least one sample, but has shape {x.shape}.")
    return x.reshape(len(x), -1)


def as_queries(q: Any, d: int, name: str = "q") -> tuple[Precise, tuple[int, ...]]:
    """Queries as m rows of d features, and the shape of a result that has one number for each."""
    q = as_precise(q, name)
    if d == 1 and q.ndim <= 1:
        shape = q.shape
    elif q.ndim and q.shape[-1] == d:
        shape = q.shape[:-1]
    else:
        raise ValueError(
            f"{name} must have {d} feature(s) along its last axis, like the samples, but has shape {q.shape}."
        )
    return q.reshape(math.prod(shape), d), shape


def as_column(values: Any, n: int, name: str) -> Precise | None:
    """One number for each of n rows, or None."""
    if values is None:
        return None
    values = as_precise(values, name)
    if values.shape not in ((n,), (n, 1)):
        raise ValueError(f"{name} must have one entry for each of the {n} rows, but has shape {values.shape}.")
    return values.reshape(n)


def _inspect(value: Precise) -> Any:
    """The values where they are cheapest to test: NumPy for what is in host memory already."""
    array = value.read()
    return np.asarray(array) if isinstance(array, jax.Array) and is_in_host_memory(array) else array
