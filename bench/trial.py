"""One benchmark case: our call, the peers' calls, and how their results are compared."""

import dataclasses
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def bounds_used(actual, expected):
    """The worst error, as a multiple of the bound 1e-4 + 1e-5 |value|."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    with np.errstate(invalid="ignore"):
        errors = np.where(actual == expected, 0, abs(actual - expected) / (1e-4 + 1e-5 * abs(expected)))
    return float(np.nan_to_num(errors, nan=np.inf).max())


@dataclasses.dataclass
class Peer:
    run: Callable[[], Any]
    share: float = 1.0  # of the work that `run` does. Its time is extrapolated to the whole.
    target: float | None = None  # the least ratio of its time to ours
    error: Callable[[Any], float] | None = None  # of its result, as a multiple of our bound


@dataclasses.dataclass
class Trial:
    ours: Callable[[], Any]
    error: Callable[[Any], float]  # of our result, as a multiple of our bound: above 1 fails the run
    peers: dict[str, Peer] = dataclasses.field(default_factory=dict)


def timed(function):
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def fastest(function, seconds=1.0, least=3):
    """The best of several warm runs: at least `least`, unless they take over five times `seconds`."""
    times = []
    while sum(times) < seconds or (len(times) < least and sum(times) < 5 * seconds):
        times.append(timed(function)[0])
    return min(times)


def peak_memory():
    """Of this process so far, in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(make_trial):
    """Run a case in a process of its own, so that the first call and the peak memory are its own too."""
    jax.devices()
    trial = make_trial()
    before = peak_memory()
    first, result = timed(trial.ours)
    warm = fastest(trial.ours)
    row = {"first": first, "warm": warm, "peak": peak_memory(), "peak_before": before, "error": trial.error(result)}
    row["peers"] = {}
    for name, peer in trial.peers.items():
        seconds, result = timed(peer.run)
        seconds = (min(seconds, fastest(peer.run, 0.5, least=2)) if seconds < 15 else seconds) / peer.share
        error = peer.error and peer.error(result)
        row["peers"][name] = {"time": seconds, "share": peer.share, "target": peer.target, "error": error}
    return row
