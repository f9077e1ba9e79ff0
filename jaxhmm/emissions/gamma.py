"""Waiting times and lengths."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammainc, gammaincc

from jaxhmm import special
from jaxhmm._utils import checks
from jaxhmm.constraints import POSITIVE
from jaxhmm.emissions.base import Emission, is_positive, least_weight, moments, weighted_sum
from jaxhmm.emissions.gaussian import RELATIVE_FLOOR, variance_floor
from jaxhmm.parameters import Parameter, parameter


class Exponential(Emission):
    """Exponential observations.

    Attributes:
        rate: (K,) 1 over the means.

    Example:
        >>> family = jh.emissions.Exponential(rate=[10.0, 0.5])
        >>> family.num_states, family.event_shape
        (2, ())
    """

    rate: Parameter = parameter(POSITIVE)

    def check_shapes(self) -> None:
        checks.shape("rate", self.rate, ("K",))

    @classmethod
    def like(cls, y: Any, states: int, inputs: Any = None) -> Self:
        return cls(1 / np.sqrt(moments(y, states)[1]))

    @property
    def num_states(self) -> int:
        return len(self.rate)

    @property
    def support(self) -> str:
        return "be finite and not negative"

    def supports(self, y: Any) -> Any:
        return is_positive(y) | (y == 0)

    def placeholder(self) -> float:
        return 0.0

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return jnp.log(self.rate)[None] - y[:, None] * self.rate[None]

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        return jax.random.exponential(key, states.shape, self.rate.dtype) / self.rate[states]

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> Array:
        return weighted_sum(weights, y[:, None])

    def m_step(self, weight: Array, statistics: Any, free: Self) -> Self:
        return self.edit(rate=self.rate / jnp.maximum(statistics * self.rate / weight, least_weight(weight)))

    def floored(self, spread: Array) -> tuple[Self, Array]:
        ceiling = jax.lax.rsqrt(variance_floor(RELATIVE_FLOOR * spread, jnp.zeros_like(self.rate)))
        return self.edit(rate=jnp.minimum(self.rate, ceiling)), self.rate >= ceiling

    def tails(self, y: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        exponent = -y[:, None] * self.rate[None]
        return -jnp.expm1(exponent), jnp.exp(exponent)


class Gamma(Emission):
    """Positive observations, with standard deviation mean / sqrt(shape).

    Attributes:
        mean: (K,).
        shape: (K,).

    Example:
        >>> family = jh.emissions.Gamma(mean=[1.0, 10.0], shape=[0.8, 6.0])
        >>> family.num_states, family.event_shape
        (2, ())
    """

    mean: Parameter = parameter(POSITIVE)
    shape: Parameter = parameter(POSITIVE)

    def check_shapes(self) -> None:
        checks.shape("mean", self.mean, ("K",))
        checks.shape("shape", self.shape, self.mean.shape)

    @classmethod
    def like(cls, y: Any, states: int, inputs: Any = None) -> Self:
        mean, variance = moments(np.where(y <= 0, 1, y), states)
        return cls(mean, mean**2 / variance)

    @property
    def num_states(self) -> int:
        return len(self.mean)

    @property
    def support(self) -> str:
        return "be positive and finite"

    def supports(self, y: Any) -> Any:
        return is_positive(y)

    def units(self) -> dict[str, Array]:
        return {"mean": (1 + self.shape) ** -0.5}

    def placeholder(self) -> Array:
        return self.mean[0]

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return special.gamma_log_density(y[:, None], self.mean[None], self.shape[None])

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        draws = jax.random.gamma(key, self.shape[states], dtype=self.mean.dtype) * (self.mean / self.shape)[states]
        return jnp.maximum(draws, jnp.finfo(draws.dtype).tiny)

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        ratios = y[:, None] / self.mean[None]
        return weighted_sum(weights, ratios), weighted_sum(weights, special.excess(ratios))

    def m_step(self, weight: Array, statistics: Any, free: Self) -> Self:
        ratio = jnp.where(free.mean, statistics[0] / weight, 1)
        shape = special.gamma_shape(statistics[1] / weight - special.excess(ratio))
        return self.edit(mean=self.mean * ratio, shape=shape)

    def rebase(self, weight: Array, statistics: Any, new: Self) -> tuple[Array, Array]:
        (ratios, excess), scale = statistics, self.mean / new.mean
        return ratios * scale, excess + (ratios - weight) * (scale - 1) + weight * special.excess(scale)

    def floored(self, spread: Array) -> tuple[Self, Array]:
        return self.edit(shape=jnp.minimum(self.shape, special.LARGEST_SHAPE)), self.shape >= special.LARGEST_SHAPE

    def tails(self, y: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        scaled = y[:, None] * (self.shape / self.mean)[None]
        return gammainc(self.shape[None], scaled), gammaincc(self.shape[None], scaled)
