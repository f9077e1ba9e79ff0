"""The two ways in which the recursions are compiled.

The recursions are written once, against `Loops`. `PLAIN` gives XLA ordinary reductions: it suits
accelerators and can be differentiated. `FUSED` suits XLA's CPU back end, which otherwise dispatches
each operation of a loop body separately.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxhmm.engine import logspace
from jaxhmm.engine.deferred import computed
from jaxhmm.engine.fusion import fuse
from jaxhmm.linear import product

Result = TypeVar("Result")
Term = Callable[..., Array]

ROWS_PER_PASS = 8


class Sliding(NamedTuple):
    """The windows `values[i : i + size]`, one for each i, as the rows of a reduction."""

    values: Array
    size: int


Rows = Array | Sliding


def larger(a: Array, b: Array) -> Array:
    """The maximum in one CPU instruction, at the price of not propagating NaN."""
    return jnp.where(a > b, a, b)


def same(row: Array) -> Array:
    return row


class Loops:
    """Reductions over the rows of some operands, and control flow, in plain JAX."""

    def sum(self, term: Term, *operands: Rows) -> Array:
        """The sum over i of `term(*(operand[i] for operand in operands))`."""
        return jax.vmap(term)(*map(_stack, operands)).sum(0)

    def max(self, term: Term, *operands: Rows) -> Array:
        """Like `sum`, for the largest term."""
        return jax.vmap(term)(*map(_stack, operands)).max(0)

    def log_sum(self, term: Term, *operands: Rows) -> Array:
        """Like `sum`, for terms and a result that are logarithms."""
        shift = logspace.offset(self.max(term, *operands))
        return logspace.log(self.sum(lambda *rows: jnp.exp(term(*rows) - shift), *operands)) + shift

    def through(self, vectors: Array, matrix: Array) -> Array:
        """The product of each lane's vector (K, B) and matrix (K, K, B or 1)."""
        if matrix.shape[-1] > 1:
            return self.sum(jnp.multiply, vectors, matrix)
        return product("ij,ib->jb", matrix[..., 0], vectors)

    def outer_sum(self, left: Array, right: Array) -> Array:
        """(K, K, B) the sum of the outer products of the rows of two arrays (N, K, B)."""
        return product("nib,njb->ijb", left, right)

    def relative(self, log_weights: Array) -> Array:
        """The weights over the largest of them."""
        return jnp.exp(log_weights - logspace.finite(self.max(same, log_weights)))

    def draw(self, weights: Array, uniform: Array) -> Array:
        """A row, with a chance in proportion to its weight, for a `uniform` in (0, 1]."""
        threshold = uniform * self.sum(same, weights)
        before = jnp.concatenate([jnp.zeros_like(weights[:1]), self.running_sum(weights[:-1])])
        rows = jnp.arange(len(weights), dtype=weights.dtype)

        def candidate(row: Array, weight: Array, before: Array) -> Array:
            return jnp.where((weight > 0) & (before < threshold), row, 0)

        return self.max(candidate, rows, weights, before).astype(jnp.int32)

    def running_sum(self, rows: Array) -> Array:
        return rows.cumsum(0)

    def unless(self, doubtful: Array, fast: Callable[[], Result], exact: Callable[[], Result]) -> Result:
        """The result of `exact`. `fast` gives the same wherever no entry of `doubtful` is set."""
        return exact()

    def scan(self, step: Callable[..., Any], carry: Any, xs: Any, reverse: bool = False, unroll: int = 1) -> Any:
        """`lax.scan`, which stores no more than its carries when it is differentiated. Only a CPU unrolls."""
        return lax.scan(jax.checkpoint(step, prevent_cse=False), carry, xs, reverse=reverse)

    def sweep(self, chunk: Callable[..., Any], carry: Any, xs: Any, reverse: bool = False) -> Any:
        """The outermost scan, whose step holds all the other loops."""
        return self.scan(chunk, carry, xs, reverse)

    def over_positions(self, step: Callable[..., Any], carry: Any, xs: Any, reverse: bool = False) -> Any:
        """A sweep of arrays (chunks, blocks, positions, ...), with nothing to do but a `step` at each position."""

        def chunk(carry: Any, xs: Any) -> Any:
            return self.scan(lambda carry, block: self.scan(step, carry, block, reverse), carry, xs, reverse)

        return self.sweep(chunk, carry, xs, reverse)


class FusedLoops(Loops):
    """The same as one machine-code function, in which a reduction is a loop of vector operations."""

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


PLAIN, FUSED = Loops(), FusedLoops()


def fastest() -> Loops:
    return FUSED if jax.default_backend() == "cpu" else PLAIN


def pick(rows: Array, index: Array) -> Array:
    """Each lane's own row. Among a few, selecting is faster than a gather, which is not vectorised."""
    if len(rows) > ROWS_PER_PASS or len(index) == 1:
        return jnp.take_along_axis(rows, jnp.expand_dims(index, tuple(range(rows.ndim - 1))), 0, mode="clip")[0]
    return functools.reduce(lambda picked, i: jnp.where(index == i, rows[i], picked), range(len(rows)), rows[0])


def _count(rows: Rows) -> int:
    return len(rows.values) - rows.size + 1 if isinstance(rows, Sliding) else len(rows)


def _stack(rows: Rows) -> Array:
    if isinstance(rows, Sliding):
        return rows.values[np.add.outer(np.arange(_count(rows)), np.arange(rows.size))]
    return rows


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

    count = _count(operands[0])
    if count <= ROWS_PER_PASS + 1:
        return group(0, count)
    size = min(range(ROWS_PER_PASS // 2, ROWS_PER_PASS + 1), key=lambda size: (count % size, -size))
    passes, rest = divmod(count, size)
    head = group(0, rest) if rest else jnp.full_like(group(0, 1), identity)
    return lax.fori_loop(0, passes, lambda i, done: combine(done, group(rest + i * size, size)), head)
