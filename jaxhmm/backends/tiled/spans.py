"""A Markov model in parallel over time, for batches too small to fill the device.

Each sequence is cut into C spans. Every span is run from each state that could come before it, which gives its
transfer matrix. A short scan over those gives what is known at each border, and from there the spans are sequences
of their own. That is K + 1 times the work, in about 2 T / C + 2 C sequential steps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.backends.tiled.loops import Loops
from jaxhmm.backends.tiled.problem import Positions, Problem, Tables
from jaxhmm.backends.tiled.tiles import Decoded, Output, Recursion, over_tiles
from jaxhmm.engine import logspace
from jaxhmm.engine.compensated import Sum

Forward = Callable[[Loops, Tables, Positions], Any]  # gives the scale, then the log-weights of the last state


class Spans(NamedTuple):
    """The spans of B sequences."""

    loops: Loops
    whole: Problem
    scores: Positions  # (B * C, L, K)
    lengths: Array  # (B, C)
    last: Array  # (B, C) which span holds the end of its sequence

    @classmethod
    def of(cls, loops: Loops, problem: Problem, lengths: Array | None, count: int) -> "Spans":
        batch, length, _ = problem.scores.emissions.shape
        size = -(-length // count)

        def cut(x: Array) -> Array:
            x = jnp.pad(x, [(0, 0), (0, count * size - length)] + [(0, 0)] * (x.ndim - 2))
            return x.reshape(batch * count, size, *x.shape[2:])

        left = (jnp.full(batch, length) if lengths is None else lengths)[:, None] - size * jnp.arange(count)[None]
        own = jnp.clip(left, 0, size).astype(jnp.int32)
        return cls(loops, problem, jax.tree.map(cut, problem.scores), own, (left > 0) & (left <= size))

    def run(self, recursion: Recursion, entering: Array, leaving: Array | float) -> Output:
        """`recursion` on each span, with these (B, C, K) weights of its first and last states, but for the outermost.

        If `entering` is (B, C, K, K), they are the span's `entries`.
        """
        weights, (batch, count) = self.whole.weights, self.lengths.shape
        first = (jnp.arange(count) == 0).reshape(1, count, *(1,) * (entering.ndim - 2))
        entering = jnp.where(first, jnp.expand_dims(weights.initial, tuple(range(1, entering.ndim - 1))), entering)
        closing = jnp.where(self.last[..., None], weights.closing[:, None], leaving)
        entering, closing = (
            jnp.broadcast_to(x, (batch, *x.shape[1:])).reshape(-1, *x.shape[2:]) for x in (entering, closing)
        )
        moves = weights.transitions if len(weights.transitions) == 1 else jnp.repeat(weights.transitions, count, 0)
        own = Tables(entering, closing, moves) if entering.ndim == 2 else Tables(None, closing, moves, entries=entering)
        output = over_tiles(recursion, self.loops, Problem(own, self.scores), self.lengths.ravel())
        return jax.tree.map(lambda x: x.reshape(batch, count, *x.shape[1:]), output)

    def transfers(self, forward: Forward) -> tuple[Array, Array]:
        """The (C, B, K, K) transfer matrices, and the (B,) sum of what was subtracted from them."""

        def from_each_state(loops: Loops, weights: Tables, scores: Positions) -> Output:
            def row(initial: Array) -> tuple[Sum, Array]:
                return forward(loops, weights._replace(initial=initial, entries=None), scores)[:2]

            scale, last = lax.map(row, weights.entries) if loops.fused else jax.vmap(row)(weights.entries)
            shift = logspace.finite(jnp.where(last.max(1) == -jnp.inf, -jnp.inf, scale.total).max(0))
            return shift, Tables(None, None, last + (scale.total - shift[None] + scale.error)[:, None]), None

        shift, found, _ = self.run(from_each_state, self.whole.weights.transitions[:, None], 0.0)
        matrices = found.transitions.swapaxes(0, 1)
        identity = logspace.log(jnp.eye(matrices.shape[-1], dtype=matrices.dtype))[None, None]
        empty = self.lengths == 0
        return jnp.where(empty.T[..., None, None], identity, matrices), jnp.where(empty, 0, shift).sum(1)

    def join(self, x: Array) -> Array:
        """(B, C, L, ...) as (B, T, ...)."""
        return x.reshape(len(x), -1, *x.shape[3:])[:, : self.whole.scores.emissions.shape[1]]


def total(forward: Forward, spans: Spans) -> Array:
    matrices, shift = spans.transfers(forward)
    return shift + _messages(logspace.total, matrices)[0]


def expect(forward: Forward, recursion: Recursion, spans: Spans) -> Output:
    matrices, shift = spans.transfers(forward)
    log_prob, before = _messages(logspace.total, matrices)
    after = _messages(logspace.total, matrices[::-1].swapaxes(2, 3))[1][:, ::-1]
    moves = before[..., None] + spans.whole.weights.transitions[:, None]
    (_, exact), counts, found = spans.run(recursion, logspace.total(moves, 2), after)

    inner = (jnp.arange(len(matrices)) > 0)[None, :, None, None]
    crossings = jnp.where(inner, logspace.shares(moves, 2) * counts.initial[:, :, None], 0)
    crossings = jnp.where(spans.lengths[..., None, None] > 0, crossings, 0)
    if found.segment_ends is not None:
        changes = jnp.where(jnp.eye(moves.shape[-1], dtype=bool)[None, None], 0, crossings).sum(3)
        border = jnp.where(spans.last[..., None], found.segment_ends[:, :, -1], jnp.roll(changes, -1, 1))
        found = found._replace(segment_ends=found.segment_ends.at[:, :, -1].set(border))
    transitions = None if counts.transitions is None else (counts.transitions + crossings).sum(1)
    weights = Tables(counts.initial[:, 0], jnp.where(spans.last[..., None], counts.closing, 0).sum(1), transitions)
    return (shift + log_prob, (exact | (spans.lengths == 0)).all(1)), weights, jax.tree.map(spans.join, found)


def decode(forward: Forward, recursion: Recursion, spans: Spans) -> Output:
    matrices, shift = spans.transfers(forward)
    best, before = _messages(jnp.max, matrices)

    def back(state: Array, inputs: tuple[Array, Array]) -> Any:
        previous = (inputs[0] + jnp.take_along_axis(inputs[1], state[:, None, None], 2)[..., 0]).argmax(1)
        return previous, (previous, state)

    last = (before[:, -1, :, None] + matrices[-1]).max(1).argmax(1)
    _, (previous, states) = lax.scan(back, last, (before.swapaxes(0, 1), matrices), reverse=True)
    transitions = jnp.broadcast_to(spans.whole.weights.transitions, matrices.shape[1:])
    entering = jnp.take_along_axis(transitions, previous.T[..., None], 1)
    leaving = logspace.log(jax.nn.one_hot(states.T, before.shape[-1], dtype=best.dtype))
    _, _, found = spans.run(recursion, entering, leaving)
    return shift + best, None, Decoded(spans.join(found.labels))


def _messages(add: Callable[..., Array], matrices: Array) -> tuple[Array, Array]:
    """The total weight, and the (B, C, K) message that enters each span. Any state will do before the first."""

    def step(message: Array, matrix: Array) -> Any:
        after = add(message[..., None] + matrix, 1)
        shift = logspace.finite(after.max(1))
        return after - shift[:, None], (shift, message)

    start = jnp.zeros_like(matrices[0, :, 0])
    last, (shifts, messages) = lax.scan(step, start, matrices)
    return shifts.sum(0) + add(last, 1) - add(start, 1), messages.swapaxes(0, 1)
