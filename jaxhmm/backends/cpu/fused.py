"""Loops for XLA's CPU back end, which otherwise dispatches each operation of a loop's body separately."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.backends.deferred import computed
from jaxhmm.backends.fusion import fuse
from jaxhmm.backends.loops import Loops, Rows, Sliding, Term, larger, row_count, same
from jaxhmm.backends.tuning import ROWS_PER_PASS
from jaxhmm.engine import logspace
from jaxhmm.engine.compensated import Sum


class FusedLoops(Loops):
    """A chunk of a scan is one machine-code function, in which a reduction is a loop of vector operations."""

    fused = True

    def sum(self, term: Term, *operands: Rows) -> Array:
        return _fold(jnp.add, 0.0, term, operands)

    def max(self, term: Term, *operands: Rows) -> Array:
        return _fold(larger, -jnp.inf, term, operands)

    def through(self, vectors: Array, matrix: Array) -> Array:
        """The product of each lane's vector (K, B) and matrix (K, K, B or 1)."""
        return self.sum(jnp.multiply, vectors, matrix)

    def outer_sum(self, left: Array, right: Array) -> Array:
        """(K, K, B) the sum of the outer products of the rows of two arrays (N, K, B)."""
        return self.sum(lambda column, row: column[:, None] * row[None], left, right)

    def relative(self, log_weights: Array) -> Array:
        """The weights over the largest of them."""
        return jnp.exp(log_weights - logspace.finite(self.max(same, log_weights)))

    def draw(self, weights: Array, uniform: Array) -> Array:
        """A row, with a chance in proportion to its weight, for a `uniform` in (0, 1]."""
        threshold = uniform * self.sum(same, weights)
        before = jnp.concatenate([jnp.zeros_like(weights[:1]), self._running_sum(weights[:-1])])
        rows = jnp.arange(len(weights), dtype=weights.dtype)

        def candidate(row: Array, weight: Array, before: Array) -> Array:
            return jnp.where((weight > 0) & (before < threshold), row, 0)

        return self.max(candidate, rows, weights, before).astype(jnp.int32)

    def _running_sum(self, rows: Array) -> Array:
        return lax.scan(lambda total, row: (total + row,) * 2, jnp.zeros(rows.shape[1:], rows.dtype), rows)[1]

    def unless[Result](self, doubtful: Array, fast: Callable[[], Result], exact: Callable[[], Result]) -> Result:
        count = doubtful.astype(jnp.float32)
        while count.ndim:
            count = self.sum(same, count)
        return lax.cond(count > 0, exact, fast)

    @property
    def closing(self) -> Array:
        """The lanes whose last position is a sequence's last."""
        return jnp.ones(1, bool)

    def at_end(self, x: Array) -> Array:
        """What the last position adds to a sum."""
        return x

    def sweep(self, chunk: Callable[..., Any], carry: Any, xs: Any, reverse: bool = False, one: float = 1.0) -> Any:
        """The outermost scan, whose step holds all the other loops. In the carry, `one` stands for a weight of 1."""
        run, blank = self.resumable(chunk, carry, xs, reverse)
        return run(0, carry, blank())

    def resumable(self, chunk: Callable[..., Any], carry: Any, xs: Any, reverse: bool) -> tuple[Any, Any]:
        """A sweep as `run(first, carry, outputs)`, which skips the steps before the `first`; and its blank outputs."""
        count, chunk = len(jax.tree.leaves(xs)[0]), jax.jit(chunk)  # traced once, for its shapes and for the loop
        shapes = jax.eval_shape(lambda: chunk(carry, computed(jax.tree.map(lambda x: x[0], xs))))[1]
        squeezed = _squeezed(xs)

        def step(i: Array, state: Any) -> Any:
            at = {"index": count - 1 - i if reverse else i, "axis": 0, "allow_negative_indices": False}
            rows = jax.tree.map(lambda x, like: lax.dynamic_index_in_dim(x, **at).reshape(like.shape[1:]), squeezed, xs)
            carry, ys = fuse(chunk)(state[0], computed(rows))
            return carry, jax.tree.map(lambda x, y: lax.dynamic_update_index_in_dim(x, y.squeeze(), **at), state[1], ys)

        def run(first: Array | int, carry: Any, outputs: Any) -> Any:
            carry, found = lax.fori_loop(first, count, step, (carry, _squeezed(outputs)))
            return carry, jax.tree.map(lambda x, like: x.reshape(like.shape), found, outputs)

        return run, lambda: jax.tree.map(lambda x: lax.empty((count, *x.shape), x.dtype), shapes)


FUSED = FusedLoops()


def stepwise(step: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """A `lax.scan` over the positions of a chunk. One scan for each block would copy each array three times more."""

    def chunk(carry: Any, xs: Any) -> Any:
        blocks = jax.tree.leaves(xs)[0].shape[:2]
        carry, ys = lax.scan(step, carry, jax.tree.map(lambda x: lax.collapse(x, 0, 2), xs), **options)
        return carry, jax.tree.map(lambda y: y.reshape(*blocks, *y.shape[1:]), ys)

    return chunk


def pick(rows: Array, index: Array) -> Array:
    """Each lane's own row. Among a few, selecting is faster than a gather, which is not vectorised."""
    if len(rows) > ROWS_PER_PASS or len(index) == 1:
        return jnp.take_along_axis(rows, jnp.expand_dims(index, tuple(range(rows.ndim - 1))), 0, mode="clip")[0]
    return functools.reduce(lambda picked, i: jnp.where(index == i, rows[i], picked), range(len(rows)), rows[0])


def absorb(loops: FusedLoops, scale: Sum, carried: Array, emissions: Array) -> tuple[Sum, Array]:
    """Move from `emissions` to the `scale` what keeps the best of `carried + emissions` near 0.

    The subtraction comes before any addition, so that an outlier does not round the carry.
    """
    shift = logspace.offset(loops.max(jnp.add, carried, emissions))
    return scale.add(shift), emissions - shift


def _squeezed(stacks: Any) -> Any:
    """XLA copies the whole of a loop's array if it has an axis of size 1."""
    return jax.tree.map(lambda x: x.reshape(len(x), *(n for n in x.shape[1:] if n != 1)), stacks)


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
    if count > ROWS_PER_PASS + 1:
        size = min(range(ROWS_PER_PASS // 2, ROWS_PER_PASS + 1), key=lambda size: (count % size, -size))
    elif count > 1 and isinstance(operands[0], Sliding):
        size = count // 2  # outside a loop, XLA would fuse a padding into these slices, and not vectorise that
    else:
        return group(0, count)
    passes, rest = divmod(count, size)
    head = group(0, rest) if rest else jnp.full_like(group(0, 1), identity)
    return lax.fori_loop(0, passes, lambda i, done: combine(done, group(rest + i * size, size)), head)
