"""Counts."""

from collections.abc import Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betainc, gammainc, gammaincc

from jaxhmm import special
from jaxhmm._utils import checks
from jaxhmm.constraints import NON_NEGATIVE, POSITIVE, PROBABILITY
from jaxhmm.emissions.base import Emission, is_count, moments, weighted_sum
from jaxhmm.engine import logspace
from jaxhmm.parameters import Parameter, parameter

LEAST_LOG_CHANCE = -40.0  # below this, a binomial log-probability is linear in it


class Counts(Emission):
    """The base of families of whole numbers that are not negative."""

    @property
    def support(self) -> str:
        return "be counts (whole numbers, not negative), or NaN where missing"

    def supports(self, y: Any) -> Any:
        return is_count(y)

    def _with_ties(self, y: Array, below: Array, above: Array) -> tuple[Array, Array]:
        tie = jnp.exp(self.log_prob(y)) / 2
        return jnp.where(y[:, None] > 0, below, 0) + tie, above + tie


class Poisson(Counts):
    """Poisson counts.

    Attributes:
        rate: (K,) the means. A state whose rate is 0 emits only zeros.

    Example:
        >>> family = jh.emissions.Poisson(rate=[1.0, 8.0])
        >>> family.num_states, family.event_shape
        (2, ())
    """

    rate: Parameter = parameter(NON_NEGATIVE)

    def check_shapes(self) -> None:
        checks.shape("rate", self.rate, ("K",))

    @classmethod
    def like(cls, y: Any, states: int, inputs: Any = None) -> Self:
        return cls(np.maximum(moments(y, states)[0], 1 / len(y)))

    @property
    def num_states(self) -> int:
        return len(self.rate)

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return special.poisson_log_prob(y[:, None], self.rate[None])

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        return jax.random.poisson(key, self.rate[states])

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> Array:
        return weighted_sum(weights, y[:, None])

    def m_step(self, weight: Array, statistics: Any, free: Self) -> Self:
        return self.edit(rate=statistics / weight)

    def tails(self, y: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        return self._with_ties(y, gammaincc(y[:, None], self.rate[None]), gammainc(y[:, None] + 1, self.rate[None]))


class NegativeBinomial(Counts):
    """Overdispersed counts, with variance mean + mean^2 / shape.

    Attributes:
        mean: (K,).
        shape: (K,). The distribution tends to Poisson's as it grows.

    Example:
        >>> family = jh.emissions.NegativeBinomial(mean=[3.0, 40.0], shape=[1.5, 4.0])
        >>> family.num_states, family.event_shape
        (2, ())
    """

    mean: Parameter = parameter(NON_NEGATIVE)
    shape: Parameter = parameter(POSITIVE)

    def check_shapes(self) -> None:
        checks.shape("mean", self.mean, ("K",))
        checks.shape("shape", self.shape, self.mean.shape)

    @classmethod
    def like(cls, y: Any, states: int, inputs: Any = None) -> Self:
        return cls(Poisson.like(y, states).rate, np.full(states, 2.0))

    @property
    def num_states(self) -> int:
        return len(self.mean)

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return special.negative_binomial_log_prob(y[:, None], self.mean[None], self.shape[None])

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        factor_key, count_key = jax.random.split(key)
        factor = jax.random.gamma(factor_key, self.shape[states], dtype=self.mean.dtype) / self.shape[states]
        return jax.random.poisson(count_key, self.mean[states] * factor)

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        # A count is Poisson given a hidden gamma factor, whose posterior is gamma too.
        shape = y[:, None] + self.shape[None]
        excess = special.excess(shape / (self.mean + self.shape)[None]) + special.log_minus_digamma(shape)
        return weighted_sum(weights, y[:, None]), weighted_sum(weights, excess)

    def m_step(self, weight: Array, statistics: Any, free: Self) -> Self:
        return self.edit(mean=statistics[0] / weight, shape=special.gamma_shape(statistics[1] / weight))

    def tails(self, y: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        count, mean, shape = jnp.broadcast_arrays(y[:, None], self.mean[None], self.shape[None])
        below = betainc(shape, jnp.maximum(count, 1), shape / (mean + shape))
        return self._with_ties(y, below, betainc(count + 1, shape, mean / (mean + shape)))


class Binomial(Counts):
    """Successes in a fixed number of trials. If that varies, give successes and failures to a `Multinomial`.

    Attributes:
        probs: (K,) the probability of a success.
        trials: Their number. `initialize` takes the largest count for it, unless it is given an instance.

    Example:
        >>> family = jh.emissions.Binomial(probs=[0.1, 0.6], trials=12)
        >>> family.num_states, family.event_shape
        (2, ())
    """

    probs: Parameter = parameter(PROBABILITY)
    trials: int = eqx.field(static=True)

    def check_shapes(self) -> None:
        checks.shape("probs", self.probs, ("K",))
        checks.count("trials", self.trials, least=1)

    @classmethod
    def like(cls, y: Any, states: int, inputs: Any = None) -> Self:
        counts = y[is_count(y)]
        trials = int(counts.max(initial=1))
        return cls(np.full(states, (counts.sum() + 1) / (trials * len(counts) + 2)), trials)

    @property
    def num_states(self) -> int:
        return len(self.probs)

    @property
    def support(self) -> str:
        return f"be whole numbers from 0 to {self.trials}, or NaN where missing"

    def supports(self, y: Any) -> Any:
        return is_count(y) & (y <= int(self.trials))

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return self.moved_log_prob(y, {}, inputs)

    def moved_log_prob(self, y: Array, offsets: Mapping[str, Array], inputs: Array | None) -> Array:
        """Successes and failures are Poisson counts, given their sum. A chance too small to hold is made up for."""
        trials, counts = jnp.asarray(self.trials, y.dtype), jnp.stack([y, int(self.trials) - y])[..., None]
        chances = jnp.stack(logspace.chances(self.probs[None], offsets.get("probs")))
        held = jnp.maximum(chances, LEAST_LOG_CHANCE)
        apart = special.poisson_log_prob(counts, trials * jnp.exp(held))
        apart += counts * jnp.where(counts == 0, 0, chances - held)
        return apart.sum(0) - special.poisson_log_prob(trials, trials)

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        probs = self.probs[states]
        return jax.random.binomial(key, jnp.full_like(probs, self.trials), probs, dtype=probs.dtype).astype(jnp.int32)

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        return weighted_sum(weights, y[:, None]), weighted_sum(weights, int(self.trials) - y[:, None])

    def m_step(self, weight: Array, statistics: Any, free: Self) -> Self:
        return self.edit(probs=logspace.divide(statistics[0], statistics[0] + statistics[1]))

    def tails(self, y: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        hits, misses, probs = jnp.broadcast_arrays(y[:, None], int(self.trials) - y[:, None], self.probs[None])
        above = jnp.where(misses > 0, betainc(hits + 1, jnp.maximum(misses, 1), probs), 0)
        return self._with_ties(y, betainc(misses + 1, jnp.maximum(hits, 1), 1 - probs), above)
