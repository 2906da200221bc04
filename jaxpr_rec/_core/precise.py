"""Numbers that keep all their digits on the way through `jit`."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.meshes import is_spread
from jaxpr_rec._core.opaque import platform
from jaxpr_rec._core.pytree import describe, is_concrete, pytree

_LAST_EXACT_INTEGER = 2**53


@pytree
class Precise:
    """An array of real numbers that `jit` cannot round. `precise` makes one; index it by rows."""

    value: Any = None  # the numbers, or with `bits` their float32 roundings, which carry derivatives
    bits: Any = None  # float64 numbers as pairs of uint32, in a last axis of two
    rest: Any = None  # what float64 could not hold, as with nanosecond timestamps

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape if self.bits is None else self.bits.shape[:-1]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> "Precise":
        if isinstance(rows, tuple) or rows is Ellipsis:
            raise IndexError("A Precise array is indexed by rows only. Select columns before calling precise().")
        if not isinstance(rows, slice) and np.ndim(rows) == 0 and is_spread(self):
            # To slice one row out, XLA would gather them all.
            chosen = jnp.arange(len(self)) == rows % len(self)
            return jax.tree.map(lambda a: jnp.where(chosen, a.T, 0).sum(axis=-1, dtype=a.dtype).T, self)
        return jax.tree.map(lambda leaf: leaf[rows], self)

    def __repr__(self) -> str:
        return describe(self.read()) if is_concrete(self) else f"Precise{list(self.shape)}"

    def reshape(self, *shape: int) -> "Precise":
        return jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[self.ndim :]), self)

    def read(self) -> Any:
        """The numbers as a user should get them: NumPy float64 if that keeps more digits and they are concrete."""
        if self.bits is None:
            return self.value
        if is_concrete(self):
            return np.ascontiguousarray(self.bits).view(np.float64)[..., 0][()]
        return _decode(self.bits, float_type()) if self.value is None else self.value

    def wide(self) -> Array:
        """The nearest float64 numbers. For use inside `in_float64`, like `parts` and `pack`."""
        if self.bits is None:
            return self.value.astype(jnp.float64)
        if platform() == "tpu":  # which emulates float64, and so cannot reinterpret bits as one
            exact = _decode(self.bits, jnp.float64)
        else:
            low, high = (self.bits[..., k].astype(jnp.uint64) for k in range(2))
            exact = lax.bitcast_convert_type(high << 32 | low, jnp.float64)
        return exact if self.value is None else with_slope_of(exact, self.value.astype(jnp.float64))

    def parts(self) -> tuple[Array, ...]:
        """One or two float64 arrays whose sum is exactly these numbers."""
        if self.rest is not None:
            return self.wide(), lax.stop_gradient(self.rest).astype(jnp.float64)
        if self.bits is None and self.value.dtype in (jnp.int64, jnp.uint64):
            low = self.value % 2048
            return two_sum((self.value - low).astype(jnp.float64), low.astype(jnp.float64))
        return (self.wide(),)


def precise(x: Any) -> Precise:
    """Wrap data so that it keeps every digit when it passes through your own `jit`, `vmap` or `scan`.

    Unless `jax_enable_x64` is on, JAX narrows float64 and int64 arguments to 32 bits before your function sees
    them. Every function of this library accepts the result in place of an array.

    >>> import jax, numpy as np, jaxpr_rec as pr
    >>> seconds = 1.7e9 + np.array([0.0, 10.0, 20.0])
    >>> score = jax.jit(lambda x, h: pr.density.fit_parzen(x, h).loo_logpdf().mean())
    >>> print(f"{score(pr.precise(seconds), 8.0):.3f}")
    -4.181
    """
    return on_device(as_precise(x, "x"))


def as_precise(x: Any, name: str) -> Precise:
    """View whatever the user holds as exact numbers, without moving host data."""
    if isinstance(x, Precise):
        return x
    if not isinstance(x, jax.Array):
        x = _as_array(x, name)
    if not (x.dtype == bool or jnp.issubdtype(x.dtype, jnp.integer) or jnp.issubdtype(x.dtype, jnp.floating)):
        remedy = "Convert times to numbers in a unit of your choice." if x.dtype.kind in "Mm" else "Convert it first."
        raise ValueError(f"{name} must hold real numbers, but its dtype is {x.dtype}. {remedy}")
    if isinstance(x, jax.Array):
        return Precise(x)
    if x.dtype.itemsize <= 2 or (x.dtype.kind == "f" and x.dtype.itemsize == 4):
        return Precise(x.astype(np.float32, copy=False))
    wide = np.asarray(x, np.float64, order="C")
    bits = wide[..., None].view(np.uint32)
    return Precise(bits=bits, rest=_remainder(x, wide))


def on_device(tree: Any) -> Any:
    """Copy the host arrays of a pytree, so that a model does not change when the user's arrays do."""
    return jax.tree.map(lambda a: jax.device_put(aligned_copy(a)) if isinstance(a, np.ndarray) else a, tree)


def done_reading(arguments: Any, result: Any) -> Any:
    """The result, once the user may change these arguments: JAX reads host arrays in place, after a call returns."""
    is_on_host = any(isinstance(leaf, np.ndarray) and leaf.ndim for leaf in jax.tree.leaves(arguments))
    return jax.block_until_ready(result) if is_on_host and is_concrete(result) else result


