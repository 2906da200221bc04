"""Time every public function beside its peer, eager from NumPy, under jit and through an adapter."""

import argparse
import json
import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import jax
import numpy as np

from bench.__main__ import figure, seconds
from bench.calls import CALLS
from bench.trial import fastest, timed

SIZES = {"small": (350, 5), "large": (12_000, 14)}
WAYS = ("eager", "jit", "adapter")
HEADINGS = ("Call", "Peer", "First call", "Eager", "Jit", "Adapter", "Large: warm", "Eager", "Jit", "Adapter")


def rows(n, d, features):
    """Correlated features, and two classes on either side of a curve with some noise."""
    rng = np.random.default_rng(n)
    x = rng.normal(size=(n, d)) + 0.5 * rng.normal(size=(n, 1))
    y = (x[:, 0] + np.sin(2 * x[:, 1]) + x[:, 2] / 2 + rng.normal(size=n) / 2 > 0).astype(int)
    return np.ascontiguousarray(x[:, 0] if features == 1 else x[:, :features]), y


def measure(name):
    warnings.simplefilter("ignore")
    call, found = CALLS[name], {}
    jax.jit(abs)(1)  # the compiler's own start is no part of a call
    for size, shape in SIZES.items():
        x, y = rows(*shape, call.d)
        model, their_model = ([fit(x, y)] for fit in call.models) if call.models else ([], [])
        theirs = partial(call.theirs, *their_model, x, y)
        first, expected = timed(theirs)
        their_time = min(first, fastest(theirs, 0.1)) if first < 1 else first
        their_time /= min(1, (call.queries or len(x)) / len(x))
        ways = {"eager": partial(call.ours, *model, x, y), "adapter": call.adapter and partial(call.adapter, x, y)}
        ways["jit"] = call.can_jit and partial(jax.jit(call.ours), *jax.device_put((*model, x, y)))
        for way in (way for way in WAYS if ways[way]):
            jax.clear_caches()
            first, result = timed(ways[way])
            warm, error = fastest(ways[way], 0.1), float(call.error(np.asarray(result), expected, y))
            found[f"{size} {way}"] = {"first": first, "warm": warm, "ratio": their_time / warm, "error": error}
    return found


def worst_ratio(found):
    return min(row["ratio"] for key, row in found.items() if key.startswith("large"))


def cells(name, found):
    def ratios(size):
        return [f"{figure(row['ratio'])}×" if (row := found.get(f"{size} {way}")) else "" for way in WAYS]

    first = max(row["first"] for key, row in found.items() if key.startswith("small"))
    peer = CALLS[name].peer + "*" * bool(CALLS[name].queries)
    return [
        f"`{name}`",
        peer,
        seconds(first),
        *ratios("small"),
        seconds(found["large eager"]["warm"]),
        *ratios("large"),
    ]


def main():
    parser = argparse.ArgumentParser("python -m bench.calls", description=__doc__)
    parser.add_argument("-k", nargs="*", default=[""], help="only the calls whose name holds one of these")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    names = [name for name in CALLS if any(part in name for part in arguments.k)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        results = dict(zip(names, pool.map(measure, names)))
    print(f"| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|")
    for name in sorted(names, key=lambda name: worst_ratio(results[name])):
        print(f"| {' | '.join(cells(name, results[name]))} |")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    if wrong := [name for name in names if not all(row["error"] <= 1 for row in results[name].values())]:
        sys.exit(f"These disagree with their peers: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
