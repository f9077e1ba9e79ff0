"""Emission scores that a scan computes a chunk at a time, in its own layout, so that they never leave the cache."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.backends.tuning import SCORED_AT_ONCE


class Deferred(eqx.Module):
    """Stands for the (B, T, K) scores of scalar observations."""

    observations: Array  # (B, T), whose padding scores 0
    family: Any  # the arrays that `function` reads
    function: Callable[[Any, Array], Array] = eqx.field(static=True)  # from those and (N,), to (N, K)
    states: int = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.observations.shape, self.states)

    @property
    def dtype(self) -> Any:
        return self.observations.dtype

    def compute(self) -> Array:
        return self.function(self.family, self.observations.ravel()).reshape(self.shape)

    def closed(self) -> Deferred:
        """With the observations as its only leaf, so that it can be cut as the scores would be."""
        return Deferred(self.observations, None, lambda _, y: self.function(self.family, y), self.states)

    def weighted(self, weights: Array) -> Array:
        """(B,) the sum of the scores times (B, T, K) `weights`. It goes by blocks, and so does its derivative."""
        rows, length = self.observations.shape
        size = min(max(SCORED_AT_ONCE // (rows * self.states), 1), length)

        @jax.checkpoint
        def block(start: Array) -> Array:
            begin = jnp.minimum(start, length - size)  # the last block overlaps the one before
            y, own = (lax.dynamic_slice_in_dim(x, begin, size, 1) for x in (self.observations, weights))
            own = jnp.where((begin + jnp.arange(size, dtype=jnp.int32) >= start)[None, :, None], own, 0)
            return (own * dataclasses.replace(self, observations=y).compute()).sum((1, 2))

        return lax.map(block, jnp.arange(0, length, size, dtype=jnp.int32)).sum(0)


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
