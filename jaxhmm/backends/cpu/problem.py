"""A lattice in the form that the blocked recursions read, and the way back for their counts."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxhmm.backends.deferred import Deferred
from jaxhmm.backends.tuning import block_width
from jaxhmm.engine import logspace
from jaxhmm.engine.lattice import Expected, Lattice, Weights


class Tables(NamedTuple):
    """Log-weights that hold at every position, or the expected counts that are derivatives by them.

    A semi-Markov model has a window of R rows, where row r holds the segments that have lasted r + 1
    steps, and is scanned in blocks of W positions. Fields that a model lacks are None.
    """

    initial: Any  # (K,)
    closing: Any  # (K,), or (R, K): weight of the last segment
    transitions: Any = None  # (K, K)
    durations: Any = None  # (R + W, K): weight of ending after r + 1 steps
    lingering: Any = None  # (W + 1, K): weight of r more steps in the geometric tail
    alive: Any = None  # (R, K): 0, or -inf for a row whose segments can neither end later nor be the last


class Positions(NamedTuple):
    """Log-weights of each position, or the posteriors that are derivatives by them."""

    emissions: Any  # (T, K), or Deferred
    segment_ends: Any = None  # (T, K)
    arrivals: Any = None  # (T, K, K): transitions into each position, in place of constant ones
    first: Any = None  # (T,): where the sequence starts, once sequences are aligned at their ends
    uniforms: Any = None  # (T,): for drawing a path


class Problem(NamedTuple):
    """A batch. Each array has a batch axis beside those shown, of size 1 if all sequences share it.

    The batch axis comes first outside the recursions, and last inside them.
    """

    weights: Tables
    scores: Positions

    @classmethod
    def of(cls, lattice: Lattice, width: int | None = None) -> Problem:
        """For blocks of `width` positions."""
        weights, (emissions, segment_ends, moves, uniforms), _ = lattice
        emissions = emissions.closed() if isinstance(emissions, Deferred) else emissions
        arrivals = None if moves is None else jnp.roll(moves, 1, 1)
        scores = Positions(emissions, segment_ends, arrivals, uniforms=None if uniforms is None else uniforms[..., -1])
        if weights.ending is None:
            return cls(Tables(weights.initial, weights.closing[:, 0], weights.transitions), scores)
        longest = weights.ending.shape[1]
        width = width or block_width(longest)
        rows = -(-longest // width) * width + 1
        ending, closing = _extend(weights.ending, weights, rows + width), _extend(weights.closing, weights, rows)
        ages = jnp.arange(rows)[None, :, None]
        oldest = jnp.where((ending[:, :rows] > -jnp.inf) | (closing > -jnp.inf), ages, 0).max(1, keepdims=True)
        alive = jnp.where((ages < oldest) | (oldest == rows - 1), 0, -jnp.inf).astype(ending.dtype)
        lingering = None if weights.staying is None else _lingering(weights.staying, width + 1)
        return cls(Tables(weights.initial, closing, weights.transitions, ending, lingering, alive), scores)


def expected(lattice: Lattice, total: Array, counts: Tables | None, found: Positions) -> Expected:
    """The results of a recursion on `Problem.of(lattice)`, as the engine gives them."""
    moves = None if found.arrivals is None else jnp.roll(found.arrivals, -1, 1)
    result = Expected(total, found.emissions, found.segment_ends, moves=moves)
    if counts is None:
        return result
    if lattice.weights.ending is None:
        return result._replace(counts=Weights(counts.initial, counts.closing[:, None], counts.transitions))
    last = lattice.weights.ending.shape[1] - 1
    closing, ending = (
        jnp.concatenate([x[:, :last], x[:, last:].sum(1, keepdims=True)], 1) for x in (counts.closing, counts.durations)
    )
    staying: Any = None
    if counts.lingering is not None:  # row r of each of these stands for r steps in the tail
        tails = counts.closing[:, last:], counts.durations[:, last:], counts.lingering
        staying = sum((x * jnp.arange(x.shape[1], dtype=x.dtype)[None, :, None]).sum(1) for x in tails)
    return result._replace(counts=Weights(counts.initial, closing, counts.transitions, ending, staying=staying))


def _extend(table: Array, weights: Weights, rows: int) -> Array:
    """A (B, D, K) table of durations with its tail written out, up to this many rows."""
    staying = jnp.full_like(table[:, 0], -jnp.inf) if weights.staying is None else weights.staying
    beyond = table[:, -1:] + _lingering(staying, rows - table.shape[1] + 1)
    head = jnp.broadcast_to(table[:, :-1], (len(beyond), table.shape[1] - 1, table.shape[2]))
    return jnp.concatenate([head, beyond], 1)


def _lingering(staying: Array, count: int) -> Array:
    steps, staying = jnp.arange(count, dtype=staying.dtype)[None, :, None], staying[:, None]
    return jnp.where(staying == -jnp.inf, jnp.where(steps == 0, 0, staying), steps * logspace.finite(staying))
