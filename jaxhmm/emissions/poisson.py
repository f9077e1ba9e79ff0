"""Poisson counts."""

import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from jaxhmm import checks
from jaxhmm.constraints import NON_NEGATIVE
from jaxhmm.emissions.base import Emission, is_count, weighted_sum
from jaxhmm.parameters import parameter


class Poisson(Emission):
    """Counts.

    Attributes:
        rate: (K,) the means. A state whose rate is 0 emits only zeros.
    """

    rate: Array = parameter(NON_NEGATIVE)

    def check_shapes(self) -> None:
        checks.shape("rate", self.rate, ("K",))

    @property
    def num_states(self) -> int:
        return len(self.rate)

    @property
    def support(self) -> str:
        return "be counts (whole numbers, not negative), or NaN where missing"

    def supports(self, y: Any) -> Any:
        return is_count(y)

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return poisson_log_prob(y[:, None], self.rate[None])

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        return jax.random.poisson(key, self.rate[states])

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> Array:
        return weighted_sum(weights, y[:, None])

    def m_step(self, weight: Array, statistics: Any, free: Self) -> Self:
        return self.replace(rate=statistics / weight)


def poisson_log_prob(count: Array, rate: Array) -> Array:
    """The log-probability, as its value at rate = count less a deviance.

    The usual count * log(rate) - rate - log(count!) cancels: in float32 it is a nat off at a million.
    """
    n, mean = jnp.maximum(count, 1), jnp.where(rate == 0, 1, rate)
    peak = -0.5 * jnp.log(2 * math.pi * n) - stirling_error(n)
    value = jnp.where(count == 0, -mean, peak - deviance(n, mean))
    return jnp.where(rate == 0, jnp.where(count == 0, 0, -jnp.inf).astype(value.dtype), value)


def stirling_error(n: Array) -> Array:
    """log(n!) - log(sqrt(2 pi n) (n / e)^n), for n > 0."""
    threshold = 4 if n.dtype == jnp.float32 else 16
    small, large = jnp.minimum(n, threshold), jnp.maximum(n, threshold)
    direct = gammaln(small + 1) - (small + 0.5) * jnp.log(small) + small - 0.5 * math.log(2 * math.pi)
    series = jnp.polyval(jnp.array([1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12], n.dtype), 1 / large**2) / large
    return jnp.where(n < threshold, direct, series)


def deviance(n: Array, mean: Array) -> Array:
    """n log(n / mean) + mean - n, for positive arguments, by its series in v where they are close."""
    v = (n - mean) / (n + mean)
    terms = 4 if v.dtype == jnp.float32 else 8
    series = functools.reduce(lambda rest, j: rest * v**2 + 1 / (2 * j + 1), range(terms, 0, -1), jnp.zeros_like(v))
    return jnp.where(abs(v) < 0.1, (n - mean) * v + 2 * n * v**3 * series, mean - n - n * jnp.log(mean / n))
