"""Small models for the tests."""

import jax
import numpy as np

import jaxhmm as jh

KINDS = ["hmm", "hsmm"]


def laws(rng, shape, zeros=0.0):
    """Random laws along the last axis, with about a share `zeros` of structural zeros."""
    probs = rng.gamma(2.0, size=shape) * (rng.random(shape) >= zeros)
    probs[..., -1] += ~probs.any(-1)
    return probs / probs.sum(-1, keepdims=True)


def random_model(rng, kind, states=3, longest=4, zeros=0.0, empty=False, tail=False, apart=1.0, **options):
    emissions = jh.emissions.Gaussian(apart * np.arange(states), rng.uniform(0.5, 1.5, states))
    initial, transitions = laws(rng, states, zeros), laws(rng, (states, states), zeros)
    if kind == "hmm":
        return jh.HMM(initial, transitions, emissions, options.get("final"))
    skipped = rng.uniform(0, 0.6, (states, 1)) * (rng.random((states, 1)) < 0.7) * empty
    probs = np.hstack([skipped, (1 - skipped) * laws(rng, (states, longest), zeros)])
    rates = np.where(rng.random(states) < zeros, 1, rng.uniform(0.05, 0.9, states)) if tail else None
    return jh.HSMM(initial, transitions, jh.durations.Table(probs, rates), emissions, **options)


def build(kind, initial, transitions, emissions, **options):
    """An HMM, or an HSMM with the same embedded chain whose states last 1 to 4 steps."""
    if kind == "hmm":
        return jh.HMM(initial, transitions, emissions, **options)
    durations = jh.durations.Table(np.tile([0, 0.1, 0.2, 0.3, 0.4], (len(initial), 1)))
    return jh.HSMM(initial, transitions, durations, emissions, **options)


def two_levels(kind, mean=(0.0, 3.0), variance=(1.0, 1.0)):
    return build(kind, [0.5, 0.5], [[0.8, 0.2], [0.3, 0.7]], jh.emissions.Gaussian(mean, variance))


def draw(model, length, seed=0):
    return np.array(model.sample(jax.random.key(seed), length).observations)
