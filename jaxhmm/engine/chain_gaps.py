"""Carrying weight across a segment of variable length, at all positions at once.

    after[t] = sum over d of length[d] * before[t - d] * emission[t - d + 1] * ... * emission[t]

Horner's rule evaluates this with one pass for each d. It takes no differences of prefix sums, so each
result is made from its own D + 1 inputs alone, by the same operations wherever it lies in the array.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm._utils.compiling import anywhere
from jaxhmm.engine import logspace

LONGEST_UNROLLED = 256
HEADROOM = 2.0**32  # a sum this far below overflow has derivatives that do not underflow


@jax.custom_jvp
def cross(before: Array, emissions: Array, lengths: Array) -> Array:
    """The logarithm of the sum, (..., T - D), from logarithms (..., T), (..., T) and (D + 1,)."""
    quick = _checked(before, emissions, lengths)
    unsure = jnp.isnan(quick)
    return lax.cond(
        anywhere(unsure), lambda: jnp.where(unsure, _in_logs(before, emissions, lengths), quick), lambda: quick
    )


@cross.defjvp
def _cross_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    unsure = anywhere(jnp.isnan(_checked(*lax.stop_gradient(primals))))
    return jax.jvp(lambda *x: lax.cond(unsure, jax.checkpoint(_in_logs), jax.checkpoint(_plain), *x), primals, tangents)


def cross_best(before: Array, emissions: Array, lengths: Array) -> Array:
    """Like `cross`, with the largest term in place of the sum. Its derivative picks one term, even in a tie."""
    return _in_logs(before, emissions, lengths, lambda a, b: jnp.where(a > b, a, b))


def _horner(step: Callable[..., Any], empty: Any, before: Array, emissions: Array, lengths: Array, unroll: bool) -> Any:
    """Apply `step(total, before, emission, length)` from the longest segment to the shortest."""
    count = before.shape[-1] - len(lengths) + 1
    total = jax.tree.map(lambda x: jnp.full((*before.shape[:-1], count), x, before.dtype), empty)
    if unroll and len(lengths) <= LONGEST_UNROLLED:
        for i in range(len(lengths)):
            parts = (lax.slice_in_dim(x, i, i + count, axis=-1) for x in (before, emissions))
            total = step(total, *parts, lax.index_in_dim(lengths, len(lengths) - 1 - i, keepdims=False))
        return total

    def advance(total: Any, tap: tuple[Array, Array]) -> tuple[Any, None]:
        parts = (lax.dynamic_slice_in_dim(x, tap[0], count, -1) for x in (before, emissions))
        return step(total, *parts, tap[1]), None

    return lax.scan(advance, total, (jnp.arange(len(lengths)), lengths[::-1]))[0]


def _in_logs(before: Array, emissions: Array, lengths: Array, add: Callable[..., Array] = logspace.add) -> Array:
    return _horner(lambda total, b, e, p: add(total + e, b + p), -jnp.inf, before, emissions, lengths, False)


def _plain(*logs: Array) -> Array:
    before, emissions, lengths = map(jnp.exp, logs)
    return logspace.log(_horner(lambda total, b, e, p: total * e + b * p, 0, before, emissions, lengths, False))


def _checked(*logs: Array) -> Array:
    """`_plain`, with NaN wherever overflow or underflow could have changed the result."""
    limits = jnp.finfo(logs[0].dtype)
    limit = -jnp.log(limits.tiny * HEADROOM)
    before, emissions, lengths = (
        jnp.exp(jnp.where((jnp.abs(x) < limit) | (x == -jnp.inf), x, jnp.nan)) for x in logs
    )  # fmt: skip

    def step(carry: tuple[Array, ...], b: Array, e: Array, p: Array) -> tuple[Array, ...]:
        # Each pass loses at most `tiny` to underflow, which the later emissions multiply by `gain` in all.
        total, gain, sources = carry
        return total * e + b * p, gain * e + 1, sources + b

    total, gain, sources = _horner(step, (0, 0, 0), before, emissions, lengths * HEADROOM, True)
    sure = ((total > gain * (HEADROOM * limits.tiny / limits.eps)) & (total < jnp.inf)) | (sources == 0)
    return jnp.log(jnp.where(sure, total / HEADROOM, jnp.nan))
