"""One long sequence as a batch of spans, checked at the joins.

A scan forgets where it started. So each span is entered with a guess: the carry that a scan of the stretch before it
arrives at, from an arbitrary start. The first span's is right. If every span then ends on the next one's guess, entry
by entry and to rounding, all are right. So small an error cannot grow, since sums and maxima of positive weights never
widen the ratios between two carries. A chain that does not forget fails the check, and is scanned from end to end.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm._utils.compiling import anywhere
from jaxhmm.engine.compensated import Sum
from jaxhmm.engine.forward import Scan

ROUNDINGS = 64  # by which two carries may differ


def agree(a: Array, b: Array, logarithms: bool) -> Array:
    """Entry by entry. Weights must agree however small they are, until they near the end of the floats' range."""
    if not jnp.issubdtype(a.dtype, jnp.floating):
        return a == b
    info = jnp.finfo(a.dtype)
    least = 1 if logarithms else ROUNDINGS * float(info.tiny) / float(info.eps)
    return (a == b) | (abs(a - b) <= ROUNDINGS * float(info.eps) * (least + jnp.minimum(abs(a), abs(b))))


def scan(
    count: int, plain: Scan, again: Scan, step: Callable[..., Any], carry: Any, xs: Any, reverse: bool = False
) -> Any:
    """`lax.scan` for one of the engine's steps, in `count` spans. Each overlaps the whole of its neighbour.

    They are run by the `plain` scan. If they disagree, the whole is run `again`.
    """
    length = len(jax.tree.leaves(xs)[0])
    size = -(-length // count)
    count = -(-length // size)

    def cut(x: Array) -> Array:
        return jnp.pad(x, [(0, count * size - length)] + [(0, 0)] * (x.ndim - 1)).reshape(count, size, *x.shape[1:])

    def handed_on(start: Any, ends: Any) -> Any:
        if isinstance(start, Sum):
            return start
        return jnp.concatenate([ends[1:], start[:1]] if reverse else [start[:1], ends[:-1]])

    def one_pass(_: Array, state: Any) -> Any:
        guesses = jax.tree.map(handed_on, starts, state[1], is_leaf=_is_sum)
        return guesses, *run(guesses, parts)

    parts, starts = jax.tree.map(cut, xs), jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), carry)
    run = jax.vmap(lambda carry, part: plain(step, carry, part, reverse=reverse))
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(run, starts, parts)[1])
    guesses, ends, ys = lax.fori_loop(0, 2, one_pass, (starts, starts, nothing))

    # A span counts if the sequence goes on into it. Backwards, the padding hands on the true start.
    live = jnp.concatenate([jnp.ones(1, bool), moves_on(parts).reshape(count, -1)[:-1, -1]])
    pairs = zip(*map(jax.tree.leaves, (guesses, jax.tree.map(handed_on, starts, ends, is_leaf=_is_sum))), strict=True)
    agreed = jnp.stack([agree(a, b, not reverse).reshape(count, -1).all(1) | ~live for a, b in pairs])

    def joined() -> Any:
        last = 0 if reverse else live.sum(dtype=jnp.int32) - 1
        return pooled(ends, last, live), jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:])[:length], ys)

    return lax.cond(anywhere(~agreed), lambda: again(step, carry, xs, reverse=reverse), joined)


def moves_on(xs: Any) -> Array:
    """Where the sequence goes on. That is the one boolean input of each of the engine's scans."""
    (flags,) = (x for x in jax.tree.leaves(xs) if x.dtype == bool)
    return flags


def pooled(carries: Any, last: Array | int, live: Array) -> Any:
    """One carry for a stack of parts: the `last` one's, with the sums of all that are `live`."""

    def summed(x: Array) -> Array:
        return jnp.where(live.reshape(-1, *(1,) * (x.ndim - 1)), x, 0).sum(0)

    return jax.tree.map(lambda x: jax.tree.map(summed, x) if _is_sum(x) else x[last], carries, is_leaf=_is_sum)


def _is_sum(x: Any) -> bool:
    return isinstance(x, Sum)
