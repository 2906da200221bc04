"""How a fit went, in a form that survives `jit` and `vmap`."""

import enum
from typing import Any

import numpy as np

from jaxpr_rec._core.pytree import is_concrete, pytree


class Status(enum.IntEnum):
    """The outcome of a fit. `message` says what it means and what to do next."""

    message: str

    def __new__(cls, code: int, message: str = "") -> "Status":
        status = int.__new__(cls, code)
        status._value_, status.message = code, message
        return status

    OK = 0, "ok"
    BAD_SAMPLES = 1, "a sample holds NaN or infinity: drop its row, or give it zero weight"
    BAD_WEIGHTS = 2, "the weights must be finite and not negative, and enough of them positive"
    BAD_BANDWIDTH = 3, "bandwidths and factors must be positive and finite, and a matrix symmetric positive definite"
    BAD_QUERIES = 4, "a query holds NaN or infinity: drop its row"
    BAD_TOLERANCE = 5, "the tolerance is outside the range that this precision can keep"
    NO_SPREAD = 6, "a column is constant, so no rule can set its bandwidth: give a bandwidth, or drop the column"
    NO_VALID_BANDWIDTH = 7, "every bandwidth leaves some point with zero density: try larger ones, or a Gaussian window"
    AT_EDGE = 8, "the best bandwidth is at the edge of those tried: extend them on that side"
    BAD_LIMITS = 9, "each lower limit must be finite and below its finite upper limit"


@pytree
class Report:
    """The `Status` of a fit, as an integer array with one entry for each lane of a `vmap`."""

    status: Any

    @property
    def converged(self) -> Any:
        """Whether the fit succeeded with nothing to remark."""
        return self.status == Status.OK

    @property
    def message(self) -> str:
        """The status in words. It needs concrete values, so read it outside `jit`."""
        return "; ".join(Status(int(code)).message for code in np.unique(self.status))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.message if is_concrete(self) else '...'})"
