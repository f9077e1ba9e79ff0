"""What a family of durations provides."""

import abc
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm._utils import checks
from jaxhmm.engine import logspace
from jaxhmm.parameters import Parameters


class Duration(Parameters):
    """The distribution of how many steps a visit to each of K states lasts."""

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

    @classmethod
    def like(cls, mean: np.ndarray, max_duration: int) -> Self:
        """A broad distribution with about these (K,) means, each above 1, for `initialize`."""
        raise NotImplementedError(f"{cls.__name__} cannot be built from data alone; pass an instance of it")

    @property
    def limits(self) -> np.ndarray:
        """(K,) the duration at which each state's distribution ends, or its geometric tail starts."""
        return np.full(self.num_states, eqx.filter_eval_shape(self.log_table)[0].shape[1] - 1)

    @property
    def may_be_empty(self) -> bool:
        """Whether a visit could last no steps. A family that rules this out compiles sooner."""
        return True

    def grown(self, longest: int) -> Self | None:
        """The family listed up to `longest` steps, if its limit is only a default that a fit may raise."""
        return None

    def probabilities(self, longest: int) -> Array:
        """(K, longest + 1) the probabilities of lasting 0, 1, ..., `longest` steps."""
        checks.count("longest", longest)
        table, tail = self.log_table()
        return jnp.exp(extend(table, tail, max(longest + 1, table.shape[1]))[0][:, : longest + 1])


def log_tail(rate: Array) -> Array:
    """The weights of ending and of going on, for a geometric tail that ends at `rate` per step."""
    return jnp.stack([logspace.log(rate), logspace.log_complement(rate)], -1)


def tail_rate(counts: Array, old: Array) -> Array:
    total = counts.sum(-1)
    return jnp.where(total > 0, logspace.divide(counts[:, 0], total), old)


def with_tail(head: Array, reach: Array, tail: Array, limits: Any) -> Array:
    """The table that is `head` below each state's limit, and spreads the weight `reach` geometrically from there."""
    columns = np.arange(head.shape[1])[None]
    extra, stay = columns - np.reshape(limits, (-1, 1)), tail[:, 1:]
    lingering = jnp.where(
        stay == -jnp.inf, jnp.where(extra > 0, stay, 0), extra.astype(stay.dtype) * logspace.finite(stay)
    )
    return jnp.where(extra < 0, head, reach[:, None] + lingering + jnp.where(columns < columns.max(), tail[:, :1], 0))


def extend(table: Array, tail: Array | None, longest: int) -> tuple[Array, Array]:
    """The same distribution, in a table that runs to `longest`."""
    tail = log_tail(jnp.ones_like(table[:, 0])) if tail is None else tail
    head = jnp.pad(table, ((0, 0), (0, longest + 1 - table.shape[1])))
    return with_tail(head, table[:, -1], tail, table.shape[1] - 1), tail
