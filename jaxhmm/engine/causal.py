"""The forward pass one position at a time, for results that must not depend on later positions.

Sequences lie along the last axis. The carry is a window (R, K, B) of the log-weights of the segments that will be
open at the next position, without their durations: row r has lasted r + 1 steps, and the last row that or more.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.engine import logspace
from jaxhmm.engine.domains import Logs
from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.engine.fusion import CHUNK_BYTES, fuse_transformable
from jaxhmm.engine.lattice import Scores, Weights
from jaxhmm.engine.loops import PLAIN, Loops, fastest, same
from jaxhmm.engine.transitions import Transitions


class Position(NamedTuple):
    emissions: Any  # (K, B)
    active: Array  # (B,) False in padding
    departures: Any  # (K, K, 1) the transitions after this position, if they vary


class Seen(NamedTuple):
    """What a position's observation did. All but the first are normalised logarithms."""

    log_prob: Array
    predicted: Array
    filtered: Array
    window: Array


class Process(NamedTuple):
    """Log-weights with the empty visits summed out. A Markov model's segments last one step."""

    start: Array  # (R, K, 1) the first window
    transitions: Any  # (K, K, 1), or None if they vary
    ending: Array  # (R, K, 1)
    lasting: Array  # (R, K, 1)
    staying: Any  # (K, 1) in the last row, or None

    def observe(self, loops: Loops, window: Array, position: Position) -> Seen:
        predicted = _log_sum(loops, window + self.lasting)
        peak = logspace.offset(loops.max(jnp.add, predicted, position.emissions))
        gain = position.emissions - peak
        evidence = loops.log_sum(jnp.add, predicted, gain)
        gain -= logspace.finite(evidence)
        return Seen(jnp.where(position.active, peak + evidence, 0), predicted, predicted + gain, window + gain)

    def advance(self, moves: Transitions, before: Array, seen: Seen, position: Position) -> Array:
        ends = _log_sum(moves.loops, seen.window + self.ending)
        starts = moves.starts(ends, Scores(None, arrivals=position.departures, first=False))
        aged = jnp.concatenate([starts[None], seen.window[:-1]])
        if self.staying is not None:
            aged = jnp.concatenate([aged[:-1], logspace.add(aged[-1], seen.window[-1] + self.staying)[None]])
        return jnp.where(position.active, aged, before)

    def moves(self, loops: Loops) -> Transitions:
        return Transitions(Logs(loops), Weights(self.start[0], None, self.transitions))


def prepare(dynamics: Dynamics, scores: Scores, lengths: Array | None) -> tuple[Process, Position]:
    """The process, and the positions of a batch, time first."""
    batch, length, _ = scores.emissions.shape
    transitions, departures = dynamics.without_empty_visits()[1][..., None], None
    if dynamics.log_transitions.ndim == 3:
        departures = jnp.pad(transitions, [(0, length - len(transitions))] + [(0, 0)] * 3)
    window = dynamics.first_window()
    ending, lasting = (
        (jnp.zeros_like(window),) * 2 if dynamics.log_durations is None else dynamics.duration_weights(len(window))
    )
    staying = None if dynamics.log_tail is None else dynamics.log_tail[:, 1:]
    constant = transitions if departures is None else None
    active = jnp.arange(length)[:, None] < (jnp.full(batch, length) if lengths is None else lengths)[None]
    process = Process(window[..., None], constant, ending[..., None], lasting[..., None], staying)
    return process, Position(jnp.moveaxis(scores.emissions, 0, -1), active, departures)


def scan(make_step: Callable[..., Any], constants: Any, carry: Any, inputs: Any, reverse: bool = False) -> Any:
    """Scan `make_step(loops, constants)` in chunks, each compiled as the device likes. Zeros pad the `inputs`."""
    leaves = jax.tree.leaves(inputs)
    length = len(leaves[0])
    chunks = -(-length // max(CHUNK_BYTES // max(x.nbytes // length for x in leaves), 32))
    size = -(-length // chunks)

    def chunk(loops: Loops, constants: Any, carry: Any, inputs: Any) -> Any:
        return loops.scan(make_step(loops, constants), carry, inputs, reverse)

    def cut(x: Array) -> Array:
        return jnp.pad(x, [(0, chunks * size - length)] + [(0, 0)] * (x.ndim - 1)).reshape(chunks, size, *x.shape[1:])

    run = fuse_transformable(functools.partial(chunk, fastest()), functools.partial(chunk, PLAIN))
    carry, outputs = lax.scan(functools.partial(run, constants), carry, jax.tree.map(cut, inputs), reverse=reverse)
    return carry, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:length], outputs)


def _log_sum(loops: Loops, rows: Array) -> Array:
    return rows[0] if len(rows) == 1 else loops.log_sum(same, rows)
