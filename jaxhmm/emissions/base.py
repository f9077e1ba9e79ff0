"""What a family of emissions provides."""

import abc
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import checks
from jaxhmm.parameters import Parameters


class Emission(Parameters):
    """The law of an observation given each of K states.

    `num_states`, `log_prob` and `sample` are enough for inference and gradient fitting. `statistics`
    and `m_step` add batch and online EM. In all of them `y` is (N, *event_shape) floats, with nothing
    missing, and `inputs` is (N, P) covariates or None.
    """

    @property
    @abc.abstractmethod
    def num_states(self) -> int:
        """K."""

    @abc.abstractmethod
    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        """(N, K) log-densities."""

    @abc.abstractmethod
    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        """One observation for each of the (N,) `states`."""

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> Any:
        """Sufficient statistics, summed over N with (N, K) `weights`: a pytree of arrays (K, ...)."""
        raise NotImplementedError(f"{type(self).__name__} has no `statistics`, which EM needs; use fit_gradient")

    def m_step(self, weight: Array, statistics: Any, free: Self) -> Self:
        """The family that best fits `statistics`, whose weights sum to the positive (K,) `weight`.

        `free` has a boolean mask in each field. The fitter restores the entries that are not free, so
        it matters only where one estimate depends on another.
        """
        raise NotImplementedError(f"{type(self).__name__} has no `m_step`, which EM needs; use fit_gradient")

    def rebase(self, weight: Array, statistics: Any, new: Self) -> Any:
        """`statistics` as `new` would have them, for a family that takes them relative to its parameters."""
        return statistics

    def floored(self, spread: Array) -> tuple[Self, Array]:
        """The family kept from collapsing onto a point, given the data's variance, and which states needed that."""
        return self, jnp.zeros(self.num_states, bool)

    def for_states(self, mask: Array) -> Self:
        """The (K,) `mask` in the shape of each field. Scalars, which all states share, get its `any`."""
        return jax.tree.map(lambda x: mask.reshape(-1, *(1,) * (x.ndim - 1)) if np.ndim(x) else mask.any(), self)

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one observation."""
        return ()

    @property
    def support(self) -> str:
        """What observations must be, for error messages."""
        return "be finite"

    def supports(self, y: Any) -> Any:
        """Which entries of a NumPy or JAX array can be observations."""
        return (y > -np.inf) & (y < np.inf)

    def is_missing(self, y: Any) -> Any:
        """Which entries of a NumPy or JAX array are missing."""
        return checks.namespace(y).isnan(y)

    def placeholder(self) -> Any:
        """An observation with finite scores and derivatives, to stand in for missing ones."""
        return 1.0

    def observed(self, y: Array) -> tuple[Array, Array]:
        """`y` with placeholders for missing and bad observations, and which of the (N,) are not missing."""
        axes = tuple(range(1, y.ndim))
        missing = self.is_missing(y)
        usable = (self.supports(y) & ~missing).all(axes, keepdims=True)
        return jnp.where(usable, y, jax.lax.stop_gradient(self.placeholder())), ~missing.all(axes)

    def scores(self, y: Array, inputs: Array | None = None) -> Array:
        """`log_prob` of any `y`: 0 where it is missing, and NaN where it is not a possible observation."""
        clean, seen = self.observed(y)
        good = self.supports(y).all(tuple(range(1, y.ndim)))
        scores = self.log_prob(clean, inputs)
        checks.shape(f"{type(self).__name__}.log_prob(y)", scores, (len(y), self.num_states))
        return jnp.where((seen & good)[:, None], scores, jnp.where(seen, jnp.nan, 0).astype(y.dtype)[:, None])


def weighted_sum(weights: Array, values: Array) -> Array:
    """The sum over N of (N, K) `weights` times `values`, (N, K or 1, ...). A weight of 0 silences any value."""
    weights = weights.reshape(*weights.shape, *(1,) * (values.ndim - 2))
    return jnp.where(weights == 0, 0, weights * values).sum(0)


def is_count(y: Any) -> Any:
    return (y >= 0) & (y < np.inf) & (y == y.round())
