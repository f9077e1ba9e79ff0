"""Emission scores that a scan computes a chunk at a time, in its own layout, so that they never leave the cache."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax import Array


class Deferred(eqx.Module):
    """Stands for the scores `function(observations)`. Nothing that holds it may be mapped or differentiated.

    The observations are scalars, (..., T, 1), so that they are padded and cut just as the scores would be.
    """

    observations: Any
    function: Callable[[Any], Array] = eqx.field(static=True)
    states: int = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.observations.shape[:-1], self.states)

    @property
    def dtype(self) -> Any:
        return self.observations.dtype


def computed(tree: Any) -> Any:
    """`tree` with scores in the place of whatever stands for them."""

    def is_deferred(x: Any) -> bool:
        return isinstance(x, Deferred)

    return jax.tree.map(lambda x: x.function(x.observations) if is_deferred(x) else x, tree, is_leaf=is_deferred)
