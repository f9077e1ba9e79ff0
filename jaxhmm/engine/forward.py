"""The forward pass (Rabiner 1989, section III; with explicit durations, Yu 2010).

Let v_t(d, k) be the weight of y_0 .. y_t-1 and of being d + 1 steps into a segment of state k at t, without the
probability of that segment's duration. From v_0(0, k) = pi(k), each position advances this window:

    end_t(k)        = b_k(y_t) sum_d v_t(d, k) P_k(duration = d + 1)     a segment ends
    v_t+1(0, j)     = sum_i end_t(i) A(i, j)                             the next starts
    v_t+1(d + 1, k) = b_k(y_t) v_t(d, k)                                 or it goes on

In an HMM the window has one row, and end_t is Rabiner's alpha_t.
All weights are logarithms here, so a path that falls any distance behind can still win.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.engine import logspace
from jaxhmm.engine.compensated import Sum
from jaxhmm.engine.lattice import Scores, Weights

Scan = Callable[..., Any]  # `lax.scan`, or a loop with its signature that skips the padding
Addition = Callable[[Array], tuple[Array, Array]]  # a semiring's sum over rows, and how that sum came about


class Position(NamedTuple):
    scores: Scores
    continues: Array  # whether the sequence has another position after this one


class Kernel(NamedTuple):
    """How each sum of `advance` came about: its terms' shares of it, or for a maximum, the index of the winner."""

    age: Array | None  # (D, K) P(the segment lasted d + 1 steps | one of state k ends here)
    tail: Array | None  # (2, K) P(it was in the last row already, or has just reached it | it is there next)
    state: Array  # (K, K) P(the segment that ended was of state i | one of state j starts next)


def observe(weights: Weights, window: Array, emissions: Array) -> tuple[Array, Array]:
    """The `emissions` less a shift that keeps the window's best entry near 0 once they are added, and that shift.

    It comes off before they are added, so that an outlier does not round the window away.
    """
    shift = logspace.offset((open_segments(weights, window).max(0) + emissions).max())
    return emissions - shift, shift


def advance(
    weights: Weights, window: Array, scores: Scores, add: Addition = logspace.total_and_shares
) -> tuple[Array, Kernel]:
    """v_t+1 from v_t."""
    ends, age = (window[0], None) if weights.ending is None else add(window + weights.ending)
    ends, window = ends + scores.emissions, window + scores.emissions[None]
    if scores.segment_ends is not None:
        ends += scores.segment_ends
    transitions = weights.transitions if scores.transitions is None else scores.transitions
    assert transitions is not None
    starts, state = add(ends[:, None] + transitions)
    aged = jnp.concatenate([starts[None], window[:-1]])
    if weights.staying is None:
        return aged, Kernel(age, None, state)
    oldest, tail = add(jnp.stack([window[-1] + weights.staying, aged[-1]]))
    return jnp.concatenate([aged[:-1], oldest[None]]), Kernel(age, tail, state)


def step(
    weights: Weights, carry: tuple[Array, Sum], position: Position, add: Addition = logspace.total_and_shares
) -> tuple[tuple[Array, Sum], Kernel]:
    """One position. The carry is the window and the sum of its shifts. The last position only adds its emissions."""
    window, scale = carry
    emissions, shift = observe(weights, window, position.scores.emissions)
    following, kernel = advance(weights, window, position.scores._replace(emissions=emissions), add)
    return (jnp.where(position.continues, following, window + emissions[None]), scale.add(shift)), kernel


def log_prob(weights: Weights, scores: Scores, length: Array, scan: Scan = lax.scan) -> Array:
    """The log-likelihood of the first `length` positions."""
    forward = functools.partial(step, weights)
    (window, scale), _ = scan(lambda *x: (forward(*x)[0], None), start(weights), positions(scores, length))
    return scale.plus(logspace.total(last_segments(weights, scores, length, window), (0, 1)))


def start(weights: Weights) -> tuple[Array, Sum]:
    """The carry before the first position."""
    older = jnp.full_like(weights.closing[1:], -jnp.inf)
    return jnp.concatenate([weights.initial[None], older]), Sum.zeros_like(weights.initial[0])


def positions(scores: Scores, length: Array) -> Position:
    return Position(scores, jnp.arange(1, len(scores.emissions) + 1, dtype=length.dtype) < length)


def open_segments(weights: Weights, window: Array) -> Array:
    """The window, with each segment's probability of having lasted so long."""
    return window if weights.lasting is None else window + weights.lasting


def last_segments(weights: Weights, scores: Scores, length: Array, window: Array) -> Array:
    """The last position's window, with each segment's weight as the last one. They sum to the likelihood."""
    closed = window + weights.closing
    return closed if scores.segment_ends is None else closed + scores.segment_ends[length - 1][None]
