"""The forward and backward scans of a hidden Markov model, over one chunk of positions."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.backends.cpu.domains import Logs
from jaxhmm.backends.cpu.fused import absorb, stepwise
from jaxhmm.backends.cpu.problem import Positions, Tables
from jaxhmm.backends.cpu.product import Factor, share
from jaxhmm.backends.cpu.transitions import Matrix, Transitions
from jaxhmm.backends.loops import same
from jaxhmm.engine import logspace
from jaxhmm.engine.compensated import Sum


class Forward(NamedTuple):
    open: Array  # the filter
    scale: Sum


class Backward(NamedTuple):
    states: Array
    changes: Array  # the part of `states` that moves to another state next
    counts: Tables


def start(weights: Tables, nothing: Array) -> Forward:
    return Forward(nothing, Sum.zeros_like(nothing[0]))


def forward(domain: Logs, weights: Tables, carry: Forward, chunk: Positions) -> tuple[Forward, Any]:
    loops, transitions = domain.loops, Transitions(domain, weights)

    def step(carry: Forward, position: Positions) -> Any:
        predicted = transitions.starts(carry.open, position)
        scale, emissions = absorb(loops, carry.scale, predicted, position.emissions)
        return Forward(predicted + emissions, scale), (carry.open, predicted)

    return stepwise(step)(carry, chunk)


def finish(last: Array, counts: Tables) -> Backward:
    return Backward(last, last, counts)


def backward(domain: Logs, weights: Tables, carry: Backward, chunk: Positions, trace: Any, count: bool) -> Any:
    """The carry at the chunk's start, and its posteriors; without counts, those of a change of state too."""
    loops, transitions = domain.loops, Transitions(domain, weights)
    diagonal = jnp.eye(len(carry.states), dtype=bool)[..., None]

    def split(matrix: Matrix) -> tuple[Factor, Array]:
        """Moves and stays flow back apart, since their difference would lose a rare move to rounding."""
        log, linear, peak = matrix.columns
        moves = Factor(jnp.where(diagonal, -jnp.inf, log), jnp.where(diagonal, 0, linear), peak)
        return moves, loops.max(same, jnp.where(diagonal, log, -jnp.inf))

    constant = transitions.constant and split(transitions.constant)

    def step(carry: Any, inputs: Any) -> Any:
        (states, changes, initial), (position, (previous, predicted)) = carry, inputs
        matrix = transitions.into(position)
        moves, stays = constant or split(matrix)
        flow = transitions.flow(matrix, previous, predicted, states, position)
        moved = flow.to_source(loops, moves, same)
        before = moved + share(previous, stays, flow.result, flow.mass)
        norm = logspace.divide(1, loops.sum(same, before))
        carry = before * norm, moved * norm, jnp.where(position.first, states, initial)
        return carry, (states, None, flow) if count else (states, changes, None)

    def block(carry: Backward, inputs: Any) -> Any:
        inner = carry.states, carry.changes, carry.counts.initial
        (earlier, moved, initial), (states, changes, flows) = lax.scan(step, inner, inputs, reverse=True)
        counts, arrivals = carry.counts._replace(initial=initial), None
        if count:
            counts, arrivals = transitions.count(counts, flows, inputs[0])
        return Backward(earlier, moved, counts), Positions(states, changes, arrivals)

    return lax.scan(block, carry, (chunk, trace), reverse=True)
