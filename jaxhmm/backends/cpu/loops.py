"""Loops for XLA's CPU back end, which otherwise dispatches each operation of a loop's body separately."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.backends.fusion import fuse
from jaxhmm.backends.tiled.deferred import computed
from jaxhmm.backends.tiled.loops import Loops, Result, Rows, Sliding, Term, larger, row_count, same
from jaxhmm.backends.tuning import ROWS_PER_PASS


class FusedLoops(Loops):
    """A chunk of a scan is one machine-code function, in which a reduction is a loop of vector operations."""

    fused = True

    def kernel(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return fuse(function)

    def sum(self, term: Term, *operands: Rows) -> Array:
        return _fold(jnp.add, 0.0, term, operands)

    def max(self, term: Term, *operands: Rows) -> Array:
        return _fold(larger, -jnp.inf, term, operands)

    def through(self, vectors: Array, matrix: Array) -> Array:
        return self.sum(jnp.multiply, vectors, matrix)

    def outer_sum(self, left: Array, right: Array) -> Array:
        return self.sum(lambda column, row: column[:, None] * row[None], left, right)

    def running_sum(self, rows: Array) -> Array:
        return lax.scan(lambda total, row: (total + row,) * 2, jnp.zeros(rows.shape[1:], rows.dtype), rows)[1]

    def unless(self, doubtful: Array, fast: Callable[[], Result], exact: Callable[[], Result]) -> Result:
        count = doubtful.astype(jnp.float32)
        while count.ndim:
            count = self.sum(same, count)
        return lax.cond(count > 0, exact, fast)

    def scan(self, step: Callable[..., Any], carry: Any, xs: Any, reverse: bool = False, unroll: int = 1) -> Any:
        return lax.scan(step, carry, xs, reverse=reverse, unroll=unroll)

    def sweep(self, chunk: Callable[..., Any], carry: Any, xs: Any, reverse: bool = False) -> Any:
        # XLA copies the whole of a loop's array if it has an axis of size 1, so those are dropped and put back.
        def step(carry: Any, rows: Any) -> Any:
            carry, ys = fuse(chunk)(carry, computed(jax.tree.map(lambda row, x: row.reshape(x.shape[1:]), rows, xs)))
            shapes.append(jax.eval_shape(same, ys))
            return carry, jax.tree.map(jnp.squeeze, ys)

        shapes: list[Any] = []
        carry, ys = lax.scan(
            step, carry, jax.tree.map(lambda x: x.reshape(len(x), *jnp.squeeze(x[0]).shape), xs), reverse=reverse
        )
        return carry, jax.tree.map(lambda y, like: y.reshape(len(y), *like.shape), ys, shapes[-1])


FUSED = FusedLoops()


def _rows(rows: Rows, start: Array | int, count: int) -> list[Array]:
    """`count` rows from `start`, cut from one dynamic slice so that only one index is clamped."""
    values, size = rows if isinstance(rows, Sliding) else (rows, 1)
    if isinstance(start, int):
        values = lax.slice_in_dim(values, start, start + count + size - 1)
    else:
        values = lax.dynamic_slice_in_dim(values, start, count + size - 1, allow_negative_indices=False)
    if isinstance(rows, Sliding):
        return [lax.slice_in_dim(values, i, i + size) for i in range(count)]
    return [lax.index_in_dim(values, i, keepdims=False) for i in range(count)]


def _fold(combine: Callable[[Array, Array], Array], identity: float, term: Term, operands: Sequence[Rows]) -> Array:
    def group(start: Array | int, size: int) -> Array:
        rows = zip(*(_rows(x, start, size) for x in operands), strict=True)
        return functools.reduce(combine, (term(*row) for row in rows))

    count = row_count(operands[0])
    if count <= ROWS_PER_PASS + 1:
        return group(0, count)
    size = min(range(ROWS_PER_PASS // 2, ROWS_PER_PASS + 1), key=lambda size: (count % size, -size))
    passes, rest = divmod(count, size)
    head = group(0, rest) if rest else jnp.full_like(group(0, 1), identity)
    return lax.fori_loop(0, passes, lambda i, done: combine(done, group(rest + i * size, size)), head)
