"""Compiling a function, loops and all, as one CPU kernel.

This rests on an attribute that is internal to XLA. Where it is ignored, the same results come more slowly.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.experimental.xla_metadata import xla_metadata_call

from jaxhmm.backends import unrolling

# A kernel cannot call into XLA's runtime, as matrix products, scatters, sorts and long reductions do.
SELF_CONTAINED = {*unrolling.ELEMENTWISE, *unrolling.MOVES, *unrolling.CALLS} | {
    *("checkpoint", "clamp", "cond", "dynamic_slice", "dynamic_update_slice", "gather"),
    *("pad", "remat2", "rev", "scan", "split", "tile", "unstack", "while"),
}
LONGEST_REDUCTION, LARGEST_REDUCED = 32, 2048


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as one kernel, or as it is if it holds an operation that a kernel cannot."""

    def fused(*arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        operands = [*traced.consts, *jax.tree.leaves(arguments)]

        def call(*operands: Any) -> Any:
            outputs = jax.core.eval_jaxpr(traced.jaxpr, operands[: len(traced.consts)], *operands[len(traced.consts) :])
            # XLA aborts the process on a kernel with an unused operand, so this reads each one,
            # and the barrier below keeps constant ones from being folded away.
            return outputs, functools.reduce(jnp.logical_xor, [x[(0,) * x.ndim].astype(bool) for x in operands])

        if _is_self_contained(traced.jaxpr) and all(x.size for x in operands):
            call = xla_metadata_call(call, xla_cpu_small_call="true", inlineable="false")
            operands = jax.lax.optimization_barrier(operands)
        return jax.tree.unflatten(jax.tree.structure(shapes), call(*operands)[0])

    return fused


def fuse_transformable(function: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """Like `fuse`, for a function that closes over no arrays and may be transformed.

    `vmap` fuses the mapped function anew. Derivatives use `plain`, which gives the same.
    """

    @custom_vmap
    def mappable(*arguments: Any) -> Any:
        return fuse(function)(*arguments)

    @mappable.def_vmap
    def mapped(size: int, batched: list[Any], *arguments: Any) -> Any:
        axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
        outputs = fuse_transformable(jax.vmap(function, axes), jax.vmap(plain, axes))(*arguments)
        return outputs, jax.tree.map(lambda _: True, outputs)

    differentiable = jax.custom_jvp(lambda *arguments: mappable(*arguments))
    differentiable.defjvp(lambda primals, tangents: jax.jvp(jax.checkpoint(plain), primals, tangents))
    return differentiable


def _is_self_contained(jaxpr: Any) -> bool:
    for equation in jaxpr.eqns:
        if equation.primitive.name in (*unrolling.REDUCTIONS, "argmax"):
            shape = equation.invars[0].aval.shape
            if math.prod(shape) > LARGEST_REDUCED or any(shape[i] > LONGEST_REDUCTION for i in equation.params["axes"]):
                return False
        elif equation.primitive.name not in SELF_CONTAINED:
            return False
        if not all(map(_is_self_contained, jax.extend.core.jaxprs_in_params(equation.params))):
            return False
    return True
