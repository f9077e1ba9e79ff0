"""Symbols from a finite alphabet."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxhmm import checks
from jaxhmm.constraints import SIMPLEX, normalise
from jaxhmm.emissions.base import Emission, is_count, weighted_sum
from jaxhmm.engine import logspace
from jaxhmm.parameters import parameter


class Categorical(Emission):
    """The symbols 0 to M - 1, with -1 for a missing one.

    Attributes:
        probs: (K, M), with rows that sum to 1.
    """

    probs: Array = parameter(SIMPLEX)

    def check_shapes(self) -> None:
        checks.shape("probs", self.probs, ("K", "M"))

    @property
    def num_states(self) -> int:
        return len(self.probs)

    @property
    def support(self) -> str:
        return f"be symbols from 0 to {self.probs.shape[-1] - 1}, or -1 where missing"

    def supports(self, y: Any) -> Any:
        return is_count(y) & (y < self.probs.shape[-1])

    def is_missing(self, y: Any) -> Any:
        return super().is_missing(y) | (y == -1)

    def placeholder(self) -> float:
        return 0.0

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return logspace.log(self.probs).T[y.astype(jnp.int32)]

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        return draw_symbols(key, self.probs, states)

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> Array:
        return count_symbols(y.astype(jnp.int32), weights, self.probs.shape[-1])

    def m_step(self, weight: Array, statistics: Any, free: Self) -> Self:
        return self.replace(probs=normalise(statistics, self.probs, free.probs))


def draw_symbols(key: Array, laws: Array, rows: Array) -> Array:
    """One symbol from each of the laws `laws[rows]`."""
    cumulative = jnp.cumsum(laws, -1)
    thresholds = (1 - jax.random.uniform(key, rows.shape, laws.dtype)) * cumulative[rows, -1]
    symbols = jnp.zeros_like(rows)
    for bit in reversed(range((laws.shape[-1] - 1).bit_length())):  # a binary search in each row
        higher = jnp.minimum(symbols + 2**bit, laws.shape[-1] - 1)
        symbols = jnp.where(cumulative[rows, higher - 1] < thresholds, higher, symbols)
    return symbols


def count_symbols(symbols: Array, weights: Array, size: int) -> Array:
    """(K, size): each state's weight on each symbol."""
    if len(symbols) == 1:  # a scatter would keep online EM's loop from being fused
        return weighted_sum(weights, jax.nn.one_hot(symbols[:, None], size, dtype=weights.dtype))
    return jax.ops.segment_sum(weights, symbols, size).T
