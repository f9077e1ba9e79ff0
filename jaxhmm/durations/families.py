"""Durations with a few parameters for each state.

`max_duration` is one number, or one for each state. Up to it the distribution is exact, and from there a
segment ends at each step with the chance that it had there, so no probability is lost.
"""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr

from jaxhmm import special
from jaxhmm._utils.checks import Numbers
from jaxhmm.constraints import NON_NEGATIVE, POSITIVE
from jaxhmm.durations.parametric import Parametric, limits_of
from jaxhmm.engine import logspace
from jaxhmm.parameters import Field, Parameter, parameter

SERIES_TERMS = 256


class Poisson(Parametric):
    """`shift` steps plus a Poisson count.

    Attributes:
        rate: (K,) the count's mean.
        max_duration: Where the geometric tail starts: one number, or one for each state.
        shift: The shortest duration.

    Example:
        >>> durations = jh.durations.Poisson(rate=[2.0], max_duration=10)
        >>> np.asarray(durations.probabilities(3), float).round(2).tolist()
        [[0.0, 0.14, 0.27, 0.27]]
    """

    rate: Parameter = parameter(NON_NEGATIVE)
    max_duration: Field[Numbers, tuple[int, ...]] = eqx.field(static=True, converter=limits_of)
    shift: int = eqx.field(default=1, static=True)

    @classmethod
    def like(cls, mean: np.ndarray, max_duration: int) -> Self:
        return cls(mean - 1, (max_duration,))

    @property
    def may_be_empty(self) -> bool:
        return self.shift == 0

    def log_prob(self, steps: Array) -> Array:
        count = special.poisson_log_prob(jnp.maximum(steps - self.shift, 0), self.rate[:, None])
        return jnp.where(steps < self.shift, -jnp.inf, count)


class NegativeBinomial(Parametric):
    """`shift` steps plus a negative binomial count, whose variance is mean + mean^2 / shape.

    Attributes:
        mean: (K,) the count's mean.
        shape: (K,). At 1 the distribution is geometric.
        max_duration: Where the geometric tail starts: one number, or one for each state.
        shift: The shortest duration.

    Example:
        >>> durations = jh.durations.NegativeBinomial(mean=[2.0], shape=[3.0], max_duration=10)
        >>> np.asarray(durations.probabilities(3), float).round(2).tolist()
        [[0.0, 0.22, 0.26, 0.21]]
    """

    mean: Parameter = parameter(NON_NEGATIVE)
    shape: Parameter = parameter(POSITIVE)
    max_duration: Field[Numbers, tuple[int, ...]] = eqx.field(static=True, converter=limits_of)
    shift: int = eqx.field(default=1, static=True)

    @classmethod
    def like(cls, mean: np.ndarray, max_duration: int) -> Self:
        return cls(mean - 1, np.ones_like(mean), (max_duration,))

    @property
    def may_be_empty(self) -> bool:
        return self.shift == 0

    def room(self) -> Array:
        """Any nearer to Poisson's distribution, rounding would hide the way back."""
        largest = (1 + self.mean) / jnp.sqrt(jnp.finfo(self.mean.dtype).eps)
        return jnp.stack([jnp.full_like(largest, jnp.inf), jnp.log(largest / self.shape)], 1)

    def log_prob(self, steps: Array) -> Array:
        count = special.negative_binomial_log_prob(
            jnp.maximum(steps - self.shift, 0), self.mean[:, None], self.shape[:, None], stacked=True
        )
        return jnp.where(steps < self.shift, -jnp.inf, count)


