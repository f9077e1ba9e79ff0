"""An HMM's scans in a logarithmic number of steps (Blelloch 1990; for HMMs, Hassan et al. 2021).

Two neighbouring positions act on the carry as one position does, so merging them in pairs halves the sequence. That is
repeated until one is left. On the way back, the carry before each pair gives the carry in its middle. With the carry
known at every position, the engine's steps all run at once. It is K times the work, and exact for any model.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.backends import spans
from jaxhmm.engine import forward, logspace
from jaxhmm.engine.compensated import Sum
from jaxhmm.engine.forward import Addition, Kernel
from jaxhmm.engine.lattice import Scores, Weights


def log_prob(weights: Weights, scores: Scores, length: Array) -> Array:
    """The likelihood needs no way back: it is that of the one position that is left."""
    stretches, shifts = _stretches(weights, *forward.positions(scores, length))
    add = logspace.total_and_shares
    while len(stretches.emissions) > 1:
        stretches = _halved(functools.partial(_merge, weights, add), stretches)
    window, shift = _cross(weights, add, weights.initial[None], jax.tree.map(lambda x: x[0], stretches))
    return shifts.sum() + (shift + logspace.total(window + weights.closing, (0, 1)))


def scan(weights: Weights, add: Addition, step: Callable[..., Any], carry: Any, xs: Any, reverse: bool = False) -> Any:
    """`lax.scan` for one of the engine's steps. The first array of its carry is all that passes between positions."""
    (first, *rest), structure = jax.tree.flatten(carry)
    moves = spans.moves_on(xs)

    def at_once(firsts: Array) -> Any:
        return jax.vmap(lambda first, x: step(jax.tree.unflatten(structure, [first, *rest]), x))(firsts, xs)

    if reverse:
        carries, ys = at_once(_backward(first, moves, xs[1]))
        return spans.pooled(carries, 0, jnp.ones_like(moves)), ys

    # The merges give each window up to a constant, which one step settles as it would have in a scan.
    merge, cross = functools.partial(_merge, weights, add), lambda *x: _cross(weights, add, *x)[0]
    windows = jax.tree.leaves(at_once(_before_each(merge, cross, first, _stretches(weights, xs[0], moves)[0]))[0])[0]
    carries, ys = at_once(jnp.concatenate([first[None], windows[:-1]]))
    last = jnp.minimum(moves.sum(dtype=jnp.int32), len(moves) - 1)
    return spans.pooled(carries, last, jnp.arange(len(moves), dtype=jnp.int32) <= last), ys


def _before_each(merge: Callable[..., Any], apply: Callable[..., Array], carry: Array, items: Any) -> Array:
    """The carry that meets each item. `merge(a, b)` is the item that does `apply(apply(carry, a), b)`."""
    count = len(jax.tree.leaves(items)[0])
    if count == 1:
        return carry[None]
    even = _before_each(merge, apply, carry, _halved(merge, items))
    odd = jax.vmap(apply)(even, jax.tree.map(lambda x: x[::2], items))
    return jnp.stack([even, odd], 1).reshape(-1, *carry.shape)[:count]


def _halved(merge: Callable[..., Any], items: Any) -> Any:
    """The items merged in pairs. An odd one at the end stays as it is."""
    merged = jax.vmap(merge)(*(jax.tree.map(lambda x, own=own: x[own], items) for own in (_FIRSTS, _SECONDS)))
    return jax.tree.map(lambda pairs, x: jnp.concatenate([pairs, x[2 * len(pairs) :]]), merged, items)


_FIRSTS, _SECONDS = slice(0, -1, 2), slice(1, None, 2)


def _stretches(weights: Weights, scores: Scores, moves: Array) -> tuple[Scores, Array]:
    """Each position as its emissions, less their largest, and the transitions after it; and what was taken off."""
    shifts = logspace.offset(scores.emissions.max(1))
    given = scores.transitions if weights.transitions is None else weights.transitions[None]
    assert given is not None
    stay = logspace.log(jnp.eye(len(weights.initial), dtype=shifts.dtype))
    transitions = jnp.where(moves[:, None, None], given, stay[None])
    return Scores(scores.emissions - shifts[:, None], transitions=transitions), shifts


def _cross(weights: Weights, add: Addition, window: Array, stretch: Scores) -> tuple[Array, Array]:
    emissions, shift = forward.observe(weights, window, stretch.emissions)
    return forward.advance(weights, window, stretch._replace(emissions=emissions), add)[0], shift


def _merge(weights: Weights, add: Addition, first: Scores, second: Scores) -> Scores:
    """Each row of the first's transitions crosses the second. The shift of that row joins its state's emission."""
    assert first.transitions is not None
    rows, shifts = jax.vmap(lambda row: _cross(weights, add, row[None], second))(first.transitions)
    emissions, error = Sum(first.emissions, jnp.zeros_like(shifts)).add(shifts)
    return Scores(emissions, transitions=rows[:, 0] + jnp.where(emissions == -jnp.inf, 0, error)[:, None])


def _backward(last: Array, moves: Array, forward_found: Any) -> Array:
    """What meets each position from the right: the posterior, or the state on a path."""
    if isinstance(forward_found, Kernel):
        kernels = forward_found.state
        items = jnp.where(moves[:, None, None], kernels, jnp.eye(kernels.shape[1], dtype=kernels.dtype)[None])
        return _before_each(_then, lambda later, x: _then(later.T, x).T, last, items[::-1])[::-1]
    previous = forward_found[0]
    items = jnp.where(moves[:, None], previous, lax.broadcasted_iota(previous.dtype, previous.shape, 1))
    return _before_each(lambda a, b: b[a], lambda state, x: x[state], last, items[::-1])[::-1]


def _then(first: Array, second: Array) -> Array:
    """`second @ first`. As a sum of products it is fused with its neighbours, and keeps full precision."""
    return (second[:, :, None] * first[None]).sum(1)
