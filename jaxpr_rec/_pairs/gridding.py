"""A Gaussian estimate at the nodes of a regular grid, in one pass over the samples.

Along an axis whose nodes are a few bandwidths apart, a sample adds its exact terms to the nodes nearest it. Along
any other, it is spread on a lattice whose step is tied to the bandwidth, and a kernel carries that to the nodes.
Either way the error is a small fraction of the term's own peak, and nothing wraps around.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpr_rec._pairs import lattice
from jaxpr_rec._pairs.lattice import Scheme
from jaxpr_rec._pairs.problem import Samples, relative

CUT = 5.5  # bandwidths beyond which a term, under 3e-7 of its peak, is dropped
# Each errs by under 2e-5 of the peak along an axis. Fewer nodes in a stencil need more in the lattice.
_SCHEMES = (Scheme(4, 4.5, 0), Scheme(5, 2.9, 0), Scheme(6, 2.1, 0))


class Plan(NamedTuple):
    scheme: Scheme
    nodes: tuple[int, ...]  # of the lattice along each axis
    band: int  # how many of them reach a node of the grid
    may_be_coarse: bool  # whether some axis may need no lattice
    shared: bool  # whether one lattice serves all the bandwidths

    def bytes(self, sizes: tuple[int, ...]) -> int:
        kernels = sizes[0] * self.band if len(sizes) == 1 else sum(a * b for a, b in zip(sizes, self.nodes))
        return 24 * (math.prod(self.nodes) + kernels)


def plan(n: int, sizes: tuple[int, ...], spacing: np.ndarray | None, bandwidths: np.ndarray | None) -> Plan:
    """A lattice for the given (d,) spacing and (b, d) bandwidths, or one large enough for any if they are traced."""
    plans = (_plan(scheme, sizes, spacing, bandwidths) for scheme in _SCHEMES)
    return min(plans, key=lambda plan: n * plan.scheme.order ** len(sizes) + plan.bytes(sizes))


def _plan(scheme: Scheme, sizes: tuple[int, ...], spacing: np.ndarray | None, bandwidths: np.ndarray | None) -> Plan:
    order, density, _ = scheme
    widest = 2 * CUT / order  # spacing, in bandwidths, that still needs a lattice
    ratios = (
        np.full((1, len(sizes)), widest * (1 - 1e-9)) if spacing is None or bandwidths is None else spacing / bandwidths
    )
    spread = ratios.max(axis=0) / ratios.min(axis=0)
    shared = len(ratios) > 1 and bool(
        (ratios < 0.999 * widest).all() and spread.max() <= {1: 64, 2: 16, 3: 4}[len(sizes)]
    )
    band = 2 * CUT * density * (spread if shared else 1) + order + 2
    steps = np.where(ratios <= 1.001 * widest, ratios * density, 1).max(axis=0)  # of the lattice, between two nodes
    steps = np.maximum(steps, (ratios >= 0.999 * widest).any(axis=0))
    nodes = tuple(_rounded_up(count) for count in (np.array(sizes) - 1) * steps + band + order)
    return Plan(scheme, nodes, _rounded_up(np.max(band)), bool((ratios >= 0.999 * widest).any()), shared)


def sums(
    samples: Samples,
    masses: Array | None,
    low: Array,
    spacing: Array,
    bandwidths: Array,
    sizes: tuple[int, ...],
    plan: Plan,
) -> Array:
    """Σ masses · exp(-u²/2) for (b, d) bandwidths, as (b, *sizes)."""
    if plan.shared or len(bandwidths) == 1:
        return _from_one_lattice(samples, masses, low, spacing, bandwidths, sizes, plan)
    return lax.map(
        jax.checkpoint(lambda h: _from_one_lattice(samples, masses, low, spacing, h[None], sizes, plan)[0]), bandwidths
    )


def _rounded_up(count: float) -> int:
    """To one of eight sizes an octave, so that similar data does not compile again."""
    step = 2 ** max(2, int(math.log2(count)) - 3)
    return math.ceil(count / step) * step


def _from_one_lattice(
    samples: Samples,
    masses: Array | None,
    low: Array,
    spacing: Array,
    bandwidths: Array,
    sizes: tuple[int, ...],
    plan: Plan,
) -> Array:
    n, d = samples.given.shape
    scheme = plan.scheme
    order, density, _ = scheme
    finest = lax.stop_gradient(bandwidths.min(axis=0))
    coarse = spacing >= 2 * CUT / order * finest
    margin = jnp.where(coarse, order / 2, CUT * density * lax.stop_gradient(bandwidths.max(axis=0)) / finest)
    # The lattice stays put under differentiation, except where it is the grid itself.
    start, step = jnp.where(coarse, low, lax.stop_gradient(low)), jnp.where(coarse, spacing, finest / density)

    def place(rows: Any, whole: Any) -> tuple[Array, Array, Array]:
        (given, usable, masses), (stand_in, start, step, margin, coarse, widths) = rows, whole
        positions = (relative(Samples(given, usable, stand_in).rows, start) * (1 / step) + margin).T
        inside = (positions >= 0) & (positions < np.array(plan.nodes)[:, None] - order + 1)
        positions = jnp.where(inside, positions, 0)
        first = jnp.floor(lax.stop_gradient(positions))

        def exact(k: int) -> Array:
            return jnp.exp(
                -((((positions[k] - first[k])[:, None] + (order / 2 - 1) - np.arange(order)) / widths[k]) ** 2) / 2
            )

        weights = lattice.stencils(positions, order)[1]
        if plan.may_be_coarse:
            weights = jnp.stack([lax.cond(coarse[k], partial(exact, k), lambda k=k: weights[k]) for k in range(d)])
        return first.astype(jnp.int32), weights, jnp.where(inside.all(axis=0), 1.0 if masses is None else masses, 0)

    whole = samples.stand_in, start, step, margin, coarse, bandwidths[0] / step
    nodes = lattice.spread(place, (samples.given, samples.usable, masses), whole, n, order, plan.nodes)

    def to_grid(bandwidth: Array) -> Array:
        values = nodes
        for k, size in enumerate(sizes):
            places = (
                ((low[k] - start[k]) + spacing[k] * jnp.arange(size)[:, None]) / step[k] + margin[k] + (order / 2 - 1)
            )
            if d == 1:
                reached = lax.stop_gradient(places).astype(jnp.int32) + jnp.arange(-plan.band // 2, plan.band // 2) + 1
            else:
                reached = jnp.arange(plan.nodes[k])
            stretch = jnp.where(coarse[k], 1, finest[k] / bandwidth[k])
            apart = jnp.clip(places - reached, -40 * density / stretch, 40 * density / stretch)
            kernel = jnp.where(coarse[k], jnp.abs(apart) < 0.5, lattice.kernel(scheme, 1, apart, stretch))
            if d == 1:
                values = (kernel * values.at[reached].get(mode="fill", fill_value=0, wrap_negative_indices=False)).sum(
                    axis=1
                )
            else:
                values = jnp.tensordot(values, kernel, (0, 1), precision="highest")
        return jnp.maximum(values, 0)

    return lax.map(to_grid, bandwidths)
