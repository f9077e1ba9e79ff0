"""Normally distributed vectors."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm._utils import checks
from jaxhmm.constraints import POSITIVE_DEFINITE
from jaxhmm.emissions.base import moments
from jaxhmm.emissions.linear import LinearGaussian
from jaxhmm.parameters import Parameter, parameter


class MultivariateGaussian(LinearGaussian):
    """Normal vectors with correlated coordinates. Missing coordinates are marginalised.

    Attributes:
        mean: (K, E).
        covariance: (K, E, E), or (E, E) if all states share it.

    Example:
        >>> family = jh.emissions.MultivariateGaussian(mean=[[0.0, 1.0, 0.0], [3.0, 1.0, 2.0]], covariance=np.eye(3))
        >>> family.num_states, family.event_shape
        (2, (3,))
    """

    mean: Parameter = parameter()
    covariance: Parameter = parameter(POSITIVE_DEFINITE)

    def check_shapes(self) -> None:
        checks.shape("mean", self.mean, ("K", "E"))
        checks.shape("covariance", self.covariance, (*self.mean.shape, *self.event_shape), self.event_shape * 2)

    @classmethod
    def like(cls, y: Any, states: int, inputs: Any = None, tied: bool = False) -> Self:
        mean, variance = moments(y, states)
        covariance = variance[..., None] * np.eye(mean.shape[-1])
        return cls(mean, covariance[0] if tied else covariance)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.mean.shape[-1:]

    def units(self) -> dict[str, Array]:
        return {"mean": self.covariance.diagonal(0, -2, -1).reshape(-1, *self.event_shape) ** 0.5}

    def matrices(self) -> tuple[Array, Array]:
        return self.mean[..., None], self.covariance

    def from_matrices(self, slopes: Array, covariance: Array) -> Self:
        return self.edit(mean=slopes[..., 0], covariance=covariance)

    def design(self, y: Array, inputs: Array | None) -> tuple[Array, Array]:
        return y, jnp.ones((len(y), 1), y.dtype)

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        return self.mean[states] + self.noise(key, states)
