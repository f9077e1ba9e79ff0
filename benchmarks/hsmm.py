"""HSMM inference against the textbook recursion in JAX, and R's mhsmm."""

import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxhmm as jh
from benchmarks import hmm, textbook, workloads
from benchmarks.timing import Table, measure

SHAPES = [(256, 1000, 8, 50), (32, 2000, 32, 100), (1, 100_000, 4, 50)]


def mhsmm(model: jh.HSMM, y: jax.Array, expected: float) -> tuple[dict[str, float], dict[str, float]]:
    """Its times for an E-step and for Viterbi, or nothing if it is not installed."""
    probs = np.asarray(model.durations.probs, float)[:, 1:]
    lasting = probs[:, ::-1].cumsum(1)[:, ::-1]
    parts = [(*y.shape, *probs.shape), model.initial, model.transitions.T, probs, lasting, model.emissions.mean, y]
    with tempfile.NamedTemporaryFile() as file:
        np.concatenate([np.ravel(x) for x in parts], dtype=float).tofile(file.name)
        command = ["Rscript", Path(__file__).with_name("mhsmm.R"), file.name]
        done = subprocess.run(command, capture_output=True, text=True) if shutil.which("Rscript") else None
    if done is None or done.returncode:
        print("| skipped: Rscript with mhsmm is not on the PATH | | | | |")
        return {}, {}
    expect, decode, total = map(float, done.stdout.split())
    if not np.isclose(total, expected, rtol=1e-4):
        print(f"| mhsmm's log-likelihood is {total:.1f}, not {expected:.1f} | | | | |")
    return {"mhsmm": expect}, {"mhsmm": decode}


def compare(
    table: Table, shape: tuple[int, int, int, int], apart: float, zeros: bool = False, with_r: bool = True
) -> None:
    model = workloads.hsmm(*shape[2:], apart, zeros)
    y = workloads.observations(model, *shape[:2])
    case, kind = f"{shape}, {apart:g} sd", ", zeros" * zeros
    forward = measure(functools.partial(jax.jit(textbook.log_prob), model, y))
    backward = measure(functools.partial(jax.jit(jax.grad(lambda *x: textbook.log_prob(*x).sum())), model, y))
    expect, decode = mhsmm(model, y, float(forward.result.sum())) if with_r else ({}, {})
    expect["textbook"] = backward.seconds

    for work, call in {
        "log_prob": jh.HSMM.log_prob,
        "jit(vmap(log_prob))": jax.jit(jax.vmap(jh.HSMM.log_prob, (None, 0))),
    }.items():
        timing = measure(lambda call=call: call(model, y))
        np.testing.assert_allclose(timing.result, forward.result, rtol=1e-3)  # the textbook drifts in float32
        table.add(work + kind, case, timing, {"textbook": forward.seconds})
    for work in ("posterior", "jit(grad)", "EM step", "viterbi")[: 2 if zeros else None]:
        timing = measure(hmm.calls(model, y)[work]).per(hmm.ITERATIONS if work == "EM step" else 1)
        table.add(work + kind, case, timing, decode if work == "viterbi" else expect)


def main() -> None:
    table = Table("HSMM, (B, T, K, D)")
    for shape in SHAPES:
        for apart, zeros in [(1, False), (10, False), (1, True), (10, True)]:
            compare(table, shape, apart, zeros, with_r=not zeros)
    table.summarise()
