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

try:
    from jax.experimental.xla_metadata import xla_metadata_call  # type: ignore[attr-defined,unused-ignore]
except ImportError:  # jax 0.10
    from jax.experimental.scheduling_groups import xla_metadata_call  # type: ignore[no-redef,unused-ignore]

# A kernel cannot call into XLA's runtime, as matrix products, scatters, sorts and long reductions do.
SELF_CONTAINED = frozenset(
    """abs add add_any and atan2 bessel_i0e bessel_i1e bitcast_convert_type broadcast_in_dim ceil clamp closed_call
    concatenate cond convert_element_type copy cos custom_jvp_call digamma div dynamic_slice dynamic_update_slice eq erf
    exp exp2 expm1 floor gather ge gt integer_pow iota is_finite jit le lgamma log log1p logistic lt max min mul ne neg not or
    pad pow rem reshape rev round rsqrt scan select_n shift_left shift_right_arithmetic shift_right_logical sign sin slice
    split sqrt square squeeze stack stop_gradient sub tanh tile transpose unstack while xor""".split()
)
REDUCTIONS = frozenset({"reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"})
LONGEST_REDUCTION, LARGEST_REDUCED = 32, 2048


def fuse(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as one kernel, or as it is if it holds an operation that a kernel cannot."""

    def fused(*arguments: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        operands = [*traced.consts, *jax.tree.leaves(arguments)]

        def call(*operands: Any) -> Any:
            outputs = jax.core.eval_jaxpr(traced.jaxpr, operands[: len(traced.consts)], *operands[len(traced.consts) :])
            # XLA aborts the process on a kernel with an unused operand, so this reads each one.
            return outputs, functools.reduce(jnp.logical_xor, [x[(0,) * x.ndim] != 0 for x in operands if x.size])

        if _is_self_contained(traced.jaxpr) and all(x.size for x in operands):
            call = xla_metadata_call(call, xla_cpu_small_call="true", inlineable="false")
        return jax.tree.unflatten(jax.tree.structure(shapes), call(*operands)[0])

    return fused


def _is_self_contained(jaxpr: Any) -> bool:
    for equation in jaxpr.eqns:
        if equation.primitive.name in REDUCTIONS:
            shape = equation.invars[0].aval.shape
            if math.prod(shape) > LARGEST_REDUCED or any(shape[i] > LONGEST_REDUCTION for i in equation.params["axes"]):
                return False
        elif equation.primitive.name not in SELF_CONTAINED:
            print("UNFUSED", equation.primitive.name)
            return False
        if not all(map(_is_self_contained, jax.extend.core.jaxprs_in_params(equation.params))):
            return False
    return True
