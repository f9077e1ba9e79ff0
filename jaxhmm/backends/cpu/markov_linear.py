"""The scans of `markov` on plain weights, which need no exponential and keep only the filter.

The initial and closing weights are already part of the first and last likelihoods.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxhmm.backends.cpu.domains import Linear
from jaxhmm.backends.cpu.fused import stepwise
from jaxhmm.backends.cpu.markov import Backward, Forward, finish, start
from jaxhmm.backends.cpu.problem import Positions, Tables
from jaxhmm.backends.loops import same
from jaxhmm.engine import logspace

__all__ = ["backward", "finish", "forward", "start"]


def forward(domain: Linear, weights: Tables, carry: Forward, chunk: Positions) -> tuple[Forward, Array]:
    """The carry after the chunk, and the unnormalised filter before each position."""
    loops = domain.loops

    def step(weight: Array, position: Positions) -> Any:
        # Normalising by the last sum, not the next, lets the product and the division run side by side.
        total = loops.sum(same, weight)
        total = jnp.where(total == 0, 1, total)
        predicted = domain.raised(loops.through(weight, weights.transitions)) * (1 / total)
        return domain.emit(jnp.where(position.first, 1, predicted), position.emissions), (weight, total)

    # A step on a few numbers spends its time waiting for those of the last to pass through memory.
    weight, (before, totals) = stepwise(step, unroll=4 if carry.open.size <= 4 else 1)(carry.open, chunk)
    return Forward(weight, carry.scale.add(loops.sum(same, loops.sum(same, jnp.log(totals))))), before


def backward(domain: Linear, weights: Tables, carry: Backward, chunk: Positions, trace: Array, count: bool) -> Any:
    """The carry at the chunk's start, and its posteriors; without counts, those of a change of state too."""
    loops, matrix = domain.loops, weights.transitions
    diagonal = jnp.eye(len(matrix), dtype=bool)[..., None]
    stays = loops.sum(same, jnp.where(diagonal, matrix, 0))
    moves = jnp.where(diagonal, 0, matrix).swapaxes(0, 1)

    def step(carry: Any, inputs: tuple[Array, Array]) -> Any:
        (states, changes, initial), (before, first) = carry, inputs
        # Dividing by the sum, which is 1 but for rounding, stops that from drifting.
        ratio = logspace.divide(states, loops.through(before, matrix) * loops.sum(same, states))
        # Moves and stays flow back apart, since their difference would lose a rare move to rounding.
        moved = before * loops.through(ratio, moves)
        carry = moved + before * stays * ratio, moved, jnp.where(first, states, initial)
        return carry, (states, ratio if count else changes)

    inner = carry.states, carry.changes, carry.counts.initial
    (earlier, moved, initial), (states, other) = stepwise(step, reverse=True)(inner, (trace, chunk.first))
    counts = carry.counts._replace(initial=initial)
    if count:
        flows = loops.outer_sum(*(x.reshape(-1, *earlier.shape) for x in (trace, other)))
        counts = counts._replace(transitions=counts.transitions + flows * matrix)
    return Backward(earlier, moved, counts), Positions(states, None if count else other)
