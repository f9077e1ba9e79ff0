"""Lengths and lifetimes whose hazard is a power."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import special
from jaxhmm._utils import checks
from jaxhmm.constraints import POSITIVE
from jaxhmm.emissions.base import is_positive, moments
from jaxhmm.emissions.newton import Newton
from jaxhmm.parameters import Parameter, parameter

LARGEST_SHAPE = special.LARGEST_SHAPE**0.5  # the distribution is then as narrow as the narrowest gamma


class Weibull(Newton):
    """Positive observations, which exceed y with probability exp(-(y / scale)^shape).

    Attributes:
        scale: (K,).
        shape: (K,). At 1 the distribution is exponential.

    Example:
        >>> family = jh.emissions.Weibull(scale=[1.0, 10.0], shape=[0.8, 3.0])
        >>> family.num_states, family.event_shape
        (2, ())
    """

    scale: Parameter = parameter(POSITIVE)
    shape: Parameter = parameter(POSITIVE)

    def check_shapes(self) -> None:
        checks.shape("scale", self.scale, ("K",))
        checks.shape("shape", self.shape, self.scale.shape)

    @classmethod
    def like(cls, y: Any, states: int, inputs: Any = None) -> Self:
        mean, variance = moments(np.log(np.where(y <= 0, 1, y)), states)
        shape = math.pi / np.sqrt(6 * variance)
        return cls(np.exp(mean + np.euler_gamma / shape), shape)

    @property
    def num_states(self) -> int:
        return len(self.scale)

    @property
    def groups(self) -> tuple[int, int]:
        return self.num_states, 1

    @property
    def support(self) -> str:
        return "be positive and finite"

    def supports(self, y: Any) -> Any:
        return is_positive(y)

    def units(self) -> dict[str, Array]:
        return {"scale": 1 / self.shape}

    def placeholder(self) -> Array:
        return self.scale[0]

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        power = self._log_hazard(y)
        return jnp.log(self.shape)[None] - jnp.log(y)[:, None] + power - jnp.exp(power)

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        draws = jax.random.exponential(key, states.shape, self.scale.dtype) ** (1 / self.shape[states])
        return jnp.maximum(self.scale[states] * draws, jnp.finfo(draws.dtype).tiny)

    def floored(self, spread: Array) -> tuple[Self, Array]:
        return self.edit(shape=jnp.minimum(self.shape, LARGEST_SHAPE)), self.shape >= LARGEST_SHAPE

    def tails(self, y: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        hazard = jnp.exp(self._log_hazard(y))
        return -jnp.expm1(-hazard), jnp.exp(-hazard)

    def _log_hazard(self, y: Array) -> Array:
        """log (y / scale)^shape, held below where its exponential's derivatives would overflow."""
        power = self.shape[None] * jnp.log(y[:, None] / self.scale[None])
        return jnp.minimum(power, 0.8 * math.log(jnp.finfo(power.dtype).max))
