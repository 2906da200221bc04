"""Support vector machines: the widest margin in a kernel's feature space."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.checks import one_of, require_room, whole_number
from jaxpr_rec._core.columns import remembers_columns
from jaxpr_rec._core.data import Data
from jaxpr_rec._core.labels import labelled
from jaxpr_rec._core.precise import Precise, float_type, on_device, with_slope_of
from jaxpr_rec._core.report import warn_unless_converged
from jaxpr_rec._core.settings import FINITE, POSITIVE, POSITIVE_OR_INFINITE, Settings, make_settings
from jaxpr_rec._core.wide import wide
from jaxpr_rec._pairs.kernels import Gram, Kernel
from jaxpr_rec._solve.dual import Dual, Solution
from jaxpr_rec._solve.hinge import solve_by_newton
from jaxpr_rec._solve.scatter import Frame
from jaxpr_rec._solve.smo import solve_by_pairs
from jaxpr_rec.classify._contests import class_pairs, contest_rows, first_failure, voted
from jaxpr_rec.classify._linear import machine
from jaxpr_rec.classify._model import temperature_of
from jaxpr_rec.classify._svm_model import SVM, Expansion, LinearSVM, SVMReport

KERNEL_OPTIONS = {"linear": (), "rbf": ("gamma",), "poly": ("gamma", "degree", "coef0"), "sigmoid": ("gamma", "coef0")}


@remembers_columns
def fit_svm(
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    n_classes: int | None = None,
    C: Any = 1.0,
    kernel: str | Callable[..., Array] = "rbf",
    gamma: Any = "scale",
    degree: int | None = None,
    coef0: Any = None,
    parameters: Any = None,
    tolerance: Any = None,
    steps: int | None = None,
) -> SVM:
    """Minimise |w|²/2 + C Σ weight · max(0, 1 - y g(x)), where g(x) = w · φ(x) + b and φ(a) · φ(b) = K(a, b).

    More than two classes go one against one, and vote.

    Args:
        x, y, weights, n_classes: As in `fit_fisher`.
        C: The price of a unit of slack. Infinity gives the hard margin.
        kernel: "linear" is a · b, "rbf" is exp(-γ|a - b|²), "poly" is (γ a · b + coef0)^degree, and "sigmoid" is
            tanh(γ a · b + coef0). Or your own JAX function, of two points or of two matrices of rows.
        gamma: γ. "scale" is 1/(d · the variance of all the entries of x), and "auto" is 1/d.
        degree: 3 by default.
        coef0: 0 by default.
        parameters: An array that your own kernel gets as its third argument. Unlike its closure, it may be traced.
        tolerance: Stop when no decision value breaks the conditions for an optimum by more. By default 1e-3, as in
            libsvm, and 1e-6 for the linear kernel.
        steps: The most steps for each pair of classes. The default is ample.

    >>> model = pr.classify.fit_svm([[0, 0], [-1, 0], [3, 4], [6, 6]], [0, 0, 1, 1], kernel="linear", C=float("inf"))
    >>> print(model.support, model.margin.round(4), model.coef[1].round(4))
    [0 2] [2.5] [0.24 0.32]

    Cortes and Vapnik (1995), Support-vector networks.
    """
    data, labels = labelled(x, y, weights, n_classes)
    (n, d), c, is_rule = data.x.shape, len(labels), isinstance(gamma, str)
    if not callable(kernel):
        one_of("kernel, if it is not a function,", kernel, KERNEL_OPTIONS)
    if is_rule:
        one_of("gamma, if it is not a number,", gamma, ("scale", "auto"))
    gamma = {"scale": None, "auto": 1 / d}[gamma] if is_rule else gamma
    options = ("parameters",) if callable(kernel) else KERNEL_OPTIONS[kernel]
    for name, value in {"gamma": gamma, "degree": degree, "coef0": coef0, "parameters": parameters}.items():
        if value is not None and name not in options:
            raise ValueError(f"kernel={kernel!r} would ignore {name}. Leave it out.")
    settings = make_settings(
        C=(C, POSITIVE_OR_INFINITE),
        gamma=(gamma, POSITIVE),
        coef0=(0 if coef0 is None and "coef0" in options else coef0, FINITE),
        parameters=(parameters, FINITE, np.shape(parameters)),
        tolerance=((1e-6 if kernel == "linear" else 1e-3) if tolerance is None else tolerance, POSITIVE),
    )
    require_room(f"Decisions between {c:,} classes", 12 * n * c * c, "Use fit_one_vs_rest with base=fit_svm.")
    plan = _Plan(
        kernel,
        whole_number("degree", 3 if degree is None else degree, 0) if kernel == "poly" else 1,
        callable(kernel) and _takes_matrices(kernel, d, parameters),
        None if steps is None else whole_number("steps", steps),
        float_type() == np.float32,
    )
    kept = dataclasses.replace(data, x=on_device(data.x))
    model = _fit(kept, settings, contest_rows(data), plan=plan)
    warn_unless_converged(model.report)
    return dataclasses.replace(model, _samples=kept.x, _labels=labels)


def _takes_matrices(kernel: Callable[..., Array], d: int, parameters: Any) -> bool:
    more, faults = [] if parameters is None else [np.shape(parameters)], []
    for *shapes, wanted in [((d + 1, d), (d + 2, d), (d + 1, d + 2)), ((d,), (d,), ())]:
        try:
            # A new function each time, because a cached trace would hide what the kernel has captured since.
            traced = jax.make_jaxpr(lambda *given: kernel(*given))(*map(np.zeros, [*shapes, *more]))
        except (TypeError, ValueError, IndexError) as error:
            faults.append(f"on shapes {shapes} it raised {error!r}")
            continue
        if any(isinstance(constant, jax.core.Tracer) for constant in traced.consts):
            raise ValueError("kernel has captured a traced value. Pass that as parameters, its third argument.")
        if [result.shape for result in traced.out_avals] == [wanted]:
            return bool(wanted)
        faults.append(f"on shapes {shapes} it gave {traced.out_avals}")
    wanted_words = "map two points to a number, or (m, d) and (n, d) to (m, n), with jax.numpy"
    raise ValueError(f"kernel must {wanted_words}, but {', and '.join(faults)}.")


class _Plan(NamedTuple):
    form: Any
    degree: int
    takes_matrices: bool
    limit: int | None
    may_round: bool  # whether float32 may serve where it is enough


def _frame(data: Data, settings: Settings, form: Any) -> Frame:
    """Linear and RBF machines do not depend on the origin, so they are centred, and keep their digits at any offset."""
    weights = data.row_weights() / data.row_weights().sum()
    anchor = lax.stop_gradient(data.x.wide()[data.heaviest()])
    offsets = data.offsets(anchor)
    shift, d = weights @ offsets, len(anchor)
    means = anchor - anchor[0] + shift
    variance = (weights @ (offsets - shift) ** 2).mean() + means.var()
    gamma = settings.get("gamma", 1 / jnp.where(variance == 0, 1, d * variance))
    origin = lax.stop_gradient(anchor + shift) if form in ("linear", "rbf") else jnp.zeros(d)
    return Frame(
        Precise(origin), Precise(jnp.full(d, jnp.sqrt(gamma) if "gamma" in KERNEL_OPTIONS.get(form, ()) else 1.0))
    )


def _solved(dual: Dual, gram: Gram, weights: Array, tolerance: Array, plan: _Plan) -> Solution:
    n, d = gram.x.shape
    # Newton's steps cost d³, and gain nothing when there are few rows for each feature.
    if plan.form == "linear" and d <= max(128, min(2048, n // 4)):
        solution = solve_by_newton(dual, gram.x, weights, tolerance, plan.limit or 2000 + 20 * d)
    else:
        solution = solve_by_pairs(dual, gram, tolerance, plan.limit or min(max(10**7, 1000 * n), 2**30))
        solution = solution._replace(normal=solution.beta @ gram.x if plan.form == "linear" else None)
    return solution._replace(beta=dual.snapped(solution.beta))


def _with_slopes(dual: Dual, gram: Gram, beta: Array, normal: Array | None) -> Solution:
    """The same optimum, with the derivatives that the conditions for it imply."""

    def times(kernel: Kernel, x: Array, used: Array) -> Callable[[Array], Array]:
        return partial(Gram.of(kernel, x).times, used=used) if normal is None else lambda v: x @ (v @ x)

    fixed = times(*lax.stop_gradient((gram.kernel, gram.x)), dual.is_free(beta))
    beta, residuals = dual.with_slopes(beta, times(gram.kernel, gram.x, beta != 0), fixed)
    normal = None if normal is None else with_slope_of(normal, beta @ gram.x)
    return Solution(beta, residuals, jnp.int32(0), jnp.int32(0), normal)


def _assembled(data: Data, settings: Settings, subsets: Array | None, fit: SVM | None = None, *, plan: _Plan) -> SVM:
    """Solve each contest, or take its optimum from a finished `fit`, and put them together."""
    (n, _), c, frame = data.x.shape, data.n_classes, _frame(data, settings, plan.form)
    numbers = settings.get("parameters", settings["coef0"])
    kernel = Kernel(None if numbers is None else Precise(numbers), *plan[:3])
    x, row_weights, is_present = frame.of_data(data), data.row_weights(), data.class_weights() > 0
    is_hard, known = jnp.isinf(settings["C"]), None if fit is None else fit._expansion

    def hold(table: Array, given: Any) -> tuple[Array, Any]:
        pair, subset, normal = given
        rows = slice(None) if subset is None else subset
        is_second = data.index[rows] == pair[1]
        is_in = is_second | (data.index[rows] == pair[0])
        is_live = is_in & (row_weights[rows] > 0) & is_present[pair].all()
        weights = jnp.where(is_live, row_weights[rows], 0)
        costs = jnp.where(is_hard & is_live, np.inf, jnp.where(is_hard, 0, settings["C"]) * weights)
        dual = Dual(is_live * jnp.where(is_second, 1.0, -1.0), costs)
        own = x if c == 2 else x[rows] * is_live[:, None]
        gram = Gram.of(kernel, own, None if subset is None else is_in.sum(), plan.may_round)
        places = jnp.where(is_second, pair[0], pair[1] - 1), jnp.arange(n)[rows]
        if known is None:
            solution = _solved(dual, gram, weights, settings["tolerance"], plan)
        else:
            solution = _with_slopes(dual, gram, is_live * known.beta.wide()[places], normal)
        beta, residuals, steps, status, normal = solution
        square = beta @ (dual.y - residuals) if normal is None else normal @ normal
        summary = dual.bias(beta, residuals), normal, square, dual.y @ beta, dual.gap(beta, residuals), steps, status
        return beta[None] if c == 2 else table.at[places].add(beta), (*summary, dual.y - residuals if c == 2 else None)

    known_normals = None if known is None or known.normals is None else known.normals.wide()
    table, found = lax.scan(hold, jnp.zeros((c - 1, n)), (class_pairs(c), subsets, known_normals))
    bias, normals, squares, totals, gaps, steps, statuses, values = found
    normals = None if normals is None else Precise(normals)
    tolerance = settings["tolerance"]
    expansion = Expansion(kernel, frame, Precise(table), data.index, Precise(bias), normals, is_present, tolerance)
    decisions = values.T + bias if c == 2 else expansion.decisions(data.x, x)
    fields = {
        "report": SVMReport(first_failure(statuses), steps.max(), gap=gaps.max()),
        "margin": jnp.where(squares <= 0, np.inf, lax.rsqrt(jnp.where(squares <= 0, 1, squares))),
        "objective": totals - squares / 2,
        "_expansion": expansion,
        "_samples": None,
        "_temperature": temperature_of(voted(decisions, is_present), data),
    }
    if c > 2 or normals is None:
        return SVM(**fields)
    return LinearSVM(**fields, _frame=frame, _weights=machine(-jnp.r_[bias, normals.wide()[0]], is_present))


# Side by side, every lane would take both sides of each branch, and as many steps as the slowest.
_fit = wide(_assembled, surrogate=_assembled, lanes=1)
