"""Sums of many terms that lose nothing to rounding."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Sum(NamedTuple):
    """A compensated sum: the rounding error of each addition is found exactly (Knuth's TwoSum), and kept apart."""

    total: Array
    error: Array

    @classmethod
    def zeros_like(cls, like: Array) -> Sum:
        return cls(jnp.zeros_like(like), jnp.zeros_like(like))

    def add(self, term: Array) -> Sum:
        total = self.total + term
        taken = total - self.total
        return Sum(total, self.error + ((self.total - (total - taken)) + (term - taken)))

    def plus(self, term: Array | float) -> Array:
        """The value of the sum, with one last term."""
        return self.total + (self.error + term)
