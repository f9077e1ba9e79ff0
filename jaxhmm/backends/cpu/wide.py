"""The scans of `rescaled` for a Markov model with many states on a CPU, where a step is one matrix product.

Matrix libraries want the states along the last axis, and any copy of a large array costs as much as the products.
So this reads and writes (B, T, K) arrays in place, rather than in tiles.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm._utils.linear import product
from jaxhmm.backends.cpu import rescaled
from jaxhmm.backends.cpu.domains import Linear
from jaxhmm.backends.cpu.fused import FUSED
from jaxhmm.backends.cpu.likelihood import Depth
from jaxhmm.backends.cpu.problem import Positions, Problem, Tables
from jaxhmm.backends.cpu.tiles import Output
from jaxhmm.backends.deferred import computed
from jaxhmm.backends.tuning import WIDE_ROWS, WIDE_STATES
from jaxhmm.engine import logspace
from jaxhmm.engine.compensated import Sum


def suits(problem: Problem) -> bool:
    (batch, _, states), weights = problem.scores.emissions.shape, problem.weights
    return states >= WIDE_STATES and batch >= WIDE_ROWS and weights.durations is None and len(weights.transitions) == 1


def run(depth: Depth, problem: Problem, lengths: Array | None) -> Output:
    """Like `likelihood.run`."""
    weights, scores = problem.weights, problem.scores.emissions
    (batch, length, states), matrix = scores.shape, jnp.exp(weights.transitions[0])
    last = (jnp.full(batch, length) if lengths is None else lengths)[:, None] - 1
    zeros, blank = jnp.zeros((batch, states), scores.dtype), jnp.zeros(scores.shape, scores.dtype)

    def likelihoods(domain: Linear, t: Array) -> tuple[Array, Array]:
        logs = computed(jax.tree.map(lambda x: _at(x, t), scores))
        logs += jnp.where(t == 0, weights.initial, 0) + jnp.where(t == last, weights.closing, 0)
        shift = logspace.finite(logs.max(1, keepdims=True))
        return domain.exp(logs - shift), shift

    def forward(domain: Linear, trace: Array | None) -> Any:
        """The scale with the log-likelihood that is left beside it, the last filter, and the trace of filters."""
        table = domain.exp(weights.transitions[0])

        def step(t: Array, carry: tuple[Sum, Array, Any]) -> Any:
            (scale, law, trace), (seen, shift) = carry, likelihoods(domain, t)
            joint = domain.emit(jnp.where(t == 0, 1, domain.raised(product("bi,ij->bj", law, table))), seen)
            total = joint.sum(1, keepdims=True)
            law = jnp.where(t <= last, domain.emit(logspace.divide(1, total), joint), law)
            gain = jnp.where(t <= last, shift + logspace.finite(jnp.log(total)), 0)
            return scale.add(gain), law, None if trace is None else _put(trace, law, t)

        scale, law, trace = lax.fori_loop(0, length, step, (Sum(zeros[:, :1], zeros[:, :1]), zeros, trace))
        return (scale, jnp.log(law.sum(1, keepdims=True))), law, trace

    plain, floored = rescaled.domains(FUSED, matrix)
    (scale, rest), law, trace = forward(plain, None if depth == "total" else blank)
    sure = lax.cond(
        rescaled.needs_no_proof(weights.transitions),
        lambda: jnp.ones((batch, 1), bool),
        lambda: rescaled.proven((scale, rest), forward(floored, None)[0], weights.transitions),
    )
    total, exact = scale.plus(rest)[:, 0], sure[:, 0]
    if depth == "total":
        return (total, exact), None, None
    stays, moves = jnp.diagonal(matrix)[None], jnp.where(jnp.eye(states, dtype=bool), 0, matrix).T

    def backward(step: Array, carry: tuple[Array, Array, Array]) -> Any:
        """`ahead` is the chance of what follows t, given the next state."""
        (ahead, posterior, other), t = carry, length - 1 - step
        moved = jnp.where(t == last, 1, product("bj,ji->bi", ahead, moves))
        onward = moved + stays * ahead
        norm = logspace.divide(1, (_at(trace, t) * onward).sum(1, keepdims=True))
        share = _at(trace, t) * norm
        other = _put(other, ahead * norm if depth == "counts" else share * moved, t)
        return onward * norm * likelihoods(plain, t)[0], _put(posterior, share * onward, t), other

    _, posterior, other = lax.fori_loop(0, length, backward, (zeros, blank, blank))
    totals = total, exact & jnp.isfinite(posterior[:, 0].sum(1))  # an overflow would show there
    if depth == "posteriors":
        return totals, Tables(posterior[:, 0], law), Positions(posterior, other)
    return (
        totals,
        Tables(posterior[:, 0], law, product("bti,btj->bij", trace, other) * matrix[None]),
        Positions(posterior),
    )


def _at(x: Array, t: Array) -> Array:
    return lax.dynamic_index_in_dim(x, t, 1, keepdims=False, allow_negative_indices=False)


def _put(x: Array, rows: Array, t: Array) -> Array:
    return lax.dynamic_update_index_in_dim(x, rows, t, 1, allow_negative_indices=False)
