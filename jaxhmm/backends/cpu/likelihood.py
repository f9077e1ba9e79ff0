"""The likelihood of a tile, its posteriors and its expected counts, on logarithms or on rescaled weights."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxhmm.backends.cpu import markov, markov_linear, rescaled, semimarkov
from jaxhmm.backends.cpu.domains import Linear, Logs
from jaxhmm.backends.cpu.fused import FusedLoops
from jaxhmm.backends.cpu.problem import Positions, Tables
from jaxhmm.backends.cpu.tiles import Output
from jaxhmm.engine import logspace
from jaxhmm.engine.compensated import Sum

Depth = Literal["total", "posteriors", "counts"]  # how much is wanted


def forward(
    linear: bool, loops: FusedLoops, weights: Tables, scores: Positions, keep: bool
) -> tuple[Sum, Array, Any, Array]:
    """The scale, the log-weights of the last segment, the trace if it is to be kept, and whether all that is exact."""
    if linear:
        return rescaled.forward(loops, weights, scores, keep)
    recursion: Any = markov if weights.durations is None else semimarkov

    def chunk(carry: Any, positions: Positions) -> Any:
        carry, trace = recursion.forward(Logs(loops), weights, carry, positions)
        return carry, trace if keep else None

    start = recursion.start(weights, jnp.full_like(weights.initial, -jnp.inf))
    carry, trace = loops.sweep(chunk, start, scores, one=Logs.one)
    last = carry.open + weights.closing
    last = last if scores.segment_ends is None else last + scores.segment_ends[-1, -1, -1]
    return carry.scale, last, trace, jnp.ones(last.shape[-1], bool)


def _backward(
    linear: bool, loops: FusedLoops, weights: Tables, scores: Positions, last: Array, trace: Any, count: bool
) -> Any:
    recursion: Any = semimarkov if weights.durations is not None else markov_linear if linear else markov
    domain, weights = (Linear(loops), jax.tree.map(jnp.exp, weights)) if linear else (Logs(loops), weights)
    counted = weights._replace(closing=None) if count else Tables(weights.initial, None)
    zeros = jax.tree.map(lambda x: jnp.zeros((*x.shape[:-1], last.shape[-1]), x.dtype), counted)
    carry, posteriors = loops.sweep(
        lambda carry, inputs: recursion.backward(domain, weights, carry, *inputs, count),
        recursion.finish(last, zeros),
        (scores._replace(emissions=None, segment_ends=None), trace),
        reverse=True,
    )
    return carry.counts._replace(closing=loops.at_end(last)), posteriors


def run(depth: Depth, linear: bool, loops: FusedLoops, weights: Tables, scores: Positions) -> Output:
    """Each sequence's likelihood with whether it is exact, the counts and the posteriors."""
    scale, last, trace, exact = forward(linear, loops, weights, scores, depth != "total")
    axes = tuple(range(last.ndim - 1))
    total = scale.plus(loops.at_end(logspace.total(last, axes)))
    if depth == "total":
        return (total, exact), None, None
    counts, found = _backward(linear, loops, weights, scores, logspace.shares(last, axes), trace, depth == "counts")
    if linear:  # an overflow in the backward scan shows in the first position's posterior
        exact &= jnp.isfinite(counts.initial.sum(0))
    if weights.durations is not None:  # the last segment ends with its sequence
        ends = jnp.where(loops.closing, found.emissions[-1, -1, -1], found.segment_ends[-1, -1, -1])
        found = found._replace(segment_ends=found.segment_ends.at[-1, -1, -1].set(ends))
    return (total, exact), counts, found
