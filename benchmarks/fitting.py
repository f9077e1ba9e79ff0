"""Parametrisations, weights, random effects, tables, summaries and forecasts. The first call's extra time is shown."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxhmm as jh
from benchmarks import coverage, workloads
from benchmarks.timing import Table, measure
from jaxhmm.sklearn import HMMEstimator

SIZES = [(1, 1000), (100, 1000)]
STATES = 3
KEY = jax.random.key(0)


def ladder(p: dict[str, jax.Array]) -> jh.HMM:
    """Evenly spaced levels, and one chance of staying."""
    stay = jax.nn.sigmoid(p["stay"])
    moves = jnp.where(np.eye(STATES, dtype=bool), stay, (1 - stay) / (STATES - 1))
    return jh.HMM("stationary", moves, jh.emissions.Gaussian(p["step"] * np.arange(STATES), jnp.exp(p["noise"])))


def ridge(p: dict[str, jax.Array]) -> jax.Array:
    return p["stay"] ** 2 / 2


def operations(table: Table, rows: int, length: int) -> None:
    model, start = ladder({"stay": 3.0, "step": 2.0, "noise": 0.0}), {"stay": 1.0, "step": 1.0, "noise": 0.5}
    y = np.asarray(workloads.observations(model, rows, length))
    columns, weights = {"ID": np.repeat(np.arange(rows), length), "y": y.ravel()}, np.linspace(1, 2, rows)
    fit, state, brief = jh.fit_em(model, y), model.filter(y[0]).state, {"max_iterations": 10, "tolerance": None}
    for work, call in {
        "fit_gradient with build": lambda: jh.fit_gradient(start, y, build=ladder),
        "the same with a penalty": lambda: jh.fit_gradient(start, y, build=ladder, penalty=ridge),
        "10 EM steps": lambda: jh.fit_em(model, y, **brief),
        "10 EM steps with weights": lambda: jh.fit_em(model, y, weights=weights, **brief),
        "from_table": lambda: jh.from_table(columns, "y", by="ID"),
        "summary": lambda: jh.summary(fit, y),
        "stationary_distribution": model.stationary_distribution,
        "reordered": lambda: model.reordered([2, 0, 1]),
        "1,000 futures of 20 steps": lambda: model.forecast_observations(KEY, state, 20),
        "HMMEstimator.fit": lambda: HMMEstimator(STATES, random_state=0).fit(y.reshape(-1, 1), [length] * rows),
    }.items():
        table.add(work, str((rows, length)), measure(call), {})


def main() -> None:
    table = Table(f"Fitting and reporting, (B, T), K = {STATES}")
    for size in SIZES:
        operations(table, *size)
    y = coverage.simulate(np.random.default_rng(0))
    options = {"inputs": coverage.INPUTS, "build": coverage.build, "random": coverage.RANDOM}
    table.add("fit_laplace, K = 2", str(y.shape), measure(lambda: jh.fit_laplace(coverage.START, y, **options)), {})