def float_type() -> np.dtype:
    """float32, or float64 with `jax_enable_x64`."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def pack(wide: Array, dtype: Any) -> Precise:
    """Carry float64 numbers out of `in_float64` to a caller whose floats are `dtype`."""
    if dtype == jnp.float64:
        return Precise(wide)
    exact = lax.stop_gradient(wide)
    bits = _encode(exact) if platform() == "tpu" else lax.bitcast_convert_type(exact, jnp.uint32)
    return Precise(wide.astype(dtype), bits)


def packed_type(shape: tuple[int, ...], dtype: Any) -> Precise:
    """The shapes and types that `pack` returns."""
    bits = None if dtype == jnp.float64 else jax.ShapeDtypeStruct((*shape, 2), jnp.uint32)
    return Precise(jax.ShapeDtypeStruct(shape, dtype), bits)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """a + b rounded, and its rounding error."""
    total = a + b
    from_b = total - a
    return total, lax.stop_gradient((a - (total - from_b)) + (b - from_b))


@jax.custom_jvp
def with_slope_of(value: Array, other: Array) -> Array:
    """`value`, with the derivatives of `other`."""
    return value


with_slope_of.defjvp(lambda primals, tangents: (with_slope_of(*primals), tangents[1]))


def _as_array(x: Any, name: str) -> Any:
    if isinstance(x, Iterator):
        raise ValueError(f"{name} must be an array, not an iterator. density.stream_parzen reads samples in chunks.")
    if not is_concrete(x):  # a list that holds traced numbers
        return jnp.asarray(x)
    if isinstance(x, np.ma.MaskedArray):
        return np.where(x.mask, np.longdouble(np.nan), x.data) if np.ma.is_masked(x) else x.data
    if hasattr(x, "iloc") and x.ndim == 2 and len(set(x.dtypes)) > 1:
        # A data frame would merge int64 and float columns into float64, and round the integers.
        columns = [_as_array(x.iloc[:, k], f"Column {label!r} of {name}") for k, label in enumerate(x.columns)]
        if all(column.dtype.kind in "biuf" for column in columns):
            return np.stack(columns, axis=1, dtype=np.longdouble)
    try:
        array = np.asarray(x)
        return array.astype(np.longdouble) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers with none missing: {error}") from error


def _remainder(x: np.ndarray, wide: np.ndarray) -> np.ndarray | None:
    """x - wide, if any of it is not zero."""
    if x.dtype.itemsize < 8 or x.dtype == np.float64 or not x.size:
        return None
    if x.dtype.kind == "f":
        with np.errstate(invalid="ignore", over="ignore"):
            rest = np.nan_to_num((x - wide).astype(np.float32), posinf=0, neginf=0)
    elif max(int(x.max()), -int(x.min())) <= _LAST_EXACT_INTEGER:
        return None
    else:
        low = x % 2048
        rest = ((x - low).astype(np.float64) - wide) + low
    return np.asarray(rest, np.float32) if rest.any() else None


def aligned_copy(array: np.ndarray, rows: int | None = None, byte: int = 0) -> np.ndarray:
    """A copy that starts on a 64-byte boundary, which JAX adopts on CPU without copying it a second time.

    With `rows` it is made that long, by rows that are filled with this byte.
    """
    shape = array.shape if rows is None else (rows, *array.shape[1:])
    space = np.empty(math.prod(shape) * array.itemsize + 64, np.uint8)
    start = -space.__array_interface__["data"][0] % 64
    np.ndarray(array.shape, array.dtype, space, start)[...] = array
    space[start + array.nbytes :] = byte
    return np.ndarray(shape, array.dtype, space, start)


def _decode(bits: Array, dtype: Any) -> Array:
    """The value of float64 bits, by arithmetic in `dtype`."""
    low, high = bits[..., 0], bits[..., 1]
    exponent = (high >> 20 & 0x7FF).astype(jnp.int32)
    fraction = (high & 0xFFFFF).astype(dtype) * 2.0**-20 + low.astype(dtype) * 2.0**-52
    size = jnp.where(exponent == 0, 0, jnp.ldexp(1 + fraction, exponent - 1023))
    size = jnp.where(exponent == 0x7FF, jnp.where(fraction == 0, jnp.inf, jnp.nan), size)
    return jnp.where(high >> 31 == 1, -size, size)


def _encode(wide: Array) -> Array:
    """The bits of float64 numbers within float32's range, by arithmetic."""
    size = jnp.abs(wide)
    exponent = jnp.frexp(size.astype(jnp.float32))[1] - 1
    exponent -= size < jnp.ldexp(jnp.float32(1), exponent)  # float32 rounded up to a power of two
    fraction = (size / jnp.ldexp(jnp.float32(1), exponent) - 1) * 2.0**20
    high = ((exponent + 1023) << 20).astype(jnp.uint32) | jnp.floor(fraction).astype(jnp.uint32)
    low = ((fraction - jnp.floor(fraction)) * 2.0**32).astype(jnp.uint32)
    ordinary = jnp.isfinite(size) & (size > 0)
    special = jnp.where(size == 0, 0, jnp.where(jnp.isnan(size), 0x7FF80000, 0x7FF00000)).astype(jnp.uint32)
    sign = (wide < 0).astype(jnp.uint32) << 31
    return jnp.stack([jnp.where(ordinary, low, 0), jnp.where(ordinary, high, special) | sign], axis=-1)
