"""Linear algebra at full precision, which is not a GPU's default."""

import functools

import jax.numpy as jnp
from jax import Array

product = functools.partial(jnp.einsum, precision="highest")


def solve_free(curvature: Array, gradient: Array, free: Array) -> Array:
    """The Newton step in the `free` entries. `curvature` has the axes of `gradient` twice over.

    A ridge at the level of rounding keeps the step finite, and uphill, in directions that the data do not fix.
    """
    size = gradient.size
    curvature, diagonal = curvature.reshape(size, size), jnp.diagonal(curvature.reshape(size, size))
    free = free.ravel() & (diagonal > float(jnp.finfo(diagonal.dtype).tiny) ** 0.5)
    scale = jnp.where(free, jnp.where(free, diagonal, 1) ** -0.5, 0)
    ridge = jnp.where(free, 4 * size * jnp.finfo(diagonal.dtype).eps, 1).astype(diagonal.dtype)
    system = scale[:, None] * curvature * scale[None] + jnp.diag(ridge)
    return (scale * jnp.linalg.solve(system, scale * gradient.ravel())).reshape(gradient.shape)
