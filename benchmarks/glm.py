"""A Bernoulli GLM-HMM of 3 states on 50,000 trials, beside dynamax's. Each fit has a fresh process, and compiles.

Both start from the same values. dynamax has no rule for stopping, so it is timed twice: with its default number of
iterations, and with the fewest, in fives, that bring it within `MARGIN` nats of our likelihood.
"""

import importlib.util
import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxhmm as jh

SIZES, RUNS = [(100, 500), (1, 50_000)], 3
MARGIN, STRIDE, DEFAULT_ITERATIONS = 0.1, 5, 50
INITIAL = np.full(3, 1 / 3)
# An engaged state that follows the stimulus, and one biased to each side. Column 0 is the bias.
WEIGHTS = np.array([[0.0, 4.0, 0.2, 0.0], [-2.0, 1.0, 0.5, 0.3], [2.0, 1.0, -0.3, 0.5]])
FIRST_WEIGHTS = np.array([[0.0, 2.0, 0.0, 0.0], [-1.0, 1.0, 0.0, 0.0], [1.0, 1.0, 0.0, 0.0]])
FIRST_MOVES = 0.85 * np.eye(3) + 0.05
START = INITIAL, FIRST_MOVES, FIRST_WEIGHTS[:, 1:], FIRST_WEIGHTS[:, 0]


def trials(rows: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Choices and their covariates. NumPy makes them, so that JAX has compiled nothing."""
    rng = np.random.default_rng(0)
    visits = np.cumsum(rng.random(rows * length) < 0.03)
    states = rng.integers(3, size=visits[-1] + 1)[visits].reshape(rows, length)
    inputs = rng.normal(size=(rows, length, 3)).astype(np.float32)
    log_odds = WEIGHTS[states, 0] + (WEIGHTS[states, 1:] * inputs).sum(-1)
    return (rng.logistic(size=states.shape) < log_odds).astype(np.float32), inputs


def model(initial: Any, moves: Any, slopes: Any, biases: Any) -> jh.HMM:
    choices = jh.emissions.Bernoulli(1 / (1 + np.exp(-np.asarray(biases))))
    return jh.HMM(initial, moves, jh.emissions.Linked(choices, {"probs": slopes}))


def ours(y: np.ndarray, inputs: np.ndarray, automatic: int) -> Callable[[], Any]:
    from jaxhmm import emissions, fit_em, initialize

    def fit() -> Any:
        kind = emissions.Linked.of(emissions.Bernoulli, "probs")
        start = (
            initialize(jax.random.key(0), y, inputs=inputs, states=3, emissions=kind) if automatic else model(*START)
        )
        return fit_em(start, y, inputs=inputs).model

    return fit


def dynamax(y: np.ndarray, inputs: np.ndarray, iterations: int) -> Callable[[], Any]:
    from dynamax.hidden_markov_model import LogisticRegressionHMM

    def fit() -> Any:
        peer = LogisticRegressionHMM(3, 3)
        start = peer.initialize(jax.random.PRNGKey(0), "prior", *map(jax.numpy.asarray, START))
        return peer.fit_em(*start, y, inputs, num_iters=iterations, verbose=False)[0]

    return fit


def timed(library: str, option: int, rows: int, length: int) -> list[float]:
    """The seconds of the library's import and of the fit, the fit's CPU seconds, and the log-likelihood reached."""
    (y, inputs), began = trials(rows, length), time.perf_counter()
    fit = {"jaxhmm": ours, "dynamax": dynamax}[library](y, inputs, option)
    imported, cpu = time.perf_counter(), time.process_time()
    fitted = jax.block_until_ready(fit())
    seconds = [imported - began, time.perf_counter() - imported, time.process_time() - cpu]
    fitted = fitted if library == "jaxhmm" else model(*jax.tree.leaves(fitted))
    return [*seconds, float(np.sum(np.asarray(fitted.log_prob(y, inputs=inputs), float)))]


def afresh(library: str, option: int, size: tuple[int, int], runs: int = RUNS) -> np.ndarray:
    command = [sys.executable, "-m", "benchmarks.glm", library, *map(str, (option, *size))]
    return np.median([json.loads(subprocess.check_output(command)) for _ in range(runs)], 0)


def fewest_iterations(size: tuple[int, int], log_prob: float) -> int:
    """At most the default."""
    counts = range(STRIDE, DEFAULT_ITERATIONS, STRIDE)
    enough = (n for n in counts if afresh("dynamax", n, size, runs=1)[-1] >= log_prob - MARGIN)
    return next(enough, DEFAULT_ITERATIONS)


def main() -> None:
    print("\n## A GLM-HMM, compilation included\n")
    print(f"| (B, T) | Fit | Import, s | Fit, s | Fit, CPU s | Log-likelihood |\n|{' --- |' * 6}")
    for size in SIZES:
        rows = {"jaxhmm": afresh("jaxhmm", 0, size), "jaxhmm, with initialize": afresh("jaxhmm", 1, size)}
        if importlib.util.find_spec("dynamax"):
            for iterations in sorted({fewest_iterations(size, rows["jaxhmm"][-1]), DEFAULT_ITERATIONS}):
                rows[f"dynamax, {iterations} iterations"] = afresh("dynamax", iterations, size)
        for name, (*seconds, log_prob) in rows.items():
            print(f"| {size} | {name} | {' | '.join(f'{x:.1f}' for x in seconds)} | {log_prob:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(timed(sys.argv[1], *map(int, sys.argv[2:]))))
    else:
        main()
