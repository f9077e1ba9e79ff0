"""Check and time the back ends on whatever device JAX finds, within 8 minutes: python -m benchmarks.device

It needs pytest, and none of the file-format or plotting libraries. dynamax is timed if it is installed.
"""

import functools
import subprocess
import sys
import time
from typing import Any

import jax
import numpy as np

import jaxhmm as jh
from benchmarks import peers, textbook, workloads
from benchmarks.timing import Table, describe_machine, measure
from jaxhmm import backends

SECONDS = 430  # after which no further row is started
SMALL = [(40, 100, 3, 0), (40, 100, 3, 6)]  # (B, T, K, D), with D = 0 for an HMM
BATCHES, LONG = [(4096, 1000, 8, 0), (1024, 1000, 8, 50)], [(1, 10**6, 4, 0), (1, 10**5, 4, 50)]
TIMED = {"log_prob": BATCHES + LONG, "posterior": BATCHES + LONG, "gradient": BATCHES, "viterbi": BATCHES}
MOST_STEPPED = 10**4  # positions on which a peer that steps through a long sequence is timed. Its time is scaled up
CHECKED_ROWS = 4


def case(shape: tuple[int, ...]) -> tuple[Any, jax.Array, jh.engine.Posterior]:
    """A model, its data, and the posterior of the first rows by the CPU's plain scan in float64."""
    with jax.default_device(jax.devices("cpu")[0]):
        model = workloads.hsmm(*shape[2:], 1) if shape[3] else workloads.hmm(shape[2], 1)
        model, y = jax.device_get((model, workloads.observations(model, *shape[:2])))
        with jax.enable_x64(True):
            wide = jax.tree.map(lambda x: np.asarray(x, float), (model, y[:CHECKED_ROWS]))
            exact = jax.device_get(wide[0].posterior(wide[1], backend="scan"))
    return *jax.device_put((model, y)), exact


def check(found: jh.engine.Posterior, exact: jh.engine.Posterior) -> str:
    errors = abs(np.asarray(found.log_prob[:CHECKED_ROWS]) / exact.log_prob - 1).max()
    errors = errors, max(abs(np.asarray(a[:CHECKED_ROWS]) - b).max() for a, b in zip(found[1:], exact[1:], strict=True))
    if not (errors[0] < 1e-6 and errors[1] < 1e-4):
        sys.exit(f"the likelihood is off by {errors[0]:.0e} of its size, and a posterior by {errors[1]:.0e}")
    return f"{errors[0]:.0e} | {errors[1]:.0e}"


def rivals(model: Any, y: jax.Array, work: str) -> dict[str, float]:
    """The peers' seconds. The textbook's gradient stands for its posterior."""
    part, seconds = y[:, :MOST_STEPPED], {}
    scale = y.shape[1] / part.shape[1]
    if isinstance(model, jh.HSMM):
        return {"textbook": scale * measure(lambda: TEXTBOOK[work](model, part)).seconds} if work in TEXTBOOK else {}
    for name, make in peers.available().items():
        stepped = "parallel" not in name or work == "viterbi"
        if name != "hmmlearn":
            call = make(model, part if stepped else y)[work.replace("gradient", "jit(grad)")]
            seconds[name] = measure(call).seconds * (scale if stepped else 1)
    return seconds


TEXTBOOK = dict.fromkeys(["posterior", "gradient"], jax.jit(jax.grad(lambda *x: textbook.log_prob(*x).sum())))
TEXTBOOK["log_prob"] = jax.jit(textbook.log_prob)


def main() -> int:
    deadline = time.monotonic() + SECONDS
    # First, and apart: two processes cannot both reserve most of a GPU's memory.
    tests = ["tests/test_kernels.py", "-k", "enumeration and not interpreted"]
    failed = subprocess.run([sys.executable, "-m", "pytest", "-q", "-o", "addopts=", *tests]).returncode
    print(describe_machine())
    on_cpu, names = jax.default_backend() == "cpu", ["scan", "cpu", "gpu", "gpu-kernel"]
    try:
        backends.request("gpu-kernel")
    except ValueError as error:
        print(f"skipped: {error}")
        names.pop()

    print(f"\n| Back end | B, T, K, D | Error of the likelihood | Error of a posterior |\n|{' --- |' * 4}")
    for shape in SMALL:
        model, y, exact = case(shape)
        for name in names:
            own, data = jax.device_put((model, y), jax.devices("cpu" if name == "cpu" else None)[0])
            print(f"| {name} | {shape} | {check(own.posterior(data, backend=name), exact)} |", flush=True)

    table = Table("Times, (B, T, K, D)")
    cases = functools.cache(case)
    for work, shapes in TIMED.items():
        for shape in shapes:
            if time.monotonic() > deadline:
                print(f"| {work} | {shape} | skipped: out of time | | | |")
                continue
            model, y, exact = cases(shape)
            seconds = rivals(model, y, work)
            for name in ["cpu"] if on_cpu else names[2:]:
                call = workloads.task(work, name)
                timing = measure(functools.partial(jax.jit(call) if work == "gradient" else call, model, y))
                if work == "posterior":
                    check(timing.result, exact)
                table.add(f"{work}, {name}", str(shape), timing, seconds, best_only=True)
    table.summarise()
    return failed


if __name__ == "__main__":
    sys.exit(main())
