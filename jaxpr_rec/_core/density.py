"""What every density can do, parametric or not."""

from typing import Any

import jax.numpy as jnp
from jax import Array


class Density:
    """Any of these can serve as the density of a class. A density estimator is `fit(x, *, weights) -> Density`."""

    report: Any

    def logpdf(self, q: Any) -> Array:
        """The log density at each query: (m, d), or (m,) for one feature, or with any leading axes."""
        raise NotImplementedError

    def pdf(self, q: Any) -> Array:
        """The exponential of `logpdf`, which is the one to use where densities are outside float32's range."""
        return jnp.exp(self.logpdf(q))
