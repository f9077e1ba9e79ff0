"""Every family and operation, small and large, beside the peers that have it."""

import functools
import importlib.util
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxhmm as jh
from benchmarks import hmm, peers, workloads
from benchmarks.timing import Table, Timing, measure

SIZES = [(1, 1000), (256, 1000)]
STATES, WIDTH, ITERATIONS = 4, 3, 10
KEY = jax.random.key(0)


def families() -> dict[str, tuple[Any, tuple[str, dict[str, Any]] | None]]:
    """Each with hmmlearn's class and options, if it has one."""
    kinds, rng, ones = jh.emissions, np.random.default_rng(0), np.ones(STATES)
    levels, centres, laws = (
        np.arange(1.0, STATES + 1),
        rng.normal(0, 2, (STATES, WIDTH)),
        rng.dirichlet(np.ones(6), STATES),
    )
    eyes = np.tile(np.eye(WIDTH), (STATES, 1, 1))
    mixture = kinds.GaussianMixture(
        np.full((STATES, 2), 0.5), np.stack([centres, -centres], 1), np.ones((STATES, 2, WIDTH))
    )
    return {
        "Categorical": (kinds.Categorical(laws), ("CategoricalHMM", {})),
        "Poisson": (kinds.Poisson(levels**2), ("PoissonHMM", {})),
        "Multinomial": (kinds.Multinomial(laws, 10), ("MultinomialHMM", {"n_trials": 10})),
        "DiagonalGaussian": (kinds.DiagonalGaussian(centres, np.ones_like(centres)), ("GaussianHMM", {})),
        "MultivariateGaussian": (
            kinds.MultivariateGaussian(centres, eyes),
            ("GaussianHMM", {"covariance_type": "full"}),
        ),
        "GaussianMixture": (mixture, ("GMMHMM", {"n_mix": 2})),
        "Bernoulli": (kinds.Bernoulli(levels / 5), None),
        "NegativeBinomial": (kinds.NegativeBinomial(levels**2, 3 * ones), None),
        "Exponential": (kinds.Exponential(levels**2), None),
        "LogNormal": (kinds.LogNormal(levels, ones), None),
        "StudentT": (kinds.StudentT(levels, ones, 4 * ones), None),
        "Gamma x VonMises": (kinds.Product([kinds.Gamma(levels**2, 2 * ones), kinds.VonMises(levels, ones)]), None),
        "Autoregressive": (kinds.Autoregressive(levels, np.full((STATES, 2), 0.3), ones), None),
        "MarkovChain": (kinds.MarkovChain(rng.dirichlet(np.ones(4), (STATES, 4, 4))), None),
    }


def hmmlearn_step(name: str, options: dict[str, Any], y: np.ndarray) -> dict[str, float]:
    if not importlib.util.find_spec("hmmlearn"):
        return {}
    kind = getattr(importlib.import_module("hmmlearn.hmm"), name)
    data = y.reshape(y.shape[0] * y.shape[1], -1), [y.shape[1]] * len(y)
    peer = kind(STATES, n_iter=1, implementation="scaling", random_state=0, **options).fit(*data)
    peer.init_params = ""
    peer._init = lambda *_: None  # its mixtures would be clustered again on every call
    return {"hmmlearn": measure(lambda: peer.fit(*data).transmat_).seconds}


def em_steps(table: Table) -> None:
    plain, semi, mean = workloads.hmm(STATES, 2), workloads.hsmm(STATES, 30, 2), np.arange(4.0, 4 + STATES)
    models = {name: (plain.replace(emissions=family), peer) for name, (family, peer) in families().items()}
    for kind in (jh.durations.Poisson, jh.durations.NegativeBinomial, jh.durations.Gamma, jh.durations.LogNormal):
        models[f"{kind.__name__} durations"] = semi.replace(durations=kind.like(mean, 30)), None
    for name, (model, peer) in models.items():
        large = np.asarray(workloads.observations(model, *SIZES[-1]))
        for size in SIZES:
            y = large[: size[0], : size[1]]
            timing = measure(functools.partial(jh.fit_em, model, y, max_iterations=ITERATIONS, tolerance=None))
            table.add("EM step", f"{name}, {size}", timing.per(ITERATIONS), hmmlearn_step(*peer, y) if peer else {})


def operations(table: Table, size: tuple[int, int], folder: Path) -> None:
    model, semi = workloads.hmm(STATES, 2), workloads.hsmm(STATES, 30, 2)
    y = workloads.observations(model, *size)
    hmm.compare(table, model, y, str(size), ["filter", "sample_path"])
    state, brief = model.filter(y).state, {"max_iterations": ITERATIONS, "tolerance": None}
    inputs = np.random.default_rng(0).normal(size=(*size, 1)).astype(np.float32)
    driven = model.replace(
        transitions=jh.transitions.Logistic(np.log(model.transitions), np.zeros((STATES, STATES, 1)))
    )
    fitted, starts = jh.fit_em(model, y).model, jh.initialize(KEY, y, states=STATES, restarts=8)
    for work, call in {
        "smooth, lag 10": lambda: model.smooth(y, lag=10),
        "forecast, 100 steps": lambda: model.forecast(state, 100),
        "residuals": lambda: model.residuals(y),
        "expected_counts": lambda: model.expected_counts(y),
        "HSMM filter": lambda: semi.filter(y),
        "HSMM sample_path": lambda: semi.sample_path(KEY, y),
        "initialize": lambda: jh.initialize(KEY, y, states=STATES),
        "10 EM steps, 8 restarts": lambda: jh.fit_em(starts, y, **brief),
        "10 EM steps, Logistic": lambda: jh.fit_em(driven, y, inputs=inputs, **brief),
        "10 L-BFGS steps": lambda: jh.fit_gradient(model, y, **brief),
        "standard_errors": lambda: jh.standard_errors(fitted, y, frozen="initial"),
        "fit_online": lambda: jh.fit_online(model, y.ravel()),
        "fit_online, block 256": lambda: jh.fit_online(model, y.ravel(), block=256),
        "save and load": lambda: jh.save(folder / "model", model) or jh.load(folder / "model"),
    }.items():
        table.add(work, str(size), measure(call), {})


def whole_fit(table: Table, size: tuple[int, int], iterations: int) -> None:
    """Everything is compiled anew, and the time includes that."""
    model = workloads.hmm(STATES, 2)
    y = workloads.observations(model, *size)

    def once(call: Any) -> float:
        jax.clear_caches()
        start = time.perf_counter()
        jax.block_until_ready(call())
        return time.perf_counter() - start

    seconds = {name: once(fit) for name, fit in peers.whole_fits(model, y, iterations).items()}
    ours = once(lambda: jh.fit_em(model, y, max_iterations=iterations, tolerance=None))
    table.add(f"whole fit_em, {iterations} iterations", str(size), Timing(ours, 0, None), seconds, best_only=True)


def main() -> None:
    table = Table("Families and operations, (B, T), K = 4")
    for size in [(1000, 1000), (1, 10**6)]:
        whole_fit(table, size, 100)
    em_steps(table)
    with tempfile.TemporaryDirectory() as folder:
        for size in SIZES:
            operations(table, size, Path(folder))
    table.summarise()
