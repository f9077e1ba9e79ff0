"""Memoryless durations."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm._utils import checks
from jaxhmm.constraints import PROBABILITY
from jaxhmm.durations.base import Duration, log_tail, tail_rate
from jaxhmm.parameters import Parameter, parameter


class Geometric(Duration):
    """Unbounded durations of 1 step or more: P(d) = rate * (1 - rate)^(d - 1), with mean 1 / rate.

    Attributes:
        rate: (K,) the probability of ending at each step.

    Example:
        >>> durations = jh.durations.Geometric(rate=[0.4])
        >>> np.asarray(durations.probabilities(3), float).round(2).tolist()
        [[0.0, 0.4, 0.24, 0.14]]
    """

    rate: Parameter = parameter(PROBABILITY)

    def check_shapes(self) -> None:
        checks.shape("rate", self.rate, ("K",))

    @classmethod
    def like(cls, mean: np.ndarray, max_duration: int) -> Self:
        return cls(1 / mean)

    @property
    def num_states(self) -> int:
        return len(self.rate)

    @property
    def limits(self) -> np.ndarray:
        return np.ones(self.num_states, int)

    @property
    def may_be_empty(self) -> bool:
        return False

    def log_table(self) -> tuple[Array, Array]:
        return jnp.stack([jnp.full_like(self.rate, -jnp.inf), jnp.zeros_like(self.rate)], -1), log_tail(self.rate)

    def m_step(self, counts: Array, tail_counts: Array | None, free: Self) -> Self:
        assert tail_counts is not None
        return self.edit(rate=tail_rate(tail_counts, self.rate))
