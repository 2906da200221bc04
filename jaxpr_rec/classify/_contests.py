"""Contests between pairs of classes: which rows each one sees, and how their decisions are counted."""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.data import Data
from jaxpr_rec._core.pytree import is_concrete
from jaxpr_rec._core.report import Status

_FEW_ROWS = 128  # for which leaving some out would save nothing


def class_pairs(c: int) -> np.ndarray:
    """(c(c - 1)/2, 2): (0, 1), (0, 2), ..., (1, 2), ..."""
    return np.array(list(itertools.combinations(range(c), 2)), np.int32)


def contest_rows(data: Data) -> np.ndarray | None:
    """(pairs, size): the rows of each pair of classes in their order, then others. None if each must see all rows.

    The size is one of a few, so that new data seldom compile.
    """
    n, c = len(data.x), data.n_classes
    if c == 2 or n <= _FEW_ROWS or not is_concrete(data.index):
        return None
    index = np.asarray(data.index)
    most = max(int(np.sort(np.bincount(index))[-2:].sum()), _FEW_ROWS)
    size = most + -most % (1 << (most.bit_length() - 3))
    if size > 0.8 * n:
        return None
    is_out = ((index != first) & (index != second) for first, second in class_pairs(c))
    return np.array([np.argsort(mask, stable=True)[:size].astype(np.int32) for mask in is_out])


def voted(decisions: Array, is_present: Array) -> Array:
    """(m, c) scores from (m, pairs) decisions, each positive for the second class of its pair.

    A class's score is its votes plus s / (3 (1 + |s|)), where s sums the decisions in its favour. That breaks ties,
    and never overturns a vote. Two classes have the scores 0 and the decision itself.
    """
    c = len(is_present)
    if c == 2:
        return among_present(jnp.pad(decisions, ((0, 0), (1, 0))), is_present)
    first, second = class_pairs(c).T
    is_held, none = is_present[first] & is_present[second], jnp.zeros((c, len(decisions)))

    def totals(for_first: Array, for_second: Array) -> Array:
        return none.at[first].add((for_first * is_held).T).at[second].add((for_second * is_held).T).T

    votes, favour = totals(1.0 * (decisions <= 0), 1.0 * (decisions > 0)), totals(-decisions, decisions)
    return among_present(votes + favour / (3 * (1 + abs(favour))), is_present)


def among_present(scores: Array, is_present: Array) -> Array:
    """-inf for the classes that had no weight. One NaN spoils its whole row."""
    return jnp.where(is_present, scores, -np.inf) + jnp.where(jnp.isnan(scores).any(axis=1, keepdims=True), np.nan, 0)


def first_failure(statuses: Array) -> Array:
    """The first of the contests' statuses that is not OK, if there is one."""
    return statuses[(statuses != Status.OK).argmax()]
