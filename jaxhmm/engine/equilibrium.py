"""Starting a process as if it had run for ever."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.engine import logspace
from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.linear import product

SQUARINGS = 48  # enough for a chain that takes 1e13 steps to mix


def stationary(dynamics: Dynamics) -> Dynamics:
    """Normalised `dynamics` with their stationary start. A semi-Markov process then starts inside a segment.

    If the chain has several stationary distributions, this is the one that a uniform start leads to.

    Args:
        dynamics: With transitions that do not vary.

    Returns:
        The same, with another `log_initial`.

    Example:
        >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
        >>> round(float(np.exp(jh.engine.stationary(model.dynamics()).log_initial[0])), 3)
        0.667
    """
    log_law = logspace.log(_limit(jnp.exp(dynamics.log_transitions)))
    if dynamics.log_durations is None:
        return dataclasses.replace(dynamics, log_initial=log_law)
    # At a random time, a segment of state k with d steps to go has weight law[k] * P(duration >= d).
    log_time = logspace.total(log_law[:, None] + dynamics.remaining_durations(), (0, 1))
    return dataclasses.replace(dynamics, log_initial=log_law - log_time, in_progress=True)


def _limit(transitions: Array) -> Array:
    """By squaring, which subtracts nothing, so that a rare state's share is accurate. Staying put breaks any cycle."""

    def square(_: int, power: Array) -> Array:
        power = product("ij,jk->ik", power, power)
        return power / power.sum(1, keepdims=True)

    lazy = transitions + jnp.eye(len(transitions), dtype=transitions.dtype)
    return lax.fori_loop(0, SQUARINGS, square, lazy).mean(0)
