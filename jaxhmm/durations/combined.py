"""Durations made of others. Their M-steps hand each part the counts of its own table."""

from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import parameters
from jaxhmm._utils import checks
from jaxhmm.constraints import PROBABILITY
from jaxhmm.durations.base import Duration, extend, log_tail, tail_rate, with_tail
from jaxhmm.engine import logspace
from jaxhmm.parameters import Field, Parameter, parameter


class Mixed(Duration):
    """A different family for different states.

    Attributes:
        parts: Families. The first has the first states, and so on.

    Example:
        >>> durations = jh.durations.Mixed([jh.durations.Fixed([2]), jh.durations.Geometric([0.4])])
        >>> np.asarray(durations.probabilities(3), float).round(2).tolist()
        [[0.0, 0.0, 1.0, 0.0], [0.0, 0.4, 0.24, 0.14]]
    """

    parts: Field[Sequence[Duration], tuple[Duration, ...]] = eqx.field(converter=tuple)

    def check_shapes(self) -> None:
        if not self.parts or not all(isinstance(part, Duration) for part in self.parts):
            raise TypeError("parts must be a list of families from jaxhmm.durations")

    @property
    def num_states(self) -> int:
        return sum(part.num_states for part in self.parts)

    @property
    def limits(self) -> np.ndarray:
        return np.concatenate([part.limits for part in self.parts])

    @property
    def may_be_empty(self) -> bool:
        return any(part.may_be_empty for part in self.parts)

    def log_table(self) -> tuple[Array, Array]:
        return self._stack([part.log_table() for part in self.parts])

    def m_step(self, counts: Array, tail_counts: Array | None, free: Self) -> Self:
        (own,) = _pull(self._stack, (counts, tail_counts), [part.log_table() for part in self.parts])
        return self.edit(parts=tuple(map(_update, self.parts, own, free.parts, strict=True)))

    @staticmethod
    def _stack(tables: list[Any]) -> tuple[Array, Array]:
        longest = max(table.shape[1] for table, _ in tables) - 1
        extended, tails = zip(*(extend(table, tail, longest) for table, tail in tables), strict=True)
        return jnp.concatenate(extended), jnp.concatenate(tails)


class Tailed(Duration):
    """Any family, with a geometric tail of its own rate from each state's longest duration or `max_duration` on.

    Attributes:
        family: The distribution up to there.
        rate: (K,) the probability of ending at each step from there on.

    Example:
        >>> durations = jh.durations.Tailed(jh.durations.Uniform([1], [2]), rate=[0.4])
        >>> np.asarray(durations.probabilities(3), float).round(2).tolist()
        [[0.0, 0.5, 0.2, 0.12]]
    """

    family: Duration
    rate: Parameter = parameter(PROBABILITY)

    def check_shapes(self) -> None:
        if not isinstance(self.family, Duration):
            raise TypeError(f"family must be one from jaxhmm.durations, got {type(self.family).__name__}")
        checks.shape("rate", self.rate, (self.num_states,))

    @property
    def num_states(self) -> int:
        return self.family.num_states

    @property
    def limits(self) -> np.ndarray:
        return self.family.limits

    @property
    def may_be_empty(self) -> bool:
        return self.family.may_be_empty

    def log_table(self) -> tuple[Array, Array]:
        return self._attach(self.family.log_table(), log_tail(self.rate))

    def m_step(self, counts: Array, tail_counts: Array | None, free: Self) -> Self:
        own, tail = _pull(self._attach, (counts, tail_counts), self.family.log_table(), log_tail(self.rate))
        return self.edit(family=_update(self.family, own, free.family), rate=tail_rate(tail, self.rate))

    def _attach(self, inner: Any, tail: Array) -> tuple[Array, Array]:
        table = inner[0].astype(tail.dtype)
        reach = logspace.total(jnp.where(np.arange(table.shape[1]) >= self.limits[:, None], table, -jnp.inf), 1)
        return with_tail(table, reach, tail, self.limits), tail


def _pull(function: Any, counts: Any, *tables: Any) -> Any:
    """Counts of a function's log-weights, as counts of those that it made them from."""
    made, pull = jax.vjp(function, *tables)
    return pull(jax.tree.map(lambda x, like: x.astype(like.dtype), counts, made))


def _update(family: Duration, counts: Any, free: Duration) -> Duration:
    if not parameters.any_free(free):
        return family
    counts = parameters.cast(counts, parameters.floats(family)[0].dtype)
    return family.m_step(counts[0], counts[1], free)
