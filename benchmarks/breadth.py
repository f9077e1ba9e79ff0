"""Shapes and structures drawn at random, which nothing was tuned on. BENCHMARK_SEED picks another draw."""

import functools
import os

import jax
import numpy as np

import jaxhmm as jh
from benchmarks import hmm, peers, textbook, workloads
from benchmarks.timing import Table, measure

DRAWS = 6  # of each kind of model
WORKS = ["log_prob", "posterior", "jit(grad)", "viterbi"]


def between(rng: np.random.Generator, low: float, high: float) -> int:
    return round(np.exp(rng.uniform(np.log(low), np.log(high))))


def semi_markov(table: Table, model: jh.HSMM, y: jax.Array, case: str) -> None:
    forward = measure(functools.partial(jax.jit(textbook.log_prob), model, y))
    backward = measure(functools.partial(jax.jit(jax.grad(lambda *x: textbook.log_prob(*x).sum())), model, y))
    np.testing.assert_allclose(model.log_prob(y), forward.result, rtol=1e-3)
    for work, peer in zip(WORKS, (forward, backward, backward, None), strict=True):
        table.add(f"HSMM {work}", case, measure(hmm.calls(model, y)[work]), {"textbook": peer.seconds} if peer else {})


def ragged(table: Table, rng: np.random.Generator) -> None:
    model = workloads.hmm(5, 2)
    lengths = [between(rng, 1, 20_000) for _ in range(500)]
    flat = np.asarray(workloads.observations(model, 1, sum(lengths))[0])
    sequences = np.split(flat, np.cumsum(lengths)[:-1])
    peer = "hmmlearn" in peers.available() and peers.hmmlearn_model(model)
    for work, theirs in {"log_prob": "score", "posterior": "predict_proba", "viterbi": "predict"}.items():
        seconds = peer and {
            "hmmlearn": measure(functools.partial(getattr(peer, theirs), flat[:, None], lengths)).seconds
        }
        table.add(
            f"ragged {work}",
            "500 lengths of 1 to 20,000",
            measure(functools.partial(getattr(model, work), sequences)),
            seconds or {},
        )
        seconds = peer and {"hmmlearn": measure(functools.partial(getattr(peer, theirs), flat[:100, None])).seconds}
        table.add(
            f"short {work}", "(1, 100, 5)", measure(functools.partial(getattr(model, work), flat[:100])), seconds or {}
        )


def main() -> None:
    rng, table = np.random.default_rng(int(os.environ.get("BENCHMARK_SEED", 0))), Table("Random shapes, (B, T, K, D)")
    ragged(table, rng)
    for draw in range(2 * DRAWS):
        longest = between(rng, 2, 1000) if draw % 2 else None
        states, apart, wide = between(rng, 2, 100 if longest else 500), rng.choice([1, 10]), rng.random() < 0.25
        positions = between(rng, 3e6, 3e7) // (states * (longest or states // 4 + 4)) + 100
        batch = between(rng, 1, max(positions // 100, 1))
        structure = ["dense", "sparse", "left to right"][draw // 2 % 3]
        shape = (batch, positions // batch, states, longest)[: 3 + bool(longest)]
        case = f"{shape}, {structure}, {apart} sd" + ", float64" * wide
        with jax.enable_x64(wide):
            model = workloads.hsmm(states, longest, apart) if longest else workloads.hmm(states, apart)
            model = workloads.structured(model, structure, rng)
            y = workloads.observations(model, *shape[:2])
            semi_markov(table, model, y, case) if longest else hmm.compare(table, model, y, case, WORKS)
        jax.clear_caches()
    table.summarise()
