"""The forward and backward scans of a semi-Markov model, over one chunk of positions."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.backends.cpu.domains import Domain
from jaxhmm.backends.cpu.problem import Positions, Tables
from jaxhmm.backends.cpu.transitions import Transitions
from jaxhmm.backends.cpu.window import Recent, Window
from jaxhmm.backends.loops import larger, same
from jaxhmm.engine import logspace
from jaxhmm.engine.compensated import Sum


class Forward(NamedTuple):
    open: Array  # the window
    ends: Array
    scale: Sum


class Step(NamedTuple):
    """What the backward scan needs of a position."""

    previous: Array  # segments that end at the position before
    starts: Array
    emissions: Array  # less the scale
    total: Array  # segments that end here, without this emission


class Trace(NamedTuple):
    """What it needs of a chunk. It replays the windows from this, so memory stays O(T K)."""

    window: Array
    steps: Step
    old_ends: Array


class Backward(NamedTuple):
    pending: Array  # posterior mass of the segments in each row of the window
    ends: Array
    counts: Tables


def start(weights: Tables, nothing: Array) -> Forward:
    return Forward(
        jnp.broadcast_to(nothing, (len(weights.closing), *nothing.shape)), nothing, Sum.zeros_like(nothing[0])
    )


def forward(domain: Domain, weights: Tables, carry: Forward, chunk: Positions) -> tuple[Forward, Trace]:
    loops, transitions, window = domain.loops, Transitions(domain, weights), Window(domain, weights)

    def step(carry: Any, inputs: tuple[Positions, Array]) -> Any:
        (previous, scale, recent, best), (position, old) = carry, inputs
        starts = transitions.starts(previous, position)
        recent, best = recent.begin(starts), larger(best, starts)
        total = domain.dot(recent.rows, window.recent_durations(recent.slot), domain.times(old, recent.elapsed))
        scale, emissions = domain.absorb(scale, best, position.emissions)
        ends = domain.times(total, emissions)
        if position.segment_ends is not None:
            ends = domain.times(ends, position.segment_ends)
        carry = ends, scale, recent.emit(domain, emissions), domain.times(best, emissions)
        return carry, Step(previous, starts, emissions, total)

    def block(carry: Forward, positions: Positions) -> Any:
        opened = window.alive(carry.open)
        old_ends, best = window.old_ends(opened), loops.max(same, opened)
        inner = carry.ends, carry.scale, window.empty(best), best
        (ends, scale, recent, _), steps = lax.scan(step, inner, (positions, old_ends))
        return Forward(window.advance(opened, recent), ends, scale), (steps, old_ends)

    after, trace = lax.scan(block, carry, chunk)
    return after, Trace(carry.open, *trace)


def finish(last: Array, counts: Tables) -> Backward:
    return Backward(last, jnp.zeros_like(last[0]), counts)


def backward(domain: Domain, weights: Tables, carry: Backward, chunk: Positions, trace: Trace, count: bool) -> Any:
    """The carry at the chunk's start, and its posteriors.

    A state's posterior is the sum of its pending rows. No difference is taken, so small values are accurate.
    """
    loops, transitions, window = domain.loops, Transitions(domain, weights), Window(domain, weights)
    width, zero = window.width, jnp.zeros_like(carry.ends)

    def replay_step(recent: Recent, step: Step) -> tuple[Recent, Recent]:
        recent = recent.begin(step.starts)
        return recent.emit(domain, step.emissions), recent

    def replay_block(before: Array, steps: Step) -> tuple[Array, Array]:
        """Only the window is kept. The recent rows of a whole chunk would not fit the cache."""
        opened = window.alive(before)
        recent, _ = lax.scan(lambda *x: (replay_step(*x)[0], None), window.empty(zero), steps)
        return window.advance(opened, recent), opened

    def step(carry: Any, inputs: Any) -> Any:
        (ends, pending, outlasting, initial, lasted), (position, here, recent, old) = carry, inputs
        share = domain.sharing(here.total, ends)
        from_recent, from_old = share(recent.rows, window.recent_durations(recent.slot)), share(old, recent.elapsed)
        pending, outlasting = pending + from_recent, outlasting + from_old
        states = loops.sum(same, pending) + outlasting
        starts = lax.dynamic_index_in_dim(pending, recent.slot, keepdims=False, allow_negative_indices=False)
        pending = lax.dynamic_update_index_in_dim(pending, zero, recent.slot, 0, allow_negative_indices=False)
        if count:
            lasted = _add_at(lasted, from_recent, width - recent.slot)

        matrix = transitions.into(position)
        flow = transitions.flow(matrix, here.previous, here.starts, starts, position)
        before = flow.to_source(loops, matrix.columns, same)
        carry = before, pending, outlasting, jnp.where(position.first, starts, initial), lasted
        return carry, (states, ends, from_old, flow if count else None)

    def block(carry: Backward, inputs: Any) -> Any:
        positions, steps, old_ends, opened = inputs
        _, recents = lax.scan(replay_step, window.empty(zero), steps)
        outlasting = window.retreat(opened, carry.pending)
        lasted: Any = jnp.zeros((2 * width, *zero.shape), zero.dtype) if count else None
        inner = carry.ends, carry.pending[:width], loops.sum(same, outlasting), carry.counts.initial, lasted
        (before, _, _, initial, lasted), (states, ends, from_old, flows) = lax.scan(
            step, inner, (positions, steps, recents, old_ends), reverse=True
        )
        flow = window.old_flow(opened, old_ends, from_old)
        pending = outlasting + window.by_row(flow)

        counts, arrivals = carry.counts._replace(initial=initial), None
        if count:
            counts, arrivals = transitions.count(counts, flows, positions)
            durations = _add_at(_add_at(counts.durations, lasted[width:], 0), window.by_duration(flow), 1)
            lingering = None if weights.lingering is None else counts.lingering + outlasting[-width - 1 :]
            counts = counts._replace(durations=durations, lingering=lingering)

        # The posteriors sum to 1 at each position. Enforcing that stops rounding from drifting.
        norm = logspace.divide(1, loops.sum(same, states.swapaxes(0, 1))[:, None])
        return Backward(pending * norm[0], before * norm[0], counts), Positions(states * norm, ends * norm, arrivals)

    _, replayed = lax.scan(replay_block, trace.window, trace.steps)
    return lax.scan(block, carry, (chunk, trace.steps, trace.old_ends, replayed), reverse=True)


def _add_at(total: Array, rows: Array, start: Array | int) -> Array:
    rows += lax.dynamic_slice_in_dim(total, start, len(rows), allow_negative_indices=False)
    return lax.dynamic_update_slice_in_dim(total, rows, start, 0, allow_negative_indices=False)
