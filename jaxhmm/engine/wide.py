"""The scans of `dense` for many states on a CPU, where a step is one matrix product.

Matrix libraries want the states along the last axis, and any copy of a large array costs as much as the products.
So this reads and writes (B, T, K) arrays in place, rather than in tiles.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.engine import logspace
from jaxhmm.engine.lattice import Lattice, Scale, Scores, Weights
from jaxhmm.engine.tiles import Output
from jaxhmm.linear import product

LEAST_STATES, LEAST_BATCH = 32, 4  # below these, fused loops are faster


def suits(lattice: Lattice) -> bool:
    batch, _, states = lattice.scores.emissions.shape
    return states >= LEAST_STATES and batch >= LEAST_BATCH and len(lattice.weights.transitions) == 1


def run(task: str, lattice: Lattice, lengths: Array | None) -> Output:
    """`task` is "total", "posteriors" or "counts"."""
    weights, scores = lattice.weights, lattice.scores.emissions
    (batch, length, states), peak = scores.shape, weights.transitions.max()
    matrix = jnp.exp(weights.transitions[0] - peak)
    last = (jnp.full(batch, length) if lengths is None else lengths)[:, None] - 1

    def likelihoods(t: Array) -> tuple[Array, Array]:
        logs = _at(scores, t) + jnp.where(t == 0, weights.initial, 0) + jnp.where(t == last, weights.closing, 0)
        shift = logspace.finite(logs.max(1, keepdims=True))
        return jnp.exp(logs - shift), shift

    def forward(t: Array, carry: tuple[Array, Scale, Any]) -> Any:
        (law, scale, trace), (seen, shift) = carry, likelihoods(t)
        joint = jnp.where(t == 0, 1, product("bi,ij->bj", law, matrix)) * seen
        total = joint.sum(1, keepdims=True)
        law = jnp.where(t <= last, logspace.divide(joint, total), law)
        gain = shift + logspace.finite(jnp.log(total)) + jnp.where(t == 0, 0, peak)
        return law, scale.add(jnp.where(t <= last, gain, 0)), None if trace is None else _put(trace, law, t)

    zeros = jnp.zeros_like(scores[:, 0])
    start = zeros, Scale(zeros[:, :1], zeros[:, :1]), None if task == "total" else jnp.zeros_like(scores)
    law, scale, trace = lax.fori_loop(0, length, forward, start)
    total = scale.restore(jnp.log(law.sum(1, keepdims=True)))[:, 0]
    if task == "total":
        return total, None, None
    stays, moves = jnp.diagonal(matrix)[None], jnp.where(jnp.eye(states, dtype=bool), 0, matrix).T

    def backward(step: Array, carry: tuple[Array, Array, Array]) -> Any:
        """`ahead` is the chance of what follows t, given the next state."""
        (ahead, posterior, other), t = carry, length - 1 - step
        moved = jnp.where(t == last, 1, product("bj,ji->bi", ahead, moves))
        onward = moved + stays * ahead
        norm = logspace.divide(1, (_at(trace, t) * onward).sum(1, keepdims=True))
        share = _at(trace, t) * norm
        other = _put(other, ahead * norm if task == "counts" else share * moved, t)
        return onward * norm * likelihoods(t)[0], _put(posterior, share * onward, t), other

    _, posterior, other = lax.fori_loop(0, length, backward, (zeros, jnp.zeros_like(scores), jnp.zeros_like(scores)))
    if task == "posteriors":
        return total, Weights(posterior[:, 0], law), Scores(posterior, other)
    return total, Weights(posterior[:, 0], law, product("bti,btj->bij", trace, other) * matrix[None]), Scores(posterior)


def _at(x: Array, t: Array) -> Array:
    return lax.dynamic_index_in_dim(x, t, 1, keepdims=False, allow_negative_indices=False)


def _put(x: Array, rows: Array, t: Array) -> Array:
    return lax.dynamic_update_index_in_dim(x, rows, t, 1, allow_negative_indices=False)
