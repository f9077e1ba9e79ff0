"""Normal observations about a linear function of covariates, or of earlier observations."""

import abc
import math
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm._utils import checks
from jaxhmm._utils.checks import Numbers
from jaxhmm._utils.linear import product
from jaxhmm.constraints import POSITIVE, POSITIVE_DEFINITE
from jaxhmm.covariates import Columns, Selecting, as_columns
from jaxhmm.emissions.base import moments
from jaxhmm.emissions.linear import LinearGaussian
from jaxhmm.frames import Frame, Framed
from jaxhmm.parameters import Field, Parameter, parameter


class Regressive(LinearGaussian, Framed):
    """What `Regression` and `Autoregressive` share."""

    vectors: ClassVar[bool | None] = None
    clustered: ClassVar[bool] = False

    intercept: Parameter = parameter()
    coefficients: Parameter = parameter()
    variance: Field[Numbers | None, Any] = parameter(POSITIVE, default=None)
    covariance: Field[Numbers | None, Any] = parameter(POSITIVE_DEFINITE, default=None)
    frame: Frame | None = eqx.field(default=None, kw_only=True, repr=False)

    @abc.abstractmethod
    def regressors(self, y: Array, inputs: Array | None) -> tuple[Array, Array]:
        """The observations, and what they are regressed on."""

    def check_shapes(self) -> None:
        checks.shape("intercept", self.intercept, ("K",), ("K", "E"))
        name, other = ("covariance", "variance") if self.event_shape else ("variance", "covariance")
        if getattr(self, name) is None or getattr(self, other) is not None:
            raise ValueError(f"an intercept of shape {self.intercept.shape} needs {name}=, and no {other}")
        checks.shape(name, getattr(self, name), self.intercept.shape + self.event_shape, self.event_shape * 2)

    @classmethod
    def _flat(cls, y: Any, states: int, shape: tuple[int, ...]) -> Self:
        mean, variance = moments(y, states)
        coefficients = np.zeros(mean.shape + shape)
        if mean.ndim == 1:
            return cls(mean, coefficients, variance)
        return cls(mean, coefficients, covariance=variance[..., None] * np.eye(mean.shape[1]))

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.intercept.shape[1:]

    def units(self) -> dict[str, Array]:
        variance = self.covariance.diagonal(0, -2, -1) if self.event_shape else self.variance
        deviations = variance.reshape(-1, self._slopes.shape[1], 1) ** 0.5
        deviations = checks.namespace(deviations).broadcast_to(deviations, self._slopes.shape)
        radius = 1 if self.frame is None else self.frame.radius.reshape(1, 1, -1)
        return {
            "intercept": deviations[..., 0].reshape(self.intercept.shape),
            "coefficients": (deviations / radius).reshape(self.coefficients.shape),
        }

    def matrices(self) -> tuple[Array, Array]:
        slopes = self._slopes if self.frame is None else self._slopes * self.frame.radius[None, None]
        intercept = self.intercept.reshape(*slopes.shape[:2], 1)
        covariance = self.covariance if self.event_shape else self.variance[..., None, None]
        return jnp.concatenate([intercept, slopes], -1), covariance

    def from_matrices(self, slopes: Array, covariance: Array) -> Self:
        coefficients = slopes[..., 1:] if self.frame is None else slopes[..., 1:] / self.frame.radius[None, None]
        return self.edit(
            intercept=slopes[..., 0].reshape(self.intercept.shape),
            coefficients=coefficients.reshape(self.coefficients.shape),
            **({"covariance": covariance} if self.event_shape else {"variance": covariance[..., 0, 0]}),
        )

    def design(self, y: Array, inputs: Array | None) -> tuple[Array, Array]:
        y, x = (values.reshape(len(y), -1) for values in self.regressors(y, inputs))
        x = x if self.frame is None else (x - self.frame.origin[None]) / self.frame.radius[None]
        return y, jnp.concatenate([jnp.ones_like(x[:, :1]), x], 1)

    def shifted(self, by: Any) -> Self:
        return self.edit(
            intercept=self.intercept + product("kep,p->ke", self._slopes, by).reshape(self.intercept.shape)
        )

    @property
    def _slopes(self) -> Array:
        return self.coefficients.reshape(len(self.intercept), math.prod(self.event_shape), -1)

    def _predict(self, state: Array, x: Any) -> Array:
        return self.intercept[state].ravel() + product("ep,p->e", self._slopes[state], x.ravel())


