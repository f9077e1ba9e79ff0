"""Normally distributed scalars."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxhmm import checks
from jaxhmm.constraints import POSITIVE
from jaxhmm.emissions.base import Emission, weighted_sum
from jaxhmm.parameters import parameter

RELATIVE_FLOOR = 1e-10  # of the data's variance


class Gaussian(Emission):
    """Normal observations.

    Attributes:
        mean: (K,).
        variance: (K,), or a scalar that all states share.
    """

    mean: Array = parameter()
    variance: Array = parameter(POSITIVE)

    def check_shapes(self) -> None:
        checks.shape("mean", self.mean, ("K",))
        checks.shape("variance", self.variance, self.mean.shape, ())

    @property
    def num_states(self) -> int:
        return len(self.mean)

    def units(self) -> dict[str, Array]:
        return {"mean": self._deviation}

    def placeholder(self) -> Array:
        return self.mean[0]

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return -0.5 * (self._standardise(y) ** 2 + (jnp.log(self.variance) + math.log(2 * math.pi))[None])

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        return self.mean[states] + self._deviation[states] * jax.random.normal(key, states.shape, self.mean.dtype)

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        # Moments of raw values would cancel under an offset, and underflow in amperes.
        residuals = self._standardise(y)
        return weighted_sum(weights, residuals), weighted_sum(weights, residuals**2)

    def m_step(self, weight: Array, statistics: Any, free: Self) -> Self:
        first, second = statistics
        step = jnp.where(free.mean, first / weight, 0)
        squares = second - step * first
        ratio = squares / weight if self.variance.ndim else squares.sum() / weight.sum()
        return self.replace(mean=self.mean + step * self._deviation, variance=self.variance * ratio)

    def rebase(self, weight: Array, statistics: Any, new: Self) -> tuple[Array, Array]:
        first, second = statistics
        step, scale = (new.mean - self.mean) / self._deviation, self._deviation / new._deviation
        centred = first - step * weight
        return centred * scale, (second - step * (first + centred)) * scale**2

    def floored(self, spread: Array) -> tuple[Self, Array]:
        floor = variance_floor(spread, self.mean if self.variance.ndim else abs(self.mean).min())
        low = self.variance <= floor
        return self.replace(variance=jnp.where(low, floor, self.variance)), jnp.broadcast_to(low, self.mean.shape)

    @property
    def _deviation(self) -> Array:
        return jnp.broadcast_to(jnp.sqrt(self.variance), self.mean.shape)

    def _standardise(self, y: Array) -> Array:
        return (y[:, None] - self.mean[None]) / self._deviation[None]


def variance_floor(spread: Array, mean: Array) -> Array:
    """A tiny share of the data's variance, or what floats can resolve around `mean` if that is more."""
    info = jnp.finfo(mean.dtype)
    resolution = (2 * info.eps * jax.lax.stop_gradient(mean)) ** 2
    return jnp.maximum(jnp.maximum(RELATIVE_FLOOR * spread, resolution), 16 * info.tiny)
