"""What each way costs, in nanoseconds on two CPU cores. Only the ratios matter, and only to the choice of way."""

from jaxpr_rec._core.opaque import platform
from jaxpr_rec._core.windows import GAUSSIAN
from jaxpr_rec._pairs.problem import Problem


def exact_pair(problem: Problem) -> float:
    """One pair, when all pairs are summed."""
    d = problem.sizes[2]
    cost = 0.085 + 0.02 * d if problem.window is GAUSSIAN else (0.2 if problem.window.is_log else 0.05) + 0.07 * d
    return _arithmetic(cost)


def swept_term() -> float:
    """One pair at one bandwidth, when its distance is shared with the other bandwidths."""
    return _arithmetic(0.1)


def pruned_pair(problem: Problem) -> float:
    """One pair that pruning keeps, with its share of the search."""
    return 0.4 + 0.15 * problem.sizes[2]


PRUNED_QUERY = 1200.0  # the least that pruning spends on a query


def sorting(problem: Problem) -> float:
    """Putting the samples and the queries into tiles."""
    m, n, d = problem.sizes
    return 2e6 + (m + n) * (120.0 + 80 * min(d, 4))


def running_sums(problem: Problem) -> float:
    m, n, _ = problem.sizes
    return 1e6 + 400.0 * n + 300.0 * m


def patch(problem: Problem, nodes: int) -> float:
    """One patch of lattice, however few points fall into it."""
    m, n, d = problem.sizes
    return 1e6 + 12.0 * (m + n) + 7.0 * d * nodes


def stencil(order: int, d: int) -> float:
    """Spreading one sample onto a lattice, or reading one query from it."""
    return 10.0 + order**d


def _arithmetic(cost: float) -> float:
    """An accelerator gains more on plain arithmetic than on sorting and scattering. The factor is not measured."""
    return cost if platform() == "cpu" else cost / 8
