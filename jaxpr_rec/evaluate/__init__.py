"""Error rates, with intervals that cover."""

from jaxpr_rec.evaluate._gaussians import bayes_error, bhattacharyya_bound, chernoff_bound
from jaxpr_rec.evaluate._intervals import ErrorRate, binomial_interval, sample_size
from jaxpr_rec.evaluate._resampling import bootstrap, compare, cross_validate, hold_out, leave_one_out, resubstitution
from jaxpr_rec.evaluate._tests import Comparison, confusion_matrix, error_rate, mcnemar

__all__ = [
    "Comparison",
    "ErrorRate",
    "bayes_error",
    "bhattacharyya_bound",
    "binomial_interval",
    "bootstrap",
    "chernoff_bound",
    "compare",
    "confusion_matrix",
    "cross_validate",
    "error_rate",
    "hold_out",
    "leave_one_out",
    "mcnemar",
    "resubstitution",
    "sample_size",
]
