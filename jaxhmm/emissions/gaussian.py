"""Normally distributed scalars, and their relatives."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betainc, ndtr

from jaxhmm import special
from jaxhmm._utils import checks
from jaxhmm.constraints import POSITIVE
from jaxhmm.emissions.base import Emission, is_positive, least_weight, moments, weighted_sum
from jaxhmm.parameters import Parameter, parameter

RELATIVE_FLOOR = 1e-10  # of the data's variance


class Gaussian(Emission):
    """Normal observations.

    Attributes:
        mean: (K,).
        variance: (K,), or a scalar that all states share.

    Example:
        >>> family = jh.emissions.Gaussian(mean=[0.0, 2.0], variance=1.0)
        >>> family.num_states, family.event_shape
        (2, ())
    """

    mean: Parameter = parameter()
    variance: Parameter = parameter(POSITIVE)

    def check_shapes(self) -> None:
        checks.shape("mean", self.mean, ("K",))
        checks.shape("variance", self.variance, self.mean.shape, ())

    @classmethod
    def like(cls, y: Any, states: int, inputs: Any = None, tied: bool = False) -> Self:
        mean, variance = moments(y, states)
        return cls(mean, variance[0] if tied else variance)

    @property
    def num_states(self) -> int:
        return len(self.mean)

    def units(self) -> dict[str, Array]:
        return {"mean": (self.variance if self.variance.ndim == self.mean.ndim else self.variance[None]) ** 0.5}

    def placeholder(self) -> Array:
        return self.mean[0]

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return -0.5 * (self._standardise(y) ** 2 + (jnp.log(self.variance) + special.LOG_TWO_PI).reshape(1, -1))

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        return self.mean[states] + self._deviation[states] * jax.random.normal(key, states.shape, self.mean.dtype)

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        # Moments of raw values would cancel under an offset, and underflow in amperes.
        residuals = self._standardise(y)
        return weighted_sum(weights, residuals), weighted_sum(weights, residuals**2)

    def m_step(self, weight: Array, statistics: Any, free: Self) -> Self:
        step, squares = _recentre(weight, statistics[0], statistics[1], free.mean)
        ratio = squares / weight if self.variance.ndim else squares.sum() / weight.sum()
        return self.edit(mean=self.mean + step * self._deviation, variance=self.variance * ratio)

    def rebase(self, weight: Array, statistics: Any, new: Self) -> tuple[Array, Array]:
        step, scale = (new.mean - self.mean) / self._deviation, self._deviation / new._deviation
        return _rebase(weight, statistics, step, scale)

    def floored(self, spread: Array) -> tuple[Self, Array]:
        floor = variance_floor(spread, self.mean if self.variance.ndim else abs(self.mean).min())
        low = self.variance <= floor
        return self.edit(variance=jnp.where(low, floor, self.variance)), jnp.broadcast_to(low, self.mean.shape)

    def tails(self, y: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        return ndtr(self._standardise(y)), ndtr(-self._standardise(y))

    @property
    def _deviation(self) -> Array:
        return jnp.broadcast_to(jnp.sqrt(self.variance), self.mean.shape)

    def _standardise(self, y: Array) -> Array:
        return (y[:, None] - self.mean[None]) / self._deviation[None]


class LogNormal(Gaussian):
    """Positive observations whose logarithms are normal.

    Attributes:
        mean: (K,) of the logarithm.
        variance: Of the logarithm: (K,), or a scalar that all states share.

    Example:
        >>> family = jh.emissions.LogNormal(mean=[0.0, 2.0], variance=[1.0, 0.5])
        >>> family.num_states, family.event_shape
        (2, ())
    """

    @classmethod
    def like(cls, y: Any, states: int, inputs: Any = None, tied: bool = False) -> Self:
        return super().like(np.log(np.where(y > 0, y, 1)[~np.isnan(y)]), states, tied=tied)

    @property
    def support(self) -> str:
        return "be positive and finite"

    def supports(self, y: Any) -> Any:
        return is_positive(y)

    def placeholder(self) -> Array:
        return jnp.exp(self.mean[0])

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return super().log_prob(y) - jnp.log(y)[:, None]

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        return jnp.exp(super().sample(key, states))

    def floored(self, spread: Array) -> tuple[Self, Array]:
        return super().floored(jnp.ones_like(spread))

    def _standardise(self, y: Array) -> Array:
        return super()._standardise(jnp.log(y))


class StudentT(Emission):
    """Observations with heavy tails.

    Attributes:
        location: (K,).
        scale: (K,).
        df: (K,) the degrees of freedom.

    Example:
        >>> family = jh.emissions.StudentT(location=[0.0, 2.0], scale=[1.0, 1.0], df=[3.0, 9.0])
        >>> family.num_states, family.event_shape
        (2, ())
    """

    location: Parameter = parameter()
    scale: Parameter = parameter(POSITIVE)
    df: Parameter = parameter(POSITIVE)

    def check_shapes(self) -> None:
        checks.shape("location", self.location, ("K",))
        checks.shape("scale", self.scale, self.location.shape)
        checks.shape("df", self.df, self.location.shape)

    @classmethod
    def like(cls, y: Any, states: int, inputs: Any = None) -> Self:
        mean, variance = moments(np.clip(y, *np.nanquantile(y, [0.02, 0.98])), states)
        return cls(mean, np.sqrt(variance), np.full(states, 5.0))

    @property
    def num_states(self) -> int:
        return len(self.location)

    def units(self) -> dict[str, Array]:
        return {"location": self.scale}

    def placeholder(self) -> Array:
        return self.location[0]

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        half = self.df / 2
        ratio = half * jnp.log1p(1 / self.df) - 0.5 + special.stirling_error(half + 0.5) - special.stirling_error(half)
        peak = ratio - 0.5 * special.LOG_TWO_PI - jnp.log(self.scale)
        return peak[None] - (half + 0.5)[None] * jnp.log1p(self._standardise(y) ** 2 / self.df[None])

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        noise = jax.random.t(key, self.df[states], states.shape, self.df.dtype)
        return self.location[states] + self.scale[states] * noise

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> tuple[Array, ...]:
        # An observation is normal given a hidden gamma precision, whose posterior is gamma too.
        residuals = self._standardise(y)
        precision = (self.df + 1)[None] / (self.df[None] + residuals**2)
        excess = special.excess(precision) + special.log_minus_digamma((self.df + 1) / 2)[None]
        terms = precision, precision * residuals, precision * residuals**2, excess
        return tuple(weighted_sum(weights, term) for term in terms)

    def m_step(self, weight: Array, statistics: Any, free: Self) -> Self:
        precision, first, second, excess = statistics
        step, squares = _recentre(jnp.maximum(precision, least_weight(weight)), first, second, free.location)
        return self.edit(
            location=self.location + step * self.scale,
            scale=self.scale * jnp.sqrt(jnp.maximum(squares / weight, least_weight(weight))),
            df=2 * special.gamma_shape(excess / weight),
        )

    def rebase(self, weight: Array, statistics: Any, new: Self) -> tuple[Array, ...]:
        step, scale = (new.location - self.location) / self.scale, self.scale / new.scale
        return statistics[0], *_rebase(statistics[0], statistics[1:3], step, scale), statistics[3]

    def floored(self, spread: Array) -> tuple[Self, Array]:
        # Outliers make the data's variance no measure of the scale, so the floor is far lower.
        floor = jnp.sqrt(variance_floor(RELATIVE_FLOOR * spread, self.location))
        return self.edit(scale=jnp.maximum(self.scale, floor)), self.scale <= floor

    def tails(self, y: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        residuals, df = jnp.broadcast_arrays(self._standardise(y), self.df[None])
        beyond = betainc(df / 2, jnp.full_like(df, 0.5), df / (df + residuals**2)) / 2
        return jnp.where(residuals < 0, beyond, 1 - beyond), jnp.where(residuals < 0, 1 - beyond, beyond)

    def _standardise(self, y: Array) -> Array:
        return (y[:, None] - self.location[None]) / self.scale[None]


def variance_floor(spread: Array, mean: Array) -> Array:
    """A tiny share of the data's variance, or what floats can resolve around `mean` if that is more."""
    info = jnp.finfo(mean.dtype)
    resolution = (2 * info.eps * jax.lax.stop_gradient(mean)) ** 2
    return jnp.maximum(jnp.maximum(RELATIVE_FLOOR * spread, resolution), 16 * info.tiny)


def _recentre(weight: Array, first: Array, second: Array, free: Any) -> tuple[Array, Array]:
    """The best step of the centre, and the sum of squares about the new one."""
    step = jnp.where(free, first / weight, 0)
    return step, second - step * first


def _rebase(weight: Array, sums: Any, step: Array, scale: Array) -> tuple[Array, Array]:
    first, second = sums
    centred = first - step * weight
    return centred * scale, (second - step * (first + centred)) * scale**2
