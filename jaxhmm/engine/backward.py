"""The backward pass, which carries posterior probabilities where Rabiner's carries beta.

Let g_t(d, k) be the probability, given all the data, of being d + 1 steps into a segment of state k at t. Once the
window's cell at t + 1 is known, later data say nothing more of the past. So the forward pass's kernels take g back:

    xi_t(i, j) = state_t(i, j) g_t+1(0, j)                          a move from i to j after t
    g_t(d, i)  = age_t(d, i) sum_j xi_t(i, j) + g_t+1(d + 1, i)     it ends at t, or goes on

Rabiner's gamma_t(k) is sum_d g_t(d, k). Every term is a probability and nothing is subtracted, so no rescaling is
needed, and small values are accurate.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.engine import forward, logspace
from jaxhmm.engine.compensated import Sum
from jaxhmm.engine.forward import Kernel, Position, Scan
from jaxhmm.engine.lattice import Expected, Scores, Weights

MOST_STORED = 2**22  # numbers in all the kernels of a sequence. Beyond that they are computed anew, chunk by chunk


class Flow(NamedTuple):
    """The posterior probability of each thing that can happen after a position."""

    moves: Array  # (K, K) xi
    ended: Array | None  # (D, K)
    stayed: Array | None  # (K,) in the geometric tail


def retreat(kernel: Kernel, later: Array) -> tuple[Array, Flow]:
    """g_t from g_t+1."""
    stayed = None
    if kernel.tail is not None:
        stayed, arrived = kernel.tail * later[-1:]
        later = jnp.concatenate([later[:-1], arrived[None]])
    moves = kernel.state * later[:1]
    ends = moves.sum(1)[None]
    if kernel.age is None:
        return ends, Flow(moves, None, None)
    ended = kernel.age * ends
    went_on = jnp.concatenate([later[1:], jnp.zeros_like(ends) if stayed is None else stayed[None]])
    return ended + went_on, Flow(moves, ended, stayed)


def step(carry: tuple[Array, list[Any]], inputs: tuple[Position, Kernel]) -> Any:
    """One position. The carry is g and the sums of the flows. In padding, g stays that of the last position."""
    (later, sums), (position, kernel) = carry, inputs
    now, flow = retreat(kernel, jnp.where(position.continues, later, 0))
    sums = [None if term is None else total.add(term) for total, term in zip(sums, flow, strict=True)]
    now = jnp.where(position.continues, now, later)
    states = now.sum(0)
    now, states = (logspace.divide(x, states.sum()) for x in (now, states))  # the sum is 1 but for rounding

    # In an HMM, only a move to another state ends a segment.
    ending = flow.moves if flow.ended is not None else jnp.where(jnp.eye(len(flow.moves), dtype=bool), 0, flow.moves)
    ends = jnp.where(position.continues, ending.sum(1), states)
    return (now, sums), (states, ends, None if position.scores.transitions is None else flow.moves)


def expect(
    weights: Weights, scores: Scores, length: Array, scan: Scan = lax.scan, most_stored: int | None = None
) -> Expected:
    """The likelihood, the posteriors and the expected counts: one forward scan, and one backward."""
    positions, forward_step = forward.positions(scores, length), functools.partial(forward.step, weights)
    (size, states), rows = scores.emissions.shape, len(weights.closing)
    backward_step = step
    if chunked := size * (rows + states) * states > (most_stored or MOST_STORED):
        positions, (forward_step, backward_step) = _chunks(positions), _by_chunks(forward_step)

    (window, scale), trace = scan(forward_step, forward.start(weights), positions)
    total, last = logspace.total_and_shares(forward.last_segments(weights, scores, length, window).ravel())
    last = jnp.where(length > 0, last.reshape(window.shape), 0)
    like = Flow(jnp.zeros((states, states), last.dtype), weights.ending, weights.staying)
    start = last, [None if x is None else Sum.zeros_like(x) for x in like]
    (first, sums), found = scan(backward_step, start, (positions, trace), reverse=True)

    if chunked:
        found = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:size], found)
    inside = (jnp.arange(size, dtype=length.dtype) < length)[:, None]
    moves, ended, stayed = (None if x is None else x.plus(0.0) for x in sums)
    counts = Weights(first[0], last, None if weights.transitions is None else moves, ended, staying=stayed)
    return Expected(scale.plus(total), jnp.where(inside, found[0], 0), jnp.where(inside, found[1], 0), counts, found[2])


def _chunks(positions: Position) -> Position:
    """The positions in about sqrt(T) chunks, so that sqrt(T) windows and sqrt(T) kernels are held at a time."""
    length = len(positions.continues)
    size = math.isqrt(length - 1) + 1

    def cut(x: Array) -> Array:
        return jnp.pad(x, [(0, -length % size)] + [(0, 0)] * (x.ndim - 1)).reshape(-1, size, *x.shape[1:])

    return jax.tree.map(cut, positions)


def _by_chunks(forward_step: Any) -> tuple[Any, Any]:
    """The two steps for a whole chunk. The first keeps only the carry that it met, from which the second replays it."""

    def forward_chunk(carry: Any, chunk: Position) -> Any:
        return lax.scan(lambda *x: (forward_step(*x)[0], None), carry, chunk)[0], carry

    def backward_chunk(carry: Any, inputs: tuple[Position, Any]) -> Any:
        chunk, met = inputs
        return lax.scan(step, carry, (chunk, lax.scan(forward_step, met, chunk)[1]), reverse=True)

    return jax.checkpoint(forward_chunk, prevent_cse=False), jax.checkpoint(backward_chunk, prevent_cse=False)
