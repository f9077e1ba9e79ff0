"""Angles."""

import abc
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import i0e, i1e

from jaxhmm import special
from jaxhmm._utils import checks
from jaxhmm.constraints import FRACTION, POSITIVE
from jaxhmm.emissions.base import Emission, least_weight, weighted_sum
from jaxhmm.parameters import Parameter, parameter

LEAST_RESULTANT = 1e-6  # the distribution is then uniform to that precision


class Circular(Emission):
    """The base of symmetric families of angles, whose statistics are sums of sines and versines about the mean."""

    broad: ClassVar[float]  # the concentrations of a start, and of a state that has collapsed
    sharpest: ClassVar[float]

    mean: Parameter = parameter()
    concentration: Parameter = parameter(POSITIVE)

    @abc.abstractmethod
    def beyond(self, angles: Array) -> Array:
        """The mass from (N, K) `angles`, measured from the mean, up to pi."""

    def check_shapes(self) -> None:
        checks.shape("mean", self.mean, ("K",))
        checks.shape("concentration", self.concentration, self.mean.shape)

    @classmethod
    def like(cls, y: Any, states: int, inputs: Any = None) -> Self:
        return cls(np.full(states, np.angle(np.nansum(np.exp(1j * y)))), np.full(states, cls.broad))

    @property
    def num_states(self) -> int:
        return len(self.mean)

    @property
    def support(self) -> str:
        return "be angles in radians, from -2 pi to 2 pi"

    def supports(self, y: Any) -> Any:
        return abs(y) <= 2 * math.pi + 1e-2

    def floored(self, spread: Array) -> tuple[Self, Array]:
        concentration = jnp.minimum(self.concentration, self.sharpest)
        return self.edit(concentration=concentration), self.concentration >= self.sharpest

    def tails(self, y: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        """The circle is cut at pi, for every state alike."""
        angles, cut = _wrap(y[:, None] - self.mean[None]), _wrap(math.pi - self.mean)[None]
        above = self.beyond(angles) + (jnp.where(angles > cut, 1, 0) - self.beyond(cut))
        below = self.beyond(-angles) + (jnp.where(angles > cut, 0, 1) - self.beyond(-cut))
        return jnp.clip(below, 0, 1), jnp.clip(above, 0, 1)


class VonMises(Circular):
    """Angles in radians.

    Attributes:
        mean: (K,). Fitters move it freely, so read it modulo 2 pi.
        concentration: (K,); about 1 over the variance, when it is large.

    Example:
        >>> family = jh.emissions.VonMises(mean=[0.0, 3.1], concentration=[4.0, 0.5])
        >>> family.num_states, family.event_shape
        (2, ())
    """

    broad, sharpest = 1.0, special.LARGEST_SHAPE

    def units(self) -> dict[str, Array]:
        return {"mean": (1 + self.concentration) ** -0.5}

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return self._log_density(y[:, None] - self.mean[None])

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        """By rejection from a truncated normal distribution."""
        concentration = self.concentration[states]

        def propose(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            key, angle_key, accept_key = jax.random.split(carry[0], 3)
            # 1 - cos(x) >= 2 x^2 / pi^2 on [-pi, pi], so this normal distribution bounds the density.
            deviation = math.pi / 2 * jax.lax.rsqrt(concentration)
            edge = math.pi / deviation
            normal = jax.random.truncated_normal(angle_key, -edge, edge, states.shape, edge.dtype)
            chance = jnp.exp(normal**2 / 2 - concentration * _versine(normal * deviation))
            rejected = jax.random.uniform(accept_key, states.shape, edge.dtype) > chance
            return key, jnp.where(carry[1] == jnp.inf, jnp.where(rejected, jnp.inf, normal * deviation), carry[1])

        start = key, jnp.full_like(concentration, jnp.inf)
        return _wrap(self.mean[states] + jax.lax.while_loop(lambda x: (x[1] == jnp.inf).any(), propose, start)[1])

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        angles = y[:, None] - self.mean[None]
        return weighted_sum(weights, jnp.sin(angles)), weighted_sum(weights, _versine(angles))

    def m_step(self, weight: Array, statistics: Any, free: Self) -> Self:
        step, spread = _turn(weight, statistics, free.mean)
        guess = (1 - spread) * (2 - (1 - spread) ** 2) / (spread * (2 - spread))
        return self.edit(mean=self.mean + step, concentration=special.solve(_odds, (1 - spread) / spread, guess))

    def rebase(self, weight: Array, statistics: Any, new: Self) -> tuple[Array, Array]:
        return _rotate(weight, statistics, new.mean - self.mean)

    def beyond(self, angles: Array) -> Array:
        reach = jnp.minimum(abs(angles) + 10 * jax.lax.rsqrt(self.concentration)[None], math.pi)
        far = jnp.exp(special.log_integral(jax.vmap(self._log_density), jnp.minimum(abs(angles), reach), reach))
        return jnp.where(angles < 0, 1 - far, far)

    def _log_density(self, angles: Array) -> Array:
        log_norm = special.LOG_TWO_PI + jnp.log(i0e(self.concentration))
        return -self.concentration[None] * _versine(angles) - log_norm[None]


class WrappedCauchy(Circular):
    """Angles in radians, with a sharper peak and heavier tails than von Mises'.

    Attributes:
        mean: (K,). Fitters move it freely, so read it modulo 2 pi.
        concentration: (K,) the mean cosine of an angle from the mean, strictly between 0 and 1.

    Example:
        >>> family = jh.emissions.WrappedCauchy(mean=[0.0, 3.1], concentration=[0.8, 0.2])
        >>> family.num_states, family.event_shape
        (2, ())
    """

    broad, sharpest = 0.3, 1 - 2 * special.LARGEST_SHAPE**-0.5

    concentration: Parameter = parameter(FRACTION)

    def units(self) -> dict[str, Array]:
        return {"mean": 1 - self.concentration}

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return jnp.log(self._relative_density(y[:, None] - self.mean[None])) - special.LOG_TWO_PI

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        scale = ((1 - self.concentration) / (1 + self.concentration))[states]
        return _wrap(self.mean[states] + 2 * jnp.arctan(scale * jax.random.cauchy(key, states.shape, scale.dtype)))

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> tuple[Array, ...]:
        """Each angle counts by its density, which gives the iteration of Kent and Tyler (1988)."""
        angles = y[:, None] - self.mean[None]
        density = self._relative_density(angles)
        return tuple(weighted_sum(weights, density * x) for x in (1, jnp.sin(angles), _versine(angles)))

    def m_step(self, weight: Array, statistics: Any, free: Self) -> Self:
        step, spread = _turn(jnp.maximum(statistics[0], least_weight(weight)), statistics[1:], free.mean)
        return self.edit(mean=self.mean + step, concentration=(1 - spread) / (1 + jnp.sqrt(spread * (2 - spread))))

    def rebase(self, weight: Array, statistics: Any, new: Self) -> tuple[Array, ...]:
        return statistics[0], *_rotate(statistics[0], statistics[1:], new.mean - self.mean)

    def beyond(self, angles: Array) -> Array:
        rho = self.concentration[None]
        return jnp.arctan2((1 - rho) * abs(jnp.cos(angles / 2)), (1 + rho) * jnp.sin(angles / 2)) / math.pi

    def _relative_density(self, angles: Array) -> Array:
        """The density over the uniform one."""
        rho = self.concentration[None]
        return (1 - rho) * (1 + rho) / ((1 - rho) ** 2 + 2 * rho * _versine(angles))


def _turn(weight: Array, sums: Any, free: Any) -> tuple[Array, Array]:
    """The best step of the mean, and the mean versine about the new one."""
    step = jnp.where(free, jnp.arctan2(sums[0], weight - sums[1]), 0)
    return step, jnp.clip(_rotate(weight, sums, step)[1] / weight, 0.25 / special.LARGEST_SHAPE, 1 - LEAST_RESULTANT)


def _versine(angle: Array) -> Array:
    """1 - cos."""
    return 2 * jnp.sin(angle / 2) ** 2


def _wrap(angle: Array) -> Array:
    return angle - 2 * math.pi * jnp.round(angle / (2 * math.pi))


def _rotate(weight: Array, sums: Any, step: Array) -> tuple[Array, Array]:
    """The sums of sines and versines, about a mean that is `step` further on."""
    sine, versine = sums
    return (
        sine * jnp.cos(step) - (weight - versine) * jnp.sin(step),
        versine + (weight - versine) * _versine(step) - sine * jnp.sin(step),
    )


def _odds(concentration: Array) -> Array:
    """The mean cosine over the mean versine. The latter cancels when it is small, and comes from a series."""
    cosine = i1e(concentration) / i0e(concentration)
    large = concentration > (20 if concentration.dtype == jnp.float32 else 300)
    series = special.polynomial([0, 1 / 2, 1 / 8, 1 / 8, 25 / 128, 13 / 32], 1 / jnp.where(large, concentration, 1))
    return jnp.where(large, 1 / series - 1, cosine / jnp.where(large, 1, 1 - cosine))


def with_principal_means[Tree](model: Tree) -> Tree:
    """A concrete model, with the means of its angles from -pi to pi."""

    def turned(part: Any) -> Any:
        if not isinstance(part, Circular):
            return part
        return part.edit(mean=np.angle(np.exp(1j * np.asarray(part.mean))).astype(part.mean.dtype))

    return jax.tree.map(turned, model, is_leaf=lambda x: isinstance(x, Circular))
