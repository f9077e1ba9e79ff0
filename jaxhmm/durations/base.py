"""What a family of durations provides."""

import abc
from typing import Self

import jax.numpy as jnp
from jax import Array

from jaxhmm.engine import logspace
from jaxhmm.parameters import Parameters


class Duration(Parameters):
    """The law of how many steps a visit to each of K states lasts."""

    @property
    @abc.abstractmethod
    def num_states(self) -> int:
        """K."""

    @abc.abstractmethod
    def log_table(self) -> tuple[Array, Array | None]:
        """The `log_durations` (K, D + 1) and `log_tail` (K, 2) of `engine.Dynamics`."""

    def m_step(self, counts: Array, tail_counts: Array | None, free: Self) -> Self:
        """The family that best fits expected counts of the entries of `log_table`.

        `free` has a boolean mask in each field. The fitter restores the entries that are not free.
        """
        raise NotImplementedError(f"{type(self).__name__} has no `m_step`, which EM needs; use fit_gradient")


def log_tail(rate: Array) -> Array:
    """The weights of ending and of going on, for a geometric tail that ends at `rate` per step."""
    return jnp.stack([logspace.log(rate), logspace.log_complement(rate)], -1)


def tail_rate(counts: Array, old: Array) -> Array:
    total = counts.sum(-1)
    return jnp.where(total > 0, logspace.divide(counts[:, 0], total), old)
