"""What the recursions read: every log-weight of a batch, and the rescaling that they share."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxhmm.engine import logspace
from jaxhmm.engine.loops import Loops


class Weights(NamedTuple):
    """Log-weights that hold at every position, or the expected counts that are derivatives by them.

    A semi-Markov model has a window of R rows, where row r holds the segments that have lasted r + 1
    steps, and is scanned in blocks of W positions. Fields that a model lacks are None.
    """

    initial: Any  # (K,)
    closing: Any  # (K,), or (R, K): weight of the last segment
    transitions: Any = None  # (K, K)
    durations: Any = None  # (R + W, K): weight of ending after r + 1 steps
    lingering: Any = None  # (W + 1, K): weight of r more steps in the geometric tail
    alive: Any = None  # (R, K): 0, or -inf for a row whose segments can neither end later nor be the last
    entries: Any = None  # (K, K): in place of `initial`, a row for each state that may come before a span


class Scores(NamedTuple):
    """Log-weights of each position, or the posteriors that are derivatives by them."""

    emissions: Any  # (T, K), or Deferred
    segment_ends: Any = None  # (T, K)
    arrivals: Any = None  # (T, K, K): transitions into each position, in place of constant ones
    first: Any = None  # (T,): where the sequence starts, once sequences are aligned at their ends
    uniforms: Any = None  # (T,): for drawing a path


class Lattice(NamedTuple):
    """A batch. Each array has a batch axis beside those shown, of size 1 if all sequences share it.

    The batch axis comes first outside the recursions, and last inside them.
    """

    weights: Weights
    scores: Scores


class Scale(NamedTuple):
    """The sum of all that was subtracted from the carry, with its rounding error kept apart."""

    total: Array
    error: Array

    @classmethod
    def start(cls, like: Array) -> "Scale":
        return cls(jnp.zeros_like(like[0]), jnp.zeros_like(like[0]))

    def absorb(self, loops: Loops, carried: Array, emissions: Array) -> tuple["Scale", Array]:
        """Take from `emissions` what keeps the best of `carried + emissions` near 0.

        The subtraction comes before any addition, so that an outlier does not round the carry.
        """
        shift = logspace.offset(loops.max(jnp.add, carried, emissions))
        return self.add(shift), emissions - shift

    def add(self, shift: Array) -> "Scale":
        total = self.total + shift
        taken = total - self.total
        return Scale(total, self.error + ((self.total - (total - taken)) + (shift - taken)))

    def restore(self, value: Array) -> Array:
        return self.total + (self.error + value)
