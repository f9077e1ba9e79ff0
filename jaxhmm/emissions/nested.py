"""Families whose states draw on the states of another: one each, or a mixture of several."""

from typing import TYPE_CHECKING, Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm._utils import checks
from jaxhmm._utils.checks import Numbers
from jaxhmm.constraints import SIMPLEX, normalise
from jaxhmm.emissions.base import Emission, least_weight, moments
from jaxhmm.emissions.categorical import draw_symbols
from jaxhmm.emissions.coordinatewise import DiagonalGaussian
from jaxhmm.emissions.gaussian import Gaussian
from jaxhmm.emissions.multivariate import MultivariateGaussian
from jaxhmm.engine import logspace
from jaxhmm.parameters import Field, Parameter, parameter


class Wrapper(Emission):
    """Takes the observations that its inner `family` takes."""

    if TYPE_CHECKING:  # each subclass has this field

        @property
        def family(self) -> Emission: ...

    def check_shapes(self) -> None:
        if not isinstance(self.family, Emission):
            raise TypeError(f"family must be one from jaxhmm.emissions, got {type(self.family).__name__}")

    @property
    def partial(self) -> bool:  # type: ignore[override]
        return self.family.partial

    @property
    def clustered(self) -> bool:  # type: ignore[override]
        return self.family.clustered

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.family.event_shape

    @property
    def num_inputs(self) -> int | None:
        return self.family.num_inputs

    @property
    def lags(self) -> int:
        return self.family.lags

    @property
    def support(self) -> str:
        return self.family.support

    def support_of(self, column: int) -> str:
        return self.family.support_of(column)

    def supports(self, y: Any) -> Any:
        return self.family.supports(y)

    def is_missing(self, y: Any) -> Any:
        return self.family.is_missing(y)

    def placeholder(self) -> Any:
        return self.family.placeholder()

    def floored(self, spread: Array) -> tuple[Self, Array]:
        family, low = self.family.floored(spread)
        return self.edit(family=family), low


class Nested(Wrapper):
    """Hands weights on to its inner family. Its statistics start with the `inner_totals`."""

    def inner_totals(self, y: Array, weights: Array, inputs: Array | None) -> tuple[Array, Any]:
        return weights.sum(0), self.family.statistics(y, weights, inputs)

    def updated(self, weight: Array, statistics: Any, free: Self, least: Any) -> Self:
        return self.edit(family=self.family.updated(statistics[0], statistics[1], free.family, least))

    def rebase(self, weight: Array, statistics: Any, new: Self) -> Any:
        return statistics[0], self.family.rebase(statistics[0], statistics[1], new.family), *statistics[2:]


