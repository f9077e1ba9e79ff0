"""Inference given whole sequences."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxhmm.engine.calls import call, settle
from jaxhmm.engine.decoding import decode
from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.engine.lattice import Lattice, Scores
from jaxhmm.engine.likelihood import log_likelihood, posteriors
from jaxhmm.engine.rescaled import scan_domain


class Posterior(NamedTuple):
    """Probabilities given a whole sequence. They are 0 in padding, and for an impossible sequence.

    Attributes:
        log_prob: (...,) the log-likelihood.
        states: (..., T, K) that position t is in state k.
        ends: (..., T, K) that a segment of state k ends at t; for an HMM, that the state changes after t.
    """

    log_prob: Array
    states: Array
    ends: Array


class Viterbi(NamedTuple):
    """The most probable segmentation.

    Attributes:
        path: (..., T) the states; -1 in padding, and for an impossible sequence.
        ends: (..., T) whether a segment ends at t.
        log_prob: (...,) the log-probability of the segmentation together with the observations.
    """

    path: Array
    ends: Array
    log_prob: Array


def log_prob(
    dynamics: Dynamics,
    log_emissions: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    log_segment_ends: ArrayLike | None = None,
) -> Array:
    """The log of the summed weight of all segmentations, for each sequence.

    Args:
        dynamics: The hidden process. Use `jax.vmap` to give each sequence its own.
        log_emissions: (..., T, K) the score of each position under each state. Use 0 where it is missing.
        lengths: (...,) how many positions of each sequence count. The rest may hold anything.
        log_segment_ends: (..., T, K) a score added where a segment of state k ends at t.

    Returns:
        (...,), which is 0 for an empty sequence and -inf for an impossible one.
    """
    return call(_log_prob, dynamics, Scores(log_emissions, log_segment_ends), lengths)


def posterior(
    dynamics: Dynamics,
    log_emissions: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    log_segment_ends: ArrayLike | None = None,
) -> Posterior:
    """The posterior of the states and of the segments' ends. The arguments are those of `log_prob`."""
    return call(_posterior, dynamics, Scores(log_emissions, log_segment_ends), lengths)


def viterbi(
    dynamics: Dynamics,
    log_emissions: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    log_segment_ends: ArrayLike | None = None,
) -> Viterbi:
    """The most probable segmentation, with empty visits summed out. The arguments are those of `log_prob`."""
    return call(_viterbi, dynamics, Scores(log_emissions, log_segment_ends), lengths)


def _log_prob(dynamics: Dynamics, scores: Scores, lengths: Array | None) -> Array:
    return settle(log_likelihood(lattice_of(dynamics, scores), lengths), scores, lengths)


def _posterior(dynamics: Dynamics, scores: Scores, lengths: Array | None) -> Posterior:
    total, _, found = posteriors(lattice_of(dynamics, scores), lengths)
    total = settle(total, scores, lengths)
    if dynamics.in_progress:
        found = jax.tree.map(lambda x: jnp.add(*jnp.split(x, 2, -1)), found)
    # Whoever asks for a linear scan alone discards its NaNs, so these arrays need not be copied.
    broken = scan_domain.value != "linear" and jnp.isnan(total)[:, None, None]
    return Posterior(total, *(jnp.where(broken, jnp.nan, x) for x in (found.emissions, found.segment_ends)))


def _viterbi(dynamics: Dynamics, scores: Scores, lengths: Array | None) -> Viterbi:
    lattice = lattice_of(dynamics, scores, width=1)
    best, _, found = decode(lattice, lengths)
    for x in jax.tree.leaves((lattice.weights, lattice.scores._replace(emissions=None))):  # maxima pass over a NaN
        best = jnp.where(jnp.isnan(x).reshape(len(x), -1).any(1), jnp.nan, best)
    best, path, states = settle(best, scores, lengths), found.emissions - 1, len(dynamics.log_initial)
    if dynamics.in_progress:
        path = jnp.where(path < states, path, path - states)
    exists = (best > -jnp.inf)[:, None]
    return Viterbi(jnp.where(exists, path, -1), exists & found.segment_ends, best)


def lattice_of(dynamics: Dynamics, scores: Scores, width: int | None = None) -> Lattice:
    if dynamics.in_progress:
        dynamics, scores = dynamics.with_first_segment_apart(), jax.tree.map(lambda x: jnp.tile(x, 2), scores)
    weights = dynamics.weights(width)
    if weights.transitions.ndim == 3:
        batch, length, _ = scores.emissions.shape
        arrivals = jnp.pad(weights.transitions, ((length - len(weights.transitions), 0), (0, 0), (0, 0)))
        scores = scores._replace(arrivals=jnp.broadcast_to(arrivals, (batch, *arrivals.shape)))
        weights = weights._replace(transitions=None)
    return Lattice(jax.tree.map(lambda x: x[None], weights), scores)
