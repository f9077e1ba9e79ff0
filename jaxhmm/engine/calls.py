"""What the engine's public functions share: checks, one batch axis, one float type and clean padding."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import checks
from jaxhmm.engine.deferred import Deferred
from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.engine.lattice import Scores


class Untimed(NamedTuple):
    """Marks arrays (B, ...) whose second axis is not time. A vector (B,) needs no mark."""

    value: Any


def map_results(timed: Callable[..., Any], untimed: Callable[..., Any], *trees: Any) -> Any:
    """Apply one function to arrays (B, T, ...) and another to the rest, and drop the marks."""

    def visit(*parts: Any) -> Any:
        if isinstance(parts[0], Untimed):
            return jax.tree.map(untimed, *(part.value for part in parts))
        return (timed if parts[0].ndim > 1 else untimed)(*parts)

    return jax.tree.map(visit, *trees, is_leaf=lambda x: isinstance(x, Untimed))


def call(
    function: Callable[..., Any], dynamics: Dynamics, scores: Scores, lengths: Any, *own: Any, spare_matrices: int = 0
) -> Any:
    """`function(dynamics, scores, lengths, *own)` on a flat batch. Arrays in `own` start with the batch's axes."""
    shape, states = np.shape(scores.emissions), len(dynamics.log_initial)
    if len(shape) < 2 or shape[-1] != states:
        raise ValueError(f"log_emissions must have shape (..., T, {states}), got {shape}")
    if scores.segment_ends is not None:
        if dynamics.log_durations is None:
            raise ValueError("log_segment_ends needs dynamics with log_durations")
        checks.shape("log_segment_ends", scores.segment_ends, shape)
    if jnp.ndim(dynamics.log_transitions) > 2:
        steps = (max(shape[-2] - 1 + spare_matrices, 0), states, states)
        checks.shape("log_transitions", dynamics.log_transitions, steps, (*shape[:-2], *steps))
    lengths = checks.lengths(lengths, shape[:-2], shape[-2])
    for name, x in (("log_emissions", scores.emissions), ("log_segment_ends", scores.segment_ends)):
        if x is not None and checks.is_concrete(x, lengths):
            checks.require(name, x, checks.in_padding(lengths, shape[-2], 1) | (x < jnp.inf), "be finite or -inf")
    for name in ("log_initial", "log_transitions", "log_durations", "log_tail", "log_final"):
        if (x := getattr(dynamics, name)) is not None and checks.is_concrete(x):
            checks.require(name, x, x < jnp.inf, "be finite or -inf")
    # `jit` would keep the tracers that a deferred function holds.
    flat = _flat if isinstance(scores.emissions, Deferred) else _compiled_flat
    return flat(function, dynamics, scores, lengths, own)


def settle(total: Array, scores: Scores, lengths: Array | None) -> Array:
    """`total`, but 0 for an empty sequence and NaN for an impossible length."""
    if lengths is None:
        return total
    invalid = (lengths < 0) | (lengths > scores.emissions.shape[1])
    return jnp.where(lengths == 0, 0, total) + jnp.where(invalid, jnp.nan, 0).astype(total.dtype)


def _flat(function: Callable[..., Any], dynamics: Dynamics, scores: Scores, lengths: Array | None, own: Any) -> Any:
    *shape, length, states = scores.emissions.shape
    batch = math.prod(shape)
    dtype = jnp.result_type(jnp.float32, *jax.tree.leaves((dynamics, scores)))
    dynamics, scores = jax.tree.map(lambda x: x.astype(dtype), (dynamics, scores))
    moves = dynamics.log_transitions if dynamics.log_transitions.ndim > 3 else None
    rows = jax.tree.map(lambda x: x.reshape(batch, *x.shape[len(shape) :]), (moves, scores, lengths, own))
    if not batch:
        rows = jax.tree.map(lambda x: jnp.zeros((1, *x.shape[1:]), x.dtype), rows)
    moves, scores, lengths, own = rows
    if not length:
        scores = jax.tree.map(lambda x: jnp.zeros((len(x), 1, states), dtype), scores)
        lengths = jnp.zeros(len(scores.emissions), jnp.int32)
    if lengths is not None and not isinstance(scores.emissions, Deferred):
        padding = checks.in_padding(lengths, scores.emissions.shape[1], 1)
        scores = jax.tree.map(lambda x: jnp.where(padding, 0, x), scores)

    def alone(moves: Array, arguments: Any) -> Any:
        own_dynamics = dataclasses.replace(dynamics, log_transitions=moves)
        return jax.tree.map(lambda x: x[0], function(own_dynamics, *jax.tree.map(lambda x: x[None], arguments)))

    def restore(x: Array) -> Array:
        return x[:batch].reshape((*shape, *x.shape[1:]))

    arguments = scores, lengths, *own
    results = function(dynamics, *arguments) if moves is None else jax.vmap(alone)(moves, arguments)
    return map_results(lambda x: restore(x[:, :length]), restore, results)


_compiled_flat = jax.jit(_flat, static_argnums=0)
