"""Models and data sampled from them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxhmm as jh


def hsmm(states: int, longest: int, apart: float, zeros: bool = False) -> jh.HSMM:
    """Gaussian states `apart` standard deviations apart. With `zeros`, each has its own least and greatest duration."""
    rng = np.random.default_rng(0)
    transitions = rng.gamma(2.0, size=(states, states)) * (1 - np.eye(states))
    steps = np.arange(longest + 1)
    probs = rng.gamma(2.0, size=(states, longest + 1)) * (steps > 0)
    if zeros:
        least, greatest = (
            rng.integers(2, longest // 3 + 3, (states, 1)),
            rng.integers(longest // 2, longest + 1, (states, 1)),
        )
        probs *= (steps >= np.minimum(least, greatest)) & (steps <= greatest)
    durations = jh.durations.Table(probs / probs.sum(1, keepdims=True))
    return jh.HSMM(
        np.full(states, 1 / states), transitions / transitions.sum(1, keepdims=True), durations, _levels(states, apart)
    )


def hmm(states: int, apart: float) -> jh.HMM:
    moves = np.random.default_rng(0).dirichlet(np.full(states, 2.0), states)
    return jh.HMM(np.full(states, 1 / states), 0.9 * np.eye(states) + 0.1 * moves, _levels(states, apart))


def structured(model: jh.HMM | jh.HSMM, structure: str, rng: np.random.Generator) -> jh.HMM | jh.HSMM:
    states = model.num_states
    ring = np.roll(np.eye(states), 1, 1)
    masks = {"dense": 1, "sparse": ring + (rng.random((states, states)) < 3 / states), "left to right": np.triu(ring)}
    moves = np.asarray(model.transitions) * ((masks[structure] + np.eye(states)) > 0)
    moves[-1, -1] += not moves[-1].any()
    return model.replace(transitions=jax.numpy.asarray(moves / moves.sum(1, keepdims=True)))


def observations(model: jh.HMM | jh.HSMM, batch: int, length: int) -> jax.Array:
    return jax.vmap(lambda key: model.sample(key, length).observations)(jax.random.split(jax.random.key(0), batch))


def task(name: str, backend: str) -> Callable[..., Any]:
    """A method of a model, or its gradient, as a function of the model and the data."""
    if name == "gradient":
        return jax.grad(lambda model, y: model.log_prob(y, backend=backend).sum())
    return lambda model, y: getattr(model, name)(y, backend=backend)


def _levels(states: int, apart: float) -> jh.emissions.Gaussian:
    return jh.emissions.Gaussian(apart * np.arange(states), np.ones(states))
