"""Density estimation."""

from jaxpr_rec._core.windows import Window, custom_window
from jaxpr_rec._pairs.evaluate import Routes
from jaxpr_rec.density._adaptive import adaptive_factors
from jaxpr_rec.density._approximation import Root, robbins_monro
from jaxpr_rec.density._bases import basis_functions
from jaxpr_rec.density._expansion import OnlineDensity, fit_online
from jaxpr_rec.density._grid import Grid
from jaxpr_rec.density._neighbors import NeighborDensity, fit_neighbors
from jaxpr_rec.density._parzen import Parzen, fit_parzen
from jaxpr_rec.density._rules import select_bandwidth
from jaxpr_rec.density._series import Series, SeriesReport, fit_series
from jaxpr_rec.density._stream import StreamedParzen, stream_parzen
from jaxpr_rec.density._sweep import Sweep, SweepReport, sweep

__all__ = [
    "Grid",
    "NeighborDensity",
    "OnlineDensity",
    "Parzen",
    "Root",
    "Routes",
    "Series",
    "SeriesReport",
    "StreamedParzen",
    "Sweep",
    "SweepReport",
    "Window",
    "adaptive_factors",
    "basis_functions",
    "custom_window",
    "fit_neighbors",
    "fit_online",
    "fit_parzen",
    "fit_series",
    "robbins_monro",
    "select_bandwidth",
    "stream_parzen",
    "sweep",
]
