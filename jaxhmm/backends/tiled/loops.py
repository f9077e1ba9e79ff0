"""The reductions and control flow against which the blocked recursions are written.

`PLAIN` gives XLA ordinary reductions, which suit accelerators. The CPU back end has loops of its own.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxhmm.backends.tuning import ROWS_PER_PASS
from jaxhmm.engine import logspace
from jaxhmm.engine.compensated import Sum
from jaxhmm.linear import product

Result = TypeVar("Result")
Term = Callable[..., Array]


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

    fused = False  # whether a sweep's chunks are compiled as single kernels, with 1 or LANES sequences each

    def kernel(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, loops and all, as the device best runs it."""
        return function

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


PLAIN = Loops()


def pick(rows: Array, index: Array) -> Array:
    """Each lane's own row. Among a few, selecting is faster than a gather, which is not vectorised."""
    if len(rows) > ROWS_PER_PASS or len(index) == 1:
        return jnp.take_along_axis(rows, jnp.expand_dims(index, tuple(range(rows.ndim - 1))), 0, mode="clip")[0]
    return functools.reduce(lambda picked, i: jnp.where(index == i, rows[i], picked), range(len(rows)), rows[0])


def row_count(rows: Rows) -> int:
    return len(rows.values) - rows.size + 1 if isinstance(rows, Sliding) else len(rows)


def _stack(rows: Rows) -> Array:
    if isinstance(rows, Sliding):
        return rows.values[np.add.outer(np.arange(row_count(rows)), np.arange(rows.size))]
    return rows


def absorb(loops: Loops, scale: Sum, carried: Array, emissions: Array) -> tuple[Sum, Array]:
    """Move from `emissions` to the `scale` what keeps the best of `carried + emissions` near 0.

    The subtraction comes before any addition, so that an outlier does not round the carry.
    """
    shift = logspace.offset(loops.max(jnp.add, carried, emissions))
    return scale.add(shift), emissions - shift
