"""Classical pattern recognition as pure functional JAX."""

from jaxpr_rec import classify, criteria, density, evaluate, parametric, plot
from jaxpr_rec._core.precise import Precise, precise
from jaxpr_rec._core.report import ConvergenceWarning, FitReport, Report, Status
from jaxpr_rec._core.tuning import tuning
from jaxpr_rec._pairs.nearest import nearest
from jaxpr_rec.storage import load, save

__version__ = "0.2.0"

__all__ = [
    "ConvergenceWarning",
    "FitReport",
    "Precise",
    "Report",
    "Status",
    "classify",
    "criteria",
    "density",
    "evaluate",
    "load",
    "nearest",
    "parametric",
    "plot",
    "precise",
    "save",
    "tuning",
]
