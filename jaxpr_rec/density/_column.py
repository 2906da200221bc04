"""What the sorted values of one axis say about its scale and its ties. They are float64, in NumPy or in JAX."""

from typing import Any, NamedTuple

import jax
import numpy as np

NORMAL_WIDTH = 2 * np.sqrt(np.pi)  # of the standard normal density

_STARTS = np.linspace(0, 1, 16)[:, None]
_SAME = 4e-16  # of their size: values that differ by less differ by arithmetic noise


class Column(NamedTuple):
    """One axis. Vmapped, each field has a first axis of axes."""

    origin: Any  # the median
    width: Any  # 1/∫f² of the distinct values: the room that the modes take up, without gaps and tails
    distinct: Any  # how many values are
    step: Any  # the least gap between them. It and the width are 0 for a constant column.
    atom: Any  # a value that holds most of the ties, such as the 0 of sparse data, or NaN
    values: Any  # in order
    gaps: Any  # before each
    shares: Any

    def quartile_range(self, size: Any, with_atom: bool = True) -> Any:
        """Of quantiles that interpolate between neighbours, as NumPy's and R's do."""
        copies = size * self.shares * (with_atom | (self.values != self.atom))
        below = copies.cumsum() - copies
        low, high = ((p * (copies.sum() - 1) + 1 - below).clip(0, 1) for p in (0.25, 0.75))
        return self.gaps @ (high - low)


def column(values: Any, shares: Any, size: Any, counts: bool) -> Column:
    """`size` is the number of rows that the shares stand for."""
    xp = values.__array_namespace__()
    order = xp.argsort(xp.where(shares > 0, values, np.inf), stable=True)
    shares = shares[order]
    is_live = shares > 0
    values = xp.where(is_live, values[order], 0)
    gaps = values - _previous(values)
    is_gap = is_live & (gaps > _SAME * abs(values))
    gaps, runs = xp.where(is_gap, gaps, 0), is_gap.cumsum()
    distinct, is_varied = runs[-1] + 1, runs[-1] > 0

    copies = shares * size if counts else 1.0 * is_live
    ties, rows_to = totals(copies, runs, len(runs))[runs], copies.cumsum()
    most, rows = ties.max(), rows_to[-1]
    is_atom = (most > 4.5) & (most >= 0.02 * rows) & (2 * most > rows - distinct) & (distinct > 4)
    atom = xp.where(is_atom, values[ties.argmax()], np.nan)

    # The density is a mass over the length that it takes up. Each window holds a few gaps, so none is short by chance.
    masses = is_gap * (1.0 if counts else shares + _previous(shares))
    mass_to, window = masses.cumsum(), xp.maximum(8 / xp.maximum(xp.minimum(distinct, size), 16), 1 / 16)
    starts = (1 - window) * mass_to[-1] * _STARTS
    inside = xp.minimum(mass_to, starts + window * mass_to[-1]) - xp.maximum(mass_to - masses, starts)
    lengths = xp.where(is_varied, (xp.maximum(inside, 0) / xp.where(is_gap, masses, 1)) @ gaps, 1)
    width = is_varied * lengths.min() / (window * (lengths.min() / lengths).mean())

    step = xp.where(is_varied, xp.where(is_gap, gaps, np.inf).min(), 0)
    return Column(values[(2.000001 * rows_to >= rows).argmax()], width, distinct, step, atom, values, gaps, shares)


def totals(weights: Any, index: Any, count: int) -> Any:
    """The sum of the weights at each of `count` indices."""
    if isinstance(weights, np.ndarray):
        return np.bincount(index, weights, count)
    return jax.ops.segment_sum(weights, index, count)


def _previous(array: Any) -> Any:
    return array[np.maximum(np.arange(len(array)) - 1, 0)]
