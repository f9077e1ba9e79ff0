"""Long sequences, and ten times the usual B, T and D. Each case has a process of its own, for its peak memory."""

import multiprocessing
import resource
import sys

import jax

import jaxhmm as jh
from benchmarks import hmm, workloads
from benchmarks.timing import Table, Timing, measure

CASES = [
    ("posterior", (1, 10**6, 4, None)),
    ("posterior", (1, 10**7, 4, None)),
    ("jit(grad)", (1, 10**5, 8, 50)),
    ("jit(grad)", (1, 10**6, 8, 50)),
    ("jit(grad)", (1, 10**6, 8, 500)),
    ("posterior", (256, 1000, 8, 50)),
    ("posterior", (2560, 1000, 8, 50)),
    ("stream", (1, 10**6, 2, None)),
    ("stream", (1, 10**7, 2, None)),
]
CHUNK = 100_000


def run(work: str, shape: tuple[int, int, int, int | None]) -> Timing:
    batch, length, states, longest = shape
    model = workloads.hsmm(states, longest, 1) if longest else workloads.hmm(states, 1)
    y = workloads.observations(model, batch, CHUNK if work == "stream" else length)

    def stream() -> None:
        state = jh.online.init(model)
        for _ in range(length // CHUNK):
            state = jax.block_until_ready(jh.online.update(state, y[0])[0])

    call = stream if work == "stream" else hmm.calls(model, y)[work]
    timing = measure(lambda: jax.block_until_ready(call()) and None)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return timing._replace(megabytes=peak)


def main() -> None:
    table = Table("Scale, (B, T, K, D); MB is the whole process's peak during a warm call")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for work, shape in CASES:
            table.add(work, str(shape[: 3 + bool(shape[3])]), pool.apply(run, (work, shape)), {})
