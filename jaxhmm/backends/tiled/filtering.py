"""The filter: on rescaled weights for a Markov model that can lose nothing to underflow, and else on logarithms."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.backends.tiled import causal, rescaled
from jaxhmm.backends.tiled.causal import Position, Process
from jaxhmm.backends.tiled.deferred import computed
from jaxhmm.backends.tiled.loops import Loops, same
from jaxhmm.backends.tiled.problem import Positions, Problem, Tables
from jaxhmm.backends.tiled.tiles import Output, over_tiles
from jaxhmm.engine import logspace
from jaxhmm.engine.lattice import Lattice
from jaxhmm.engine.results import Filter


class Filtered(NamedTuple):
    log_probs: Array
    states: Array
    predicted: Array


def filter(loops: Loops, lattice: Lattice) -> Filter[Array]:
    weights, (linear, logs) = lattice.weights, (functools.partial(x, loops, lattice) for x in (_linear, _logs))
    if weights.ending is not None or weights.transitions is None:
        return logs()
    # No later proof would do: the state must hold every weight that the next call's data could favour.
    return lax.cond(rescaled.needs_no_proof(weights.transitions), linear, logs)


def _linear(loops: Loops, lattice: Lattice) -> Filter[Array]:
    weights, scores, lengths = lattice
    assert weights.window is not None
    start = weights.window[:, 0]
    problem = Problem(Tables(start, None, weights.transitions), Positions(scores.emissions))
    _, after, found = over_tiles(_scan_weights, loops, problem, lengths)
    window = after.initial if lengths is None else jnp.where(lengths[:, None] > 0, after.initial, start)
    return Filter(found.log_probs, found.states, found.predicted, window[:, None])


def _scan_weights(loops: Loops, weights: Tables, scores: Positions) -> Output:
    """The `initial` that comes back holds the log-weights of the position after the last."""
    matrix, start = jnp.exp(weights.transitions), logspace.shares(weights.initial, 0)

    def step(ahead: Array, position: Positions) -> Any:
        joint = jnp.where(position.first, 1, ahead) * position.emissions
        total = loops.sum(same, joint)
        states = joint * logspace.divide(1, total)
        predicted = jnp.where(position.first, start, ahead * logspace.divide(1, loops.sum(same, ahead)))
        return loops.through(states, matrix), (total, states, predicted)

    def chunk(ahead: Array, positions: Positions) -> Any:
        logs = positions.emissions + jnp.where(positions.first[..., None, :], weights.initial, 0)
        shift = logspace.finite(loops.max(same, jnp.moveaxis(logs, 2, 0)))
        positions = positions._replace(emissions=jnp.exp(logs - shift[:, :, None]))
        ahead, (totals, states, predicted) = loops.scan(lambda *block: loops.scan(step, *block), ahead, positions)
        return ahead, Filtered(shift + jnp.log(totals), states, predicted)

    ahead, found = loops.sweep(chunk, jnp.zeros_like(start), scores)
    return None, Tables(jnp.log(ahead), None), found


def _logs(loops: Loops, lattice: Lattice) -> Filter[Array]:
    process, window, positions = causal.prepare(computed(lattice))
    window, (log_probs, filtered, predicted) = causal.scan(loops, _log_step, process, window, positions)
    both = (jnp.where(positions.active[:, None], x, 0) for x in (jnp.exp(filtered), logspace.shares(predicted, 1)))
    states, before = (jnp.moveaxis(x, -1, 0) for x in both)
    return Filter(log_probs.T, states, before, jnp.moveaxis(window, -1, 0))


def _log_step(loops: Loops, process: Process) -> Callable[..., Any]:
    moves = process.moves(loops)

    def step(window: Array, position: Position) -> Any:
        seen = process.observe(loops, window, position)
        return process.advance(moves, window, seen, position), (seen.log_prob, seen.filtered, seen.predicted)

    return step
