"""Sweeps whose lanes are the consecutive spans of one long sequence. `backends.spans` says why that is exact."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.backends.cpu.fused import FusedLoops
from jaxhmm.backends.cpu.problem import Tables
from jaxhmm.backends.spans import agree
from jaxhmm.backends.tuning import SPAN_PASSES
from jaxhmm.engine.compensated import Sum


@dataclasses.dataclass(eq=False)
class Spans(FusedLoops):
    """The loops of one tile. After a sweep, each lane has the sums of the whole sequence.

    Attributes:
        overlap: The chunks at the end of each span from which the next one's first carry is guessed.
        joined: Whether the spans of all the sweeps so far agreed.
    """

    overlap: int
    joined: Array | bool = True

    def closes(self, lanes: int) -> Array:
        return jnp.arange(lanes) == lanes - 1

    def sweep(self, chunk: Callable[..., Any], carry: Any, xs: Any, reverse: bool = False, one: float = 1.0) -> Any:
        """The overlaps first, from equal weights. Then whole passes, until each span ends where the next began."""
        count = len(jax.tree.leaves(xs)[0])

        def flat(x: Any) -> Any:
            return x if _is_sum(x) or not jnp.issubdtype(x.dtype, jnp.floating) else jnp.full_like(x, one)

        def handed_on(start: Any, end: Any) -> Any:
            if _is_sum(start):
                return start
            return jnp.concatenate([end[..., 1:], start[..., -1:]] if reverse else [start[..., :1], end[..., :-1]], -1)

        def one_pass(state: Any) -> Any:
            done, _, guess, _, ys = state
            end, ys = run(jnp.where(done == 0, count - self.overlap, 0), guess, ys)
            following = jax.tree.map(handed_on, carry, end, is_leaf=_is_sum)
            pairs = zip(*map(jax.tree.leaves, (guess, following)), strict=True)
            agreed = jnp.stack([agree(a, b, logarithms=one == 0).all() for a, b in pairs]).all()
            return done + 1, agreed & (done > 0), following, end, ys

        run, blank = self.resumable(chunk, carry, xs, reverse)
        start = jnp.int32(0), False, jax.tree.map(flat, carry, is_leaf=_is_sum), carry, blank()
        _, agreed, _, end, ys = lax.while_loop(lambda x: ~x[1] & (x[0] <= SPAN_PASSES), one_pass, start)
        self.joined &= agreed
        return jax.tree.map(_pooled, end, is_leaf=_is_sum), ys


def _pooled(x: Any) -> Any:
    if isinstance(x, Sum):
        start = Sum(jnp.zeros_like(x.total[0]), x.error.sum())
        total, _ = lax.scan(lambda total, term: (total.add(term), None), start, x.total)
        return Sum._make(jnp.broadcast_to(part, x.total.shape) for part in total)
    return jax.tree.map(lambda y: jnp.broadcast_to(y.sum(-1, keepdims=True), y.shape), x) if _is_sum(x) else x


def _is_sum(x: Any) -> bool:
    """Whether this part of a carry only adds up what the scan meets, as the scale and the counts do."""
    return isinstance(x, Sum | Tables)