class Gamma(Parametric):
    """A gamma time, rounded up to whole steps.

    Attributes:
        mean: (K,) of the time before rounding.
        shape: (K,); that time's standard deviation is mean / sqrt(shape).
        max_duration: Where the geometric tail starts: one number, or one for each state.

    Example:
        >>> durations = jh.durations.Gamma(mean=[2.0], shape=[3.0], max_duration=10)
        >>> np.asarray(durations.probabilities(3), float).round(2).tolist()
        [[0.0, 0.19, 0.39, 0.25]]
    """

    mean: Parameter = parameter(POSITIVE)
    shape: Parameter = parameter(POSITIVE)
    max_duration: Field[Numbers, tuple[int, ...]] = eqx.field(static=True, converter=limits_of)

    @classmethod
    def like(cls, mean: np.ndarray, max_duration: int) -> Self:
        return cls(mean - 0.5, np.ones_like(mean), (max_duration,))

    @property
    def may_be_empty(self) -> bool:
        return False

    def log_prob(self, steps: Array) -> Array:
        """By quadrature, since JAX's incomplete gamma function has no second derivative and underflows."""
        mean, shape = self.mean[:, None], self.shape[:, None]
        # Only the part of a step within reach of the mode, or of the step's nearer end, has any mass.
        peak = jnp.clip(mean, steps[:, 2:] - 1, steps[:, 2:])
        reach = jnp.minimum(7 * mean / jnp.sqrt(shape) + 30 * mean / shape, 1)
        low, high = jnp.maximum(peak - reach, steps[:, 2:] - 1), jnp.minimum(peak + reach, steps[:, 2:])
        later = special.log_integral(lambda x: special.gamma_log_density(x, mean[None], shape[None]), low, high)
        # The density may be infinite at 0, so the first step comes from a series, unless it holds nearly everything.
        rate = shape / mean
        terms = special.poisson_log_prob(shape + jnp.arange(SERIES_TERMS, dtype=rate.dtype)[None], rate)
        brief = (rate - shape > 32) | ((shape > 1000) & (mean < 2))
        rest = jnp.minimum(jnp.exp(logspace.total(later, 1))[:, None], 1)
        first = jnp.where(brief, logspace.log_complement(rest), logspace.total(terms, 1)[:, None])
        return jnp.concatenate([jnp.full_like(first, -jnp.inf), first, later], 1)


class LogNormal(Parametric):
    """A log-normal time, rounded up to whole steps.

    Attributes:
        mean: (K,) of that time's logarithm.
        variance: (K,) of its logarithm.
        max_duration: Where the geometric tail starts: one number, or one for each state.

    Example:
        >>> durations = jh.durations.LogNormal(mean=[0.5], variance=[0.3], max_duration=10)
        >>> np.asarray(durations.probabilities(3), float).round(2).tolist()
        [[0.0, 0.18, 0.46, 0.22]]
    """

    mean: Parameter = parameter()
    variance: Parameter = parameter(POSITIVE)
    max_duration: Field[Numbers, tuple[int, ...]] = eqx.field(static=True, converter=limits_of)

    @classmethod
    def like(cls, mean: np.ndarray, max_duration: int) -> Self:
        return cls(np.log(mean - 0.5) - 0.5, np.ones_like(mean), (max_duration,))

    @property
    def may_be_empty(self) -> bool:
        return False

    def log_prob(self, steps: Array) -> Array:
        edges = self._standardise(steps[:, 1:])
        low, high = edges[:, :-1], edges[:, 1:]
        near, far = (_log_normal_tail(x) for x in (jnp.where(low > 0, low, -high), jnp.where(low > 0, high, -low)))
        later = near + logspace.log(jnp.maximum(-jnp.expm1(far - near), 0))
        return jnp.concatenate([jnp.full_like(near[:, :1], -jnp.inf), _log_normal_tail(-edges[:, :1]), later], 1)

    def log_rest(self, log_probs: Array, beyond: np.ndarray) -> Array:
        return _log_normal_tail(self._standardise(jnp.asarray(self.limits[:, None], log_probs.dtype)))[:, 0]

    def _standardise(self, steps: Array) -> Array:
        return (jnp.log(steps) - self.mean[:, None]) / jnp.sqrt(self.variance)[:, None]


def _log_normal_tail(x: Array) -> Array:
    return log_ndtr(-x, series_order=8)
