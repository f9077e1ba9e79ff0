"""One path through the lattice: the most probable (Viterbi), or a draw from the posterior.

Both run the forward pass, and settle each of its sums on a single term: the largest, or one drawn by its share. That
leaves, for each position and state, how long a segment that ends there has lasted, and which state comes before one
that starts next. A walk back from the last segment reads the path from those, so memory is O(T K).
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.engine import forward, logspace
from jaxhmm.engine.forward import Addition, Kernel, Position, Scan
from jaxhmm.engine.lattice import Scores, Weights
from jaxhmm.engine.results import Viterbi

Choice = Callable[[Kernel, Any], Kernel]  # from a kernel and its position's uniforms, the index of each sum's term


def viterbi(weights: Weights, scores: Scores, length: Array, scan: Scan = lax.scan) -> Viterbi:
    """The forward pass with a maximum in place of each sum. The lowest state wins a tie."""
    return _trace(weights, scores, length, scan, best, lambda winners, _: winners)


def sample(weights: Weights, scores: Scores, length: Array, scan: Scan = lax.scan) -> Viterbi:
    """A path drawn with `scores.uniforms`, and the likelihood of the sequence."""

    def draw_each(kernel: Kernel, uniforms: Array) -> Kernel:
        pairs = zip(kernel, jnp.broadcast_to(uniforms, 3), strict=True)
        return Kernel._make(None if shares is None else _draw(shares, uniform) for shares, uniform in pairs)

    return _trace(weights, scores, length, scan, logspace.total_and_shares, draw_each)


def _trace(weights: Weights, scores: Scores, length: Array, scan: Scan, add: Addition, choose: Choice) -> Viterbi:
    rows, positions = len(weights.closing), forward.positions(scores, length)

    def duration(row: Array, oldest: Array) -> Array:
        return jnp.where(row == rows - 1, oldest, row + 1)

    def forward_step(carry: Any, position: Position) -> Any:
        """`oldest` is how long the chosen segment in each state's last row has lasted."""
        (window, oldest), uniforms = carry, position.scores.uniforms
        window, kernel = forward.step(weights, window, position, add)
        age, tail, previous = choose(kernel, uniforms)
        lasted = None if age is None else duration(age, oldest)
        if tail is not None:
            oldest = jnp.where(position.continues, jnp.where(tail == 0, oldest + 1, rows), oldest)
        return (window, oldest), (previous, lasted)

    def walk_back(carry: tuple[Array, Array], inputs: Any) -> Any:
        """`left` counts the positions of the present segment that are still to be walked."""
        (after, left), (continues, (previous, lasted)) = carry, inputs
        ends = continues & (left == 0)
        state = jnp.where(ends, _at(previous, after), after)
        if lasted is None:
            return (state, left), (state, ~continues | (state != after))
        left = jnp.where(continues, jnp.where(ends, _at(lasted, state), left) - 1, left)
        return (state, left), (state, ~continues | ends)

    start = forward.start(weights), jnp.full(weights.initial.shape, rows, jnp.int32)
    ((window, scale), oldest), choices = scan(forward_step, start, positions)

    ends, age = add(forward.last_segments(weights, scores, length, window))
    total, state = add(ends)
    row, _, state = choose(Kernel(age, None, state), None if scores.uniforms is None else scores.uniforms[length - 1])
    assert row is not None
    last = state, duration(row, oldest)[state] - 1
    _, (path, is_end) = scan(walk_back, last, (positions.continues, choices), reverse=True)
    inside = jnp.arange(len(path), dtype=length.dtype) < length
    return Viterbi(jnp.where(inside, path, -1), inside & is_end, scale.plus(total))


def _at(row: Array, state: Array) -> Array:
    return lax.dynamic_index_in_dim(row, state, keepdims=False, allow_negative_indices=False)


def best(terms: Array) -> tuple[Array, Array]:
    """The sum of the max-plus semiring, and its winner."""
    return terms.max(0), lax.argmax(terms, 0, jnp.int32)


def _draw(shares: Array, uniform: Array) -> Array:
    """The first row at which the cumulative shares reach `uniform`. One whose share is 0 is never drawn."""
    before = jnp.concatenate([jnp.zeros_like(shares[:1]), shares[:-1].cumsum(0)])
    rows = lax.broadcasted_iota(jnp.int32, shares.shape, 0)
    return jnp.where((shares > 0) & (before < uniform), rows, 0).max(0)
