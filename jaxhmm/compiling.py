"""`jit` for functions of models."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import numpy as np

ARRAYS = (jax.Array, jax.core.Tracer, np.ndarray, np.generic)
WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}  # where the CPU has them. Only an outermost `jit` takes options

with jax.core.eval_context():
    _UNTRACED = jax.extend.core.get_opaque_trace_state()


def is_eager() -> bool:
    """Whether the caller is outside every `jit` and other transformation."""
    return jax.extend.core.get_opaque_trace_state() == _UNTRACED


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under `jit`, with every leaf that is not an array held static. It must return only arrays.

    That restriction makes a call several times cheaper than `equinox.filter_jit`'s.
    """

    def on_leaves(static: Any, arrays: list[Any]) -> Any:
        structure, others, _ = static
        leaves = [other if array is None else array for other, array in zip(others, arrays, strict=True)]
        return function(*structure.unflatten(leaves))

    on_leaves.__name__ = function.__name__
    inner, outermost = (jax.jit(on_leaves, static_argnums=0, compiler_options=x) for x in (None, WIDE_VECTORS))

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        others = tuple([None if isinstance(x, ARRAYS) else x for x in leaves])
        arrays = [x if other is None else None for x, other in zip(leaves, others, strict=True)]
        return (outermost if is_eager() else inner)((structure, others, tuple(map(type, others))), arrays)

    return call
