"""How a fit went, in a form that survives `jit` and `vmap`."""

import enum
import inspect
import traceback
import warnings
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
    BAD_LABELS = 10, "traced labels must be 0 to n_classes - 1, and at least two classes must have positive weight"
    BAD_SETTING = 11, "a setting is outside its range: pass the same value outside jit to have it named"
    OUT_OF_BOUNDS = 12, "a sample lies outside the bounds or the support: widen them, or drop its row"
    TIES = 13, "so many samples coincide that the estimate is infinite there: raise k, or use a Parzen window"
    TOO_FEW_SAMPLES = 14, "there are too few samples of positive weight for this estimate"
    NOT_CONVERGED = 15, "the iteration reached its limit before it converged: allow it more steps or epochs"
    DIVERGED = 16, "the iteration diverged: lower its rate"
    NOT_SEPARATED = 17, "some samples are still wrong after the last epoch: the classes may not be separable"
    NOT_SEPARABLE = 18, "no hyperplane separates the classes"
    UNDECIDED = 19, "the steps ran out before the classes were shown to be separable or not: allow more"
    NO_MAXIMUM = 20, "the criterion has no strict finite optimum: add a penalty, or remove redundant parameters"


class Screened:
    """An argument with a `status`, which spoils the result of any `wide` function unless it is OK."""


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


@pytree
class FitReport(Report):
    """A `Report` that also says how long a fit ran, and what it did about degenerate data."""

    steps: Any = None  # or epochs, for a method that iterates
    dropped: Any = None  # directions in which the samples do not vary, and which the model ignores
    floored: Any = None  # directions in which a class does not vary, and was given a small variance

    @property
    def message(self) -> str:
        remarks = {
            "direction(s) with no variance ignored": self.dropped,
            "direction(s) with no variance within a class given a small one": self.floored,
        }
        found = [f"{np.max(count)} {words}" for words, count in remarks.items() if np.any(count)]
        return "; ".join([super().message, *found])


class ConvergenceWarning(UserWarning):
    """An eager fit returned a model whose report is not "ok"."""


def warn_unless_converged(report: Report) -> None:
    if is_concrete(report.status) and np.any(np.asarray(report.status) != Status.OK):
        warn(report.message, ConvergenceWarning)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """With the user's line as its source."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    depth = next(depth for depth, name in enumerate(callers, 1) if not name.startswith(("jaxpr_rec.", "jax.")))
    warnings.warn(message, category, stacklevel=depth)