class Regression(Regressive, Selecting):
    """y = intercept + coefficients @ inputs + normal noise.

    Attributes:
        intercept: (K,) for scalars, or (K, E) for vectors.
        coefficients: (K, P), or (K, E, P).
        variance: For scalars: (K,), or one that all states share.
        covariance: For vectors: (K, E, E), or (E, E) if all states share it.
        columns: The P columns of the inputs to read, or None if they have just those.

    Example:
        >>> family = jh.emissions.Regression(intercept=[0.0, 3.0], coefficients=[[1.0], [-1.0]], variance=1.0)
        >>> family.num_states, family.event_shape
        (2, ())
    """

    columns: Columns = eqx.field(default=None, static=True, converter=as_columns)

    def check_shapes(self) -> None:
        super().check_shapes()
        checks.shape("coefficients", self.coefficients, (*self.intercept.shape, "P"))
        self.width(self.coefficients.shape[-1])

    @classmethod
    def like(cls, y: Any, states: int, inputs: Any = None) -> Self:
        if inputs is None:
            raise ValueError("Regression emissions need inputs")
        return cls._flat(y, states, np.shape(inputs)[-1:])

    @property
    def num_inputs(self) -> int:
        return self.width(self.coefficients.shape[-1])

    def regressors(self, y: Array, inputs: Array | None) -> tuple[Array, Array]:
        assert inputs is not None
        return y, self.select(inputs)

    def choose_frame(self, observations: Frame, inputs: Frame, free: Self) -> Frame:
        inputs = Frame(*map(self.select, inputs))
        return inputs if free.intercept is True else inputs.about_zero()

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        assert inputs is not None
        y = jax.vmap(self._predict)(states, self.select(inputs)) + self.noise(key, states)
        return y.reshape(len(states), *self.event_shape)


class Autoregressive(Regressive):
    """y[t] = intercept + coefficients . (y[t - 1], ..., y[t - order]) + normal noise.

    An observation that does not follow `order` complete ones is taken as given, and scores 0.

    Attributes:
        intercept: (K,) for scalars, or (K, E) for vectors.
        coefficients: (K, order), or (K, E, order, E); the last observation comes first.
        variance: For scalars: (K,), or one that all states share.
        covariance: For vectors: (K, E, E), or (E, E) if all states share it.

    Example:
        >>> family = jh.emissions.Autoregressive(intercept=[0.0, 3.0], coefficients=[[0.9], [0.2]], variance=1.0)
        >>> family.num_states, family.event_shape
        (2, ())
    """

    def check_shapes(self) -> None:
        super().check_shapes()
        checks.shape("coefficients", self.coefficients, (*self.intercept.shape, "order", *self.event_shape))

    @classmethod
    def like(cls, y: Any, states: int, inputs: Any = None, order: int = 1) -> Self:
        return cls._flat(y, states, (order, *np.shape(y)[1:]))

    @property
    def lags(self) -> int:
        return self.coefficients.shape[self.intercept.ndim]

    def regressors(self, y: Array, inputs: Array | None) -> tuple[Array, Array]:
        return y[:, -1], jnp.stack([y[:, -1 - lag] for lag in range(1, self.lags + 1)], 1)

    def choose_frame(self, observations: Frame, inputs: Frame, free: Self) -> Frame:
        frame = Frame(*(jnp.tile(x.ravel(), self.lags) for x in observations))
        return frame if free.intercept is True else frame.about_zero()

    def sample_after(self, key: Array, states: Array, past: Array) -> Array:
        y = jax.vmap(self._predict)(states, past[:, ::-1].reshape(len(states), self.lags, -1)) + self.noise(key, states)
        return y.reshape(len(states), *self.event_shape)

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        """The observations before the first are zeros."""

        def step(past: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            y = self._predict(now[0], past) + now[1]
            return jnp.concatenate([y[None], past[:-1]]), y

        noise = self.noise(key, states)
        _, y = jax.lax.scan(step, jnp.zeros((self.lags, noise.shape[1]), noise.dtype), (states, noise))
        return y.reshape(len(states), *self.event_shape)
