"""Vectors whose coordinates are independent given the state, each with a family of its own."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm._utils import checks
from jaxhmm.emissions.base import Emission
from jaxhmm.parameters import Field


class Product(Emission):
    """Several families side by side, such as `Product([Gamma(...), VonMises(...)])` for step lengths and turns.

    Attributes:
        parts: Families with the same states. Each takes the next columns of an observation.

    Example:
        >>> family = jh.emissions.Product([jh.emissions.Poisson([1.0, 8.0]), jh.emissions.Bernoulli([0.1, 0.8])])
        >>> family.num_states, family.event_shape
        (2, (2,))
    """

    partial: ClassVar[bool] = True

    parts: Field[Sequence[Emission], tuple[Emission, ...]] = eqx.field(converter=tuple)

    def check_shapes(self) -> None:
        if not self.parts or not all(isinstance(part, Emission) for part in self.parts):
            raise TypeError("parts must be a list of families from jaxhmm.emissions")
        if len(counts := {part.num_states for part in self.parts}) > 1:
            raise ValueError(f"parts must have the same number of states, got {sorted(counts)}")
        if any(part.lags for part in self.parts):
            raise ValueError("parts must not depend on earlier observations")

    @property
    def num_states(self) -> int:
        return self.parts[0].num_states

    @property
    def event_shape(self) -> tuple[int, ...]:
        return (sum(math.prod(part.event_shape) for part in self.parts),)

    @property
    def num_inputs(self) -> int | None:
        return max(part.num_inputs or 0 for part in self.parts) or None

    @property
    def support(self) -> str:
        return "hold values that the family of each column takes"

    def support_of(self, column: int) -> str:
        part, columns = next(x for x in self._split(np.arange(self.event_shape[0])) if column in x[1])
        return part.support_of(column - int(columns.min()))

    def supports(self, y: Any) -> Any:
        return self._join([part.supports(x) for part, x in self._split(y)], y.ndim - 1)

    def is_missing(self, y: Any) -> Any:
        return self._join([part.is_missing(x) for part, x in self._split(y)], y.ndim - 1)

    def placeholder(self) -> float:
        return np.nan

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return functools.reduce(operator.add, (part.scores(x, inputs) for part, x in self._split(y)))

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        keys = jax.random.split(key, len(self.parts))
        drawn = [part.sample(keys[i], states, inputs) for i, part in enumerate(self.parts)]
        with jax.numpy_dtype_promotion("standard"):  # counts may stand beside reals
            return self._join(drawn, 1)

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> Any:
        return tuple(part.totals(x, weights, inputs) for part, x in self._split(y))

    def updated(self, weight: Array, statistics: Any, free: Self, least: Any) -> Self:
        each = zip(self.parts, statistics, free.parts, strict=True)
        return self.edit(parts=tuple(part.updated(own, sums, mask, least) for part, (own, sums), mask in each))

    def rebase(self, weight: Array, statistics: Any, new: Self) -> Any:
        each = zip(self.parts, statistics, new.parts, strict=True)
        return tuple((own, part.rebase(own, sums, other)) for part, (own, sums), other in each)

    def floored(self, spread: Array) -> tuple[Self, Array]:
        parts, low = zip(*(part.floored(x) for part, x in self._split(spread)), strict=True)
        return self.edit(parts=parts), jnp.stack(low).any(0)

    def tails(self, y: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        below, above = zip(*(part.tails(part.observed(x)[0], inputs) for part, x in self._split(y)), strict=True)
        return self._join(below, 2), self._join(above, 2)

    def _split(self, y: Any) -> Iterator[tuple[Emission, Any]]:
        edges = itertools.accumulate((math.prod(part.event_shape) for part in self.parts), initial=0)
        for part, (start, stop) in zip(self.parts, itertools.pairwise(edges), strict=True):
            yield part, y[..., start:stop].reshape(y.shape[:-1] + part.event_shape)

    def _join(self, columns: Any, rank: int) -> Any:
        widths = (math.prod(part.event_shape) for part in self.parts)
        flat = [x.reshape(*x.shape[:rank], width) for x, width in zip(columns, widths, strict=True)]
        return checks.namespace(flat).concatenate(flat, -1)
