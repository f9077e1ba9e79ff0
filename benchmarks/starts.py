"""How often an automatic start reaches the optimum that a fit from the truth reaches, beside hmmlearn."""

import collections
import importlib.util
import itertools
import logging
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxhmm as jh

E = jh.emissions
WITHIN = 3.0  # nats


class Regime(NamedTuple):
    transitions: np.ndarray
    apart: float  # between neighbouring states, in about standard deviations
    length: int


def sticky(states: int, stay: float) -> np.ndarray:
    return np.where(np.eye(states), 1 - 1 / stay, 1 / stay / (states - 1))


def regimes(rng: np.random.Generator) -> dict[str, Regime]:
    rare = np.array([[0.99, 0.005, 0.005], [0.1, 0.88, 0.02], [0.1, 0.02, 0.88]])
    order = rng.permutation(3)
    return {
        "ordinary": Regime(sticky(3, rng.uniform(5, 30)), rng.uniform(1.5, 3), 2000),
        "six states": Regime(0.8 * np.eye(6) + 0.2 * rng.dirichlet(np.ones(6), 6), rng.uniform(2, 4), 4000),
        "rare": Regime(rare[np.ix_(order, order)], rng.uniform(3, 5), 3000),
        "weak and slow": Regime(sticky(2, rng.uniform(500, 2000)), rng.uniform(0.3, 0.5), 30_000),
        "alternating": Regime(sticky(2, rng.uniform(1.03, 1.2)), rng.uniform(0.8, 1.5), 2000),
        "cyclic": Regime(0.85 * np.eye(3)[[1, 2, 0]] + 0.05, rng.uniform(1, 2), 2000),
    }


def families(states: int, apart: float, rng: np.random.Generator) -> dict[str, jh.emissions.Emission]:
    steps = apart * np.arange(states)
    favoured = np.exp(apart * np.eye(states, 6))
    return {
        "Gaussian": E.Gaussian(steps, rng.uniform(0.7, 1.4, states)),
        "Gaussian, by spread": E.Gaussian(np.zeros(states), np.exp(0.8 * steps)),
        "MultivariateGaussian": E.MultivariateGaussian(
            apart * rng.normal(size=(states, 3)) / 1.5, np.tile(0.6 * np.eye(3) + 0.4, (states, 1, 1))
        ),
        "Poisson": E.Poisson((1 + steps / 2) ** 2),
        "Categorical": E.Categorical(favoured / favoured.sum(1, keepdims=True)),
        "Gamma": E.Gamma(np.exp(steps / 2), np.full(states, 4.0)),
        "VonMises": E.VonMises(np.minimum(apart / 3, 2 * np.pi / states) * np.arange(states) - 2, np.full(states, 9.0)),
        "Autoregressive": E.Autoregressive(
            np.zeros(states), np.linspace(-1, 1, states)[:, None] * min(0.9, apart / 2), np.ones(states)
        ),
    }


def cases(seeds: range) -> Iterator[tuple[str, str, jh.HMM, np.ndarray]]:
    for seed, (number, name) in itertools.product(seeds, enumerate(regimes(np.random.default_rng()))):
        rng = np.random.default_rng([seed, number])
        transitions, apart, length = regimes(rng)[name]
        for family, emissions in families(len(transitions), apart, rng).items():
            truth = jh.HMM(np.full(len(transitions), 1 / len(transitions)), transitions, emissions)
            yield (
                name,
                family,
                truth,
                np.asarray(truth.sample(jax.random.key(rng.integers(2**31)), length).observations),
            )


def hmmlearn_scores(truth: jh.HMM, y: np.ndarray) -> list[float]:
    """The log-likelihood from each of ten seeds, with hmmlearn's own starts and enough iterations."""
    from hmmlearn import hmm

    options: dict[str, Any] = {"n_iter": 500, "tol": 1e-3, "implementation": "scaling"}
    kind = {E.Gaussian: hmm.GaussianHMM, E.Poisson: hmm.PoissonHMM, E.Categorical: hmm.CategoricalHMM}.get(
        type(truth.emissions)
    )
    if isinstance(truth.emissions, E.MultivariateGaussian):
        kind, options["covariance_type"] = hmm.GaussianHMM, "full"
    x, scores = y.reshape(len(y), -1).astype(float if kind is hmm.GaussianHMM else int), []
    for seed in range(10 if kind else 0):
        try:
            scores.append(kind(truth.num_states, random_state=seed, **options).fit(x).score(x))
        except ValueError:
            scores.append(-np.inf)
    return scores


def main(seeds: range = range(200, 203), peer: bool = True) -> None:
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    reached = collections.defaultdict(list)
    for name, family, truth, y in cases(seeds):
        target = jh.fit_em(truth, y).log_probs[-1] - WITHIN
        sequences = [y] if y.ndim > 1 else y
        start = jh.initialize(jax.random.key(0), sequences, states=truth.num_states, emissions=type(truth.emissions))
        found = {"jaxhmm": jh.fit_em(start, y).log_probs[-1]}
        if found["jaxhmm"] < target:
            print(f"{name}, {family}: {target + WITHIN - found['jaxhmm']:.1f} nats short", flush=True)
        if peer and importlib.util.find_spec("hmmlearn") and (scores := hmmlearn_scores(truth, y)):
            found |= {"jaxhmm, same sets": found["jaxhmm"], "hmmlearn": scores[0], "hmmlearn, best of 10": max(scores)}
        for (fitter, log_prob), row in itertools.product(found.items(), (name, "all")):
            reached[row, fitter].append(log_prob >= target)

    rows, fitters = (list(dict.fromkeys(x)) for x in zip(*reached, strict=True))
    print(f"\n## Fits within {WITHIN:g} nats\n\n| Regime | {' | '.join(fitters)} |\n|{' --- |' * (len(fitters) + 1)}")
    for row in sorted(rows, key="all".__eq__):
        print(f"| {row} | {' | '.join(f'{sum(reached[row, x])} of {len(reached[row, x])}' for x in fitters)} |")
