"""The scans of a Markov model in which every move is possible. They need no logarithm inside the loop.

A rescaled recursion loses the states that underflow. That is harmless when no move is too rare: every state is then
fed, at the next step, far more than was lost. The initial and closing weights have no such bound, so they are added
to the first and last scores while those are still logarithms.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxhmm.engine import logspace
from jaxhmm.engine.lattice import Scale, Scores, Weights
from jaxhmm.engine.loops import Loops, same


class Backward(NamedTuple):
    states: Array
    changes: Array  # the part of `states` that moves to another state next
    initial: Array
    flows: Array | None  # the expected transitions, over their weights


def applies(transitions: Array) -> Array:
    """Whether it is exact for all of these (B, K, K) weights: the square of the rarest must be far from underflow."""
    rarest = transitions.min((1, 2)) - transitions.max((1, 2))
    return (rarest > jnp.log(jnp.finfo(transitions.dtype).tiny) / 3).all()


def forward(loops: Loops, weights: Weights, scores: Scores, keep: bool) -> tuple[Scale, Array, Any]:
    """The scale, the log-weights of the last state, and the filter before each position if it is to be kept."""
    matrix, peak = _linear(loops, weights.transitions)

    def step(weight: Array, inputs: tuple[Array, Array]) -> Any:
        likelihoods, first = inputs
        # Normalising by the last sum, not the next, lets the product and the division run side by side.
        total = loops.sum(same, weight)
        predicted = loops.through(weight, matrix) * logspace.divide(1, total)
        return jnp.where(first, 1, predicted) * likelihoods, (weight if keep else None, total)

    def block(carry: tuple[Array, Scale], inputs: tuple[Scores, Array]) -> Any:
        positions, last = inputs
        emissions = positions.emissions + jnp.where(positions.first[:, None], weights.initial, 0)
        emissions += jnp.where(last, weights.closing, 0)
        shift = logspace.finite(loops.max(same, emissions.swapaxes(0, 1)))
        weight, (before, totals) = loops.scan(step, carry[0], (jnp.exp(emissions - shift[:, None]), positions.first))
        moved = jnp.where(positions.first | (totals == 0), 0, jnp.log(totals) + peak)
        return (weight, carry[1].add(loops.sum(jnp.add, shift, moved))), before

    # Padding comes first, where a weight of 0 stays 0 and adds nothing to the scale.
    nothing = jnp.zeros_like(scores.emissions[0, 0, 0])
    last = jnp.zeros((*scores.emissions.shape[:3], 1, 1), bool).at[-1, -1, -1].set(True)
    (weight, scale), trace = loops.sweep(
        lambda *x: loops.scan(block, *x), (nothing, Scale.start(nothing)), (scores, last)
    )
    return scale, logspace.log(weight), trace


def backward(loops: Loops, weights: Weights, scores: Scores, last: Array, trace: Array, count: bool) -> Any:
    """The counts, if they are wanted, and the posteriors. Changes of state come only without the counts."""
    matrix, _ = _linear(loops, weights.transitions)
    diagonal = jnp.eye(len(last), dtype=bool)[..., None]
    stays = loops.sum(same, jnp.where(diagonal, matrix, 0))
    moves = jnp.where(diagonal, 0, matrix).swapaxes(0, 1)

    def step(carry: Backward, inputs: tuple[Array, Array]) -> Any:
        before, first = inputs
        ratio = carry.states * logspace.divide(1, loops.through(before, matrix))
        # Moves and stays flow back apart, since their difference would lose a rare move to rounding.
        moved = before * loops.through(ratio, moves)
        initial = jnp.where(first, carry.states, carry.initial)
        return Backward(moved + before * stays * ratio, moved, initial, None), (
            carry.states,
            ratio if count else carry.changes,
        )

    def block(carry: Backward, inputs: Any) -> Any:
        carry, found = loops.scan(step, carry, inputs, reverse=True)
        norm = logspace.divide(1, loops.sum(same, carry.states))
        return carry._replace(states=carry.states * norm, changes=carry.changes * norm), found

    def chunk(carry: Backward, inputs: tuple[Array, Array]) -> Any:
        after, (states, other) = loops.scan(block, carry._replace(flows=None), inputs, reverse=True)
        if carry.flows is None:
            return after, Scores(states, other)
        flows = loops.outer_sum(*(x.reshape(-1, *last.shape) for x in (inputs[0], other)))
        return after._replace(flows=carry.flows + flows), Scores(states)

    start = Backward(
        last, last, jnp.zeros_like(last), jnp.zeros((len(last), *last.shape), last.dtype) if count else None
    )
    carry, posteriors = loops.sweep(chunk, start, (trace, scores.first), reverse=True)
    return Weights(carry.initial, last, None if carry.flows is None else carry.flows * matrix), posteriors


def _linear(loops: Loops, log: Array) -> tuple[Array, Array]:
    peak = loops.max(same, loops.max(same, log))
    return jnp.exp(log - peak), peak
