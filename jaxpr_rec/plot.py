"""Pictures. Each function draws on `ax`, or on a new figure, and returns the Axes. They need the `plot` extra."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxpr_rec import criteria, evaluate
from jaxpr_rec._core.checks import as_samples
from jaxpr_rec._core.columns import columns_of, require_same_columns
from jaxpr_rec._core.labels import Labels, as_labels
from jaxpr_rec.density import Grid, Parzen, Sweep

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["confusion", "contours", "density", "history", "losses", "regions", "sweep"]

_MOST_POINTS = 5000  # more would hide what is drawn beneath them


def density(model: Any, ax: "Axes | None" = None, *, limits: Any = None, size: int = 512, **style: Any) -> "Axes":
    """The curve of a density of one feature. Any density but a `Parzen` needs `limits`, as (low, high)."""
    ax, ((nodes,), values) = _axes(ax), _on_grid(model, 1, size, limits)
    ax.plot(nodes, values, **style)
    ax.set(xlabel="x", ylabel="density")
    ax.set_ylim(bottom=0, auto=None)
    return ax


def contours(
    model: Parzen | Grid,
    ax: "Axes | None" = None,
    *,
    masses: Any = (0.5, 0.8, 0.95),
    limits: Any = None,
    size: int = 256,
    color: Any = "C0",
) -> "Axes":
    """The smallest regions that hold each of these probabilities, for a density of two features."""
    from matplotlib.colors import to_rgba

    grid = model if isinstance(model, Grid) else model.grid(size, limits=limits)
    ax, (axes, values) = _axes(ax), _on_grid(grid, 2, size, None)
    masses = np.sort(np.atleast_1d(masses))[::-1]
    levels, places = np.unique(grid.level(masses), return_index=True)
    shades = [to_rgba(color, alpha) for alpha in np.linspace(0, 0.6, len(levels) + 1)[1:]]
    ax.contourf(*axes, values.T, [*levels, 2 * values.max()], colors=shades)
    lines = ax.contour(*axes, values.T, levels, colors=[color], linewidths=1)
    ax.clabel(lines, fmt={level: f"{100 * mass:g}%" for level, mass in zip(lines.levels, masses[places])}, colors="k")
    return _named(ax, model)


def sweep(found: Sweep, ax: "Axes | None" = None) -> "Axes":
    """The criterion against the bandwidth, with the choice marked. Per-axis bandwidths show as their geometric mean."""
    ax, scores = _axes(ax), np.asarray(found.scores)
    widths = np.exp(np.log(np.reshape(found.bandwidths, (len(scores), -1))).mean(axis=1))
    order = np.argsort(widths)
    ax.semilogx(widths[order], np.where(np.isfinite(scores), scores, np.nan)[order], ".-")
    if (index := int(found.index)) >= 0:
        remark = ", corrected for ties" if found.report.corrected else ", at the edge" if found.report.at_edge else ""
        ax.axvline(widths[index], color="C1", label=f"best: {widths[index]:.3g}{remark}")
        ax.legend()
        # A likelihood plunges at small bandwidths, which would flatten all of the curve that matters.
        finite = scores[np.isfinite(scores)]
        reach = 4 * np.median(abs(finite - scores[index]))
        if scores[index] - finite.min() > reach > 0:
            ax.set_ylim(scores[index] - reach, finite.max() + reach / 10)
    ax.set(xlabel="bandwidth", ylabel="score")
    return ax


def regions(model: Any, x: Any, y: Any, ax: "Axes | None" = None, *, size: int = 300) -> "Axes":
    """A classifier's decision regions around labelled samples of two features.

    For a support vector machine it also rings the support vectors and, with two classes, dashes the margin.
    """
    require_same_columns(model, x, "x")
    ax, points = _axes(ax), np.asarray(as_samples(x).read(), float)
    if points.shape[1] != 2:
        raise ValueError(f"x must have 2 features to be drawn, but has {points.shape[1]}.")
    low, high = np.nanmin(points, axis=0), np.nanmax(points, axis=0)
    border = np.where(high > low, high - low, 1) / 12
    axes = np.linspace(low - border, high + border, size).T
    scores = np.asarray(model.scores(np.stack(np.meshgrid(*axes), axis=-1)), float).clip(-1e30)
    truth = Labels.of(model.classes).encode(as_labels(y, len(points)), np.ones(len(points), bool))
    shown = np.random.default_rng(0).permutation(len(points))[:_MOST_POINTS]
    for k, label in enumerate(model.classes):
        lead = scores[..., k] - np.delete(scores, k, axis=-1).max(axis=-1)
        if lead.max() > 0:
            ax.contourf(*axes, lead, [0, np.inf], colors=[f"C{k}"], alpha=0.18)
            ax.contour(*axes, lead, [0], colors="k", linewidths=0.8)
        across, up = points[shown[truth[shown] == k]].T
        ax.scatter(across, up, s=14, color=f"C{k}", label=str(label))
    if hasattr(model, "support_vectors"):
        across, up = model.support_vectors[:_MOST_POINTS].T
        ax.scatter(across, up, s=60, color="none", edgecolors="k", lw=0.6)
        if len(model.classes) == 2:
            ax.contour(*axes, scores[..., 1], [-1, 1], colors="k", linewidths=0.8, linestyles="dashed")
    ax.legend()
    return _named(ax, x)


def history(model: Any, ax: "Axes | None" = None, *, label: str | None = None, **style: Any) -> "Axes":
    """The criterion at each step of a fit that had `history=True`, with a curve for each lane of a `vmap`."""
    if getattr(model, "history", None) is None:
        raise ValueError("model has no history. Fit it with history=True.")
    ax, validation = _axes(ax), getattr(model.history, "validation", None)
    for name, curves in (("training", model.history.criterion), ("validation", validation)):
        if curves is not None:
            curves = np.reshape(curves, (-1, curves.shape[-1]))
            is_taken = np.arange(curves.shape[1]) <= np.reshape(model.report.steps, (-1, 1))
            ax.plot(np.where(is_taken, curves, np.nan).T, **style)[0].set_label(label or name)
    if validation is not None:
        ax.legend()
    ax.set(xlabel="step or epoch", ylabel="criterion")
    return ax


def losses(ax: "Axes | None" = None, *, limits: tuple[float, float] = (-2, 3)) -> "Axes":
    """The 0-1, perceptron, hinge, logistic and squared losses against the margin."""
    ax, margins = _axes(ax), np.linspace(*limits, 1001)
    for name in ("zero_one", "perceptron", "hinge", "logistic", "squared"):
        ax.plot(margins, getattr(criteria, f"{name}_loss")(margins), label=name.replace("zero_one", "0-1"))
    ax.set(xlabel="margin t · g(x)", ylabel="loss", ylim=(-0.1, 1 + max(1, -limits[0])))
    ax.legend()
    return ax


def confusion(model: Any, x: Any, y: Any, ax: "Axes | None" = None, *, weights: Any = None) -> "Axes":
    """The confusion matrix on a test set, shaded by the share of each true class."""
    ax, counts = _axes(ax), np.asarray(evaluate.confusion_matrix(model, x, y, weights=weights))
    totals = counts.sum(axis=1, keepdims=True)
    shares = counts / np.where(totals > 0, totals, 1)
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in zip(*counts.nonzero()):
        text = format(counts[row, column], "," if weights is None else ".4g")
        ax.text(column, row, text, ha="center", va="center", color="w" if shares[row, column] > 0.5 else "k")
    places, names = range(len(counts)), list(map(str, model.classes))
    ax.set(xticks=places, xticklabels=names, yticks=places, yticklabels=names, xlabel="decision", ylabel="true class")
    return ax


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def _named(ax: "Axes", source: Any) -> "Axes":
    ax.set(**dict(zip(("xlabel", "ylabel"), columns_of(source) or ())))
    return ax


def _on_grid(model: Any, d: int, size: int, limits: Any) -> tuple[list[np.ndarray], np.ndarray]:
    if isinstance(model, Parzen):
        model = model.grid(size, limits=limits)
    if isinstance(model, Grid):
        if len(model.axes) != d or model.pdf.ndim != d:
            raise ValueError(
                f"This picture is of one density of {d} feature(s), and these values have {model.pdf.ndim} axes. "
                "plot.density draws one feature, plot.contours two, and marginal picks them."
            )
        return [np.asarray(axis) for axis in model.axes], np.asarray(model.pdf)
    if limits is None:
        raise ValueError(f"Give limits as (low, high): a {type(model).__name__} has no grid of its own.")
    nodes = np.linspace(limits[0], limits[1], size)
    return [nodes], np.asarray(model.pdf(nodes))
