"""A pytest plugin under which scipy's own tests of `gaussian_kde` test ours."""

import jax
import scipy.stats

from jaxpr_rec.interop.scipy import gaussian_kde

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_disable_most_optimizations", True)
scipy.stats.gaussian_kde = gaussian_kde
