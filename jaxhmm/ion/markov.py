"""The library's stationary distribution and matrix exponential, for the generators that this package works with."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxhmm as jh
from jaxhmm._utils.compiling import Effort, compiled
from jaxhmm.engine import logspace

SLOTS = 8  # chains are padded to a multiple of this many states, so that they share one compiled program


def sampled(generator: Array | np.ndarray) -> Array:
    """The (K, K) transition matrix over one unit of time."""
    return jnp.exp(jh.transitions.Rates(generator).log_matrices(jnp.ones((1, 1)))[0])


def stationary(rates: Array) -> Array:
    """The (K,) stationary distribution of a (K, K) generator or transition matrix. Its diagonal is ignored."""
    rates = jnp.where(np.eye(len(rates), dtype=bool), 0, rates)
    rates /= lax.stop_gradient(2 * rates.sum(1).max() + 1e-300)
    moves = logspace.log(rates + jnp.diag(1 - rates.sum(1)))
    return jnp.exp(jh.engine.stationary(jh.engine.Dynamics(jnp.zeros(len(rates)), moves)).log_initial)


def equilibrium(rates: np.ndarray) -> np.ndarray:
    """`stationary` for NumPy, in float64, and kept above 0."""
    with jax.enable_x64(True):
        padded = np.pad(np.asarray(rates, float), (0, -len(rates) % SLOTS))
        shares = np.asarray(_stationary(padded, effort=Effort.LEAST))[: len(rates)]
    shares = np.maximum(shares / shares.sum(), 1e-12)
    return shares / shares.sum()


_stationary = compiled(stationary)
