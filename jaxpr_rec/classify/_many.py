"""Many classes from any learner of two: each against the rest, or each against each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.checks import require_room
from jaxpr_rec._core.columns import remembers_columns
from jaxpr_rec._core.data import Data, present_rows
from jaxpr_rec._core.labels import labelled
from jaxpr_rec._core.precise import Precise, done_reading
from jaxpr_rec._core.pytree import is_concrete, pytree, static
from jaxpr_rec._core.report import Report, warn_unless_converged
from jaxpr_rec._core.sizes import in_few_sizes
from jaxpr_rec._core.wide import wide
from jaxpr_rec.classify._contests import among_present, class_pairs, contest_rows, first_failure, voted
from jaxpr_rec.classify._model import Classifier, temperature_of

_CERTAIN = 1e30  # stands for an infinite decision, so that decisions can be added


@pytree
class Committee(Classifier):
    """Classifiers of two classes, and the rule that combines them."""

    members: Classifier  # with a leading axis, as from `jax.vmap`
    _presence: Array  # (c,): 1 for a class with weight and 0 for one without, or NaN if the data had a fault
    _is_pairwise: bool = static()
    _n_features: int = static()

    @property
    def n_features(self) -> int:
        return self._n_features

    @property
    def pairs(self) -> np.ndarray | None:
        """One against one: the places in `classes` of each member's two sides, (0, 1), (0, 2), ..., (1, 2), ..."""
        return class_pairs(self._presence.shape[-1]) if self._is_pairwise else None

    def member(self, place: int) -> Classifier:
        """One member. Its class 1 is the second of its pair, or the class that it sets against the rest."""
        place = range(len(self.members.report.status))[place]  # JAX would clip one that is out of range
        return jax.tree.map(lambda leaf: leaf[place], self.members)

    def decisions(self, x: Any) -> Array:
        """Each member's score for its class 1 less that for its class 0, (m, members)."""
        rows, shape = self._rows(x)
        return in_few_sizes(_verdicts, (self.members, self._presence), rows, shape=shape)

    def _scores(self, x: Precise) -> Array:
        combined = partial(_verdicts, is_pairwise=self._is_pairwise)
        return in_few_sizes(combined, (self.members, self._presence), x, shape=(len(x),))


@remembers_columns
def fit_one_vs_rest(
    x: Any,
    y: Any,
    *,
    base: Callable[..., Classifier],
    weights: Any = None,
    n_classes: int | None = None,
    **options: Any,
) -> Committee:
    """Fit `base` to each class against all the others, and choose the class with the largest g_i(x).

    Args:
        x, y, weights, n_classes: As in `fit_fisher`.
        base: A learner `base(x, y, *, weights, n_classes)` that works under `jax.vmap`. It also gets the `options`.

    >>> x = [[0, 0], [0, 1], [5, 0], [5, 1], [2, 6], [3, 6]]
    >>> print(pr.classify.fit_one_vs_rest(x, list("aabbcc"), base=pr.classify.fit_mse).predict([[6, 0], [2, 9]]))
    ['b' 'c']

    Rifkin and Klautau (2004), In defense of one-vs-all classification.
    """
    model = _committee(x, y, weights, n_classes, base, options, is_pairwise=False)
    warn_unless_converged(model.report)
    return model


@remembers_columns
def fit_one_vs_one(
    x: Any,
    y: Any,
    *,
    base: Callable[..., Classifier],
    weights: Any = None,
    n_classes: int | None = None,
    **options: Any,
) -> Committee:
    """Fit `base` to each pair of classes, and let them vote. The arguments are those of `fit_one_vs_rest`.

    A class's score is its votes plus s / (3 (1 + |s|)), where s sums the decisions in its favour, so s breaks ties.

    >>> x = [0, 1, 4, 5, 8, 9]
    >>> print(pr.classify.fit_one_vs_one(x, list("aabbcc"), base=pr.classify.fit_mse).predict([1, 4, 8]))
    ['a' 'b' 'c']

    Friedman (1996), Another approach to polychotomous classification.
    """
    model = _committee(x, y, weights, n_classes, base, options, is_pairwise=True)
    warn_unless_converged(model.report)
    return model


