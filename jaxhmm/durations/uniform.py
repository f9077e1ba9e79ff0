"""Durations with nothing to fit."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm._utils import checks
from jaxhmm._utils.checks import Numbers
from jaxhmm.durations.base import Duration
from jaxhmm.engine.dynamics import MAX_DURATION
from jaxhmm.parameters import Field


class Uniform(Duration):
    """Every duration from `shortest` to `longest`, inclusive, is as likely.

    Attributes:
        shortest: K whole numbers, which may be 0.
        longest: K whole numbers.

    Example:
        >>> durations = jh.durations.Uniform(shortest=[1], longest=[2])
        >>> np.asarray(durations.probabilities(3), float).round(2).tolist()
        [[0.0, 0.5, 0.5, 0.0]]
    """

    shortest: Field[Numbers, tuple[int, ...]] = eqx.field(
        static=True, converter=lambda x: checks.integers("shortest", x)
    )
    longest: Field[Numbers, tuple[int, ...]] = eqx.field(static=True, converter=lambda x: checks.integers("longest", x))

    def check_shapes(self) -> None:
        checks.shape("longest", self.longest, (self.num_states,))
        good = (self.limits >= self.shortest) & (self.limits <= MAX_DURATION)
        checks.require("longest", self.limits, good, f"be from `shortest` to {MAX_DURATION}")

    @property
    def num_states(self) -> int:
        return len(self.shortest)

    @property
    def limits(self) -> np.ndarray:
        return np.array(self.longest)

    @property
    def may_be_empty(self) -> bool:
        return 0 in self.shortest

    def log_table(self) -> tuple[Array, None]:
        steps = np.arange(max(*self.longest, 1) + 1)
        possible = np.less_equal.outer(self.shortest, steps) & np.greater_equal.outer(self.longest, steps)
        return jnp.asarray(np.where(possible, -np.log(possible.sum(1, keepdims=True)), -np.inf)), None


class Fixed(Uniform):
    """Each state lasts a set number of steps.

    Args:
        length: K whole numbers.

    Example:
        >>> durations = jh.durations.Fixed(length=[2])
        >>> np.asarray(durations.probabilities(3), float).round(2).tolist()
        [[0.0, 0.0, 1.0, 0.0]]
    """

    def __init__(self, length: Any):
        self.shortest = self.longest = checks.integers("length", length)
