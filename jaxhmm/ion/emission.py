"""The current at each level of a filtered recording."""

import dataclasses
import math
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm._utils import checks
from jaxhmm.constraints import POSITIVE, PROBABILITY
from jaxhmm.emissions import Emission
from jaxhmm.parameters import Parameter, parameter

REACH = 3.0  # deviations at which the previous sample is as likely as not to belong to another level
GLITCH = 1e-6  # the share of samples that may lie anywhere
# Independent samples' worth of all the levels' noise that steadies a rare level's variance, and its correlation.
POOLED, POOLED_PAIRS = 5.0, 200.0
MAX_CORRELATION = 0.995
MIN_TRANSIT, MAX_TRANSIT = 1e-5, 0.5


class Levels(Emission):
    """Autoregressive noise around each level, mixed with a wider distribution for samples caught in transit.

    The inputs are `previous(y)`. Without them the samples are independent.

    Attributes:
        mean: (K,) the current.
        deviation: (K,) the standard deviation of the noise.
        correlation: (K,) the noise's lag-1 autocorrelation.
        transit: () the share of samples in transit.
        width: () their standard deviation. All levels share it, so it divides them at half amplitude.
        level: (K,) integers. States with the same one are fitted to the same current and noise.

    Example:
        >>> family = jh.ion.Levels([0.0, 1.0], [0.1, 0.1], [0.0, 0.0], transit=0.01, width=0.3, level=[0, 1])
        >>> y = np.array([0.1, 0.9, 1.0], "float32")
        >>> jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], family).viterbi(y, inputs=jh.ion.previous(y)).path.tolist()
        [0, 1, 1]
    """

    mean: Parameter = parameter()
    deviation: Parameter = parameter(POSITIVE)
    correlation: Parameter = parameter()
    transit: Parameter = parameter(PROBABILITY)
    width: Parameter = parameter(POSITIVE)
    level: Parameter = eqx.field(converter=jnp.asarray)

    def check_shapes(self) -> None:
        checks.shape("mean", self.mean, ("K",))
        for name in ("deviation", "correlation", "level"):
            checks.shape(name, getattr(self, name), self.mean.shape)
        for name in ("transit", "width"):
            checks.shape(name, getattr(self, name), ())

    @property
    def num_states(self) -> int:
        return len(self.mean)

    def units(self) -> dict[str, Array]:
        return {"mean": self.deviation}

    def placeholder(self) -> Array:
        return self.mean[0]

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return jnp.log(sum(self._densities(y, inputs))) - jnp.log(self.width)

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        normal_key, gate_key, transit_key = jax.random.split(key, 3)
        lagged, gate = (jnp.take_along_axis(x, states[:, None], 1)[:, 0] for x in self._lagged(len(states), inputs))
        pull = jnp.where(jax.random.bernoulli(gate_key, gate), self.correlation[states], 0)
        normal = jax.random.normal(normal_key, states.shape, self.mean.dtype)
        settled = self.deviation[states] * (pull * lagged + jnp.sqrt(1 - pull**2) * normal)
        moving = jax.random.bernoulli(transit_key, self.transit, states.shape)
        return self.mean[states] + jnp.where(moving, self.width * normal, settled)

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> tuple[Array, ...]:
        staying, arriving, moving, glitch = self._densities(y, inputs)
        weights = weights / (staying + arriving + moving + glitch)
        usable = weights if inputs is None else weights * inputs[:, 2:]
        held, paired = usable * (staying + arriving), usable * staying
        z, lagged = self._standardise(y), self._lagged(len(y), inputs)[0]
        terms = held, held * z, held * z**2, paired * z * lagged, paired * (z**2 + lagged**2) / 2, weights * moving
        return tuple(x.sum(0) for x in terms)

    def m_step(self, weight: Array, statistics: tuple[Array, ...], free: Self) -> Self:
        """Moments of the settled samples: the maximum for white noise, and consistent for correlated noise."""
        ties = (self.level[:, None] == self.level[None]).astype(weight.dtype)
        count, first, second, product, power = ((ties * x[None]).sum(1) for x in statistics[:-1])
        step = first / (count + 1e-6)
        squares = jnp.maximum(second - step * first, 0) * (self.deviation / self.width) ** 2
        overall = jnp.clip(product.sum() / (power.sum() + 1e-6), -MAX_CORRELATION, MAX_CORRELATION)
        prior, pairs = (n * (1 + abs(overall)) / (1 - abs(overall)) for n in (POOLED, POOLED_PAIRS))
        variance = (squares + prior * squares.sum() / (count.sum() + 1e-6)) / (count + prior)
        correlation = (product + pairs * overall) / (power + pairs)
        return self.replace(
            mean=self.mean + step * self.deviation,
            deviation=self.width * jnp.sqrt(jnp.maximum(variance, 1e-6)),
            correlation=jnp.clip(correlation, -MAX_CORRELATION, MAX_CORRELATION),
            transit=jnp.clip(statistics[-1].sum() / weight.sum(), MIN_TRANSIT, MAX_TRANSIT),
        )

    def rescaled(self, centre: float, scale: float) -> Self:
        """The family of `centre + scale * y`, for a positive scale."""
        mean, deviation, width = (scale * np.asarray(x, float) for x in (self.mean, self.deviation, self.width))
        return dataclasses.replace(self, mean=centre + mean, deviation=deviation, width=width)

    def _standardise(self, y: Array) -> Array:
        return jnp.clip((y[:, None] - self.mean[None]) / self.deviation[None], -1e3, 1e3)

    def _lagged(self, length: int, inputs: Array | None) -> tuple[Array, Array]:
        """The previous sample's residual under each level, and the chance that it belongs there."""
        inputs = jnp.zeros((length, 3), self.mean.dtype) if inputs is None else inputs
        lagged = self._standardise(inputs[:, 0])
        return lagged, inputs[:, 1:2] / (1 + jnp.minimum((lagged / REACH) ** 2, 100) ** 4)

    def _densities(self, y: Array, inputs: Array | None) -> tuple[Array, Array, Array, Array]:
        """The parts of the mixture, in units of `width`: staying, just arrived, in transit, and a glitch.

        The last has Cauchy tails, so the sum never underflows.
        """
        (lagged, gate), z, pull = self._lagged(len(y), inputs), self._standardise(y), self.correlation[None]
        precision = jax.lax.rsqrt(1 - pull**2)
        settled = (1 - GLITCH) * (1 - self.transit) * (self.width / self.deviation)[None]
        far = jnp.clip((y[:, None] - self.mean[0]) / (10 * self.width), -1e6, 1e6)
        return (
            settled * gate * _normal((z - pull * lagged) * precision) * precision,
            settled * (1 - gate) * _normal(z),
            (1 - GLITCH) * self.transit * _normal((y[:, None] - self.mean[None]) / self.width),
            GLITCH / (10 * math.pi * (1 + far**2)),
        )


def previous(y: np.ndarray, settled: np.ndarray | bool = True) -> np.ndarray:
    """The inputs that `Levels` needs for a sequence.

    Args:
        y: (T,) the current.
        settled: (T,) whether EM may take the levels' current and noise from a sample.

    Returns:
        (T, 3): each sample's predecessor, whether that is known, and `settled`.

    Example:
        >>> jh.ion.previous(np.array([5.0, 7.0])).tolist()
        [[0.0, 0.0, 1.0], [5.0, 1.0, 1.0]]
    """
    inputs = np.zeros((len(y), 3), np.result_type(y, np.float32))
    inputs[:, 2] = settled
    inputs[1:, 1] = ~np.isnan(y[:-1])
    inputs[1:, 0] = np.nan_to_num(y[:-1])
    return inputs


def _normal(z: Array) -> Array:
    return jnp.exp(-0.5 * jnp.clip(z, -12, 12) ** 2) / math.sqrt(2 * math.pi)