def _committee(
    x: Any, y: Any, weights: Any, n_classes: int | None, base: Any, options: dict[str, Any], is_pairwise: bool
) -> Committee:
    if not callable(base):
        raise ValueError(f"base must be a function such as pr.classify.fit_mse, not {base!r}.")
    data, labels = labelled(x, y, weights, n_classes)
    (n, d), c = data.x.shape, len(labels)
    is_pairwise |= c == 2  # one contest says it all
    count = c * (c - 1) // 2 if is_pairwise else c
    require_room(f"{count:,} classifiers", 24 * n * count + 8 * n * d * c * is_pairwise, "Use fewer classes or rows.")
    presence = _presence(data)
    xp: Any = np if is_concrete((presence, data)) else jnp
    is_present = xp.asarray(presence) != 0
    sides = class_pairs(c) if is_pairwise else np.arange(c, dtype=np.int32).repeat(2).reshape(c, 2)
    # A contest with an absent class repeats another. It counts for nothing, and NaN from it would reach the gradients.
    is_held = is_present[sides].all(axis=1)
    held = xp.where(is_held, xp.arange(len(sides)), is_held.argmax())
    first, second = xp.asarray(sides)[held].T[..., None]

    subsets = contest_rows(data) if is_pairwise else None
    table = data if subsets is None else data.rows(lambda rows: _gathered(rows, xp.asarray(subsets)[held]))
    index, weights = xp.asarray(table.index), table.weights
    is_masked = is_pairwise and c > 2
    if is_masked:
        is_in = (index == first) | (index == second)
        weights = is_in.astype(np.float32) if weights is None else _masked(weights, is_in, xp)

    def fit(y: Array, own: dict[str, Any]) -> Classifier:
        return base(own.get("x", data.x), y, weights=own.get("weights", weights), n_classes=2, **options)

    # Only what differs between the lanes is mapped. Each core of the learner then compiles once, for all of them.
    own = {"x": table.x} if subsets is not None else {}
    members = jax.vmap(fit)((index == second).astype(np.int32), own | ({"weights": weights} if is_masked else {}))
    report, temperature = done_reading(data, _summarized(members, data, is_pairwise))
    return Committee(report, members, presence, is_pairwise, d, _temperature=temperature, _labels=labels)


def _gathered(rows: Any, places: Any) -> Any:
    return (rows if is_concrete(places) else jnp.asarray(rows))[places]


def _masked(weights: Precise, is_in: Any, xp: Any) -> Precise:
    return jax.tree.map(lambda a: xp.where(is_in if a.ndim == weights.ndim else is_in[..., None], a, 0), weights)


@partial(jax.jit, static_argnames="is_pairwise")
def _verdicts(model: tuple[Classifier, Array], x: Precise, is_pairwise: bool | None = None) -> Array:
    """The members' decisions, or with `is_pairwise` the scores that they combine to."""
    return _scores(_opinions(model[0], x), model[1], is_pairwise=is_pairwise)


@partial(jax.jit, static_argnums=2)
def _summarized(members: Classifier, data: Data, is_pairwise: bool) -> tuple[Report, Array]:
    return _summary(data, members.report.status, _opinions(members, present_rows(data)), is_pairwise=is_pairwise)


def _opinions(members: Classifier, x: Precise) -> Array:
    """(members, m, 2)."""
    return jax.vmap(lambda member: member.scores(x))(members)


def _differences(opinions: Array, presence: Array) -> Array:
    """A product passes on a fault of the data, to the derivatives too."""
    against, towards = (opinions.astype(float) * presence.max()).T
    return _finite(towards) - _finite(against)


def _finite(scores: Array) -> Array:
    return jnp.where(jnp.isinf(scores), jnp.sign(scores) * _CERTAIN, scores)


@wide
def _presence(data: Data) -> Array:
    return 1.0 * (data.class_weights() > 0)


def _combined(decisions: Array, is_present: Array, is_pairwise: bool) -> Array:
    return voted(decisions, is_present) if is_pairwise else among_present(decisions, is_present)


@wide
def _scores(opinions: Array, presence: Array, *, is_pairwise: bool | None) -> Array:
    decisions = _differences(opinions, presence)
    return decisions if is_pairwise is None else _combined(decisions, presence != 0, is_pairwise)


@wide
def _summary(data: Data, statuses: Array, opinions: Array, *, is_pairwise: bool) -> tuple[Report, Array]:
    decisions = _differences(opinions, jnp.ones(()))
    most = abs(decisions).max(where=abs(decisions) < _CERTAIN / 2, initial=1e-30)  # infinities have no variance
    scores = _combined(decisions.clip(-most, most), data.class_weights() > 0, is_pairwise)
    return Report(first_failure(statuses)), temperature_of(scores, data)
