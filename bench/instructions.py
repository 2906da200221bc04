"""Count the machine instructions for each pair in the inner loops of the Hopper kernels. No GPU is needed.

    python bench/instructions.py [d ...]

It needs the packages that docs/gpu.md lists. Each term takes one exponential, so the inner loop is the shortest
loop that holds one, and its exponentials count its terms. A term is one pair at one bandwidth.
"""

import collections
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "devices"))

import h100  # before JAX
import jax
import jax.numpy as jnp

import jaxpr_rec as pr
from jaxpr_rec._core.opaque import wide_types
from jaxpr_rec._pairs import hopper
from jaxpr_rec._pairs.exp2 import Side

ROWS, COLUMNS = 2**13, 2**18


def cases(d):
    """The kernels as the engine calls them, as functions of a tile's queries and samples."""

    def sides(q, x, is_shifted=True, leaves_out=False):
        keys = (a[0, 0].astype(jnp.int32) if leaves_out else None for a in (q, x))
        return Side(q, q[0, 0] if is_shifted else None, next(keys)), Side(x, x[0, 0], next(keys))

    def weigh(q, x, values):
        return hopper.weighted_sums(None, 80, sides(q, x), values)

    def pull_back(q, x):
        return jax.vjp(lambda values: weigh(q, x, values), jnp.ones((d + 2, COLUMNS), q.dtype))[1](features(q))

    def features(points):
        return jnp.concatenate([points[:, 0], points[:1, 0] ** 2, points[:1, 0] ** 3])

    return {
        "sum": lambda q, x: hopper.sums(*sides(q, x, is_shifted=False), 100),
        "leave one out": lambda q, x: hopper.sums(*sides(q, x, is_shifted=False, leaves_out=True), 100),
        "sweep of 8": lambda q, x: hopper.swept_sums(*sides(q, x, leaves_out=True), x[0, 0], q[0, 0, :8]),
        "slopes in queries": lambda q, x: weigh(q, x, features(x)),
        "slopes in samples": pull_back,
    }


def machine_code(function, d):
    with tempfile.TemporaryDirectory() as folder, pr.tuning(kernel="hopper"), wide_types():
        os.environ["MOSAIC_GPU_DUMP_TO"] = folder
        h100.compile_for_h100(function, (d, 1, ROWS), (d, 1, COLUMNS))
        (ptx,), binary = Path(folder).glob("*.ptx"), Path(folder) / "kernel.cubin"
        subprocess.run(["ptxas", "-arch=sm_90a", "-o", binary, ptx], check=True)
        return subprocess.run(["nvdisasm", "-c", binary], check=True, capture_output=True, text=True).stdout


def inner_loop(code):
    """How often each operation occurs in it."""
    labels, operations, loops = {}, [], []
    for line in code.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(operations)
        elif found := re.match(r"\s*/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?([\w.]+)(.*);", line):
            operations.append(found[1] if found[1].startswith("MUFU") else found[1].split(".")[0])
            if operations[-1] == "BRA" and (start := labels.get(re.search(r"\.L\w+", found[2])[0])) is not None:
                loops.append(operations[start:])
    return collections.Counter(min((loop for loop in loops if "MUFU.EX2" in loop), key=len))


def main(dimensions):
    print("| d | kernel | instructions a term | terms in the loop | tensor instructions | spills |")
    print("|---|---|---|---|---|---|")
    for d in dimensions:
        for name, function in cases(d).items():
            loop = inner_loop(machine_code(function, d))
            terms, spills = loop["MUFU.EX2"], loop["LDL"] + loop["STL"]
            print(f"| {d} | {name} | {loop.total() / terms:.1f} | {terms} | {loop['HGMMA']} | {spills} |", flush=True)


if __name__ == "__main__":
    main([int(d) for d in sys.argv[1:]] or [1, 3, 16, 64])
