"""Drawing the hidden states."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.engine import logspace
from jaxhmm.engine.dynamics import Dynamics

ROUNDING = 1e-3  # a row of weights this close to 1 is a complete distribution


@functools.partial(jax.jit, static_argnames="length")
def sample(dynamics: Dynamics, key: Array, length: int) -> Array:
    """A path of states, (length,), from normalised dynamics. `log_final` is ignored.

    The path is -1 after the chain leaves a state that has no transitions, and throughout if a weight is NaN.

    Args:
        dynamics: The hidden process.
        key: A JAX random key.
        length: T.

    Returns:
        (T,) states.

    Example:
        >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
        >>> jh.engine.sample(model.dynamics(), jax.random.key(0), 5).shape
        (5,)
    """
    if dynamics.in_progress:
        path = sample(dynamics.with_first_segment_apart(), key, length)
        return jnp.where(path < 0, -1, path % len(dynamics.log_initial))
    dynamics = lax.stop_gradient(dynamics)
    initial, transitions = dynamics.without_empty_visits()
    states = len(initial)
    if transitions.shape[:-2] not in ((), (max(length - 1, 0),)):
        raise ValueError(f"log_transitions must hold length - 1 = {length - 1} matrices, got {len(transitions)}")
    if dynamics.log_durations is None:
        hazards, lasts = jnp.ones((1, states), initial.dtype), jnp.zeros_like(initial)
    else:
        ending, lasting = dynamics.duration_weights()
        hazards, lasts = jnp.exp(ending - logspace.finite(lasting)), lasting[0]
    first, moves = (jnp.cumsum(jnp.exp(x + jnp.broadcast_to(lasts, x.shape)), -1) for x in (initial, transitions))

    def draw(cumulative: Array, uniform: Array) -> Array:
        total = jnp.where(cumulative[-1] > 1 - ROUNDING, cumulative[-1], 1)
        state = jnp.sum(cumulative <= uniform * total, dtype=jnp.int32)
        return jnp.where(state < states, state, -1)

    def step(carry: tuple[Array, Array], inputs: tuple[Array, Array | None]) -> tuple[tuple[Array, Array], Array]:
        (state, age), (uniforms, matrix) = carry, inputs
        ends = (state >= 0) & (uniforms[0] < hazards[age, state])
        state = jnp.where(ends, draw((moves if matrix is None else matrix)[state], uniforms[1]), state)
        return (state, jnp.where(ends, 0, jnp.minimum(age + 1, len(hazards) - 1))), state

    uniforms = jax.random.uniform(key, (max(length, 1), 2), first.dtype)
    state = draw(first, uniforms[0, 1])
    _, rest = lax.scan(step, (state, jnp.int32(0)), (uniforms[1:], moves if moves.ndim == 3 else None))
    broken = jnp.isnan(first).any() | jnp.isnan(moves).any() | jnp.isnan(hazards).any()
    return jnp.where(broken, -1, jnp.concatenate([state[None], rest])[:length])
