"""The forward pass one position at a time, for results that must not depend on later positions.

Sequences lie along the last axis. The carry is a window (R, K, B) of the log-weights of the segments that will be
open at the next position, without their durations: row r has lasted r + 1 steps, and the last row that or more.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.backends.cpu.domains import Logs
from jaxhmm.backends.cpu.fused import FusedLoops
from jaxhmm.backends.cpu.problem import Positions, Tables
from jaxhmm.backends.cpu.transitions import Transitions
from jaxhmm.backends.fusion import fuse
from jaxhmm.backends.loops import same
from jaxhmm.backends.tuning import CHUNK_BYTES
from jaxhmm.engine import logspace
from jaxhmm.engine.lattice import Lattice


class Position(NamedTuple):
    emissions: Any  # (K, B)
    active: Array  # (B,) False in padding
    departures: Any  # (K, K, B) the transitions after this position, if they vary


class Seen(NamedTuple):
    """What a position's observation did. All but the first are normalised logarithms."""

    log_prob: Array
    predicted: Array
    filtered: Array
    window: Array


class Process(NamedTuple):
    """Log-weights with the empty visits summed out. A Markov model's segments last one step."""

    transitions: Any  # (K, K, 1), or None if they vary
    ending: Array  # (R, K, 1)
    lasting: Array  # (R, K, 1)
    staying: Any  # (K, 1) in the last row, or None

    def observe(self, loops: FusedLoops, window: Array, position: Position) -> Seen:
        predicted = _log_sum(loops, window + self.lasting)
        peak = logspace.offset(loops.max(jnp.add, predicted, position.emissions))
        gain = position.emissions - peak
        evidence = loops.log_sum(jnp.add, predicted, gain)
        gain -= logspace.finite(evidence)
        return Seen(jnp.where(position.active, peak + evidence, 0), predicted, predicted + gain, window + gain)

    def advance(self, moves: Transitions, before: Array, seen: Seen, position: Position) -> Array:
        ends = _log_sum(moves.loops, seen.window + self.ending)
        starts = moves.starts(ends, Positions(None, arrivals=position.departures, first=False))
        aged = jnp.concatenate([starts[None], seen.window[:-1]])
        if self.staying is not None:
            aged = jnp.concatenate([aged[:-1], logspace.add(aged[-1], seen.window[-1] + self.staying)[None]])
        return jnp.where(position.active, aged, before)

    def moves(self, loops: FusedLoops) -> Transitions:
        return Transitions(Logs(loops), Tables(self.ending[0], None, self.transitions))


def prepare(lattice: Lattice) -> tuple[Process, Array, Position]:
    """The process, the first window, and the positions, time first."""
    (batch, length, _), window = lattice.scores.emissions.shape, lattice.weights.window
    if window is None:
        older = jnp.full((len(lattice.weights.initial), *lattice.weights.closing[0, 1:].shape), -jnp.inf)
        window = jnp.concatenate([lattice.weights.initial[:, None], older.astype(lattice.weights.initial.dtype)], 1)
    weights, scores, window = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), (*lattice[:2], window))
    ending, lasting = (jnp.zeros_like(weights.closing) if x is None else x for x in (weights.ending, weights.lasting))
    active = (
        jnp.arange(length)[:, None] < (jnp.full(batch, length) if lattice.lengths is None else lattice.lengths)[None]
    )
    process = Process(weights.transitions, ending, lasting, weights.staying)
    window = jnp.broadcast_to(window, (*window.shape[:2], batch))
    return process, window, Position(scores.emissions, active, scores.transitions)


def scan(
    loops: FusedLoops, make_step: Callable[..., Any], constants: Any, carry: Any, inputs: Any, reverse: bool = False
) -> Any:
    """Scan `make_step(loops, constants)` in chunks, each of which is one kernel. Zeros pad the `inputs`."""
    leaves = jax.tree.leaves(inputs)
    length = len(leaves[0])
    chunks = -(-length // max(CHUNK_BYTES // max(x.nbytes // length for x in leaves), 32))
    size = -(-length // chunks)

    def chunk(carry: Any, inputs: Any) -> Any:
        return lax.scan(make_step(loops, constants), carry, inputs, reverse=reverse)

    def cut(x: Array) -> Array:
        return jnp.pad(x, [(0, chunks * size - length)] + [(0, 0)] * (x.ndim - 1)).reshape(chunks, size, *x.shape[1:])

    carry, outputs = lax.scan(fuse(chunk), carry, jax.tree.map(cut, inputs), reverse=reverse)
    return carry, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:length], outputs)


def _log_sum(loops: FusedLoops, rows: Array) -> Array:
    return rows[0] if len(rows) == 1 else loops.log_sum(same, rows)
