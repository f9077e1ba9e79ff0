"""Emission scores that a scan computes a chunk at a time, in its own layout, so that they never leave the cache."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax import Array

from jaxhmm._utils.blocks import summed_by_blocks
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
        """(B,) the sum of the scores times (B, T, K) `weights`."""

        def total(weights: Array, y: Array) -> Array:
            return (weights * dataclasses.replace(self, observations=y).compute()).sum((1, 2))

        size = max(SCORED_AT_ONCE // (len(weights) * self.states), 1)
        return summed_by_blocks(total, size, weights, self.observations, axis=1)

    def merged(self, mapped: Deferred, merge: Callable[[Array, Any], Array]) -> Deferred | Array:
        """After `merge` has joined an axis of `vmap` to the batch. `mapped` tells which leaves have that axis."""
        if any(jax.tree.leaves(mapped.family)):  # a scan takes one family for all its rows
            axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, mapped)
            return merge(jax.vmap(Deferred.compute, (axes,))(self), True)
        return dataclasses.replace(self, observations=merge(self.observations, mapped.observations))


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
