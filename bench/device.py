"""The device check: accuracy tests and timings on the default device, written to a JSON report.

It needs only jax, optax, tqdm, pytest and torch. Run it from the root of a checkout. Each part runs in a
process of its own with a time limit, so that one which hangs or aborts loses only its own figures.
"""

import argparse
import functools
import importlib.util
import json
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

import jaxpr_rec as pr
from bench import peers
from bench.densities import normal
from bench.trial import bounds_used, fastest, timed

TARGETS = {1: 3e12, 3: 3e12, 16: 2e12, 64: 1.2e12}  # pairs a second on an H100
CHECKED = 8  # queries compared with float64 brute force


def ours(kernel, scale):
    def prepare(q, x, h):
        kde, q = pr.density.fit_parzen(x, h), jax.device_put(q)

        def run():
            with pr.tuning(kernel, scale):
                return kde.logpdf(q, "exact")

        return run

    return prepare


def jax_scipy(q, x, h):
    """The samples are white, so its factor on their covariance is the bandwidth."""
    chunk = min(len(q), max(1, 2**28 // x.size))

    @jax.jit
    def run(q, x):
        kde = jax.scipy.stats.gaussian_kde(x.T, h)
        return jax.lax.map(lambda point: kde.logpdf(point[:, None])[0], q, batch_size=chunk)

    return functools.partial(run, jax.device_put(q), jax.device_put(x))


def on_torch(log_sums):
    def prepare(q, x, h):
        import torch

        device = "cuda" if torch.cuda.is_available() else "cpu"
        rows, columns = (torch.tensor(a / np.float32(h * np.sqrt(2)), device=device) for a in (q, x))
        function = log_sums(torch)
        return lambda: function(rows, columns).cpu().numpy() - np.log(len(x)) - peers.log_volume(x, h)

    return prepare


def torch_compiled(torch):
    @torch.compile(dynamic=False)
    def chunk(q, x):
        if q.shape[1] <= 8:
            return (-sum((q[:, k, None] - x[:, k]) ** 2 for k in range(q.shape[1]))).logsumexp(1)
        return (2 * q @ x.T - (x * x).sum(1)).logsumexp(1) - (q * q).sum(1)

    return lambda q, x: torch.cat([chunk(part, x) for part in q.split(2048)])


def keops(_):
    from pykeops.torch import LazyTensor

    return lambda q, x: (-LazyTensor(q[:, None]).sqdist(LazyTensor(x[None]))).logsumexp(1)[:, 0]


def time_exact(name, prepare, n, m, dimensions):
    for d in dimensions:
        x, q, h = normal(n, d), normal(m, d, 1).astype(np.float32), n ** (-1 / (d + 4))
        x -= x.mean(axis=0)
        x = (x @ np.linalg.inv(np.linalg.cholesky(np.atleast_2d(np.cov(x.T)))).T).astype(np.float32)
        run = prepare(q, x, h)
        first, values = timed(run)
        error = bounds_used(np.asarray(values)[:CHECKED], peers.reference(q[:CHECKED], x, h))
        rate = n * m / fastest(run, 0.2, least=2)
        yield {"name": name, "d": d, "n": n, "m": m, "first": first, "rate": rate, "error": error, "target": TARGETS[d]}


def time_auto(n):
    x, q = jax.random.normal(jax.random.key(0), (2, n, 2))
    run = lambda: pr.density.fit_parzen(x, n ** (-1 / 6)).logpdf(q, return_routes=True)  # noqa: E731
    first, (values, routes) = timed(run)
    error = bounds_used(values[:2], peers.reference(q[:2], x, n ** (-1 / 6)))
    yield {"name": "auto", "n": n, "first": first, "warm": fastest(run, 0.2, 2), "error": error, "routes": repr(routes)}


def parts(small):
    """For each part, a function that yields its figures."""
    device = jax.devices()[0]
    is_hopper = getattr(device, "compute_capability", "") == "9.0"
    n, dimensions = (4096, [3]) if small else (10**6, list(TARGETS))
    exact = functools.partial(time_exact, n=n, dimensions=dimensions)
    found = {}
    for kernel in ("xla", "hopper") if is_hopper else ("xla",):
        # One shape at full size, and the others on an eighth of the queries.
        scales = [(1.0, n)] + ([] if device.platform == "cpu" else [(0.25, n // 8), (4.0, n // 8)])
        found[kernel] = lambda kernel=kernel, scales=scales: (
            row for scale, m in scales for row in exact(f"{kernel} ×{scale}", ours(kernel, scale), m=m)
        )
    found["auto"] = lambda: time_auto(30_000 if small else 10**8)
    few = min(n, 16_384)  # the peers are slower, and their rate does not depend on m
    found["jax.scipy"] = lambda: exact("jax.scipy", jax_scipy, m=few // 4)
    found["torch"] = lambda: exact("torch.compile", on_torch(torch_compiled), m=few)
    if importlib.util.find_spec("pykeops"):
        found["keops"] = lambda: exact("KeOps", on_torch(keops), m=min(n, 8 * few))
    return found


def run_process(arguments, seconds):
    """Its outcome, and the end of what it printed."""
    try:
        done = subprocess.run([sys.executable, *arguments], capture_output=True, timeout=max(seconds, 1))
        outcome = "ok" if done.returncode == 0 else "failed"
    except subprocess.TimeoutExpired as expired:
        done, outcome = expired, "timed out"
    return outcome, (done.stdout or b"").decode(), (done.stderr or b"").decode()[-2000:]


def main():
    parser = argparse.ArgumentParser("python -m bench.device", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("device-report.json"))
    parser.add_argument("--small", action="store_true", help="sizes that suit a CPU")
    parser.add_argument("--minutes", type=float, default=7.5, help="the limit for the whole check")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.part == "list":
        print(json.dumps({"device": jax.devices()[0].device_kind, "parts": list(parts(arguments.small))}))
    elif arguments.part:
        for row in parts(arguments.small)[arguments.part]():
            print(json.dumps(row), flush=True)
    else:
        sys.exit(check(arguments))


def check(arguments):
    """This process never touches the device, which each part then has to itself."""
    deadline = time.monotonic() + 60 * arguments.minutes
    command = ["-m", "bench.device", *["--small"] * arguments.small, "--part"]
    listing = json.loads(subprocess.check_output([sys.executable, *command, "list"]).splitlines()[-1])
    jobs = {"accuracy": ["-m", "pytest", "-m", "device", "tests/devices/test_accuracy.py"]}
    jobs |= {name: [*command, name] for name in listing["parts"]}
    report = {"device": listing["device"], "jax": jax.__version__, "parts": {}, "timings": []}
    for done, (name, job) in enumerate(jobs.items()):
        # A part may take twice its even share of the time that is left.
        outcome, printed, errors = run_process(job, (deadline - time.monotonic()) * min(1, 2 / (len(jobs) - done)))
        rows = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
        if name in ("xla", "hopper", "auto") and not all(row["error"] <= 1 for row in rows):
            outcome = "outside the bound"
        report["timings"] += rows
        report["parts"][name] = {"outcome": outcome} | ({} if outcome == "ok" else {"output": printed[-4000:] + errors})
        arguments.out.write_text(json.dumps(report, indent=1))
        print(f"{name}: {outcome}", *rows, sep="\n  ", flush=True)
    return any(part["outcome"] != "ok" for part in report["parts"].values())


if __name__ == "__main__":
    main()
