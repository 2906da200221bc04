"""A tile's sum of any term, in the form whose derivatives are fastest for what is being differentiated."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxpr_rec._pairs import tiles
from jaxpr_rec._pairs.tiles import Shape

Term = Callable[[Any, Any, Any], Array]  # (rows, columns, 1 / bandwidth on each axis) -> terms, elementwise

_MOST_AXES = 4  # for which one forward pass for each is faster than one reverse pass for all


def tile_sum(term: Term, shape: Shape, rows: Any, columns: Any, inverse: Array) -> Array:
    """The sum over the columns. `inverse` has one entry if all axes share it."""
    few_axes = shape.steps > 1 and len(rows.points[0]) <= _MOST_AXES
    return (_by_directions if few_axes else _plain)(term, shape, rows, columns, inverse)


def _plain(term: Term, shape: Shape, rows: Any, columns: Any, inverse: Array) -> Array:
    """For reverse mode, which keeps several numbers for each pair and so takes a step at a time."""
    inverse = jnp.broadcast_to(inverse, len(rows.points[0]))

    def step(columns: Any) -> Array:
        across = jax.tree.map(lambda a: a[..., None, :], rows), jax.tree.map(lambda a: a[..., None], columns)
        return term(*across, inverse).sum(axis=-2)

    return step(columns) if shape.steps == 1 else lax.map(jax.checkpoint(step), tiles.in_steps(columns, shape)).sum(0)


def _folded(term: Term, shape: Shape, rows: Any, columns: Any, axes: list[Array], inverse: list[Array]) -> Array:
    """With each axis an argument of its own, a slope along one does no work for the others."""
    rows, inverse = rows._replace(points=(axes, *rows.points[1:])), inverse * (len(axes) // len(inverse))
    return tiles.fold(lambda rows, columns: term(rows, columns, inverse), rows, columns, shape)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _by_directions(term: Term, shape: Shape, rows: Any, columns: Any, inverse: Array) -> Array:
    return _folded(term, shape, rows, columns, list(rows.points[0]), list(inverse))


@partial(_by_directions.defjvp, symbolic_zeros=True)
def _by_directions_jvp(term: Term, shape: Shape, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """A row's sum depends on its own query alone, so one forward pass gives every row's slope along an axis."""
    value, (rows, columns, inverse) = _by_directions(term, shape, *primals), primals
    if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangents[1])):
        leaves, slopes = jax.tree.leaves(primals), jax.tree.leaves(tangents)
        moving = [i for i, slope in enumerate(slopes) if not isinstance(slope, SymbolicZero)]

        def move(moved: dict[int, Array]) -> Array:
            there = [moved.get(i, leaf) for i, leaf in enumerate(leaves)]
            return _plain(term, shape, *jax.tree.unflatten(jax.tree.structure(primals), there))

        return value, jax.jvp(move, ({i: leaves[i] for i in moving},), ({i: slopes[i] for i in moving},))[1]

    inputs, slope = [list(rows.points[0]), list(inverse)], jnp.zeros_like(value)
    for side, tangent in enumerate((tangents[0].points[0], tangents[2])):
        for k, entry in enumerate([] if isinstance(tangent, SymbolicZero) else inputs[side]):

            def along(entry: Array, side: int = side, k: int = k) -> Array:
                there = [list(group) for group in inputs]
                there[side][k] = entry
                return _folded(term, shape, rows, columns, *there)

            slope += jax.jvp(along, (entry,), (jnp.ones_like(entry),))[1] * tangent[k]
    return value, slope
