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
from jaxhmm.backends.cpu.tiles import Filtered, Output
from jaxhmm.backends.deferred import computed
from jaxhmm.backends.tuning import WIDE_ROWS, WIDE_STATES
from jaxhmm.engine import logspace
from jaxhmm.engine.compensated import Sum


def suits(problem: Problem) -> bool:
    (batch, _, states), weights = problem.scores.emissions.shape, problem.weights
    return states >= WIDE_STATES and batch >= WIDE_ROWS and weights.durations is None and len(weights.transitions) == 1


def filter(problem: Problem, lengths: Array | None) -> Output:
    """Like the scans of `filtering`, for a model that `needs_no_proof`."""
    weights, scores = problem.weights, problem.scores.emissions
    problem = problem._replace(weights=weights._replace(closing=jnp.zeros_like(weights.initial)))
    blank = jnp.zeros(scores.shape, scores.dtype)
    _, law, found = _forward(Linear(FUSED), problem, _last(problem, lengths), Filtered(blank[..., 0], blank, blank))
    after = jnp.log(product("bi,ij->bj", law, jnp.exp(weights.transitions[0])))
    return (after[:, 0], jnp.ones(len(after), bool)), Tables(after, None), found


def run(depth: Depth, problem: Problem, lengths: Array | None) -> Output:
    """Like `likelihood.run`."""
    weights, scores, last = problem.weights, problem.scores.emissions, _last(problem, lengths)
    (batch, length, states), matrix = scores.shape, jnp.exp(weights.transitions[0])
    zeros, blank = jnp.zeros((batch, states), scores.dtype), jnp.zeros(scores.shape, scores.dtype)
    plain, floored = rescaled.domains(FUSED, matrix)
    nothing = Filtered(None, None, None)
    kept = nothing if depth == "total" else nothing._replace(states=blank)
    (scale, rest), law, (_, trace, _) = _forward(plain, problem, last, kept)
    sure = lax.cond(
        rescaled.needs_no_proof(weights.transitions),
        lambda: jnp.ones((batch, 1), bool),
        lambda: rescaled.proven((scale, rest), _forward(floored, problem, last, nothing)[0], weights.transitions),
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
        return onward * norm * _likelihoods(plain, problem, last, t)[0], _put(posterior, share * onward, t), other

    _, posterior, other = lax.fori_loop(0, length, backward, (zeros, blank, blank))
    totals = total, exact & jnp.isfinite(posterior[:, 0].sum(1))  # an overflow would show there
    if depth == "posteriors":
        return totals, Tables(posterior[:, 0], law), Positions(posterior, other)
    return (
        totals,
        Tables(posterior[:, 0], law, product("bti,btj->bij", trace, other) * matrix[None]),
        Positions(posterior),
    )


def _forward(domain: Linear, problem: Problem, last: Array, kept: Filtered) -> Any:
    """The scale with the log-likelihood that is left beside it, the last filter, and the arrays of `kept` filled in."""
    weights, (batch, length, states) = problem.weights, problem.scores.emissions.shape
    table, start = domain.exp(weights.transitions[0]), logspace.shares(weights.initial, 1)

    def step(t: Array, carry: tuple[Sum, Array, Filtered]) -> Any:
        (scale, law, kept), (seen, shift) = carry, _likelihoods(domain, problem, last, t)
        ahead = domain.raised(product("bi,ij->bj", law, table))
        joint = domain.emit(jnp.where(t == 0, 1, ahead), seen)
        total = joint.sum(1, keepdims=True)
        law = jnp.where(t <= last, domain.emit(logspace.divide(1, total), joint), law)
        predicted = jnp.where(t == 0, start, logspace.divide(ahead, ahead.sum(1, keepdims=True)))
        gain, *found = (jnp.where(t <= last, x, 0) for x in (shift + jnp.log(total), law, predicted))
        pairs = zip(kept, (gain[:, 0], *found), strict=True)
        kept = Filtered._make(None if whole is None else _put(whole, x, t) for whole, x in pairs)
        return scale.add(logspace.finite(gain)), law, kept

    zeros = jnp.zeros((batch, states), table.dtype)
    scale, law, kept = lax.fori_loop(0, length, step, (Sum.zeros_like(zeros[:, :1]), zeros, kept))
    return (scale, jnp.log(law.sum(1, keepdims=True))), law, kept


def _likelihoods(domain: Linear, problem: Problem, last: Array, t: Array) -> tuple[Array, Array]:
    """Those of position t, over the largest, and its logarithm."""
    logs = computed(jax.tree.map(lambda x: _at(x, t), problem.scores.emissions))
    logs += jnp.where(t == 0, problem.weights.initial, 0) + jnp.where(t == last, problem.weights.closing, 0)
    shift = logspace.finite(logs.max(1, keepdims=True))
    return domain.exp(logs - shift), shift


def _last(problem: Problem, lengths: Array | None) -> Array:
    batch, length, _ = problem.scores.emissions.shape
    return (jnp.full(batch, length) if lengths is None else lengths)[:, None] - 1


def _at(x: Array, t: Array) -> Array:
    return lax.dynamic_index_in_dim(x, t, 1, keepdims=False, allow_negative_indices=False)


def _put(x: Array, rows: Array, t: Array) -> Array:
    return lax.dynamic_update_index_in_dim(x, rows, t, 1, allow_negative_indices=False)
