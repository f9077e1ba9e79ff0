"""The filter: on rescaled weights for a Markov model that can lose nothing to underflow, and else on logarithms."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.backends.cpu import causal, rescaled, wide
from jaxhmm.backends.cpu.causal import Position, Process
from jaxhmm.backends.cpu.domains import Logs
from jaxhmm.backends.cpu.fused import FUSED, FusedLoops, stepwise
from jaxhmm.backends.cpu.problem import Positions, Problem, Tables
from jaxhmm.backends.cpu.tiles import Filtered, Output, Tiles
from jaxhmm.backends.cpu.transitions import Transitions
from jaxhmm.backends.deferred import computed
from jaxhmm.backends.loops import same
from jaxhmm.backends.scan import Vouched, vouched
from jaxhmm.engine import logspace
from jaxhmm.engine.lattice import Lattice
from jaxhmm.engine.results import Filter


def filter(hopeful: bool, tiles: Tiles, lattice: Lattice) -> Vouched[Filter[Array]]:
    weights, _, lengths = lattice
    if weights.ending is not None or weights.transitions is None:
        return vouched(_logs(FUSED, lattice), lattice)
    assert weights.window is not None
    start = weights.window[:, 0]
    problem = Problem(Tables(start, None, weights.transitions), Problem.of(lattice).scores)
    # No later proof would do: the state must hold every weight that the next call's data could favour.
    linear, logs = (functools.partial(tiles, x, problem) for x in (_scan_weights, _scan_logs))
    linear = functools.partial(wide.filter, problem, lengths) if wide.suits(problem) else linear
    (_, exact), after, found = (
        lax.cond(rescaled.needs_no_proof(weights.transitions), linear, logs) if hopeful else logs()
    )
    window = after.initial if lengths is None else jnp.where(lengths[:, None] > 0, after.initial, start)
    return Filter(found.log_probs, found.states, found.predicted, window[:, None]), exact


def _scan_weights(loops: FusedLoops, weights: Tables, scores: Positions) -> Output:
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
        ahead, (totals, states, predicted) = stepwise(step)(ahead, positions)
        return ahead, Filtered(shift + jnp.log(totals), states, predicted)

    ahead, found = loops.sweep(chunk, jnp.zeros_like(start), scores)
    return (ahead[0], jnp.ones_like(ahead[0], bool)), Tables(jnp.log(ahead), None), found


def _scan_logs(loops: FusedLoops, weights: Tables, scores: Positions) -> Output:
    """The same on logarithms."""
    moves = Transitions(Logs(loops), weights)

    def shares(terms: Array) -> tuple[Array, Array]:
        total = loops.sum(same, terms)
        return terms * logspace.divide(1, total), total

    def step(ahead: Array, position: Positions) -> Any:
        ahead = jnp.where(position.first, weights.initial, ahead)
        peak = logspace.finite(loops.max(jnp.add, ahead, position.emissions))
        joint = ahead + (position.emissions - peak)
        states, total = shares(jnp.exp(joint))
        evidence = jnp.log(total)
        following = moves.starts(joint - logspace.finite(evidence), Positions(None, first=False))
        return following, Filtered(peak + evidence, states, shares(loops.relative(ahead))[0])

    ahead, found = loops.sweep(stepwise(step), jnp.full_like(weights.initial, -jnp.inf), scores, one=Logs.one)
    return (ahead[0], jnp.ones_like(ahead[0], bool)), Tables(ahead, None), found


def _logs(loops: FusedLoops, lattice: Lattice) -> Filter[Array]:
    process, window, positions = causal.prepare(computed(lattice))
    window, (log_probs, filtered, predicted) = causal.scan(loops, _log_step, process, window, positions)
    both = (jnp.where(positions.active[:, None], x, 0) for x in (jnp.exp(filtered), logspace.shares(predicted, 1)))
    states, before = (jnp.moveaxis(x, -1, 0) for x in both)
    return Filter(log_probs.T, states, before, jnp.moveaxis(window, -1, 0))


def _log_step(loops: FusedLoops, process: Process) -> Callable[..., Any]:
    moves = process.moves(loops)

    def step(window: Array, position: Position) -> Any:
        seen = process.observe(loops, window, position)
        return process.advance(moves, window, seen, position), (seen.log_prob, seen.filtered, seen.predicted)

    return step
