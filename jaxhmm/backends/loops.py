"""The reductions against which online EM and the CPU's recursions are written.

`PLAIN` gives XLA ordinary reductions, which suit accelerators. The CPU back end has loops of its own.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm.engine import logspace

Term = Callable[..., Array]


class Sliding(NamedTuple):
    """The windows `values[i : i + size]`, one for each i, as the rows of a reduction."""

    values: Array
    size: int


Rows = Array | Sliding


@contextlib.contextmanager
def broadcasting() -> Iterator[None]:
    """These recursions line every array up by its last axis, so they rely on rank promotion."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def larger(a: Array, b: Array) -> Array:
    """The maximum in one CPU instruction, at the price of not propagating NaN."""
    return jnp.where(a > b, a, b)


def same(row: Array) -> Array:
    return row


class Loops:
    """Reductions over the rows of some operands, and control flow, in plain JAX."""

    fused = False  # whether a scan's chunks are compiled as single kernels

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

    def unless[Result](self, doubtful: Array, fast: Callable[[], Result], exact: Callable[[], Result]) -> Result:
        """The result of `exact`. `fast` gives the same wherever no entry of `doubtful` is set."""
        return exact()


PLAIN = Loops()


def row_count(rows: Rows) -> int:
    return len(rows.values) - rows.size + 1 if isinstance(rows, Sliding) else len(rows)


def _stack(rows: Rows) -> Array:
    if isinstance(rows, Sliding):
        return rows.values[np.add.outer(np.arange(row_count(rows)), np.arange(rows.size))]
    return rows
