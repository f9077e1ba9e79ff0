"""Vectors of counts with a given total."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import special
from jaxhmm._utils import checks
from jaxhmm.constraints import SIMPLEX, normalise
from jaxhmm.emissions.counts import Counts
from jaxhmm.parameters import Parameter, parameter


class Multinomial(Counts):
    """How often each of M outcomes came up. The number of trials is each observation's own sum.

    Attributes:
        probs: (K, M), with rows that sum to 1.
        trials: The number of trials that `sample` draws.

    Example:
        >>> family = jh.emissions.Multinomial(probs=[[0.6, 0.3, 0.1], [0.1, 0.3, 0.6]], trials=6)
        >>> family.num_states, family.event_shape
        (2, (3,))
    """

    vectors: ClassVar[bool | None] = True

    probs: Parameter = parameter(SIMPLEX)
    trials: int = eqx.field(default=1, static=True)

    def check_shapes(self) -> None:
        checks.shape("probs", self.probs, ("K", "M"))
        checks.count("trials", self.trials)

    @classmethod
    def like(cls, y: Any, states: int, inputs: Any = None) -> Self:
        counts = np.nansum(y, 0) + 1
        return cls(np.tile(counts / counts.sum(), (states, 1)), round(float(np.nanmean(np.sum(y, -1)))))

    @property
    def num_states(self) -> int:
        return len(self.probs)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.probs.shape[-1:]

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        trials = y.sum(-1, keepdims=True)  # Poisson counts, given their sum
        apart = special.poisson_log_prob(y[:, None], trials[:, None] * self.probs[None]).sum(-1)
        return apart - special.poisson_log_prob(trials, trials)

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        return jax.random.multinomial(key, self.trials, self.probs[states], dtype=self.probs.dtype).astype(jnp.int32)

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> Array:
        return jnp.matmul(weights.T, y, precision="highest")

    def m_step(self, weight: Array, statistics: Any, free: Self) -> Self:
        return self.edit(probs=normalise(statistics, self.probs, free.probs))
