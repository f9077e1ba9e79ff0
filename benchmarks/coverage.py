"""How often the intervals of `fit_laplace` cover the variance of a random effect, and a smooth function."""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxhmm as jh

ANIMALS, LENGTH, SIZE, VARIANCE = 16, 240, 7, 0.49
HOURS = np.tile(np.arange(LENGTH) % 24.0, (ANIMALS, 1))
SPLINE = jh.Spline(HOURS, size=SIZE, period=24)
INPUTS = np.concatenate([SPLINE(HOURS), np.tile(np.eye(ANIMALS)[:, None], (1, LENGTH, 1))], -1)
START = {"leave": [-1, -1], "hour": np.zeros(SIZE), "animal": np.zeros(ANIMALS), "counts": jh.emissions.Poisson([2, 5])}
RANDOM = {"animal": None, "hour": SPLINE.penalty}


def curve(hours: np.ndarray) -> np.ndarray:
    return np.sin(2 * np.pi * hours / 24) + 0.4 * np.cos(4 * np.pi * hours / 24)


def simulate(rng: np.random.Generator) -> np.ndarray:
    """Counts from two states. The log-odds of leaving the first depend on the hour and on the animal."""
    effects, states = rng.normal(0, VARIANCE**0.5, ANIMALS), np.zeros((ANIMALS, LENGTH), int)
    for t in range(LENGTH - 1):
        log_odds = np.where(states[:, t] == 0, -1.5 + curve(HOURS[:, t]) + effects, -1.0)
        states[:, t + 1] = states[:, t] ^ (rng.logistic(size=ANIMALS) < log_odds)
    return rng.poisson(np.array([1.0, 7.0])[states])


def build(p: dict[str, jax.Array]) -> jh.HMM:
    slopes = jnp.zeros((2, 2, SIZE + ANIMALS)).at[0, 1].set(jnp.concatenate([p["hour"], p["animal"]]))
    return jh.HMM([1.0, 0.0], jh.transitions.Logistic(p["leave"][:, None] * (1 - np.eye(2)), slopes), p["counts"])


def main(repeats: int = 100) -> None:
    grid, found = np.arange(24.0), []
    for seed in range(repeats):
        y = simulate(np.random.default_rng(seed))
        fit = jh.fit_laplace(START, y, inputs=INPUTS, build=build, random=RANDOM)
        estimate, lower, upper = fit.variances["animal"]
        band = jh.summary(fit, y, inputs=INPUTS, of=lambda p: SPLINE(grid) @ p["hour"]).table
        covered = np.mean((band.lower < curve(grid)) & (curve(grid) < band.upper))
        found.append([fit.converged, estimate, lower < VARIANCE < upper, covered])
    converged, estimate, variance_covered, curve_covered = np.mean(found, 0)
    print(f"\n## {repeats} simulated fits of {ANIMALS} sequences of {LENGTH} steps\n")
    print(f"- Converged: {converged:.0%}.")
    print(f"- Mean estimate of a variance of {VARIANCE}: {estimate:.3f}.")
    print(f"- 95% intervals that cover it: {variance_covered:.0%}; that cover the smooth: {curve_covered:.0%}.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
