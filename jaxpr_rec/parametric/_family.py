"""A user's log density over a pytree of parameters, seen as a function of one flat vector."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.data import Data, make_data
from jaxpr_rec._core.precise import as_precise
from jaxpr_rec._core.settings import FINITE, Settings, make_settings
from jaxpr_rec._core.wide import block_rows
from jaxpr_rec._solve.sums import anchors_of, sum_over_blocks


@dataclasses.dataclass(frozen=True)
class Family:
    logpdf: Callable[..., Any]
    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    row: tuple[int, ...]  # the shape of a sample: () if x had one axis

    @property
    def n_features(self) -> int:
        return math.prod(self.row)

    @property
    def n_parameters(self) -> int:
        return sum(map(math.prod, self.shapes))

    def tree(self, vector: Any) -> Any:
        """The parameters in the user's form. The vector may have leading axes."""
        ends = np.cumsum([0, *map(math.prod, self.shapes)])
        parts = zip(ends, ends[1:], self.shapes)
        return self.structure.unflatten(
            vector[..., a:b].reshape(vector.shape[:-1] + shape)[()] for a, b, shape in parts
        )

    def log_densities(self, vector: Array, rows: Array, args: tuple[Any, ...]) -> Array:
        """(m,), whether `logpdf` was written for a batch or for one sample. For use inside `in_float64`."""

        def of(x: Array) -> Array:
            return jnp.asarray(self.logpdf(self.tree(vector), x, *args), float)

        m = 131 if self.row != (131,) else 137  # a length that nothing else is likely to have
        try:
            as_batch: Any = jax.eval_shape(of, jax.ShapeDtypeStruct((m, *self.row), float)).shape
        except (TypeError, ValueError, IndexError):
            as_batch = None  # a fault that is not about shapes will show again below
        rows = rows.reshape(len(rows), *self.row)
        try:
            values = of(rows) if as_batch in ((m,), (m, 1)) else jax.vmap(of)(rows)
        except jax.errors.TracerArrayConversionError as error:
            raise ValueError("logpdf must be written with jax.numpy and jax.scipy, not NumPy and SciPy.") from error
        if values.size != len(rows):
            raise ValueError(f"logpdf must return one number for a sample, but returns shape {values.shape[1:]}.")
        return values.reshape(len(rows))

    def summed(self, change: Callable[..., Any], data: Data, args: tuple[Any, ...], size: int | None = None) -> Any:
        """The sum over blocks of `change(f)`, where f is the block's log likelihood. For use inside `in_float64`."""
        stand_in = None if data.weights is None else anchors_of(data).rows.wide()

        def of_block(block: Data) -> Any:
            weights = block.row_weights()
            rows = block.x.wide() if stand_in is None else jnp.where(weights > 0, block.x.wide().T, stand_in.T).T

            def log_likelihood(vector: Array) -> Array:
                values = self.log_densities(vector, rows, args)
                return jnp.where(weights > 0, weights * values, 0).sum()

            return change(log_likelihood)

        return sum_over_blocks(of_block, data, size or block_rows(self.n_features))


def make_family(logpdf: Any, params: Any, name: str, x: Any, weights: Any) -> tuple[Family, Settings, Data]:
    """A fit's arguments, checked. `flat` makes the settings into the vector."""
    if not callable(logpdf):
        raise ValueError(f"logpdf must be a function of the parameters and a sample, not {logpdf!r}.")
    x = as_precise(x, "x")
    structure, settings = as_settings(params, name)
    shapes = tuple(settings.values[key].shape for key, _ in settings.ranges)
    if not sum(map(math.prod, shapes)):
        raise ValueError(f"{name} must hold at least one number.")
    return Family(logpdf, structure, shapes, x.shape[1:]), settings, make_data(x, weights)


def as_settings(params: Any, name: str) -> tuple[Any, Settings]:
    named, structure = jax.tree.flatten_with_path(params, is_leaf=lambda node: hasattr(node, "shape"))
    leaves = {(key := name + jax.tree_util.keystr(path)): as_precise(leaf, key) for path, leaf in named}
    return structure, make_settings(**{key: (leaf, FINITE, leaf.shape) for key, leaf in leaves.items()})


def flat(settings: Settings) -> Array:
    """For use inside `in_float64`."""
    return jnp.concatenate([settings[key].ravel() for key, _ in settings.ranges])
