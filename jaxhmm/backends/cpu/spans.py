"""Sweeps whose lanes are the consecutive spans of one long sequence. `backends.spans` says why that is exact."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.backends.cpu.fused import FusedLoops
from jaxhmm.backends.cpu.problem import Tables
from jaxhmm.backends.spans import agree
from jaxhmm.backends.tuning import LANES
from jaxhmm.engine.compensated import Sum


@dataclasses.dataclass(eq=False)
class Spans(FusedLoops):
    """The loops of one tile. After a sweep, each lane has the sums of all the spans that count.

    A very long sequence goes in several tiles, or stretches, each of which shares two spans with the next. At the join
    between those, both make the same guesses from the same data, and the one that knows the truth checks them.
    So the outer spans of a stretch do not count, and its first guesses must hold.

    Attributes:
        overlap: The positions at the end of each span from which the next one's first carry is guessed.
        passes: The most scans of the whole spans, each of which starts from where the last one ended.
        last: Whether a stretch is its sequence's last. None if the tile is a whole sequence.
        joined: Whether the spans of all the sweeps so far agreed.
    """

    overlap: int
    passes: int
    last: Any = None
    joined: Array | bool = True

    @property
    def counted(self) -> Array:
        lanes = jnp.arange(LANES)
        return lanes >= 0 if self.last is None else (lanes > 0) & ((lanes < LANES - 1) | self.last)

    @property
    def closing(self) -> Array:
        return jnp.arange(LANES) == LANES - 1

    def at_end(self, x: Array) -> Array:
        return jnp.where(self.counted[-1], x, 0)

    def sweep(self, chunk: Callable[..., Any], carry: Any, xs: Any, reverse: bool = False, one: float = 1.0) -> Any:
        """The overlaps first, from equal weights. Then whole passes, until each span ends where the next began."""
        count, blocks, width = jax.tree.leaves(xs)[0].shape[:3]
        skipped = max(count - math.ceil(self.overlap / (blocks * width)), 0)
        assert skipped or self.last is None  # a stretch's guesses must not see where it begins or ends

        def flat(x: Any) -> Any:
            return x if _is_sum(x) or not jnp.issubdtype(x.dtype, jnp.floating) else jnp.full_like(x, one)

        def handed_on(start: Any, end: Any) -> Any:
            if _is_sum(start):
                return start
            return jnp.concatenate([end[..., 1:], start[..., -1:]] if reverse else [start[..., :1], end[..., :-1]], -1)

        def one_pass(state: Any) -> Any:
            done, _, guess, _, ys = state
            end, ys = run(jnp.where(done == 0, skipped, 0), guess, ys)
            following = jax.tree.map(handed_on, carry, end, is_leaf=_is_sum)
            pairs = zip(*map(jax.tree.leaves, (guess, following)), strict=True)
            agreed = jnp.stack([agree(a, b, logarithms=one == 0).all() for a, b in pairs]).all()
            return done + 1, agreed & (done > 0), following, end, ys

        run, blank = self.resumable(chunk, carry, xs, reverse)
        start = jnp.int32(0), False, jax.tree.map(flat, carry, is_leaf=_is_sum), carry, blank()
        _, agreed, _, end, ys = lax.while_loop(lambda x: ~x[1] & (x[0] <= self.passes), one_pass, start)
        self.joined &= agreed
        return jax.tree.map(self._pooled, end, is_leaf=_is_sum), ys

    def _pooled(self, x: Any) -> Any:
        if not _is_sum(x):
            return x
        x = jax.tree.map(lambda part: jnp.where(self.counted, part, 0), x)
        if isinstance(x, Tables):
            return jax.tree.map(lambda part: jnp.broadcast_to(part.sum(-1, keepdims=True), part.shape), x)
        start = Sum(jnp.zeros_like(x.total[0]), x.error.sum())
        total, _ = lax.scan(lambda total, term: (total.add(term), None), start, x.total)
        return Sum._make(jnp.broadcast_to(part, LANES) for part in total)


def _is_sum(x: Any) -> bool:
    """Whether this part of a carry only adds up what the scan meets, as the scale and the counts do."""
    return isinstance(x, Sum | Tables)
