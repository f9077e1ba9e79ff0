"""Symbols from a finite alphabet."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm._utils import checks
from jaxhmm.constraints import PROBABILITY, SIMPLEX, normalise
from jaxhmm.emissions.base import Emission, is_count, weighted_sum
from jaxhmm.engine import logspace
from jaxhmm.parameters import Parameter, parameter

MOST_SYMBOLS = 2**24  # float32 holds every whole number up to this


class Symbols(Emission):
    """The base of families of the symbols 0 to M - 1, with -1 for a missing one."""

    clustered: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def num_symbols(self) -> int:
        """M."""

    @property
    def support(self) -> str:
        return f"be symbols from 0 to {self.num_symbols - 1}, or -1 where missing"

    def supports(self, y: Any) -> Any:
        return is_count(y) & (y < min(self.num_symbols, MOST_SYMBOLS))

    def is_missing(self, y: Any) -> Any:
        return super().is_missing(y) | (y == -1)

    def placeholder(self) -> float:
        return 0.0


class Categorical(Symbols):
    """The symbols 0 to M - 1, with -1 for a missing one.

    Attributes:
        probs: (K, M), with rows that sum to 1.

    Example:
        >>> family = jh.emissions.Categorical(probs=[[0.7, 0.3, 0.0], [0.1, 0.2, 0.7]])
        >>> family.num_states, family.event_shape
        (2, ())
    """

    probs: Parameter = parameter(SIMPLEX)

    def check_shapes(self) -> None:
        checks.shape("probs", self.probs, ("K", "M"))

    @classmethod
    def like(cls, y: Any, states: int, inputs: Any = None) -> Self:
        counts = np.bincount(y[is_count(y) & (y < MOST_SYMBOLS)].astype(int), minlength=1) + 1
        return cls(np.tile(counts / counts.sum(), (states, 1)))

    @property
    def num_states(self) -> int:
        return len(self.probs)

    @property
    def num_symbols(self) -> int:
        return self.probs.shape[-1]

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return logspace.log(self.probs).T[y.astype(jnp.int32)]

    def moved_log_prob(self, y: Array, offsets: Mapping[str, Array], inputs: Array | None) -> Array:
        logits = logspace.log(self.probs)[None] + offsets["probs"]
        chosen = y[:, None, None] == jnp.arange(self.num_symbols, dtype=y.dtype)[None, None]
        return jnp.where(chosen, logits, 0).sum(2) - logspace.total(logits, 2)

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        return draw_symbols(key, self.probs, states)

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> Array:
        return count_symbols(y.astype(jnp.int32), weights, self.num_symbols)

    def m_step(self, weight: Array, statistics: Any, free: Self) -> Self:
        return self.edit(probs=normalise(statistics, self.probs, free.probs))

    def tails(self, y: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        below, above = (jax.lax.cumsum(self.probs, 1, reverse) - self.probs / 2 for reverse in (False, True))
        return below.T[y.astype(jnp.int32)], above.T[y.astype(jnp.int32)]


class Bernoulli(Symbols):
    """0 or 1, with -1 for a missing one.

    Attributes:
        probs: (K,) the probability of 1.

    Example:
        >>> family = jh.emissions.Bernoulli(probs=[0.1, 0.8])
        >>> family.num_states, family.event_shape
        (2, ())
    """

    probs: Parameter = parameter(PROBABILITY)

    def check_shapes(self) -> None:
        checks.shape("probs", self.probs, ("K",))

    @classmethod
    def like(cls, y: Any, states: int, inputs: Any = None) -> Self:
        return cls(np.full(states, ((y == 1).sum() + 1) / ((y >= 0).sum() + 2)))

    @property
    def num_states(self) -> int:
        return len(self.probs)

    @property
    def num_symbols(self) -> int:
        return 2

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return self.moved_log_prob(y, {}, inputs)

    def moved_log_prob(self, y: Array, offsets: Mapping[str, Array], inputs: Array | None) -> Array:
        return jnp.where(y[:, None] == 1, *logspace.chances(self.probs[None], offsets.get("probs")))

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        return jax.random.bernoulli(key, self.probs[states]).astype(jnp.int32)

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        return weighted_sum(weights, y[:, None]), weighted_sum(weights, 1 - y[:, None])

    def m_step(self, weight: Array, statistics: Any, free: Self) -> Self:
        ones, zeros = statistics
        return self.edit(probs=logspace.divide(ones, ones + zeros))

    def tails(self, y: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        below = (1 - self.probs[None] + y[:, None]) / 2
        return below, (self.probs[None] + (1 - y[:, None])) / 2


class MarkovChain(Symbols):
    """Symbols whose distribution depends on the last few too. One that follows fewer known symbols is taken as given.

    Attributes:
        probs: (K, M, ..., M); `probs[k, a, b, c]` is the probability of c after a then b. The order is
            the number of axes less 2.

    Example:
        >>> family = jh.emissions.MarkovChain(probs=[[[0.9, 0.1], [0.2, 0.8]], [[0.5, 0.5], [0.5, 0.5]]])
        >>> family.num_states, family.event_shape
        (2, ())
    """

    probs: Parameter = parameter(SIMPLEX)

    def check_shapes(self) -> None:
        if self.probs.ndim < 3 or len(set(self.probs.shape[1:])) > 1 or not self.probs.size:
            raise ValueError(f"probs must have shape (K, M, M, ...), got {self.probs.shape}")

    @classmethod
    def like(cls, y: Any, states: int, inputs: Any = None, order: int = 1) -> Self:
        law = np.asarray(Categorical.like(y, 1).probs[0])
        return cls(np.broadcast_to(law, (states, *law.shape * (order + 1))))

    @property
    def num_states(self) -> int:
        return len(self.probs)

    @property
    def num_symbols(self) -> int:
        return self.probs.shape[-1]

    @property
    def lags(self) -> int:
        return self.probs.ndim - 2

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return logspace.log(self.probs).reshape(self.num_states, -1).T[self._words(y)]

    def sample_after(self, key: Array, states: Array, past: Array) -> Array:
        rows = states * self.num_symbols**self.lags + self._words(jnp.pad(past, ((0, 0), (1, 0)))).astype(states.dtype)
        return draw_symbols(key, self.probs.reshape(-1, self.num_symbols), rows)

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        """The symbols before the first are drawn uniformly."""
        contexts, keys = self.num_symbols**self.lags, jax.random.split(key, len(states) + 1)
        laws = self.probs.reshape(self.num_states, contexts, -1)

        def step(context: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            symbol = draw_symbols(now[0], laws[now[1], context][None], jnp.zeros((), jnp.int32))
            return (context * self.num_symbols + symbol) % contexts, symbol

        return jax.lax.scan(step, jax.random.randint(keys[0], (), 0, contexts, jnp.int32), (keys[1:], states))[1]

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> Array:
        return count_symbols(self._words(y), weights, self.probs[0].size).reshape(self.probs.shape)

    def m_step(self, weight: Array, statistics: Any, free: Self) -> Self:
        return self.edit(probs=normalise(statistics, self.probs, free.probs))

    def _words(self, y: Array) -> Array:
        places = self.num_symbols ** np.arange(self.lags, -1, -1, dtype=np.int32)
        return (y.astype(jnp.int32) * places[None]).sum(1)


def draw_symbols(key: Array, laws: Array, rows: Array) -> Array:
    """One symbol from each of the distributions `laws[rows]`."""
    cumulative = jnp.cumsum(laws, -1)
    thresholds = (1 - jax.random.uniform(key, rows.shape, laws.dtype)) * cumulative[rows, -1]
    symbols = jnp.zeros_like(rows)
    for bit in reversed(range((laws.shape[-1] - 1).bit_length())):  # a binary search in each row
        higher = jnp.minimum(symbols + 2**bit, laws.shape[-1] - 1)
        symbols = jnp.where(cumulative[rows, higher - 1] < thresholds, higher, symbols)
    return symbols


def count_symbols(symbols: Array, weights: Array, size: int) -> Array:
    """(K, size): each state's weight on each symbol."""
    if len(symbols) == 1:  # a scatter would keep online EM's loop from being fused
        return weighted_sum(weights, jax.nn.one_hot(symbols[:, None], size, dtype=weights.dtype))
    return jax.ops.segment_sum(weights, symbols, size).T
