"""A density on a regular grid."""

import math
import warnings
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._core.checks import Check, finite, require, require_room, status_of
from jaxpr_rec._core.opaque import in_float64, is_eager
from jaxpr_rec._core.precise import Precise, as_precise, float_type, pack, packed_type
from jaxpr_rec._core.pytree import describe, is_concrete, pytree, static
from jaxpr_rec._core.report import Status
from jaxpr_rec._core.wide import wide
from jaxpr_rec._core.windows import GAUSSIAN
from jaxpr_rec._pairs import gridding, ring
from jaxpr_rec._pairs.log_density import log_density
from jaxpr_rec._pairs.mixture import Mixture, with_bandwidths
from jaxpr_rec._pairs.problem import Samples, clean_samples
from jaxpr_rec._pairs.request import Queries, make_request
from jaxpr_rec._pairs.tiles import larger, smaller
from jaxpr_rec.density._domain import Domain, is_inside
from jaxpr_rec.density._folding import Folded, Frame, each_folded
from jaxpr_rec.density._images import count_images, log_folded, room_for, terms


@pytree
class Grid:
    """Density values on a regular grid, made by `Parzen.grid`. `pdf[i, j]` is at `(axes[0][i], axes[1][j])`."""

    _axes: tuple[Precise, ...]
    pdf: Array
    _cell: Array  # the volume of one
    _is_whole: bool = static()  # whether the limits are the default ones, which leave out no mass to speak of
    _closed: tuple[int, ...] = static(default=())  # the axes along which the density need not fade out at the ends

    @property
    def axes(self) -> tuple[Any, ...]:
        """The nodes along each axis, with all their digits."""
        return tuple(axis.read() for axis in self._axes)

    def level(self, mass: Any) -> Array:
        """The density level above which lies the probability `mass`: the contour of a highest-density region.

        `mass` may be an array. Its axes come last, after the axis of bandwidths if there is one.
        """
        mass = as_precise(mass, "mass")
        require([Check(Status.BAD_QUERIES, "mass must be between 0 and 1, but entry {row} is not.", _is_mass, (mass,))])
        levels, held = _levels(self, jnp.asarray(mass.read(), self.pdf.dtype))
        if is_concrete((levels, held)):
            least, most = float(held.min()), float(held.max())
            if most > 1.05 or (self._is_whole and least < 0.95):
                worst = most if most > 1.05 else least
                warnings.warn(
                    f"The grid's mass is {worst:.3g}: it is too coarse for its levels. Use more nodes.", stacklevel=2
                )
            if np.isnan(levels).any() and np.isfinite(held).all():
                raise ValueError(f"mass is more than the {least:.4g} that the grid holds. Use wider limits.")
        return levels

    def __repr__(self) -> str:
        return f"Grid(pdf={describe(self.pdf)})"


def make_grid(mixture: Mixture, size: Any, limits: Any, bandwidths: Any, folded: Folded | None = None) -> Grid:
    """`folded` is the same mixture on its domain, if it has one."""
    d = mixture.samples.shape[1]
    sizes = _as_sizes(size, d)
    if bandwidths is not None:
        mixture = with_bandwidths(mixture, bandwidths)
    shape = (*(() if bandwidths is None else (mixture.bandwidth_count,)), *sizes)
    what = f"A grid of {' × '.join(map(str, shape))} nodes"
    by_lattice = mixture.window is GAUSSIAN and mixture.matrix is None and mixture.factors is None
    require_room(what, math.prod(shape) * (24 if by_lattice else 200), "Use fewer nodes.")
    if d > 3:
        raise ValueError(f"grid works for up to 3 features, and this density has {d}. Call pdf at the points you need.")
    domain = None if folded is None else folded.domain
    ends = _default_limits(mixture, domain) if limits is None else _as_limits(limits, d)

    def on_domain(folded: Folded) -> Array:
        if by_lattice and is_eager((folded, ends)):
            room = room_for(float(_count_images(folded, ends)), len(mixture.samples))
            if room is not None:
                plan = _plan(folded.mixture, ends, sizes, what)
                return _images_by_lattice(folded, ends, sizes=sizes, plan=plan, room=room)
        found = log_folded(folded, make_request(folded.mixture, "auto", None), Queries(_nodes(ends, sizes)))
        return jnp.exp(found.value.value).reshape(sizes)

    if folded is not None:
        pdf = on_domain(folded) if bandwidths is None else each_folded(on_domain, mixture, folded.domain, "grid")
    elif by_lattice:
        pdf = _by_lattice(mixture, ends, sizes, _plan(mixture, ends, sizes, what), shape)
    else:
        found = log_density(make_request(mixture, "auto", None), Queries(_nodes(ends, sizes)))
        pdf = jnp.exp(found.value.value.T).reshape(shape)
    axes, cell = _describe(ends, sizes)
    return Grid(axes, pdf, cell, limits is None, () if domain is None else domain.closed)


