"""HMM inference against dynamax and hmmlearn."""

import jax
import numpy as np

import jaxhmm as jh
from benchmarks import peers, workloads
from benchmarks.timing import Table, measure

SHAPES = [(1024, 1000, 4), (256, 1000, 16), (64, 1000, 128), (1, 10**6, 4)]
WORKS = ["log_prob", "posterior", "filter", "jit(grad)", "viterbi", "EM step"]
ITERATIONS = 10
HOPELESS = 2e8  # B T K^2 beyond which hmmlearn's scalar loops are timed on part of the batch, and scaled up


gradient = jax.jit(jax.grad(lambda model, y: model.log_prob(y).sum()))


def calls(model: jh.HMM | jh.HSMM, y: jax.Array) -> peers.Calls:
    return {
        "log_prob": lambda: model.log_prob(y),
        "posterior": lambda: model.posterior(y),
        "jit(grad)": lambda: gradient(model, y),
        "viterbi": lambda: model.viterbi(y),
        "EM step": lambda: jh.fit_em(model, y, max_iterations=ITERATIONS, tolerance=None).log_probs,
        "filter": lambda: model.filter(y),
        "sample_path": lambda: model.sample_path(jax.random.key(0), y),
    }


def compare(table: Table, model: jh.HMM, y: jax.Array, case: str, works: list[str]) -> None:
    ours, theirs = calls(model, y), {}
    for name, make in peers.available().items():
        rows = len(y) if name != "hmmlearn" else int(np.clip(HOPELESS / (y.shape[1] * model.num_states**2), 1, len(y)))
        theirs[name] = make(model, y[:rows]), rows
    for work in works:
        timing, seconds = measure(ours[work]), {}
        for name, (own, rows) in theirs.items():
            if work in own:
                peer = measure(own[work])
                seconds[name] = peer.seconds * len(y) / rows
                if work == "log_prob":  # dynamax drifts in float32
                    np.testing.assert_allclose(np.sum(timing.result[:rows]), np.sum(peer.result), rtol=1e-2)
        table.add(work, case, timing.per(ITERATIONS) if work == "EM step" else timing, seconds, best_only=True)


def main() -> None:
    for zeros in (False, True):
        table = Table("HMM, (B, T, K)" + ", with zeros in the transitions" * zeros)
        for shape in SHAPES:
            for gap in (1, 10):
                model = workloads.hmm(shape[2], gap)
                model = workloads.structured(model, "sparse", np.random.default_rng(0)) if zeros else model
                compare(table, model, workloads.observations(model, *shape[:2]), f"{shape}, {gap} sd", WORKS)
        table.summarise()
