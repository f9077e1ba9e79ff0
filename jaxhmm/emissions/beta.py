"""Proportions."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betainc

from jaxhmm import special
from jaxhmm._utils import checks
from jaxhmm.constraints import FRACTION, POSITIVE
from jaxhmm.emissions.base import moments
from jaxhmm.emissions.newton import Newton
from jaxhmm.parameters import Parameter, parameter


class Beta(Newton):
    """Observations strictly between 0 and 1, with variance mean (1 - mean) / (1 + concentration).

    Attributes:
        mean: (K,) a / (a + b), for the usual shapes a and b.
        concentration: (K,) a + b.

    Example:
        >>> family = jh.emissions.Beta(mean=[0.2, 0.7], concentration=[5.0, 20.0])
        >>> family.num_states, family.event_shape
        (2, ())
    """

    mean: Parameter = parameter(FRACTION)
    concentration: Parameter = parameter(POSITIVE)

    def check_shapes(self) -> None:
        checks.shape("mean", self.mean, ("K",))
        checks.shape("concentration", self.concentration, self.mean.shape)

    @classmethod
    def like(cls, y: Any, states: int, inputs: Any = None) -> Self:
        mean, variance = moments(np.where((y <= 0) | (y >= 1), 0.5, y), states)
        return cls(mean, np.maximum(mean * (1 - mean) / variance - 1, 0.1))

    @property
    def num_states(self) -> int:
        return len(self.mean)

    @property
    def groups(self) -> tuple[int, int]:
        return self.num_states, 1

    @property
    def support(self) -> str:
        return FRACTION.must

    def supports(self, y: Any) -> Any:
        return FRACTION.holds(y)

    def units(self) -> dict[str, Array]:
        return {"mean": (1 + self.concentration * self.mean * (1 - self.mean)) ** -0.5}

    def placeholder(self) -> float:
        return 0.5

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        """The density of two gamma variables, given that their sum is 1."""
        one = jnp.ones_like(self.mean)
        values, means = jnp.stack([y, 1 - y, jnp.ones_like(y)]), jnp.stack([self.mean, 1 - self.mean, one])
        shapes = means * self.concentration[None]
        first, second, both = special.gamma_log_density(values[..., None], means[:, None], shapes[:, None])
        return first + second - both

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        a, b = self._shapes
        draws = jax.random.beta(key, a[states], b[states], dtype=a.dtype)
        return jnp.clip(draws, jnp.finfo(a.dtype).tiny, 1 - jnp.finfo(a.dtype).epsneg)

    def floored(self, spread: Array) -> tuple[Self, Array]:
        ceiling = special.LARGEST_SHAPE / jax.lax.stop_gradient(jnp.minimum(self.mean, 1 - self.mean))
        return self.edit(concentration=jnp.minimum(self.concentration, ceiling)), self.concentration >= 0.99 * ceiling

    def tails(self, y: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        a, b, y = jnp.broadcast_arrays(*(x[None] for x in self._shapes), y[:, None])
        below, above = betainc(a, b, y), betainc(b, a, 1 - y)
        return below, jnp.where(y < 0.5 * self.mean[None], 1 - below, above)  # 1 - y rounds a tiny y away

    @property
    def _shapes(self) -> tuple[Array, Array]:
        return self.mean * self.concentration, (1 - self.mean) * self.concentration