def _plan(mixture: Mixture, ends: Precise, sizes: tuple[int, ...], what: str) -> gridding.Plan:
    spacing = bandwidths = None
    if is_concrete((ends, mixture.bandwidth)):
        spacing = np.diff(np.asarray(ends.read(), float))[:, 0] / (np.array(sizes) - 1)
        bandwidths = np.atleast_2d(np.asarray(mixture.bandwidth.read(), np.float64)) * np.ones(len(sizes))
    plan = gridding.plan(len(mixture.samples), sizes, spacing, bandwidths)
    require_room(what, plan.bytes(sizes), "Use fewer nodes.")
    return plan


def grid_limits(mixture: Mixture, bandwidths: Any) -> np.ndarray:
    """The (d, 2) limits that a grid gets by default."""
    return np.asarray(_default_limits(mixture if bandwidths is None else with_bandwidths(mixture, bandwidths)).read())


def _as_sizes(size: Any, d: int) -> tuple[int, ...]:
    sizes = np.asarray(size)
    if sizes.dtype.kind not in "iu" or sizes.shape not in ((), (d,)) or (sizes < 2).any():
        raise ValueError(f"size must be a whole number from 2 up, or one for each of the {d} axes, not {size!r}.")
    return tuple(np.broadcast_to(sizes, d).tolist())


def _as_limits(limits: Any, d: int) -> Precise:
    limits = as_precise(limits, "limits")
    if limits.shape not in ((2,), (d, 2)):
        raise ValueError(
            f"limits must be (low, high), or one such row for each of the {d} axes, but has shape {limits.shape}."
        )
    ends = limits.reshape(-1, 2)[np.arange(d) if limits.ndim == 2 else np.zeros(d, int)]
    require([_limits_check(ends)])
    return ends


def _limits_check(ends: Precise) -> Check:
    complaint = "limits must be finite with low < high, but those of axis {row} are not."
    return Check(Status.BAD_LIMITS, complaint, lambda e: finite(e) & (e[:, :1] < e[:, 1:]), (ends,))


def _is_mass(mass: Any) -> Any:
    return (mass >= 0) & (mass <= 1)


