"""The multilayer perceptron."""

import functools
from dataclasses import KW_ONLY
from typing import Any

import numpy as np
import optax

from jaxpr_rec import classify
from jaxpr_rec.interop.sklearn._base import Probabilistic, Weighted, estimator, key_from, only


@estimator
class MLPClassifier(Weighted, Probabilistic):
    """`classify.fit_mlp` on the raw rows. Early stopping watches the loss of the rows held out, not their accuracy."""

    hidden_layer_sizes: Any = (100,)
    activation: str = only("relu", "tanh", "logistic", "identity")
    _: KW_ONLY
    solver: str = only("adam", "sgd")
    alpha: float = 1e-4
    batch_size: Any = "auto"
    learning_rate: str = only("constant")
    learning_rate_init: float = 1e-3
    power_t: float = only(0.5)
    max_iter: int = 200
    shuffle: bool = only(True)
    random_state: Any = None
    tol: float = 1e-4
    verbose: bool = only(False)
    warm_start: bool = only(False)
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: int = 10
    max_fun: int = only(15000)

    def _fit(self, X: np.ndarray, index: np.ndarray, weights: Any) -> None:
        size = 200 if self.batch_size == "auto" else self.batch_size
        adam = _with(optax.adam, b1=self.beta_1, b2=self.beta_2, eps=self.epsilon)
        sgd = _with(optax.sgd, momentum=self.momentum, nesterov=self.nesterovs_momentum)
        self.model_ = model = classify.fit_mlp(
            X,
            index,
            key=key_from(self.random_state),
            weights=weights,
            n_classes=len(self.classes_),
            hidden=self.hidden_layer_sizes,
            activation=self.activation,
            C=min(size / len(X), 1) / self.alpha if self.alpha else np.inf,  # each batch pays the whole of alpha
            optimizer=adam if self.solver == "adam" else sgd,
            rate=self.learning_rate_init,
            batch_size=size,
            epochs=self.max_iter,
            tolerance=self.tol,
            patience=self.n_iter_no_change,
            validation=self.validation_fraction if self.early_stopping else None,
            standardize=False,
        )
        self.coefs_, self.intercepts_ = ([np.array(a, float) for a in part] for part in zip(*model.layers))
        self.n_iter_, self.n_layers_ = int(model.report.steps), len(self.coefs_) + 1


_with = functools.cache(functools.partial)  # an optimiser is static, so an equal one must be the same object
