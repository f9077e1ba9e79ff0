"""Families with covariates or added zeros, families of transitions, and the engine's structured prediction."""

import functools
from typing import Any

import jax
import numpy as np

import jaxhmm as jh
from benchmarks import workloads
from benchmarks.timing import Table, measure

SIZES = [(1, 1000), (100, 1000)]
STATES, LONGEST, ITERATIONS = 3, 10, 10


def models() -> dict[str, tuple[jh.HMM, bool]]:
    """Each with whether it reads two covariates, the first of which can serve as a time."""
    kinds, moves, rng = jh.emissions, jh.transitions, np.random.default_rng(0)
    plain, levels, ones = workloads.hmm(STATES, 2), np.arange(1.0, STATES + 1), np.ones(STATES)
    slopes, gamma = 0.5 * rng.normal(size=(STATES, 2)), kinds.Gamma(levels**2, 2 * ones)
    alone = {
        "WrappedCauchy": kinds.WrappedCauchy(levels, 0.7 * ones),
        "Weibull": kinds.Weibull(levels**2, 2 * ones),
        "Beta": kinds.Beta(levels / 4, 10 * ones),
        "Binomial": kinds.Binomial(levels / 4, trials=10),
        "ZeroInflated Gamma": kinds.ZeroInflated(0.1 * ones, gamma),
    }
    linked = {
        "Linked Bernoulli": kinds.Linked(kinds.Bernoulli(levels / 4), {"probs": slopes}),
        "Linked Categorical": kinds.Linked(
            kinds.Categorical(rng.dirichlet(ones, STATES)), {"probs": rng.normal(size=(STATES, 2, STATES))}
        ),
        "Linked Poisson": kinds.Linked(kinds.Poisson(levels**2), {"rate": slopes}),
        "Linked Gamma": kinds.Linked(gamma, {"mean": slopes}),
    }
    logistic = moves.Logistic(np.log(plain.transitions), np.zeros((STATES, STATES, 2)))
    return {
        **{name: (plain.replace(emissions=x), name in linked) for name, x in (alone | linked).items()},
        "Rates": (plain.replace(transitions=moves.Rates(np.full((STATES, STATES), 0.1))), True),
        "Logistic, periodic start": (plain.replace(initial=moves.Stationary(24), transitions=logistic), True),
    }


def em_steps(table: Table) -> None:
    for name, (model, reads) in models().items():
        inputs = np.random.default_rng(0).uniform(0, 2, (*SIZES[-1], 2)).astype(np.float32)
        flat = inputs.reshape(-1, 2) if reads else None
        y = np.asarray(model.sample(jax.random.key(0), inputs[..., 0].size, inputs=flat).observations)
        for rows, length in SIZES:
            data = {"y": y.reshape(SIZES[-1])[:rows, :length], "inputs": inputs[:rows, :length] if reads else None}
            timing = measure(functools.partial(jh.fit_em, model, **data, max_iterations=ITERATIONS, tolerance=None))
            table.add("EM step", f"{name}, {rows, length}", timing.per(ITERATIONS), {})


def structured(table: Table, size: tuple[int, int]) -> None:
    dynamics, rng = workloads.hsmm(STATES, LONGEST, 2).dynamics(), np.random.default_rng(0)
    emissions = rng.standard_normal((*size, STATES), np.float32)
    segments = rng.standard_normal((*size, dynamics.longest, STATES), np.float32)
    calls: dict[str, Any] = {name: getattr(jh.engine, name) for name in ("log_prob", "posterior", "viterbi", "entropy")}
    calls["best_paths, k = 5"] = functools.partial(jh.engine.best_paths, k=5)
    for work, call in calls.items():
        timing = measure(functools.partial(call, dynamics, emissions, log_segments=segments))
        table.add(work, f"log_segments, D = {dynamics.longest}, {size}", timing, {})


def main() -> None:
    table = Table(f"Covariates and structured prediction, (B, T), K = {STATES}")
    em_steps(table)
    for size in SIZES:
        structured(table, size)
