"""Density estimation."""

from jaxpr_rec._core.windows import Window, custom_window
from jaxpr_rec._pairs.evaluate import Routes
from jaxpr_rec.density._grid import Grid
from jaxpr_rec.density._parzen import Parzen, fit_parzen
from jaxpr_rec.density._rules import select_bandwidth
from jaxpr_rec.density._stream import StreamedParzen, stream_parzen
from jaxpr_rec.density._sweep import Sweep, SweepReport, sweep

__all__ = [
    "Grid",
    "Parzen",
    "Routes",
    "StreamedParzen",
    "Sweep",
    "SweepReport",
    "Window",
    "custom_window",
    "fit_parzen",
    "select_bandwidth",
    "stream_parzen",
    "sweep",
]
