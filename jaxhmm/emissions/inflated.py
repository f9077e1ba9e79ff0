"""More zeros than a family would give."""

import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import parameters
from jaxhmm._utils import checks
from jaxhmm.constraints import PROBABILITY
from jaxhmm.emissions import probing
from jaxhmm.emissions.base import Emission, Recipe, least_weight
from jaxhmm.emissions.nested import Nested
from jaxhmm.engine import logspace
from jaxhmm.parameters import Parameter, parameter


class ZeroInflated(Nested):
    """Exactly 0 with some probability, and otherwise a draw from another family.

    If that family is of whole numbers, its own zeros add to these. If it has a density, every 0 is one of these.
    A vector is 0 if all its coordinates are; to inflate them one by one, use a `Product`.

    Attributes:
        zero: (K,) the added probability of exactly 0.
        family: Any family that does not depend on earlier observations.

    Example:
        >>> family = jh.emissions.ZeroInflated([0.25], jh.emissions.Gamma(mean=[1.0], shape=[2.0]))
        >>> round(float(np.exp(jh.HMM([1], [[1]], family).log_prob([0.0]))), 3)
        0.25
    """

    zero: Parameter = parameter(PROBABILITY)
    family: Emission

    def check_shapes(self) -> None:
        super().check_shapes()
        checks.shape("zero", self.zero, (self.family.num_states,))
        if self.lags:
            raise ValueError(f"{type(self.family).__name__} depends on earlier observations, so it cannot be inflated")

    @classmethod
    def of(cls, family: type[Emission] | Recipe) -> Recipe:
        """An inflated family that `initialize` builds from the data.

        Args:
            family: A class from `jaxhmm.emissions`.

        Returns:
            What to pass as `emissions=`.

        Example:
            >>> kind = jh.emissions.ZeroInflated.of(jh.emissions.Gamma)
            >>> start = jh.initialize(jax.random.key(0), [0, 1.5, 2, 4], states=1, emissions=kind)
            >>> round(float(start.emissions.zero[0]), 2)
            0.25
        """

        def like(y: np.ndarray, states: int, inputs: np.ndarray | None) -> Emission:
            zeros = (y == 0).reshape(len(y), -1).all(1)
            share = (zeros.sum() + 1) / (len(y) + 2) / 2
            return cls(np.full(states, share), family.like(y if zeros.all() else y[~zeros], states, inputs))

        return Recipe(like, family.vectors)

    @property
    def num_states(self) -> int:
        return self.family.num_states

    @property
    def support(self) -> str:
        return f"be 0, or else {self.family.support}"

    def support_of(self, column: int) -> str:
        return f"be 0, or else {self.family.support_of(column)}"

    def supports(self, y: Any) -> Any:
        return self.family.supports(y) | self._is_zero(y)

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return self.moved_log_prob(y, {}, inputs)

    def moved_log_prob(self, y: Array, offsets: Mapping[str, Array], inputs: Array | None) -> Array:
        return logspace.total(self._joint(y, offsets, inputs), 0)

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        zero_key, key = jax.random.split(key)
        y = self.family.sample(key, states, inputs)
        return jnp.where(jax.random.bernoulli(zero_key, self.zero[states]).reshape(-1, *(1,) * (y.ndim - 1)), 0, y)

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> Any:
        added, own = weights[None] * logspace.shares(self._joint(y, {}, inputs), 0)
        return *self.inner_totals(self._for_family(y)[0], own, inputs), added.sum(0)

    def updated(self, weight: Array, statistics: Any, free: Self, least: Any) -> Self:
        own, _, added = statistics
        visited = own + added > jnp.maximum(least, least_weight(weight))
        zero = jnp.where(visited & free.zero, logspace.divide(added, own + added), self.zero)
        return super().updated(weight, statistics, free, least).edit(zero=zero)

    def tails(self, y: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        inside = self.family.supports(y)  # a 0 that the family cannot give lies below all that it can
        below, above = self.family.tails(jnp.where(inside, y, self.family.placeholder()), inputs)
        zero, side = self.zero.reshape(1, -1, *(1,) * (y.ndim - 1)), jnp.sign(y)[:, None]
        return (
            zero * (1 + side) / 2 + (1 - zero) * jnp.where(inside[:, None], below, 0),
            zero * (1 - side) / 2 + (1 - zero) * jnp.where(inside[:, None], above, 1),
        )

    def _is_zero(self, y: Any) -> Any:
        """Which observations are 0 wherever they are not missing, with axes of size 1 for the coordinates."""
        return ((y == 0) | self.is_missing(y)).all(tuple(range(-len(self.event_shape), 0)), keepdims=True)

    def _for_family(self, y: Array) -> tuple[Array, Array]:
        """`y` with a placeholder for each 0 that the family does not give, and which of the (N,) those are."""
        barred = self._is_zero(y) & (not probing.is_discrete(self.family))
        return jnp.where(barred, jax.lax.stop_gradient(self.family.placeholder()), y), barred.reshape(len(y))

    def _joint(self, y: Array, offsets: Mapping[str, Array], inputs: Array | None) -> Array:
        """(2, N, K) the log-probabilities of each observation as an added 0, and as one of the family's."""
        (clean, barred), inner = self._for_family(y), parameters.within("family", offsets)
        added, own = logspace.chances(self.zero[None], offsets.get("zero"))
        own += self.family.moved_log_prob(clean, inner, inputs) if inner else self.family.log_prob(clean, inputs)
        added = jnp.where(self._is_zero(y).reshape(len(y), 1), added, -math.inf)
        return jnp.stack(jnp.broadcast_arrays(added, jnp.where(barred[:, None], -math.inf, own)))