@jax.jit
def _default_limits(mixture: Mixture, domain: Domain | None = None) -> Precise:
    dtype, window, (n, d) = float_type(), mixture.window, mixture.samples.shape
    reach = min(window.radius, (4 if window is GAUSSIAN else 7) * window.deviation(d))
    if reach == math.inf:
        raise ValueError("This window has no finite variance, so its grid has no default limits. Give limits.")

    def limits(inputs: tuple[Mixture, Domain | None]) -> Precise:
        mixture, domain = inputs
        samples, weights = clean_samples(mixture)
        live = weights.live[:, None] if mixture.is_weighted else None
        if mixture.matrix is not None:  # a product window's corner is this far along an axis
            margin = reach * jnp.sqrt(mixture.matrix.wide().diagonal() * (1 if window.is_round else d))
        else:
            margin = reach * jnp.atleast_2d(mixture.bandwidth.wide()).max(axis=0)
        if mixture.factors is not None:
            margin *= mixture.factors.wide()[:, None].max(where=live, initial=0)
        # Runs of rows are folded elementwise first: XLA would make a float64 copy of them all to reduce it.
        size = -(-n // 16) if ring.device_count() == 1 else n
        starts = [min(start, n - size) for start in range(0, n, size)]
        runs = [(samples.given[at : at + size], None if live is None else live[at : at + size]) for at in starts]
        low, high = (
            pick(
                reduce(fold, (run.wide() if live is None else jnp.where(live, run.wide(), none) for run, live in runs)),
                axis=0,
            )
            for pick, fold, none in ((jnp.min, smaller, jnp.inf), (jnp.max, larger, -jnp.inf))
        )
        ends = jnp.stack([low - margin, high + margin])
        if domain is not None:
            own = jnp.stack(domain.ends())
            ends = jnp.where(np.isin(np.arange(d), domain.circles), own, jnp.clip(ends, *own))
        return pack(ends.T, dtype)

    return in_float64(limits, (mixture, domain), out=packed_type((d, 2), dtype))


def _layout(ends: Precise, sizes: tuple[int, ...]) -> tuple[Array, Array, list[Array]]:
    """The first node, the spacing, and the nodes along each axis. Bad limits make them NaN."""
    low, high = (ends.wide() * jnp.where(status_of([_limits_check(ends)]) == Status.OK, 1, jnp.nan)).T
    spacing = (high - low) / (np.array(sizes) - 1)
    return low, spacing, [(low[k] + spacing[k] * jnp.arange(size)).at[-1].set(high[k]) for k, size in enumerate(sizes)]


@partial(jax.jit, static_argnums=1)
def _describe(ends: Precise, sizes: tuple[int, ...]) -> tuple[tuple[Precise, ...], Array]:
    dtype = float_type()

    def axes_and_cell(ends: Precise) -> tuple[tuple[Precise, ...], Array]:
        _, spacing, axes = _layout(ends, sizes)
        return tuple(pack(axis, dtype) for axis in axes), spacing.prod().astype(dtype)

    return in_float64(axes_and_cell, ends)


@partial(jax.jit, static_argnums=1)
def _nodes(ends: Precise, sizes: tuple[int, ...]) -> Precise:
    dtype = float_type()

    def nodes(ends: Precise) -> Precise:
        return pack(jnp.stack(jnp.meshgrid(*_layout(ends, sizes)[2], indexing="ij"), -1).reshape(-1, len(sizes)), dtype)

    return in_float64(nodes, ends)


@partial(jax.jit, static_argnums=(2, 3, 4))
def _by_lattice(
    mixture: Mixture, ends: Precise, sizes: tuple[int, ...], plan: gridding.Plan, shape: tuple[int, ...]
) -> Array:
    dtype, (n, d) = float_type(), mixture.samples.shape

    def pdf(inputs: tuple[Mixture, Precise]) -> Array:
        mixture, ends = inputs
        low, spacing, _ = _layout(ends, sizes)
        samples, weights = clean_samples(mixture)
        bandwidths = jnp.atleast_2d(mixture.bandwidth.wide()) * jnp.ones(d)
        masses = weights.linear if mixture.is_weighted else None

        def of_shard(rows: Any, index: Array, whole: Any) -> Array:
            given, usable, masses = rows
            masses = jnp.where(index >= 0, 1.0 if masses is None else masses, 0)
            return gridding.sums(Samples(given, usable, whole[0]), masses, *whole[1:], sizes, plan)  # type: ignore[call-arg]

        if ring.device_count() > 1:
            sums = ring.total(
                of_shard, (samples.given, samples.usable, masses), (samples.stand_in, low, spacing, bandwidths)
            )
        else:
            sums = gridding.sums(samples, masses, low, spacing, bandwidths, sizes, plan)
        volumes = (n if masses is None else masses.sum()) * math.exp(GAUSSIAN.log_mass(d)) * bandwidths.prod(axis=1)
        ok = mixture.status(_limits_check(ends)) == Status.OK
        return (sums * (jnp.where(ok, 1, jnp.nan) / volumes).reshape(-1, *(1,) * d)).reshape(shape).astype(dtype)

    return in_float64(pdf, (mixture, ends), out=jax.ShapeDtypeStruct(shape, dtype))


def _span(frame: Frame, ends: Precise) -> tuple[Array, tuple[Array, Array]]:
    """The first node in the frame, moved into the first turn of a circle, and the range of images that reach a node."""
    low, high = ends.wide().T
    first = jnp.where(frame.is_circle, jnp.mod(low, frame.high), low - frame.origin)
    reach = gridding.CUT * frame.bandwidth
    return first, (first - reach, first + (high - low) + reach)


@wide
def _count_images(folded: Folded, ends: Precise) -> Array:
    frame = Frame(folded)
    return count_images(frame, *_span(frame, ends)[1])


@wide
def _images_by_lattice(
    folded: Folded, ends: Precise, *, sizes: tuple[int, ...], plan: gridding.Plan, room: int
) -> Array:
    frame, (_, spacing, axes) = Frame(folded), _layout(ends, sizes)
    first, span = _span(frame, ends)
    found = terms(frame, *span, room)
    samples = Samples(Precise(found.points.T))
    sums = gridding.sums(samples, found.weights, first, spacing, frame.bandwidth[None], sizes, plan)[0]
    for k, inward in frame.domain.walls:
        inside = is_inside(axes[k], frame.ends[inward < 0][k], inward, ends)
        sums *= inside.reshape(-1, *(1,) * (len(sizes) - 1 - k))
    return sums / (frame.kept().linear.sum() * math.exp(GAUSSIAN.log_mass(len(sizes))) * frame.bandwidth.prod())


@jax.jit
def _levels(grid: Grid, mass: Array) -> tuple[Array, Array]:
    """The levels, NaN for a mass that the grid does not hold, and the mass that it does."""
    batch = grid.pdf.shape[: grid.pdf.ndim - len(grid._axes)]

    def cell_shares() -> Array:
        """A node at an end has half a cell."""
        ends = [np.isin(np.arange(size), (0, size - 1)) for size in grid.pdf.shape[len(batch) :]]
        return reduce(jnp.kron, (jnp.asarray(1 - end * (k in grid._closed) / 2) for k, end in enumerate(ends)))

    def of_one(pdf: Array, cell: Array, mass: Array) -> tuple[Array, Array]:
        if grid._closed:
            falling, shares = lax.sort((-pdf.astype(jnp.float64), cell_shares()), num_keys=1, is_stable=False)
        else:
            falling, shares = lax.sort(-pdf.astype(jnp.float64), is_stable=False), jnp.ones(())
        descending, masses = -falling, -falling * shares
        enclosed = jnp.cumsum(masses)
        held = enclosed[-1] * cell
        wanted = mass * (enclosed[-1] if grid._is_whole else 1 / cell)
        # A node's mass lies half above its own level and half below.
        level = jnp.interp(wanted / enclosed[-1], (enclosed - masses / 2) / enclosed[-1], descending)
        level *= jnp.where(_is_mass(mass) & (wanted <= enclosed[-1] * (1 + 1e-4)), 1, jnp.nan)
        return level.astype(pdf.dtype), held.astype(pdf.dtype)

    inputs = (
        grid.pdf.reshape(math.prod(batch), -1),
        jnp.broadcast_to(grid._cell.reshape(*grid._cell.shape, *(1,) * (len(batch) - grid._cell.ndim)), batch).ravel(),
        mass,
    )
    levels, held = in_float64(lambda inputs: jax.vmap(of_one, (0, 0, None))(*inputs), inputs)
    return levels.reshape((*batch, *mass.shape)), held
