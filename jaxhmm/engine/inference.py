"""The engine's public functions: dynamics and scores in, arrays out."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxhmm import checks
from jaxhmm.engine.decoding import decode
from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.engine.lattice import Lattice, Scores
from jaxhmm.engine.likelihood import log_likelihood, posteriors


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
    return _call(_log_prob, dynamics, log_emissions, lengths, log_segment_ends)


def posterior(
    dynamics: Dynamics,
    log_emissions: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    log_segment_ends: ArrayLike | None = None,
) -> Posterior:
    """The posterior of the states and of the segments' ends. The arguments are those of `log_prob`."""
    return _call(_posterior, dynamics, log_emissions, lengths, log_segment_ends)


def viterbi(
    dynamics: Dynamics,
    log_emissions: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    log_segment_ends: ArrayLike | None = None,
) -> Viterbi:
    """The most probable segmentation, with empty visits summed out. The arguments are those of `log_prob`."""
    return _call(_viterbi, dynamics, log_emissions, lengths, log_segment_ends)


def _log_prob(dynamics: Dynamics, scores: Scores, lengths: Array | None) -> Array:
    return _settle(log_likelihood(_lattice(dynamics, scores), lengths), scores, lengths)


def _posterior(dynamics: Dynamics, scores: Scores, lengths: Array | None) -> Posterior:
    total, _, found = posteriors(_lattice(dynamics, scores), lengths)
    total = _settle(total, scores, lengths)
    broken = jnp.isnan(total)[:, None, None]
    return Posterior(total, *(jnp.where(broken, jnp.nan, x) for x in (found.emissions, found.segment_ends)))


def _viterbi(dynamics: Dynamics, scores: Scores, lengths: Array | None) -> Viterbi:
    lattice = _lattice(dynamics, scores, width=1)
    best, _, found = decode(lattice, lengths)
    for x in jax.tree.leaves(lattice):  # maxima pass over a NaN
        best = jnp.where(jnp.isnan(x).reshape(len(x), -1).any(1), jnp.nan, best)
    best = _settle(best, scores, lengths)
    exists = (best > -jnp.inf)[:, None]
    return Viterbi(jnp.where(exists, found.emissions - 1, -1), exists & found.segment_ends, best)


def _settle(total: Array, scores: Scores, lengths: Array | None) -> Array:
    if lengths is None:
        return total
    invalid = (lengths < 0) | (lengths > scores.emissions.shape[1])
    return jnp.where(lengths == 0, 0, total) + jnp.where(invalid, jnp.nan, 0).astype(total.dtype)


def _lattice(dynamics: Dynamics, scores: Scores, width: int | None = None) -> Lattice:
    weights = dynamics.weights(width)
    if weights.transitions.ndim == 3:
        batch, length, _ = scores.emissions.shape
        arrivals = jnp.pad(weights.transitions, ((length - len(weights.transitions), 0), (0, 0), (0, 0)))
        scores = scores._replace(arrivals=jnp.broadcast_to(arrivals, (batch, *arrivals.shape)))
        weights = weights._replace(transitions=None)
    return Lattice(jax.tree.map(lambda x: x[None], weights), scores)


def _call(function: Callable[..., Any], dynamics: Dynamics, emissions: Any, lengths: Any, ends: Any) -> Any:
    shape, states = jnp.shape(emissions), len(dynamics.log_initial)
    if len(shape) < 2 or shape[-1] != states:
        raise ValueError(f"log_emissions must have shape (..., T, {states}), got {shape}")
    if ends is not None and dynamics.log_durations is None:
        raise ValueError("log_segment_ends needs dynamics with log_durations")
    if ends is not None and jnp.shape(ends) != shape:
        raise ValueError(f"log_segment_ends must have the shape of log_emissions, {shape}, got {jnp.shape(ends)}")
    moves = dynamics.log_transitions
    if jnp.ndim(moves) == 3 and len(moves) != max(shape[-2] - 1, 0):
        raise ValueError(f"log_transitions must hold T - 1 = {shape[-2] - 1} matrices, got {len(moves)}")
    lengths = checks.lengths(lengths, shape[:-2], shape[-2])
    for name, x in (("log_emissions", emissions), ("log_segment_ends", ends)):
        if x is not None and checks.is_concrete(x, lengths):
            checks.require(name, x, checks.in_padding(lengths, shape[-2], 1) | (x < jnp.inf), "be finite or -inf")
    for name in ("log_initial", "log_transitions", "log_durations", "log_tail", "log_final"):
        if (x := getattr(dynamics, name)) is not None and checks.is_concrete(x):
            checks.require(name, x, x < jnp.inf, "be finite or -inf")
    return _flat(function, dynamics, Scores(emissions, ends), lengths)


@jax.jit(static_argnums=0)
def _flat(function: Callable[..., Any], dynamics: Dynamics, scores: Scores, lengths: Array | None) -> Any:
    """Call `function` on one batch axis, one float type, at least one position, and clean padding."""
    *shape, length, states = scores.emissions.shape
    batch = math.prod(shape)
    dtype = jnp.result_type(jnp.float32, *jax.tree.leaves((dynamics, scores)))
    dynamics = jax.tree.map(lambda x: x.astype(dtype), dynamics)
    scores = jax.tree.map(lambda x: x.astype(dtype).reshape(batch, length, states), scores)
    if not batch * length:
        scores = jax.tree.map(lambda x: jnp.zeros((max(batch, 1), max(length, 1), states), dtype), scores)
        lengths = jnp.zeros(max(batch, 1), jnp.int32)
    if lengths is not None:
        lengths = lengths.reshape(-1).astype(jnp.int32)
        padding = checks.in_padding(lengths, scores.emissions.shape[1], 1)
        scores = jax.tree.map(lambda x: jnp.where(padding, 0, x), scores)

    def restore(x: Array) -> Array:
        x = x[:batch] if x.ndim == 1 else x[:batch, :length]
        return x.reshape((*shape, *x.shape[1:]))

    return jax.tree.map(restore, function(dynamics, scores, lengths))
