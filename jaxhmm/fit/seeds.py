"""Random numbers on the host."""

import jax
import numpy as np
from jax import Array


def generator(key: Array | None) -> np.random.Generator:
    """A NumPy generator that a JAX key seeds, which compiles nothing. Without a key it is always the same."""
    if key is None:
        return np.random.default_rng(0)
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0), got {key!r}")
    return np.random.default_rng(np.asarray(jax.random.key_data(key)).ravel())
