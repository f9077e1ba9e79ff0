"""How many kernels each job would launch on an H100, found by compiling for one: python -m benchmarks.launches

It needs no card, but jax-cuda13-plugin and nvidia-cuda-nvcc (1.1 GB), and JAX_PLATFORMS=cpu. It fails if a job is over
its budget, has a loop of unknown length, or spills registers. Of a conditional, the cheaper branch counts.
"""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import topologies

from benchmarks import workloads

H100 = """platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info { major: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  l2_cache_size: 52428800 device_memory_size: 84942979072 memory_bandwidth: 3352320000000
}"""
TASKS = "log_prob", "posterior", "gradient", "viterbi", "filter"
BUDGETS = {  # for each back end and (B, T, K, D), of each task in turn
    ("gpu", (4096, 1000, 8, 0)): (2000, 4500, 4500, 4000),
    ("gpu", (1024, 1000, 8, 50)): (3500, 10_000, 10_000, 6000),
    ("gpu", (1, 10**6, 4, 0)): (100, 400, 400, 400, 400),
    ("gpu", (1, 10**5, 4, 50)): (10_000, 20_000),
    ("gpu-kernel", (4096, 1000, 8, 0)): (50, 50, 100, 50),
    ("gpu-kernel", (1024, 1000, 8, 50)): (50, 50, 100, 50),
}


def compile_for_h100(function: Callable[..., Any], *arguments: Any) -> str:
    (device,) = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices
    placed = jax.NamedSharding(jax.sharding.Mesh([device], ("card",)), jax.P())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed), arguments)
    return jax.jit(function).lower(*shapes).compile().as_text()


def launches(program: str) -> int:
    """The fusions, copies and library calls of an optimised HLO module, times the trip counts around them."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", program, re.MULTILINE | re.DOTALL))

    def count(name: str) -> int:
        total = 0
        for line in bodies[name].splitlines():
            if " while(" in line:
                if not (trips := re.search(r'known_trip_count":\{"n":"(\d+)', line)):
                    raise ValueError("a loop's length is unknown, so the host would wait at each of its steps")
                total += int(trips[1]) * count(re.search(r"body=%([\w.-]+)", line)[1])
            elif branches := re.search(r"branch_computations=\{(.*?)\}", line):
                total += min(map(count, re.findall(r"%([\w.-]+)", branches[1])))
            elif called := re.search(r" call\(.*to_apply=%([\w.-]+)", line):
                total += count(called[1])
            else:
                total += bool(re.search(r" (fusion|fusion-start|copy|custom-call|sort)\(", line))
        return total

    return count(re.search(r"^ENTRY %(\S+)", program, re.MULTILINE)[1])


def report() -> int:
    """Prints the table, and returns how many jobs are over budget."""
    print(f"jax {jax.__version__}")
    print(f"| Back end | B, T, K, D | Work | Kernels | Budget | Compilation, s |\n|{' --- |' * 6}")
    over = 0
    for (backend, shape), budgets in BUDGETS.items():
        model = workloads.hsmm(*shape[2:], 1) if shape[3] else workloads.hmm(shape[2], 1)
        for task, budget in zip(TASKS, budgets, strict=False):
            began = time.perf_counter()
            job = workloads.task(task, backend)
            count = launches(compile_for_h100(job, model, jax.ShapeDtypeStruct(shape[:2], "float32")))
            print(f"| {backend} | {shape} | {task} | {count:,} | {budget:,} | {time.perf_counter() - began:.0f} |")
            over += count > budget
    return over


if __name__ == "__main__":
    if "MOSAIC_GPU_DUMP_PTXAS" in os.environ:
        sys.exit(report())
    # The assembler prints its use of registers past Python, so a second process does the work.
    command, settings = [sys.executable, "-m", "benchmarks.launches"], os.environ | {"MOSAIC_GPU_DUMP_PTXAS": "1"}
    done = subprocess.run(command, env=settings, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    spills = [int(x) for x in re.findall(r"frame, (\d+) bytes spill stores", done.stdout)]
    print(done.stdout if done.returncode else "\n".join(re.findall(r"^(?:jax|\|).*", done.stdout, re.MULTILINE)))
    print(f"\nOf {len(spills)} whole-scan kernels, {sum(map(bool, spills))} spill registers.")
    sys.exit(bool(done.returncode or not spills or any(spills)))
