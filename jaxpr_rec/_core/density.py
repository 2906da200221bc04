"""What every density can do, parametric or not."""

from typing import Any

from jax import Array

from jaxpr_rec._core.sizes import exp


class Density:
    """Any of these can serve as the density of a class. A density estimator is `fit(x, *, weights) -> Density`."""

    report: Any

    def logpdf(self, q: Any) -> Array:
        """The log density at each query: (m, d), or (m,) for one feature, or with any leading axes."""
        raise NotImplementedError

    def pdf(self, q: Any) -> Array:
        """The exponential of `logpdf`, which is the one to use where densities are outside float32's range."""
        return exp(self.logpdf(q))
