"""Tables that say which rows each fit trains on. Absent rows change nothing for the others."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpr_rec._core.data import Data
from jaxpr_rec._core.settings import Settings
from jaxpr_rec._core.wide import wide
from jaxpr_rec._solve.order import Visits, argsort
from jaxpr_rec.evaluate._learners import Trials

FOLDS = Trials(lambda data, rows: data.row_weights().at[rows].set(0, mode="drop"), lambda rows: rows)
MASKS = Trials(lambda data, is_held: data.row_weights() * ~is_held)
COUNTS = Trials(lambda data, counts: data.row_weights() * counts)


@wide
def folds(data: Data, key: Array, *, count: int, repeats: int, stratify: bool) -> Array:
    """The test rows of each fold, filled up with n. Rows sorted by class are dealt out like cards."""
    n = len(data.x)

    def deal(key: Array) -> Array:
        return jnp.pad(_shuffled(data, key, stratify), (0, -n % count), constant_values=n).reshape(-1, count).T

    return jax.vmap(deal)(jax.random.split(key, repeats)).reshape(repeats * count, -1)


@wide
def held_out(data: Data, settings: Settings, key: Array, *, stratify: bool) -> Array:
    """(1, n): whether each row is a test row. With a bad fraction, all are, which no learner accepts."""
    quota = jnp.floor(jnp.arange(len(data.x) + 1) * settings["fraction"] + 0.5)
    is_held = (jnp.diff(quota) > 0) | (settings.status != 0)
    return jnp.zeros(len(data.x), bool).at[_shuffled(data, key, stratify)].set(is_held)[None]


@wide
def resampled(data: Data, key: Array, *, samples: int) -> Array:
    """How often each row is drawn: once in a first sample, and then with replacement from its own class."""
    n, groups = len(data.x), _groups(data, True)
    order, sizes = argsort(groups), jnp.bincount(groups, length=data.n_classes + 1)
    starts, sizes = (jnp.cumsum(sizes) - sizes)[groups[order]], sizes[groups[order]]

    def draw(key: Array) -> Array:
        places = starts + (jax.random.bits(key, (n,), jnp.uint32).astype(int) * sizes >> 32)
        return jnp.zeros(n, jnp.int8).at[order[places]].add(1)

    return jnp.concatenate([jnp.ones((1, n), jnp.int8), jax.lax.map(draw, jax.random.split(key, samples))])


def _groups(data: Data, stratify: bool) -> Any:
    return jnp.where(data.row_weights() > 0, data.index * stratify, data.n_classes)


def _shuffled(data: Data, key: Array, stratify: bool) -> Array:
    order = Visits.of(data, key).arranged(jnp.arange(len(data.x)))
    return order[argsort(_groups(data, stratify)[order])]
