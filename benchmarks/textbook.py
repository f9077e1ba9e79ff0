"""The baseline: the HSMM forward pass as a textbook has it, in the log domain, one position at a time."""

import jax
import jax.numpy as jnp
from jax.nn import logsumexp

import jaxhmm as jh

IMPOSSIBLE = -1e30


def _log(p: jax.Array) -> jax.Array:
    return jnp.where(p > 0, jnp.log(jnp.where(p > 0, p, 1)), IMPOSSIBLE)


def log_prob(model: jh.HSMM, y: jax.Array) -> jax.Array:
    """The right-censored log-likelihoods of a batch (B, T), for Gaussian emissions and a table without empty visits."""
    probs, mean, variance = model.durations.probs[:, 1:], model.emissions.mean, model.emissions.variance
    ending, lasting, moving = _log(probs), _log(jax.lax.cumsum(probs, 1, reverse=True)), _log(model.transitions)

    def advance(carry, scores):
        entering, segments = carry
        segments = jnp.hstack([entering[:, None], segments[:, :-1]]) + scores[:, None]
        return (logsumexp(logsumexp(segments + ending, 1)[:, None] + moving, 0), segments), None

    @jax.vmap
    def score(sequence):
        scores = -0.5 * (jnp.log(2 * jnp.pi * variance) + (sequence[:, None] - mean) ** 2 / variance)
        (_, segments), _ = jax.lax.scan(advance, (_log(model.initial), jnp.full_like(ending, IMPOSSIBLE)), scores)
        return logsumexp(segments + lasting)

    return score(y)
