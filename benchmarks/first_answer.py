"""What a user waits for in a fresh process with no compile cache, to start, fit, decode and score."""

import importlib.util
import statistics
import subprocess
import sys

LENGTHS, RUNS = (2000, 100_000), 3
DATA = """
import time
began = time.perf_counter()
import numpy as np
rng = np.random.default_rng(0)
y = rng.normal(2.0 * rng.integers(3, size={length} // 20).repeat(20))
"""
OURS = """
import jax
import jaxhmm as jh
def analyse(y, states=3, **options):
    model = jh.fit_em(jh.initialize(jax.random.key(0), y, states=states, **options), y, max_iterations=100).model
    jax.block_until_ready((model.viterbi(y), model.posterior(y), model.log_prob(y)))
"""
HMMLEARN = """
from hmmlearn.hmm import GaussianHMM
def analyse(y, states=3):
    model = GaussianHMM(states, n_iter=100, tol=1e-4, random_state=0, implementation="scaling").fit(x := y[:, None])
    model.predict(x), model.predict_proba(x), model.score(x)
"""
JOBS = {
    "HMM of 3 states": "analyse(y)",
    "HSMM of 3 states": "analyse(y, durations=jh.durations.NegativeBinomial)",
    "HMMs of 2 to 6 states": "for states in range(2, 7): analyse(y, states)",
    "HMMs on 10 lengths": "for tenths in range(1, 11): analyse(y[: len(y) * tenths // 10])",
}


def seconds(library: str, job: str, length: int) -> float:
    """All imports are counted."""
    program = f"{DATA.format(length=length)}{library}{job}\nprint(time.perf_counter() - began)"
    runs = (subprocess.run([sys.executable, "-c", program], capture_output=True, check=True) for _ in range(RUNS))
    return statistics.median(float(run.stdout.split()[-1]) for run in runs)


def main() -> None:
    print("\n## The first answer, in seconds\n\n| Job | T | jaxhmm | hmmlearn |\n| --- | --- | --- | --- |")
    for name, job in JOBS.items():
        for length in LENGTHS:
            has_peer = importlib.util.find_spec("hmmlearn") and "durations" not in job
            theirs = f"{seconds(HMMLEARN, job, length):.1f}" if has_peer else ""
            print(f"| {name} | {length:,} | {seconds(OURS, job, length):.1f} | {theirs} |", flush=True)
