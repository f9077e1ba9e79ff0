"""The likelihood of a batch and its derivatives, which are the posterior's expected counts."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxhmm.engine import logspace, markov, semimarkov
from jaxhmm.engine.lattice import Lattice, Scores, Weights
from jaxhmm.engine.loops import Loops
from jaxhmm.engine.tiles import batched


def _forward(loops: Loops, weights: Weights, scores: Scores, keep: bool) -> tuple[Array, Array, Any]:
    """The log-likelihood, the posterior of the last segment, and the trace if it is to be kept."""
    recursion: Any = markov if weights.durations is None else semimarkov

    def chunk(carry: Any, positions: Scores) -> Any:
        carry, trace = recursion.forward(loops, weights, carry, positions)
        return carry, trace if keep else None

    never = jnp.full_like(scores.emissions[0, 0, 0], -jnp.inf)
    carry, trace = loops.sweep(chunk, recursion.start(weights, never), scores)
    last = carry.open + weights.closing
    if scores.segment_ends is not None:
        last += scores.segment_ends[-1, -1, -1]
    axes = tuple(range(last.ndim - 1))
    return carry.scale.restore(logspace.total(last, axes)), logspace.shares(last, axes), trace


def _expect(loops: Loops, weights: Weights, scores: Scores, count: bool) -> Any:
    recursion: Any = markov if weights.durations is None else semimarkov
    total, last, trace = _forward(loops, weights, scores, keep=True)
    counted = weights._replace(closing=None) if count else Weights(weights.initial, None)
    zeros = jax.tree.map(lambda x: jnp.zeros((*x.shape[:-1], last.shape[-1]), x.dtype), counted)
    carry, posteriors = loops.sweep(
        lambda carry, inputs: recursion.backward(loops, weights, carry, *inputs, count),
        recursion.finish(last, zeros),
        (scores, trace),
        reverse=True,
    )
    ends = posteriors.segment_ends.at[-1, -1, -1].set(posteriors.emissions[-1, -1, -1])
    return total, carry.counts._replace(closing=last), posteriors._replace(segment_ends=ends)


_total = batched(lambda loops, weights, scores: (_forward(loops, weights, scores, keep=False)[0], None, None))
posteriors = batched(functools.partial(_expect, count=False))
_counts = batched(functools.partial(_expect, count=True))


@jax.custom_jvp
def log_likelihood(lattice: Lattice, lengths: Array | None) -> Array:
    """One value for each sequence. Its derivatives come from the backward scan, in O(B T K) memory."""
    return _total(lattice, lengths)[0]


def _tangent(primals: tuple[Lattice, Array | None], tangents: Any) -> tuple[Array, Array]:
    changes = jax.tree.map(lambda x: None if isinstance(x, SymbolicZero) else x, tangents[0])
    counted = jax.tree.leaves((changes.weights, changes.scores.arrivals))
    total, weights, scores = (_counts if counted else posteriors)(*primals)
    change = jnp.zeros_like(total)
    for count, tangent in zip((*weights, *scores), (*changes.weights, *changes.scores), strict=True):
        if tangent is not None:
            change += (count * tangent).reshape(len(total), -1).sum(1)
    return total, change


log_likelihood.defjvp(_tangent, symbolic_zeros=True)
