"""Emission scores that a scan computes a chunk at a time, in its own layout, so that they never leave the cache."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax import Array


class Deferred(eqx.Module):
    """Stands for the (B, T, K) scores of scalar observations. Nothing that holds it may be mapped or differentiated."""

    observations: Array  # (B, T), whose padding scores 0
    function: Callable[[Array], Array] = eqx.field(static=True)  # from (N,) to (N, K)
    states: int = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.observations.shape, self.states)

    @property
    def dtype(self) -> Any:
        return self.observations.dtype

    def compute(self) -> Array:
        return self.function(self.observations.ravel()).reshape(self.shape)


class Pending(eqx.Module):
    """The same inside a tile. A sweep cuts the `arguments` into chunks, and computes each in turn."""

    function: Callable[..., Array] = eqx.field(static=True)
    arguments: tuple[Array, ...]

    def compute(self) -> Array:
        return self.function(*self.arguments)


def computed(tree: Any) -> Any:
    """`tree` with scores in the place of whatever stands for them."""

    def stands_in(x: Any) -> bool:
        return isinstance(x, Deferred | Pending)

    return jax.tree.map(lambda x: x.compute() if stands_in(x) else x, tree, is_leaf=stands_in)
