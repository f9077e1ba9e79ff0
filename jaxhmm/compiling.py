"""`jit` for functions of models."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

ARRAYS = (jax.Array, jax.core.Tracer, np.ndarray, np.generic)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under `jit`, with every leaf that is not an array held static. It must return only arrays.

    That restriction makes a call several times cheaper than `equinox.filter_jit`'s.
    """

    def on_leaves(static: Any, arrays: list[Any]) -> Any:
        structure, others, _ = static
        leaves = [other if array is None else array for other, array in zip(others, arrays, strict=True)]
        return function(*structure.unflatten(leaves))

    on_leaves.__name__ = function.__name__
    jitted = jax.jit(on_leaves, static_argnums=0)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        others = tuple([None if isinstance(x, ARRAYS) else x for x in leaves])
        arrays = [x if other is None else None for x, other in zip(leaves, others, strict=True)]
        return jitted((structure, others, tuple(map(type, others))), arrays)

    return call
