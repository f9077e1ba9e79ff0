"""What a family of emissions provides."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import parameters
from jaxhmm._utils import checks
from jaxhmm.parameters import Parameters


class Emission(Parameters):
    """The distribution of an observation given each of K states.

    `num_states`, `log_prob` and `sample` are enough for inference and gradient fitting. `statistics`
    and `m_step` add batch and online EM. In all of them `y` is (N, *event_shape) floats, with nothing
    missing, and `inputs` is (N, P) covariates or None.
    """

    partial: ClassVar[bool] = False  # whether `y` may come with some of an observation's coordinates missing
    vectors: ClassVar[bool | None] = False  # whether observations are vectors; None if they may be either
    clustered: ClassVar[bool] = True  # whether states tend to show as clusters of the observed values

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

    def sample_after(self, key: Array, states: Array, past: Array) -> Array:
        """For a family with `lags`, one observation for each state, after its own `past` (N, lags, *event)."""
        raise NotImplementedError(f"{type(self).__name__} has no `sample_after`, which forecasts of observations need")

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> Any:
        """Sufficient statistics, summed over N with (N, K) `weights`: any pytree of arrays."""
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

    def tails(self, y: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        """The chances of less and of more than `y`, each (N, K, *event). A tie counts half to each."""
        raise NotImplementedError(f"{type(self).__name__} has no `tails`, which pseudo-residuals need")

    @classmethod
    def like(cls, y: Any, states: int, inputs: Any = None) -> Self:
        """A family of identical states on the scale of the (N, *event) observations `y`, for `initialize`."""
        cure = f"{cls.__name__}.of(...), or an instance" if hasattr(cls, "of") else "an instance of it"
        raise NotImplementedError(f"{cls.__name__} cannot be built from data alone; pass {cure}")

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one observation."""
        return ()

    @property
    def num_inputs(self) -> int | None:
        """P, if the family needs covariates."""
        return None

    @property
    def lags(self) -> int:
        """How many earlier observations one depends on. If any, `y` is (N, lags + 1, *event), the newest last."""
        return 0

    @property
    def support(self) -> str:
        """What observations must be, for error messages."""
        return "be finite"

    def support_of(self, column: int) -> str:
        """The same for one coordinate of a vector."""
        return self.support

    def supports(self, y: Any) -> Any:
        """Which entries of a NumPy or JAX array can be observations."""
        return checks.namespace(y).isfinite(y)

    def is_missing(self, y: Any) -> Any:
        """Which entries of a NumPy or JAX array are missing."""
        return checks.namespace(y).isnan(y)

    def placeholder(self) -> Any:
        """An observation with finite scores and derivatives, to stand in for missing ones."""
        return 1.0

    def for_states(self, mask: Array) -> Self:
        """The (K,) `mask` in the shape of each field. Scalars, which all states share, get its `any`."""
        return jax.tree.map(lambda x: mask.reshape(-1, *(1,) * (x.ndim - 1)) if np.ndim(x) else mask.any(), self)

    def observed(self, y: Array) -> tuple[Array, Array, Array]:
        """`y` with placeholders for missing and bad observations; which of the (N,) count; and which are bad."""

        def any_of(x: Array) -> Array:
            return x.any(tuple(range(1, x.ndim)))

        missing = self.is_missing(y)
        newest = missing[:, -1] if self.lags else missing
        seen = any_of(~newest) & ~any_of(missing[:, :-1]) if self.lags else any_of(~newest)
        bad = any_of(~(self.supports(y) | missing))
        if self.event_shape and not self.partial:
            bad |= seen & any_of(newest)
        usable = (seen & ~bad).reshape(-1, *(1,) * (y.ndim - 1))
        return jnp.where(usable, y, jax.lax.stop_gradient(self.placeholder())), seen, bad

    def scores(self, y: Array, inputs: Array | None = None) -> Array:
        """`log_prob` of any `y`: 0 where it is missing, and NaN where it is not a possible observation."""
        clean, seen, bad = self.observed(y)
        scores = self.log_prob(clean, inputs)
        checks.shape(f"{type(self).__name__}.log_prob(y)", scores, (len(y), self.num_states))
        return jnp.where((seen & ~bad)[:, None], scores, jnp.where(bad, jnp.nan, 0).astype(scores.dtype)[:, None])

    def moved_log_prob(self, y: Array, offsets: Mapping[str, Array], inputs: Array | None) -> Array:
        """`log_prob`, where each observation moves the named parameters by its own (N, ...) offsets along their links.

        A family overrides this if its parameters, once moved, would be too close to a bound to be held.
        """
        return self.each_moved(type(self).log_prob, offsets, y, inputs)

    def each_moved[Tree](self, method: Callable[..., Tree], offsets: Mapping[str, Array], *rows: Array | None) -> Tree:
        """`method(family, *rows)` for each of N rows alone, with the family moved by that row's offsets."""

        def one(offsets: Mapping[str, Array], *row: Array | None) -> Tree:
            found = method(parameters.moved(self, offsets), *jax.tree.map(lambda x: x[None], row))
            return jax.tree.map(lambda x: x[0], found)

        return jax.vmap(one)(offsets, *rows)

    def totals(self, y: Array, weights: Array, inputs: Array | None = None) -> tuple[Array, Any]:
        """The (K,) weight and the `statistics` of any `y`, without its missing observations."""
        clean, seen, _ = self.observed(y)
        weights = jnp.where(seen[:, None], weights, 0)
        return _sum_rows(weights), self.statistics(clean, weights, inputs)

    def updated(self, weight: Array, statistics: Any, free: Self, least: Any) -> Self:
        """`m_step`, but for the parameters that are not `free` and the states whose weight is at most `least`."""
        if not parameters.any_free(free):
            return self
        visited = self.for_states(weight > jnp.maximum(least, least_weight(weight)))
        free = parameters.map_parameters(lambda _, __, x, seen: x is not False and seen & x, self, free, visited)
        return parameters.restore(self, self.m_step(jnp.maximum(weight, least_weight(weight)), statistics, free), free)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What `initialize` needs of a class of families, for one that wraps another."""

    like: Callable[[np.ndarray, int, np.ndarray | None], Emission]
    vectors: bool | None


def least_weight(like: Array) -> float:
    """The smallest weight by which a quotient has a finite derivative."""
    return float(jnp.finfo(like.dtype).tiny) ** 0.5


def weighted_sum(weights: Array, values: Array) -> Array:
    """The sum over N of (N, K) `weights` times `values`, (N, K or 1, ...). A weight of 0 silences any value.

    Args:
        weights: (N, K).
        values: (N, K or 1, ...).

    Returns:
        (K, ...).

    Example:
        >>> jh.emissions.weighted_sum(np.eye(2), np.array([[3.0], [4.0]])).tolist()
        [3.0, 4.0]
    """
    weights = weights.reshape(*weights.shape, *(1,) * (values.ndim - 2))
    return _sum_rows(jnp.where(weights == 0, 0, weights * values))


def _sum_rows(x: Array) -> Array:
    """The sum over the first axis. XLA vectorises the addition of whole parts, but not a reduction of short rows."""
    if len(x) % 8 == 0 and len(x) > 32:
        x = functools.reduce(jnp.add, jnp.split(x, 8))
    return x.sum(0)


def is_count(y: Any) -> Any:
    return (y >= 0) & (y < np.inf) & (y == y.round())


def is_positive(y: Any) -> Any:
    return (y > 0) & (y < np.inf)


def moments(y: Any, states: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean and a positive variance of (N, ...) observations, once for each state."""
    y = np.asarray(y, float)
    mean, variance = np.nanmean(y, 0), np.nanvar(y, 0)
    variance = np.where(variance > 0, variance, np.where(mean == 0, 1, mean**2))
    return np.repeat(mean[None], states, 0), np.repeat(variance[None], states, 0)
