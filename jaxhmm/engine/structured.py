"""Structured prediction: a score for each whole segment, the posterior's entropy, and the k best paths.

A semi-Markov conditional random field (Sarawagi and Cohen 2004) adds s_t(d, k) to a segment of state k that ends at t
and has lasted d + 1 steps. That is the forward pass with another table of durations at each position. Here `segments`
holds those scores, (T, D, K), or is None.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.engine import forward, logspace
from jaxhmm.engine.compensated import Sum
from jaxhmm.engine.forward import Kernel, Position
from jaxhmm.engine.lattice import Expected, Scores, Weights
from jaxhmm.engine.results import Viterbi

Carry = tuple[Array, Sum]  # a window, and the sum of what has been taken off it
Cell = tuple[Array, ...]  # the row, state and rank of each of the k paths
Step = tuple[Position, Array | None]  # with the scores of the segments that end there


def log_prob(weights: Weights, scores: Scores, segments: Array | None, length: Array) -> Array:
    """The log of the summed weight of all segmentations of the first `length` positions."""

    def step(carry: Carry, now: Step) -> tuple[Carry, None]:
        return forward.step(_with(weights, now[1]), carry, now[0])[0], None

    (window, scale), _ = lax.scan(step, forward.start(weights), (forward.positions(scores, length), segments))
    return scale.plus(logspace.total(window + _closing(weights, scores, segments, length), (0, 1)))


def posterior(weights: Weights, scores: Scores, segments: Array | None, length: Array) -> Expected:
    """Posteriors are the derivatives of `log_prob` by the scores."""
    ends = jnp.zeros_like(scores.emissions) if scores.segment_ends is None else scores.segment_ends
    total, found = jax.value_and_grad(
        lambda x: log_prob(weights, scores._replace(emissions=x[0], segment_ends=x[1]), segments, length)
    )((scores.emissions, ends))
    inside = (jnp.arange(len(ends), dtype=length.dtype) < length)[:, None]
    return Expected(total, jnp.where(inside, found[0], 0), jnp.where(inside, found[1], 0))


def entropy(weights: Weights, scores: Scores, segments: Array | None, length: Array) -> Array:
    """The entropy of the posterior over segmentations, in nats (Hernando et al. 2005).

    Beside each cell of the window goes h, the entropy of the paths that lead to it. Where the forward pass adds terms
    with shares p, the chain rule gives h = sum_i p_i (h_i - log p_i). That has none of the cancellation of
    log Z - E[score].
    """

    def step(carry: tuple[Carry, Carry], now: Step) -> tuple[tuple[Carry, Carry], None]:
        window, kernel = forward.step(_with(weights, now[1]), carry[0], now[0])
        before, scale = carry[1]
        after = jnp.where(now[0].continues, _advance_entropy(kernel, before), before)
        shift = lax.stop_gradient(after.ravel()[forward.open_segments(weights, window[0]).argmax()])
        return (window, (after - shift, scale.add(shift))), None

    window, nothing = start = forward.start(weights)
    steps = forward.positions(scores, length), segments
    ((window, _), (entropies, scale)), _ = lax.scan(step, (start, (jnp.zeros_like(window), nothing)), steps)
    total, shares = logspace.total_and_shares((window + _closing(weights, scores, segments, length)).ravel())
    return jnp.where(total == -jnp.inf, 0, jnp.maximum(scale.plus(_mix(shares, entropies.ravel())), 0))


class Choices(NamedTuple):
    """For each state and rank, (K, k), the term that has that rank in a sum: its row times k, plus its own rank."""

    age: Array
    tail: Array | None
    state: Array


def best_paths(weights: Weights, scores: Scores, segments: Array | None, length: Array, count: int) -> Viterbi:
    """The `count` best segmentations, on a last axis: (T, k). Each cell of the window keeps its k best paths."""
    rows = len(weights.closing)

    def best(terms: Array) -> tuple[Array, Array]:
        """The sum of the k-best semiring, over the rows of (rows, K, k) terms."""
        values, indices = lax.top_k(terms.swapaxes(0, 1).reshape(terms.shape[1], -1), count)
        return values, indices.astype(jnp.int32)

    def step(carry: Carry, now: Step) -> tuple[Carry, Choices]:
        (window, scale), ((own, continues), segments) = carry, now
        emissions, shift = forward.observe(weights, window[..., 0], own.emissions)
        window, ending = window + emissions[None, :, None], _with(weights, segments).ending
        ends, age = best(window if ending is None else window + ending[..., None])
        ends = ends if own.segment_ends is None else ends + own.segment_ends[:, None]
        transitions = weights.transitions if own.transitions is None else own.transitions
        assert transitions is not None
        starts, state = best(ends[:, None] + transitions[..., None])
        aged, tail = jnp.concatenate([starts[None], window[:-1]]), None
        if weights.staying is not None:
            oldest, tail = best(jnp.stack([window[-1] + weights.staying[:, None], aged[-1]]))
            aged = aged.at[-1].set(oldest)
        return (jnp.where(continues, aged, window), scale.add(shift)), Choices(age, tail, state)

    def walk_back(later: Cell, now: tuple[Array, Choices]) -> tuple[Cell, tuple[Array, Array]]:
        """From each path's cell at t + 1 to that at t."""
        (row, state, rank), (continues, (age, tail, previous)) = later, now
        if tail is not None:
            arrived, before = jnp.divmod(tail[state, rank], count)
            row, rank = jnp.where(row == rows - 1, row + 1 - arrived, row), jnp.where(row == rows - 1, before, rank)
        source, place = jnp.divmod(previous[state, rank], count)
        lasted, place = jnp.divmod(age[source, place], count)
        cell = [jnp.where(row == 0, *pair) for pair in ((lasted, row - 1), (source, state), (place, rank))]
        cell = [jnp.where(continues, *pair) for pair in zip(cell, later, strict=True)]
        ends = cell[1] != state if weights.ending is None else row == 0
        return tuple(cell), (cell[1], ends | ~continues)

    (window, scale), positions = forward.start(weights), forward.positions(scores, length)
    window = jnp.pad(window[..., None], ((0, 0), (0, 0), (0, count - 1)), constant_values=-jnp.inf)
    (window, scale), choices = lax.scan(step, (window, scale), (positions, segments))
    totals, last = best((window + _closing(weights, scores, segments, length)[..., None]).reshape(-1, 1, count))
    cell: Cell = jnp.unravel_index(last[0], window.shape)
    walked = lax.scan(walk_back, cell, (positions.continues, choices), reverse=True)
    path, ends = walked[1]
    exists = (jnp.arange(len(path), dtype=length.dtype) < length)[:, None] & (totals > -jnp.inf)
    return Viterbi(jnp.where(exists, path, -1), exists & ends, jax.vmap(scale.plus)(totals[0]))


def _with(weights: Weights, segments: Array | None) -> Weights:
    """The weights at a position where the segments that end have these scores."""
    return weights if segments is None or weights.ending is None else weights._replace(ending=weights.ending + segments)


def _closing(weights: Weights, scores: Scores, segments: Array | None, length: Array) -> Array:
    """(D, K) the weights of being the last segment."""
    own = jnp.zeros_like(weights.closing) if segments is None else segments[length - 1]
    return forward.last_segments(weights, scores, length, own)


def _advance_entropy(kernel: Kernel, entropies: Array) -> Array:
    """The sums of `forward.advance`, for h."""
    ends = entropies[0] if kernel.age is None else _mix(kernel.age, entropies)
    aged = jnp.concatenate([_mix(kernel.state, ends[:, None])[None], entropies[:-1]])
    return aged if kernel.tail is None else aged.at[-1].set(_mix(kernel.tail, jnp.stack([entropies[-1], aged[-1]])))


def _mix(shares: Array, entropies: Array) -> Array:
    return (shares * (entropies - logspace.finite(logspace.log(shares)))).sum(0)
