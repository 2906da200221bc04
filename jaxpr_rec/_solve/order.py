"""The order in which an epoch visits the rows. For use inside `in_float64`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxpr_rec._core.data import Data

_GOLDEN = (5**0.5 - 1) / 2


class Visits(NamedTuple):
    """Arrange the rows once, and then take `for_epoch` of them. Absent rows do not change the order of the others."""

    first: Array | None  # None: as they are
    count: Any  # of the rows that are present, which `first` puts in front
    key: Array | None

    @classmethod
    def of(cls, data: Data, key: Array | None, is_mixed: bool = True) -> "Visits":
        """Shuffled by a key. With none, `is_mixed` puts neighbours far apart, so that sorted classes alternate."""
        n = len(data.x)
        if key is None and not is_mixed:
            return cls(None, n, None)
        is_live = data.row_weights() > 0
        count = n if data.weights is None else is_live.sum().clip(1)
        if key is None:
            order = _strided(n, count, _GOLDEN, 0)
            return cls(order if data.weights is None else argsort(~is_live)[order], count, None)
        draws = jax.random.bits(key, (n,), jnp.uint32) >> 2
        return cls(argsort(jnp.where(is_live, draws[jnp.cumsum(is_live) - 1], 2**30)), count, key)

    def arranged(self, rows: Any) -> Any:
        return rows if self.first is None else jax.tree.map(lambda a: a[self.first], rows)

    def for_epoch(self, rows: Any, epoch: Array) -> Any:
        """With a key, each epoch walks the shuffled rows with its own start and stride, which costs no sort."""
        if self.key is None or self.first is None:
            return rows
        stride, start = jax.random.uniform(jax.random.fold_in(self.key, epoch), (2,), jnp.float32).astype(float)
        order = _strided(len(self.first), self.count, stride, (start * self.count).astype(int))
        return jax.tree.map(lambda a: a[order], rows)


def walk(n: int, epoch: Array) -> Array:
    """Another order of n shuffled rows for each epoch, which needs no key, so that many fits can share it."""
    return _strided(n, n, (epoch + 1) * _GOLDEN % 1, epoch)


def argsort(keys: Array) -> Array:
    """Stable, for keys from 0 to 2³¹. One packed array sorts four times faster than keys and places apart."""
    return (jnp.sort(keys.astype(jnp.int64) << 32 | jnp.arange(len(keys))) & 0xFFFFFFFF).astype(jnp.int32)


def _strided(n: int, count: Any, share: Any, start: Any) -> Array:
    """The first `count` places, in steps of about that share of them, and then the rest."""
    candidates = jnp.asarray(share * count).astype(int) + jnp.arange(64)  # one is coprime to any count below 2³¹
    stride, places = candidates[(jnp.gcd(candidates, count) == 1).argmax()], jnp.arange(n)
    return jnp.where(places < count, (start + places * stride) % count, places).astype(jnp.int32)
