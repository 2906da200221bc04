"""Sharded input gives the one-device answer. JAX fixes its devices at start-up, so each case is its own process."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def start(*arguments):
    command = [sys.executable, HERE / "on_four_devices.py", *map(str, arguments)]
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, HERE.parents[:2]))
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def assert_pass(checks, *processes):
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    for process, output in zip(processes, outputs):
        assert process.returncode == 0 and all(f"{check} ok" in output for check in checks.split(",")), output


@pytest.mark.parametrize(
    ("kind", "shape", "checks"),
    [
        ("Explicit", "4", "values,gradients,bad_input,own_shard_map"),
        ("Explicit", "4", "samples_stay_put"),
        ("Auto", "2x2", "large_values"),
    ],
)
@pytest.mark.slow
def test_four_devices(kind, shape, checks):
    assert_pass(checks, start(kind, shape, checks))


@pytest.mark.slow
def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    checks = "gradients,sweep_and_grid"
    assert_pass(checks, *(start("Auto", "4", checks, port, process) for process in range(2)))
