"""Vectors whose coordinates are independent given the state, and all of one scalar family."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import parameters
from jaxhmm._utils import checks
from jaxhmm.constraints import NON_NEGATIVE, POSITIVE, PROBABILITY
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.categorical import Bernoulli
from jaxhmm.emissions.counts import Poisson
from jaxhmm.emissions.gaussian import Gaussian
from jaxhmm.parameters import Parameter, parameter


class Coordinatewise(Emission):
    """Has the fields of the family `scalar`, each with a last axis for the E coordinates."""

    scalar: ClassVar[type[Emission]]
    partial: ClassVar[bool] = True
    vectors: ClassVar[bool | None] = True

    def check_shapes(self) -> None:
        checks.shape(dataclasses.fields(self)[0].name, jax.tree.leaves(self)[0], ("K", "E"))

    @classmethod
    def like(cls, y: Any, states: int, inputs: Any = None, **options: Any) -> Self:
        columns = [jax.tree.leaves(cls.scalar.like(column, states, **options)) for column in np.asarray(y).T]
        return cls(*(np.stack(field, -1) for field in zip(*columns, strict=True)))

    @property
    def num_states(self) -> int:
        return len(jax.tree.leaves(self)[0])

    @property
    def event_shape(self) -> tuple[int, ...]:
        return jax.tree.leaves(self)[0].shape[1:]

    @property
    def support(self) -> str:
        return self._stacked.support

    def supports(self, y: Any) -> Any:
        return self._stacked.supports(y)

    def is_missing(self, y: Any) -> Any:
        return self._stacked.is_missing(y)

    def placeholder(self) -> float:
        return np.nan

    def units(self) -> dict[str, Array]:
        return self._stacked.units()

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return self._each(lambda family, y: family.scores(y), y, axis=0).sum(0)

    def moved_log_prob(self, y: Array, offsets: Mapping[str, Array], inputs: Array | None) -> Array:
        def one(family: Emission, y: Array, offsets: Mapping[str, Array]) -> Array:
            y, seen, _ = family.observed(y)
            return jnp.where(seen[:, None], family.moved_log_prob(y, offsets, None), 0)

        return self._each(one, y, offsets, axis=0).sum(0)

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        return self._each(lambda family, key: family.sample(key, states), jax.random.split(key, self.event_shape).T)

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> Any:
        return self._each(lambda family, y: family.totals(y, weights), y)

    def updated(self, weight: Array, statistics: Any, free: Self, least: Any) -> Self:
        masks = jax.tree.map(lambda x, free: jnp.broadcast_to(free, x.shape), self, free)._stacked
        return self._from(
            self._each(lambda family, totals, free: family.updated(*totals, free, least), statistics, masks)
        )

    def rebase(self, weight: Array, statistics: Any, new: Self) -> Any:
        return statistics[0], self._each(
            lambda family, totals, new: family.rebase(*totals, new), statistics, new._stacked
        )

    def floored(self, spread: Array) -> tuple[Self, Array]:
        families, low = self._each(lambda family, spread: family.floored(spread), spread)
        return self._from(families), low.any(-1)

    def tails(self, y: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        return self._each(lambda family, y: family.tails(family.observed(y)[0]), y)

    @property
    def _stacked(self) -> Any:
        return parameters.assemble(self.scalar, parameters.fields(self))

    def _from(self, stacked: Emission) -> Self:
        return self.edit(**parameters.fields(stacked))

    def _each(self, function: Callable[..., Any], *arguments: Any, axis: int = -1) -> Any:
        return jax.vmap(function, -1, axis)(self._stacked, *arguments)


class DiagonalGaussian(Coordinatewise):
    """Normal vectors with independent coordinates.

    Attributes:
        mean: (K, E).
        variance: (K, E), or (E,) if all states share it.

    Example:
        >>> family = jh.emissions.DiagonalGaussian(mean=[[0.0, 1.0, 0.0], [3.0, 1.0, 2.0]], variance=np.ones(3))
        >>> family.num_states, family.event_shape
        (2, (3,))
    """

    scalar: ClassVar[type[Emission]] = Gaussian

    mean: Parameter = parameter()
    variance: Parameter = parameter(POSITIVE)

    def check_shapes(self) -> None:
        super().check_shapes()
        checks.shape("variance", self.variance, self.mean.shape, self.event_shape)


class MultivariateBernoulli(Coordinatewise):
    """Vectors of independent 0s and 1s, with -1 for a missing one.

    Attributes:
        probs: (K, E) the probabilities of 1.

    Example:
        >>> family = jh.emissions.MultivariateBernoulli(probs=[[0.1, 0.2, 0.9], [0.8, 0.9, 0.3]])
        >>> family.num_states, family.event_shape
        (2, (3,))
    """

    scalar: ClassVar[type[Emission]] = Bernoulli

    probs: Parameter = parameter(PROBABILITY)


class MultivariatePoisson(Coordinatewise):
    """Vectors of independent counts.

    Attributes:
        rate: (K, E) the means.

    Example:
        >>> family = jh.emissions.MultivariatePoisson(rate=[[1.0, 6.0, 2.0], [5.0, 1.0, 2.0]])
        >>> family.num_states, family.event_shape
        (2, (3,))
    """

    scalar: ClassVar[type[Emission]] = Poisson

    rate: Parameter = parameter(NON_NEGATIVE)
