"""A network of layers, from its inputs forward to its scores and its loss."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpr_rec._core.checks import one_of
from jaxpr_rec._core.precise import Precise
from jaxpr_rec._core.pytree import pytree, static
from jaxpr_rec._core.wide import by_rows, wide
from jaxpr_rec._solve.scatter import Frame
from jaxpr_rec.classify._entropy import cross_entropy, squared_error
from jaxpr_rec.classify._linear import History, in_units
from jaxpr_rec.classify._model import Classifier

Layers = Sequence[tuple[Array, Array]]  # of each, the weights as (inputs, outputs) and the biases

LOSSES = {"cross_entropy": cross_entropy, "squared_error": squared_error}
_ACTIVATIONS = {"relu": jax.nn.relu, "tanh": jnp.tanh, "logistic": jax.nn.sigmoid, "identity": lambda z: z}


@pytree
class NetworkHistory(History):
    """J before the first epoch and after each, on the rows that were learnt from."""

    validation: Any = None  # the mean loss of the rows that were held out


@pytree
class Network(Classifier):
    """A multilayer perceptron. Its scores are the last layer's sums, whose softmax is the probabilities."""

    _frame: Frame
    _layers: Layers  # on z
    _is_present: Array  # (c,)
    history: NetworkHistory | None
    _activation: str | Callable[[Array], Array] = static()

    @property
    def n_features(self) -> int:
        return self._layers[0][0].shape[-2]

    @property
    def layers(self) -> list[tuple[Any, Any]]:
        """Each layer's weights, (inputs, outputs), and biases, in the units of x. Two classes have one output."""
        first = _first_layer(self._frame, *self._layers[0]).read()
        return [(first[..., 1:].swapaxes(-1, -2), first[..., 0]), *self._layers[1:]]

    def transform(self, x: Any) -> Array:
        """The outputs of the last hidden layer, (m, units): the features that the network has learnt."""
        rows, shape = self._rows(x)
        return _transform(self._bare(), rows).reshape(*shape, len(self._layers[-1][0]))

    def _scores(self, x: Precise) -> Array:
        return _scores(self._bare(), x)

    def _bare(self) -> "Network":
        return Network(None, self._frame, self._layers, self._is_present, None, self._activation)


def activation_of(activation: Any) -> Callable[[Array], Array]:
    if callable(activation):
        return activation
    one_of("activation, if it is not a function,", activation, _ACTIVATIONS)
    return _ACTIVATIONS[activation]


def forward(layers: Layers, z: Array, activation: Any) -> Array:
    """The scores as `cross_entropy` takes them, with a row for each output."""
    weights, biases = layers[-1]
    return (_hidden(layers, z, activation) @ weights + biases).T


def _hidden(layers: Layers, z: Array, activation: Any) -> Array:
    for weights, biases in layers[:-1]:
        z = activation_of(activation)(z @ weights + biases)
    return z


def _inputs(model: Network, x: Precise) -> Array:
    return model._frame.of(x).astype(model._layers[0][0].dtype)


@wide
def _first_layer(frame: Frame, weights: Array, biases: Array) -> Precise:
    return Precise(in_units(frame, jnp.column_stack([biases, weights.T]).astype(float)))


@by_rows
def _transform(model: Network, x: Precise) -> Array:
    return _hidden(model._layers, _inputs(model, x), model._activation)


@by_rows
def _scores(model: Network, x: Precise) -> Array:
    scores = forward(model._layers, _inputs(model, x), model._activation).T
    scores = jnp.concatenate([0 * scores, scores], axis=1) if scores.shape[1] == 1 else scores
    return scores + jnp.where(model._is_present, 0, -jnp.inf)
