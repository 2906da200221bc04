"""Compile for an H100 on a machine that has the CUDA plugin and no GPU.

Import this before JAX, in a process of its own: it sets JAX's platform, and a failed compilation can abort.
As a script it takes a kernel, a path and a number of features, and prints facts about the program as JSON.
"""

import functools
import importlib.util
import json
import os
import re
import sys
from pathlib import Path

# ptxas, libdevice and nvdisasm come from NVIDIA's Python packages, so no system toolkit is needed.
TOOLKIT = Path(next(iter(importlib.util.find_spec("nvidia.cu13").submodule_search_locations)))
os.environ.update(JAX_PLATFORMS="cpu", CUDA_ROOT=str(TOOLKIT), XLA_FLAGS=f"--xla_gpu_cuda_data_dir={TOOLKIT}")
os.environ["PATH"] = f"{TOOLKIT / 'bin'}{os.pathsep}{os.environ['PATH']}"

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from jax.experimental import topologies  # noqa: E402
from jax.sharding import Mesh, NamedSharding, PartitionSpec  # noqa: E402

import jaxpr_rec as pr  # noqa: E402

KIB, NAME = 1024, "NVIDIA H100 80GB HBM3"
HARDWARE = {
    "name": NAME,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 64 * KIB,
    "registers_per_core_limit": 64 * KIB,
    "shared_memory_per_block": 48 * KIB,
    "shared_memory_per_block_optin": 227 * KIB,
    "shared_memory_per_core": 228 * KIB,
    "l2_cache_size": 50 * KIB**2,
    "device_memory_size": 79 * KIB**3,
    "memory_bandwidth": 3350 * 10**9,
    **{f"block_dim_limit_{axis}": size for axis, size in zip("xyz", (2**31 - 1, 2**16 - 1, 2**16 - 1))},
    **{f"thread_dim_limit_{axis}": size for axis, size in zip("xyz", (1024, 1024, 64))},
    **dict.fromkeys(("driver_version", "runtime_version", "compile_time_toolkit_version"), "13.0.0"),
    "dnn_version": "9.12.0",
    "cub_version": "3.1.2",
}
TARGET = f"""
platform_name: "CUDA"
device_description_str: "{NAME}"
dnn_version_info {{ major: 9 minor: 12 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  {" ".join(f"{key}: {json.dumps(value)}" for key, value in HARDWARE.items())}
}}
"""
MESH = Mesh(topologies.get_topology_desc(platform="cuda", target_config=TARGET, topology="1x1x1").devices, ("gpu",))


def logpdf(q, x, h, method="exact"):
    return pr.density.fit_parzen(x, h).logpdf(q, method)


def careless(q, x, h):
    """What the checks must catch: a whole matrix of pairs, and one loop of traced length inside another."""
    total, count = jax.nn.logsumexp(q[: 2**12] @ x.T, axis=1), h.astype(int)
    return jax.lax.fori_loop(0, count, lambda i, a: jax.lax.fori_loop(0, i, lambda _, b: jnp.sin(b), a), total)


PATHS = {
    "logpdf": logpdf,
    "auto": lambda q, x, h: logpdf(q, x, h, "auto"),
    "gradient": jax.grad(lambda q, x, h: logpdf(q, x, h).sum(), (0, 1, 2)),
    "sweep": lambda q, x, h: pr.density.sweep(x, h * jnp.geomspace(0.1, 10, 32), method="exact").scores,
    "careless": careless,
}


def compile_for_h100(function, *shapes):
    """Compile a function of float32 arrays of these shapes."""
    placed = NamedSharding(MESH, PartitionSpec())
    arguments = [jax.ShapeDtypeStruct(shape, jnp.float32, sharding=placed) for shape in shapes]
    options = {"xla_gpu_enable_cub_radix_sort": False}  # it would ask a device for the size of its scratch space
    with jax.sharding.use_abstract_mesh(MESH.abstract_mesh):
        return jax.jit(function).lower(*arguments).compile(compiler_options=options)


def host_decisions(text):
    """How deeply the branches and loops that copy a predicate to the host are nested inside such loops."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))

    @functools.cache
    def depth(name, is_in_loop):
        deepest = 0
        for line in bodies[name].splitlines():
            if re.search(r" (while|conditional|call)\(", line):
                is_open_loop = " while(" in line and "known_trip_count" not in line
                decides = is_open_loop or (is_in_loop and " conditional(" in line)
                called = [other for other in re.findall(r"%([\w.-]+)", line.split("=", 1)[1]) if other in bodies]
                deepest = max(deepest, decides + max(depth(other, is_in_loop or is_open_loop) for other in called))
        return deepest

    return depth(re.search(r"^ENTRY %(\S+)", text, re.MULTILINE)[1], False)


def facts(kernel, path, d, n=10**6):
    with pr.tuning(kernel=kernel):
        compiled = compile_for_h100(PATHS[path], (n, d), (n, d), ())
    text = compiled.as_text()
    return {
        "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
        "host_decisions": host_decisions(text),
        "kernels": len(re.findall(r'custom_call_target="mosaic_gpu', text)),
    }


if __name__ == "__main__":
    print(json.dumps(facts(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
