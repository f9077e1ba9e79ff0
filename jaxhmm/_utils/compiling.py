"""`jit` for functions of models, with a choice of how hard to optimise."""

import enum
import functools
from collections.abc import Callable
from concurrent import futures
from typing import Any

import jax
import jax.extend
import numpy as np
from jax.custom_batching import custom_vmap

from jaxhmm._utils import threads

ARRAYS = (jax.Array, jax.core.Tracer, np.ndarray, np.generic)
TRACED = (*ARRAYS, jax.ShapeDtypeStruct)
WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}  # where the CPU has them


class Effort(enum.Enum):
    """A small job waits for the compiler and a large one for the machine code."""

    LEAST = 0  # compiles in a third of the time, and runs 3 to 10 times as long
    QUICK = 1
    FULL = 2  # LLVM's level 3 unrolls a copy of 64 lanes into scalar moves, which makes a scan a third slower

    def options(self, unoptimised: bool) -> dict[str, Any]:
        level = 0 if unoptimised else self.value
        options: dict[str, Any] = WIDE_VECTORS | {"xla_backend_optimization_level": level}
        if self is not Effort.FULL:
            return options | {"xla_llvm_disable_expensive_passes": True}
        # XLA hands sums to a library that takes 3 to 10 times as long over short axes, such as the states.
        only_products = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
        return options | (only_products if jax.__version_info__ < (0, 13) else {})  # it may not last


with jax.core.eval_context():
    _UNTRACED = jax.extend.core.get_opaque_trace_state()


def is_eager() -> bool:
    """Whether the caller is outside every `jit` and other transformation."""
    return jax.extend.core.get_opaque_trace_state() == _UNTRACED


def outline[Tree](tree: Tree) -> Tree:
    """The shapes and types of a tree's arrays."""

    def one(x: Any) -> jax.ShapeDtypeStruct:
        if isinstance(x, jax.ShapeDtypeStruct):
            return x
        return jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=getattr(x, "weak_type", False))

    return jax.tree.map(one, tree)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under `jit`, with every leaf that is not an array held static. It must return only arrays.

    That restriction makes a call several times cheaper than `equinox.filter_jit`'s. A call may name its `effort=`.

    A call with some `outline` among its arguments is a rehearsal. It returns the outline of its result at once, and
    leaves another thread to compile it, so a chain of programs can be compiled side by side.
    """

    def on_leaves(static: Any, arrays: list[Any]) -> Any:
        structure, others, _ = static
        leaves = [other if array is None else array for other, array in zip(others, arrays, strict=True)]
        return function(*structure.unflatten(leaves))

    on_leaves.__name__ = function.__name__

    @functools.cache
    def program(effort: Effort | None, unoptimised: bool) -> Any:
        return jax.jit(on_leaves, static_argnums=0, compiler_options=effort and effort.options(unoptimised))

    compiling: list[futures.Future[Any]] = []

    @functools.lru_cache
    def rehearse(chosen: Any, static: Any, shapes: tuple[Any, ...]) -> Any:
        lowered = chosen.lower(static, list(shapes))
        compiling.append(threads.start(lowered.compile))
        return outline(lowered.out_info)

    @functools.wraps(function)
    def call(*arguments: Any, effort: Effort = Effort.FULL) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        others = tuple([None if isinstance(x, TRACED) else x for x in leaves])
        arrays = [x if other is None else None for x, other in zip(leaves, others, strict=True)]
        static = structure, others, tuple(map(type, others))
        unoptimised = jax.config.read("jax_disable_most_optimizations")
        chosen = program(effort if is_eager() else None, unoptimised)  # only an outermost `jit` takes options
        if jax.ShapeDtypeStruct in map(type, arrays):
            return rehearse(chosen, static, tuple(outline(arrays)))
        if compiling:  # waiting for one that has not started could take the pool's last thread. Errors recur below
            futures.wait([x for x in compiling if not x.cancel()])
            compiling.clear()
        return chosen(static, arrays)

    return call


@custom_vmap
def anywhere(flags: jax.Array) -> jax.Array:
    """`any`, over the axes of a `vmap` too, so that a `cond` on it still runs only one branch."""
    return flags.any()


anywhere.def_vmap(lambda size, mapped, flags: (anywhere(flags), False))
