"""The scans of `markov` on plain weights, which need no exponential and keep only the filter.

The initial and closing weights are already part of the first and last likelihoods.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxhmm.engine import logspace
from jaxhmm.engine.domains import Linear
from jaxhmm.engine.lattice import Scores, Weights
from jaxhmm.engine.loops import Loops, same
from jaxhmm.engine.markov import Backward, Forward, finish, start
from jaxhmm.engine.tiles import Output

__all__ = ["backward", "filter", "finish", "forward", "start"]


def forward(domain: Linear, weights: Weights, carry: Forward, chunk: Scores) -> tuple[Forward, Array]:
    """The carry after the chunk, and the unnormalised filter before each position."""
    loops = domain.loops

    def step(weight: Array, position: Scores) -> Any:
        # Normalising by the last sum, not the next, lets the product and the division run side by side.
        total = loops.sum(same, weight)
        total = jnp.where(total == 0, 1, total)
        predicted = domain.raised(loops.through(weight, weights.transitions)) * (1 / total)
        return domain.emit(jnp.where(position.first, 1, predicted), position.emissions), (weight, total)

    # A step on a few numbers spends its time waiting for those of the last to pass through memory.
    block = functools.partial(loops.scan, step, unroll=4 if carry.open.size <= 4 else 1)
    weight, (before, totals) = loops.scan(block, carry.open, chunk)
    return Forward(weight, carry.scale.add(loops.sum(same, loops.sum(same, jnp.log(totals))))), before


def backward(domain: Linear, weights: Weights, carry: Backward, chunk: Scores, trace: Array, count: bool) -> Any:
    """The carry at the chunk's start, and its posteriors; without counts, those of a change of state too."""
    loops, matrix = domain.loops, weights.transitions
    diagonal = jnp.eye(len(matrix), dtype=bool)[..., None]
    stays = loops.sum(same, jnp.where(diagonal, matrix, 0))
    moves = jnp.where(diagonal, 0, matrix).swapaxes(0, 1)

    def step(carry: Any, inputs: tuple[Array, Array]) -> Any:
        (states, changes, initial), (before, first) = carry, inputs
        ratio = logspace.divide(states, loops.through(before, matrix))
        # Moves and stays flow back apart, since their difference would lose a rare move to rounding.
        moved = before * loops.through(ratio, moves)
        carry = moved + before * stays * ratio, moved, jnp.where(first, states, initial)
        return carry, (states, ratio if count else changes)

    def block(carry: Any, inputs: Any) -> Any:
        (states, changes, initial), found = loops.scan(step, carry, inputs, reverse=True)
        norm = logspace.divide(1, loops.sum(same, states))
        return (states * norm, changes * norm, initial), found

    inner = carry.states, carry.changes, carry.counts.initial
    (earlier, moved, initial), (states, other) = loops.scan(block, inner, (trace, chunk.first), reverse=True)
    counts = carry.counts._replace(initial=initial)
    if count:
        flows = loops.outer_sum(*(x.reshape(-1, *earlier.shape) for x in (trace, other)))
        counts = counts._replace(transitions=counts.transitions + flows * matrix)
    return Backward(earlier, moved, counts), Scores(states, None if count else other)


def filter(loops: Loops, weights: Weights, scores: Scores) -> Output:
    """The filter, in fields of the right shapes. `initial` holds the log-weights of the position after the last.

    `emissions` is each position's law, `segment_ends` its prediction, and `first` its observation's log-probability.
    """
    matrix, start = jnp.exp(weights.transitions), logspace.shares(weights.initial, 0)

    def step(ahead: Array, position: Scores) -> Any:
        joint = jnp.where(position.first, 1, ahead) * position.emissions
        total = loops.sum(same, joint)
        law = joint * logspace.divide(1, total)
        predicted = jnp.where(position.first, start, ahead * logspace.divide(1, loops.sum(same, ahead)))
        return loops.through(law, matrix), (law, predicted, total)

    def chunk(ahead: Array, positions: Scores) -> Any:
        logs = positions.emissions + jnp.where(positions.first[..., None, :], weights.initial, 0)
        shift = logspace.finite(loops.max(same, jnp.moveaxis(logs, 2, 0)))
        positions = positions._replace(emissions=jnp.exp(logs - shift[:, :, None]))
        ahead, (laws, predicted, totals) = loops.scan(lambda *block: loops.scan(step, *block), ahead, positions)
        return ahead, Scores(laws, predicted, first=shift + jnp.log(totals))

    ahead, found = loops.sweep(chunk, jnp.zeros_like(start), scores)
    return ahead[0], Weights(jnp.log(ahead), None), found
