"""The most probable segmentation: a scan of maxima, then a walk back along it.

A maximum needs no exponential, so blocks would save little. The window is a ring, with the tail apart.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.backends.cpu.fused import FusedLoops, absorb, pick, stepwise
from jaxhmm.backends.cpu.problem import Positions, Tables
from jaxhmm.backends.cpu.tiles import Decoded, Output
from jaxhmm.backends.loops import larger
from jaxhmm.engine.compensated import Sum


class Ring(NamedTuple):
    """The best open segment of each state and duration."""

    rows: Array
    slot: Any  # the row of the newest; older ones follow it. None at rest, when that is the first
    tail: Array
    tail_duration: Array

    def turning(self) -> Ring:
        return self._replace(slot=jnp.int32(0))

    def at_rest(self) -> Ring:
        twice = jnp.concatenate([self.rows] * 2)
        rows = lax.dynamic_slice_in_dim(twice, self.slot, len(self.rows), allow_negative_indices=False)
        return self._replace(rows=rows, slot=None)

    def begin(self, starts: Array, lingering: Array | None) -> Ring:
        slot = jnp.where(self.slot == 0, len(self.rows), self.slot) - 1
        tail, duration = jnp.full_like(self.tail, -jnp.inf) if lingering is None else self.tail, self.tail_duration
        if lingering is not None:
            oldest = lax.dynamic_index_in_dim(self.rows, slot, keepdims=False, allow_negative_indices=False)
            stays = tail + lingering[1] > oldest
            tail, duration = (
                jnp.where(stays, tail + lingering[1], oldest),
                jnp.where(stays, duration, len(self.rows)) + 1,
            )
        rows = lax.dynamic_update_index_in_dim(self.rows, starts, slot, 0, allow_negative_indices=False)
        return Ring(rows, slot, tail, duration)

    def best(self, loops: FusedLoops, table: Unrolled) -> tuple[Array, Array]:
        """The weight and duration of each state's best segment, if it ends now."""
        size = len(self.rows)
        weights, durations = (
            lax.dynamic_slice_in_dim(x, size - self.slot, size, allow_negative_indices=False) for x in table[:2]
        )
        best, duration = _best(loops, self.rows, weights, durations)
        tail = self.tail + table.tail
        return larger(tail, best), jnp.where(tail > best, self.tail_duration, duration)


class Unrolled(NamedTuple):
    """Duration weights twice over, so that a slice of them lines up with the ring."""

    weights: Array
    durations: Array
    tail: Array

    @classmethod
    def of(cls, table: Array, size: int) -> Unrolled:
        durations = jnp.tile(jnp.arange(1, size + 1, dtype=table.dtype), 2)[:, None, None]
        return cls(jnp.concatenate([table[:size]] * 2), durations, table[size])


def _best(loops: FusedLoops, values: Array, weights: Array, labels: Array) -> tuple[Array, Array]:
    """The largest of `values + weights` over rows, and the label of a row that attains it."""
    best = loops.max(jnp.add, values, weights)
    label = loops.max(lambda value, weight, label: jnp.where(value + weight == best, label, 0), values, weights, labels)
    return best, label.astype(jnp.int32)


def decode(loops: FusedLoops, weights: Tables, scores: Positions) -> Output:
    """The best path's log-weight, and the path."""
    never = jnp.full_like(weights.initial, -jnp.inf)
    one = jnp.ones_like(never, jnp.int32)
    size = 0 if weights.durations is None else len(weights.closing) - 1
    table = Unrolled.of(weights.durations, size) if size else None
    # Reversed, so that the first state wins a tie.
    labels = jnp.arange(len(never) - 1, -1, -1, dtype=never.dtype)[:, None]

    def transitions(position: Positions) -> Array:
        return weights.transitions if position.arrivals is None else position.arrivals

    def best_state(values: Array, weights: Array, durations: Array) -> tuple[Array, Array, Array]:
        best, label = _best(loops, values, weights, labels)
        state = len(never) - 1 - label
        return best, state, pick(durations, state) if size else one[0]

    def forward(carry: Any, position: Positions) -> Any:
        previous, durations, ring, scale = carry
        trace = previous, durations if ring else None
        starts = jnp.where(position.first, weights.initial, loops.max(jnp.add, previous, transitions(position)))
        # Maxima pass over a NaN.
        scale = scale._replace(error=scale.error + loops.sum(lambda x: jnp.where(x == x, 0, x), position.emissions))
        if table is None:
            scale, emissions = absorb(loops, scale, starts, position.emissions)
            return (starts + emissions, durations, None, scale), trace
        ring = ring.begin(starts, weights.lingering)
        ends, durations = ring.best(loops, table)
        scale, emissions = absorb(loops, scale, larger(larger(ends, starts), ring.tail), position.emissions)
        ends += emissions if position.segment_ends is None else emissions + position.segment_ends
        return (ends, durations, ring._replace(rows=ring.rows + emissions, tail=ring.tail + emissions), scale), trace

    def backward(carry: Any, inputs: Any) -> Any:
        (state, left, is_end), (position, (previous, durations)) = carry, inputs
        column = pick(transitions(position).swapaxes(0, 1), state)
        best, before, duration = best_state(previous, column, durations)
        duration = jnp.where(best > -jnp.inf, duration, 1)  # so that all walks through the padding agree
        begins = left == 1
        ends = begins if size else before != state
        return (jnp.where(begins, before, state), jnp.where(begins, duration, left - 1), ends), Decoded(
            state + 1, is_end
        )

    def chunk(carry: Any, positions: Positions) -> Any:
        """Between chunks the ring starts at its first row, so that those of different spans can be compared."""
        previous, durations, ring, scale = carry
        carry, trace = stepwise(forward)((previous, durations, ring and ring.turning(), scale), positions)
        return (*carry[:2], carry[2] and carry[2].at_rest(), carry[3]), trace

    ring = Ring(jnp.broadcast_to(never, (size, *never.shape)), None, never, one) if size else None
    (last, durations, ring, scale), trace = loops.sweep(
        chunk, (never, one, ring, Sum.zeros_like(never[0])), scores, one=0
    )
    closing = weights.closing
    if ring:
        last, durations = ring.turning().best(loops, Unrolled.of(closing, size))
        closing = jnp.zeros_like(last) if scores.segment_ends is None else scores.segment_ends[-1, -1, -1]
    best, state, left = best_state(last, closing, durations)
    start = state, left, jnp.ones_like(state, bool)
    inputs = scores._replace(emissions=None, segment_ends=None), trace
    _, path = loops.sweep(stepwise(backward, reverse=True), start, inputs, reverse=True)
    return (scale.plus(loops.at_end(best)), jnp.ones_like(best, bool)), None, path
