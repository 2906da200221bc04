"""Time the library beside its peers, check that they agree, and print Markdown tables."""

import argparse
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from bench import (
    bandwidths,
    densities,
    discriminants,
    distributions,
    grids,
    logistic,
    neighbours,
    parametric,
    series,
    svm,
)
from bench.trial import measure

TOPICS = {
    "exact": densities.EXACT,
    "gradients": densities.GRADIENTS,
    "cliffs": densities.CLIFFS,
    "auto": densities.AUTO,
    "grid": grids.GRID,
    "nearest": neighbours.NEAREST,
    "streams": grids.STREAM,
    "bandwidths": bandwidths.BANDWIDTHS,
    "distributions": distributions.DISTRIBUTIONS,
    "neighbours": neighbours.NEIGHBOUR_RULES,
    "series": series.SERIES,
    "parametric": parametric.PARAMETRIC,
    "discriminants": discriminants.DISCRIMINANTS,
    "logistic": logistic.LOGISTIC,
    "svm": svm.SVM,
}
HEADINGS = ("Case", "First call", "Warm", "Peak MiB", "Error", "Peer", "Its time", "Its error", "Ratio", "Target")


def figure(value):
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.2g}" if value < 1 else f"{value:.3g}"


def seconds(value):
    return f"{figure(value * 1e3)} ms" if value < 1 else f"{figure(value)} s"


def table_rows(name, row):
    ours = [name, seconds(row["first"]), seconds(row["warm"]), figure(row["peak"] / 2**20), f"{row['error']:.2f}"]
    if not row["peers"]:
        yield [*ours, *[""] * 5]
    for peer_name, peer in row["peers"].items():
        ratio, target = peer["time"] / row["warm"], peer["target"]
        verdict = "" if target is None else f"{figure(target)}×" + ("" if ratio >= target else ", missed")
        time = seconds(peer["time"]) + ("*" if peer["share"] < 1 else "")
        error = "" if peer["error"] is None else figure(round(peer["error"], 2))
        yield [*ours, peer_name, time, error, f"{figure(ratio)}×", verdict]
        ours = [""] * len(ours)


def main():
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("topics", nargs="*", metavar="topic", help=f"any of {', '.join(TOPICS)} (default: all)")
    parser.add_argument("-k", default="", help="only the cases whose name holds this")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    if unknown := set(arguments.topics) - set(TOPICS):
        parser.error(f"no such topic: {', '.join(unknown)}")
    os.environ["PYKEOPS_VERBOSE"] = os.environ["KEOPS_VERBOSE"] = "0"

    results = {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for topic in arguments.topics or TOPICS:
            print(f"\n## {topic}\n\n| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|")
            for name in (name for name in TOPICS[topic] if arguments.k in name):
                results[f"{topic}: {name}"] = row = pool.submit(measure, TOPICS[topic][name]).result()
                for cells in table_rows(name, row):
                    print(f"| {' | '.join(cells)} |", flush=True)
    print("\n* Extrapolated from part of the queries. Errors are multiples of what each case allows.")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    if wrong := [name for name, row in results.items() if not row["error"] <= 1]:
        sys.exit(f"Outside the bound: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