class Shared(Nested):
    """Several states with one emission, such as the closed states of an ion channel.

    Attributes:
        family: A family with one state for each distinct emission.
        index: For each of the K states, which of those it has.

    Example:
        >>> family = jh.emissions.Shared(jh.emissions.Poisson([1.0, 8.0]), index=[0, 0, 1])
        >>> family.num_states, family.event_shape
        (3, ())
    """

    family: Emission
    index: Field[Numbers, tuple[int, ...]] = eqx.field(static=True, converter=lambda x: checks.integers("index", x))

    def check_shapes(self) -> None:
        super().check_shapes()
        index, count = np.array(self.index), self.family.num_states
        checks.require("index", index, index < count, f"be below the family's {count} states")

    @property
    def num_states(self) -> int:
        return len(self.index)

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return self._outward(self.family.log_prob(y, inputs), 1)

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        return self.family.sample(key, jnp.array(self.index, jnp.int32)[states], inputs)

    def sample_after(self, key: Array, states: Array, past: Array) -> Array:
        return self.family.sample_after(key, jnp.array(self.index, jnp.int32)[states], past)

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> Any:
        own = np.equal.outer(self.index, np.arange(self.family.num_states))
        return self.inner_totals(y, jnp.where(own[None], weights[..., None], 0).sum(1), inputs)

    def floored(self, spread: Array) -> tuple[Self, Array]:
        new, low = super().floored(spread)
        return new, self._outward(low, 0)

    def tails(self, y: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        return jax.tree.map(lambda x: self._outward(x, 1), self.family.tails(y, inputs))

    def _outward(self, x: Array, axis: int) -> Array:
        return jnp.concatenate([jax.lax.index_in_dim(x, i, axis) for i in self.index], axis)


class Mixture(Nested):
    """Each state is a mixture of C components of its own.

    Attributes:
        weights: (K, C), with rows that sum to 1.
        family: A family of K * C states, in which the components of a state are adjacent.

    Example:
        >>> family = jh.emissions.Mixture([[0.3, 0.7], [0.5, 0.5]], jh.emissions.Poisson([1.0, 2.0, 8.0, 20.0]))
        >>> family.num_states, family.event_shape
        (2, ())
    """

    weights: Parameter = parameter(SIMPLEX)
    family: Emission

    def check_shapes(self) -> None:
        super().check_shapes()
        checks.shape("weights", self.weights, ("K", "C"))
        if self.family.num_states != self.weights.size:
            raise ValueError(
                f"family must have a state for each of the {self.weights.size} weights, got {self.family.num_states}"
            )

    @property
    def num_states(self) -> int:
        return len(self.weights)

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return logspace.total(self._joint(y, inputs), 2)

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        choice_key, key = jax.random.split(key)
        return self.family.sample(
            key, states * self.weights.shape[1] + draw_symbols(choice_key, self.weights, states), inputs
        )

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> Any:
        inner = weights[..., None] * logspace.shares(self._joint(y, inputs), 2)
        return self.inner_totals(y, inner.reshape(len(y), -1), inputs)

    def updated(self, weight: Array, statistics: Any, free: Self, least: Any) -> Self:
        visited = weight[:, None] > jnp.maximum(least, least_weight(weight))
        weights = normalise(
            jnp.where(visited, statistics[0].reshape(self.weights.shape), 0), self.weights, free.weights
        )
        return super().updated(weight, statistics, free, least / self.weights.shape[1]).edit(weights=weights)

    def floored(self, spread: Array) -> tuple[Self, Array]:
        new, low = super().floored(spread)
        return new, low.reshape(self.weights.shape).any(1)

    def tails(self, y: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        def mix(x: Array) -> Array:
            x = x.reshape(len(x), *self.weights.shape, -1)
            return (self.weights[None, ..., None] * x).sum(2).reshape(*x.shape[:2], *self.event_shape)

        return jax.tree.map(mix, self.family.tails(y, inputs))

    def _joint(self, y: Array, inputs: Array | None) -> Array:
        return self.family.log_prob(y, inputs).reshape(len(y), *self.weights.shape) + logspace.log(self.weights)[None]


class GaussianMixture(Mixture):
    """A `Mixture` of normal components, built from arrays with an axis for them.

    Args:
        weights: (K, C), with rows that sum to 1.
        mean: (K, C) for scalars, or (K, C, E) for vectors.
        variance: In the shape of `mean`, or (K, C, E, E) for full covariances.

    Example:
        >>> family = jh.emissions.GaussianMixture([[0.3, 0.7], [0.5, 0.5]], [[0.0, 1.0], [5.0, 9.0]], np.ones((2, 2)))
        >>> family.num_states, family.event_shape
        (2, ())
    """

    vectors: ClassVar[bool | None] = None

    def __init__(self, weights: Any, mean: Any, variance: Any):
        mean, variance = checks.numbers("mean", mean), checks.numbers("variance", variance)
        checks.shape("weights", checks.numbers("weights", weights), ("K", "C"))
        checks.shape("mean", mean, np.shape(weights), (*np.shape(weights), "E"))
        checks.shape("variance", variance, mean.shape, mean.shape + mean.shape[2:])
        kind = (Gaussian, DiagonalGaussian, MultivariateGaussian)[variance.ndim - 2]
        self.weights, self.family = weights, kind(*(x.reshape(-1, *x.shape[2:]) for x in (mean, variance)))

    @classmethod
    def like(cls, y: Any, states: int, inputs: Any = None, components: int = 2, full: bool = False) -> Self:
        mean, variance = (np.repeat(x[:, None], components, 1) for x in moments(y, states))
        variance = variance[..., None] * np.eye(mean.shape[-1]) if full and mean.ndim == 3 else variance
        return cls(np.full((states, components), 1 / components), mean, variance)
