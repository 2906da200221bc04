"""Bayes decisions from any class densities: priors, a loss matrix and the likelihood ratio."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpr_rec._core.checks import finite, whole_number
from jaxpr_rec._core.data import Data
from jaxpr_rec._core.labels import Labels
from jaxpr_rec._core.precise import Precise
from jaxpr_rec._core.pytree import pytree, static
from jaxpr_rec._core.settings import POSITIVE, Range, Settings
from jaxpr_rec.classify._model import Classifier, with_module

_LOSS = Range(
    "finite, with each true class's column least on the diagonal and larger somewhere",
    lambda loss: finite(loss) & (loss >= loss.diagonal()) & (loss.max(axis=0) > loss.diagonal()),
)


def decision_settings(priors: Any, loss: Any, labels: Labels) -> dict[str, tuple[Any, ...]]:
    """Keywords for `make_settings`."""
    priors, loss, c = labels.arranged(priors, "priors"), labels.arranged(loss, "loss"), len(labels)
    return {"priors": (priors, POSITIVE, (c,)), "loss": (loss, _LOSS, (c, c))}


def as_pair(pair: tuple[int, int] | None, c: int) -> list[int]:
    """The places of two classes, which need no naming when there are no others."""
    places = [whole_number("Each of pair", place, 0) for place in ((0, 1) if pair is None else pair)]
    if (pair is None and c > 2) or len(places) != 2 or len(set(places)) != 2 or max(places) >= c:
        raise ValueError(f"pair must give two different places among the {c} classes, like (0, 1), not {pair}.")
    return places


@pytree
class Decision:
    """Priors and losses. Its methods take (..., c) arrays, and work in plain Python and inside `in_float64`."""

    log_priors: Array  # (c,), and -inf for a class that had no weight
    loss: Any  # (c, c), of deciding the row's class when the column's is true. None: 1 for each error.
    is_estimated: bool = static()  # whether the priors are the classes' shares of the weight

    @classmethod
    def of(cls, settings: Settings, class_weights: Array) -> "Decision":
        """For use inside `in_float64`."""
        priors = jnp.where(class_weights > 0, settings.get("priors", class_weights), 0)
        return cls(log_shares(priors), settings["loss"], settings["priors"] is None)

    def joint(self, log_likelihoods: Any) -> Any:
        """log P_i + log p(x|i). Where every class has density 0, the priors decide alone."""
        xp, log_likelihoods, log_priors = with_module(log_likelihoods, self.log_priors)
        log_likelihoods = xp.where(log_priors == -np.inf, -np.inf, log_likelihoods)
        return xp.where((log_likelihoods == -np.inf).all(axis=-1, keepdims=True), 0, log_likelihoods) + log_priors

    def log_stakes(self) -> Any:
        """With two classes a loss acts as a factor on each prior: what mistaking that class costs. Otherwise 0."""
        xp, log_priors, loss = with_module(self.log_priors, self.loss)
        if loss is None or loss.shape[-1] > 2:
            return xp.zeros_like(log_priors)
        return xp.log(loss[..., ::-1, :].diagonal(0, -2, -1) - loss.diagonal(0, -2, -1))

    def without_stakes(self, scores: Any) -> Any:
        _, scores, log_stakes = with_module(scores, self.log_stakes())
        return scores - log_stakes

    def scores(self, joint: Any) -> Any:
        """Discriminants whose largest has the least risk."""
        if self.loss is None:
            return joint
        xp, joint, log_priors, loss = with_module(joint, self.log_priors, self.loss)
        if len(loss) == 2:
            return joint + self.log_stakes()
        regrets = loss - loss.diagonal()
        risks = _expected(regrets / regrets.max(), joint)
        return xp.where(log_priors == -np.inf, -np.inf, -xp.log(risks + np.finfo(risks.dtype).tiny))

    def left_out_scores(self, log_likelihoods: Array, data: Data) -> Array:
        """`scores` of the training rows, with priors that each row had no part in. For use inside `in_float64`."""
        members = jax.nn.one_hot(data.index, data.n_classes, dtype=float) * data.row_weights()[:, None]
        is_present = (members > 0).sum(axis=0) > (members > 0)
        priors = members.sum(axis=0) - members if self.is_estimated else jnp.exp(self.log_priors.astype(float))
        without = dataclasses.replace(self, log_priors=log_shares(jnp.where(is_present, priors, 0)))
        return without.scores(without.joint(log_likelihoods))


@pytree
class BayesRule(Classifier):
    """Decides for the class of least risk, R(i|x) = Σ_j loss[i, j] P(j|x).

    Without a loss matrix the scores are log P_i + log p(x|i), up to a term that all classes share. With one and two
    classes they gain the log of each class's stake, and with more they are -log of the risk that could be avoided.
    """

    _decision: Decision = dataclasses.field(kw_only=True)

    def _log_joint(self, x: Precise) -> Any:
        """`Decision.joint` of checked rows, (m, c), up to a term for each row. It runs as `_scores` does."""
        raise NotImplementedError

    def _scores(self, x: Precise) -> Any:
        return self._decision.scores(self._log_joint(x))

    @property
    def priors(self) -> Any:
        """P_i, (c,), which add up to 1."""
        xp, log_priors = with_module(self._decision.log_priors)
        return xp.exp(log_priors)

    def predict_proba(self, x: Any) -> Array:
        """The posterior P(i|x) of each class, (m, c). A loss matrix does not change it."""
        return jax.device_put(_posterior(self._joint_at(x)))

    def risk(self, x: Any) -> Array:
        """The expected loss R(i|x) of deciding each class, (m, c). Without a loss matrix, the chance of an error."""
        joint, loss = self._joint_at(x), self._decision.loss
        return jax.device_put(
            _expected(1 - np.eye(joint.shape[-1], dtype=joint.dtype) if loss is None else loss, joint)
        )

    def log_likelihood_ratio(self, x: Any, pair: tuple[int, int] | None = None) -> Array:
        """log p(x|second) - log p(x|first). With more than two classes, `pair` gives their places in `classes`."""
        _, joint, log_priors = with_module(self._joint_at(x), self._decision.log_priors)
        first, second = as_pair(pair, len(log_priors))
        return jax.device_put(joint[..., second] - joint[..., first] - (log_priors[second] - log_priors[first]))

    def log_threshold(self, pair: tuple[int, int] | None = None) -> Any:
        """The `log_likelihood_ratio` above which the second class of the pair has a higher score than the first."""
        first, second = self._pair_with_boundary(pair)
        heights = self._decision.log_priors + self._decision.log_stakes()
        return heights[..., first] - heights[..., second]

    def _pair_with_boundary(self, pair: tuple[int, int] | None) -> list[int]:
        c = self._decision.log_priors.shape[-1]
        if c > 2 and self._decision.loss is not None:
            raise ValueError(
                "With a loss matrix and more than two classes, the boundary between two depends on the others. "
                "Compare risk(x), or fit without loss."
            )
        return as_pair(pair, c)

    def _joint_at(self, x: Any) -> Any:
        rows, shape = self._rows(x)
        return with_module(self._unlabelled()._log_joint(rows))[1].reshape(*shape, len(self._labels))


def log_shares(weights: Array) -> Array:
    shares = weights / weights.sum(axis=-1, keepdims=True)
    return jnp.where(shares == 0, -np.inf, jnp.log(jnp.where(shares == 0, 1, shares)))


def _posterior(joint: Any) -> Any:
    xp, joint = with_module(joint)
    odds = xp.exp(joint - joint.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def _expected(loss: Any, joint: Any) -> Any:
    xp, loss, posterior = with_module(loss, _posterior(joint))
    return posterior @ loss.T if xp is np else jnp.matmul(posterior, loss.T, precision="highest")
