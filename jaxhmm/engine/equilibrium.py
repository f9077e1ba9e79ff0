"""Starting a process as if it had run for ever."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxhmm._utils.linear import product
from jaxhmm.engine import logspace
from jaxhmm.engine.dynamics import Dynamics

SQUARINGS = 48  # enough for a chain that takes 1e13 steps to mix


def stationary(dynamics: Dynamics, period: int = 1) -> Dynamics:
    """Normalised `dynamics` with their stationary start. A semi-Markov process then starts inside a segment.

    If the chain has several stationary distributions, this is the one that a uniform start leads to.

    Args:
        dynamics: The hidden process.
        period: If the transitions vary, the past is taken to repeat so many of the first matrices. Each sequence that
            has its own matrices gets its own start.

    Returns:
        The same, with another `log_initial`.

    Example:
        >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
        >>> round(float(np.exp(jh.engine.stationary(model.dynamics()).log_initial[0])), 3)
        0.667
    """
    if period > 1 and dynamics.log_durations is not None:
        raise ValueError("a semi-Markov process has no periodic start; use a period of 1")
    matrices = jnp.exp(dynamics.log_transitions)
    if matrices.ndim > 2:
        if matrices.shape[-3] < period:
            raise ValueError(f"a period of {period} needs that many transition matrices, got {matrices.shape[-3]}")
        cycle = jnp.moveaxis(matrices[..., :period, :, :], -3, 0)
        matrices, _ = lax.scan(lambda so_far, matrix: (_times(so_far, matrix), None), cycle[0], cycle[1:])
    log_law = logspace.log(_limit(matrices))
    if dynamics.log_durations is None:
        return dataclasses.replace(dynamics, log_initial=log_law)
    # At a random time, a segment of state k with d steps to go has weight law[k] * P(duration >= d).
    log_means = logspace.total(dynamics.remaining_durations(), 1)
    log_time = logspace.total(log_law + jnp.broadcast_to(log_means, log_law.shape), -1)[..., None]
    return dataclasses.replace(dynamics, log_initial=log_law - log_time, in_progress=True)


def _limit(transitions: Array) -> Array:
    """By squaring, which subtracts nothing, so that a rare state's share is accurate. Staying put breaks any cycle."""

    lazy = transitions + jnp.broadcast_to(jnp.eye(transitions.shape[-1], dtype=transitions.dtype), transitions.shape)
    return lax.fori_loop(0, SQUARINGS, lambda _, power: _times(power, power), lazy).mean(-2)


def _times(a: Array, b: Array) -> Array:
    """The product of two matrices, with rows that sum to 1."""
    found = product("...ij,...jk->...ik", a, b)
    return found / found.sum(-1, keepdims=True)
