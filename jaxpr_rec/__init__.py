"""Classical pattern recognition as pure functional JAX."""

from jaxpr_rec import criteria, density
from jaxpr_rec._core.precise import Precise, precise
from jaxpr_rec._core.report import Report, Status
from jaxpr_rec._core.tuning import tuning
from jaxpr_rec._pairs.nearest import nearest

__all__ = ["Precise", "Report", "Status", "criteria", "density", "nearest", "precise", "tuning"]
