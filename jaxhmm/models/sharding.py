"""Batches whose sequences lie on several devices. Each works on its own, and only sums cross between them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec


def of(y: Any) -> NamedSharding | None:
    """How the first axis of a concrete array is divided, if it is."""
    if isinstance(y, jax.core.Tracer) or not isinstance(y, jax.Array) or not isinstance(y.sharding, NamedSharding):
        return None
    if y.sharding.mesh.size == 1 or not any(y.sharding.spec[:1]):
        return None
    return NamedSharding(y.sharding.mesh, PartitionSpec(y.sharding.spec[0]))


def over_shards(function: Callable[..., Any], sharding: NamedSharding | None, shared: Any, batch: Any) -> Any:
    """`function(shared, batch)`, which returns a tree with a row for each sequence, and a tree to be summed."""
    if sharding is None:
        return function(shared, batch)
    leaves, structure = jax.tree.flatten(shared)

    def local(arrays: list[Any], batch: Any) -> Any:
        own = jax.tree.unflatten(structure, [leaf if x is None else x for leaf, x in zip(leaves, arrays, strict=True)])
        rows, sums = function(own, batch)
        return rows, jax.lax.psum(sums, sharding.spec[0])

    whole, arrays = PartitionSpec(), [x if isinstance(x, jax.Array | jax.core.Tracer) else None for x in leaves]
    specs: Any = {"in_specs": (whole, sharding.spec), "out_specs": (sharding.spec, whole)}
    return jax.shard_map(local, mesh=sharding.mesh, check_vma=False, **specs)(arrays, batch)


def to_host(tree: Any) -> Any:
    """`tree` as NumPy arrays, wherever its parts lie."""

    def fetch(x: Any) -> Any:
        if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
            return multihost_utils.process_allgather(x, tiled=True)
        return np.asarray(x) if isinstance(x, jax.Array) else x

    return jax.tree.map(fetch, tree)
