"""The exponent and the exponential that the inner loops spend their time in."""

import functools
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.opaque import platform
from jaxpr_rec._core.windows import horner
from jaxpr_rec._pairs.tiles import larger

LOG2_E = 1 / math.log(2)
PRODUCT_FROM = 10  # features from which a matrix product is the faster form

# The quartic with p(0) = 1 that has the least relative error to 2^f on [-1/2, 1/2]: 2.9e-6.
_QUARTIC = np.array([1.0, 0.693124193, 0.240240986, 0.0559064247, 0.00958285304], np.float32)
_TO_INTEGER = 1.5 * 2**23  # adding it leaves a whole number in the last bits of a float32


class Side(NamedTuple):
    """The queries or the samples of a tile."""

    points: Array  # (d, parts, size) coordinates for differences, or features for a product
    level: Any  # in log2: a sample's weight or a query's shift, unless the features hold it
    key: Any  # a sample's index, or that of the sample that a query leaves out
    scale: Array | None = None  # a sample's 1 / factor², for differences


def by_differences(rows: Side, columns: Side) -> Array:
    squares = [
        functools.reduce(jnp.add, (a - b for a, b in zip(q, x))) ** 2 for q, x in zip(rows.points, columns.points)
    ]
    if columns.scale is not None:
        squares = [columns.scale * sum(squares[1:], squares[0])]
    exponent = functools.reduce(jnp.subtract, squares, columns.level)
    return without_own(exponent if rows.level is None else exponent - rows.level, rows.key, columns.key)


def without_own(exponent: Array, skip: Any, index: Any) -> Array:
    return exponent if skip is None else jnp.where(skip == index, -jnp.inf, exponent)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def exp2(t: Array, lift: int = 0) -> Array:
    """2^(t + lift) for t + lift < 127, and 0 where that underflows. The lift costs no digits of t.

    On CPU this takes less than half the instructions of XLA's exponential, which is correct to the last bit.
    """
    if t.dtype != jnp.float32 or platform() != "cpu":
        return jnp.exp((t + lift) * math.log(2))
    t = larger(t, np.float32(-127 - lift))
    whole = lax.round(t, lax.RoundingMethod.TO_NEAREST_EVEN)
    exponent = lax.bitcast_convert_type(whole + np.float32(_TO_INTEGER + 127 + lift), jnp.int32)
    return horner(_QUARTIC, t - whole) * lax.bitcast_convert_type(exponent << 23, jnp.float32)


@exp2.defjvp
def _exp2_jvp(lift: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value = exp2(primals[0], lift)
    return value, math.log(2) * value * tangents[0]
