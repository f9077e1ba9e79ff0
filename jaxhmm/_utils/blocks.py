"""Long sums, a block at a time. That bounds rounding, and the memory of sum and derivative alike."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def summed_by_blocks(function: Callable[..., Any], size: int, weights: Array, *columns: Any, axis: int = 0) -> Any:
    """`function(weights, *columns)`, which sums over their `axis` and is linear in `weights`."""
    count = weights.shape[axis]
    if count <= size:
        return function(weights, *columns)
    index = jnp.arange(size, dtype=jnp.int32).reshape([size if i == axis else 1 for i in range(weights.ndim)])

    @jax.checkpoint
    def block(start: Array) -> Any:
        begin = jnp.minimum(start, count - size)  # the last block overlaps the one before
        own, rest = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, begin, size, axis), (weights, columns))
        return function(jnp.where(begin + index >= start, own, 0), *rest)

    return jax.tree.map(lambda x: x.sum(0), lax.map(block, jnp.arange(0, count, size, dtype=jnp.int32)))
