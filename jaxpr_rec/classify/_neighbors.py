"""The k-nearest-neighbour rule."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxpr_rec._core.checks import require, status_of, whole_number
from jaxpr_rec._core.columns import remembers_columns
from jaxpr_rec._core.data import Data
from jaxpr_rec._core.labels import labelled
from jaxpr_rec._core.precise import Precise, float_type, on_device
from jaxpr_rec._core.pytree import pytree
from jaxpr_rec._core.report import Report
from jaxpr_rec._core.settings import Settings, make_settings
from jaxpr_rec._core.wide import first_fault, spoiled, wide
from jaxpr_rec._pairs.balls import Neighborhood, at_queries, balls, others_weight, relative_weights
from jaxpr_rec.classify._decision import BayesRule, Decision, decision_settings, log_shares


@pytree
class Neighbors(BayesRule):
    """The scores are the logs of each class's share of the vote, and -inf for a class that has none."""

    _around: Neighborhood

    @property
    def k(self) -> Any:
        return self._around.k

    @property
    def n_features(self) -> int:
        return self._around.data.x.shape[-1]

    def _log_joint(self, x: Precise) -> Array:
        return _log_posterior((self._around, self._decision), x)

    def _left_out_scores(self, data: Data) -> Array:
        require([self._around.check(leaves_out=True)])
        return _left_out(self._around, self._decision, dtype=float_type())


@remembers_columns
def fit_neighbors(
    x: Any,
    y: Any,
    *,
    k: int = 5,
    weights: Any = None,
    n_classes: int | None = None,
    priors: Any = None,
    loss: Any = None,
) -> Neighbors:
    """Estimate P(i|x) = k_i/k, where k_i of the k samples nearest x are of class i.

    Distances are Euclidean, so give the features comparable units. Samples that tie for the last places share them,
    so the order of the rows never matters. Of classes with equal votes, the first in `classes` wins.

    Args:
        x: Samples, (n, d), or (n,) for one feature.
        y: A label for each row.
        k: How many neighbours vote.
        weights: The size of each row's vote. A row of zero weight is absent, even if it holds NaN. If all weights are
            whole numbers, they count repeated rows, so that a row of weight 3 is three of the k neighbours.
        n_classes: Says that the labels are 0 to n_classes - 1. Traced labels need it.
        priors: One for each class. Its votes are multiplied by its prior over its share of the weight.
        loss: (c, c), of deciding the row's class when the column's is true. By default 1 for each error.

    >>> print(pr.classify.fit_neighbors([0, 1, 2, 6, 7], ["a", "a", "b", "b", "b"], k=3).predict([0.5, 5]))
    ['a' 'b']

    Cover and Hart (1967), Nearest neighbor pattern classification.
    """
    data, labels = labelled(x, y, weights, n_classes)
    around = Neighborhood(on_device(data), whole_number("k", k))
    require([around.check()])
    report, decision = _fit(around, make_settings(**decision_settings(priors, loss, labels)))
    return Neighbors(report, around.with_status(report.status), _decision=decision)._with_labels(labels)


@wide
def _fit(around: Neighborhood, settings: Settings) -> tuple[Report, Decision]:
    status = first_fault(around.data.status, status_of([around.check()]))
    return Report(status), spoiled(Decision.of(settings, around.data.class_weights()), status)


def _log_shares_of_vote(votes: Array, class_weights: Array, decision: Decision) -> Array:
    """Estimated priors cancel, and are left out so that equal votes stay exactly equal."""
    if not decision.is_estimated:
        votes = votes / jnp.where(class_weights > 0, class_weights, 1) * jnp.exp(decision.log_priors.astype(float))
    logs = log_shares(votes)
    return logs - jax.nn.logsumexp(logs, axis=-1, keepdims=True)  # which makes that of a unanimous vote exactly 0


@at_queries
def _log_posterior(model: tuple[Neighborhood, Decision], x: Precise, *, dtype: Any) -> Array:
    around, decision = model
    return _log_shares_of_vote(balls(around, x, dtype).held, around.data.class_weights(), decision)


@wide
def _left_out(around: Neighborhood, decision: Decision, *, dtype: Any) -> Array:
    data = around.data
    members = jax.nn.one_hot(data.index, data.n_classes, dtype=float) * relative_weights(data)[:, None]
    votes = balls(around, data.x, dtype, leaves_out=True).held
    return decision.scores(_log_shares_of_vote(votes, others_weight(members), decision))
