"""Linear algebra at full precision, which is not a GPU's default, and without batched calls to LAPACK.

XLA spreads a batched LAPACK call over its pool of threads, and waits for them on one of those threads. Two such calls
at once can take the whole pool, and then wait for ever. So a CPU takes the matrices one at a time.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

LEAST_RIDGE = 1e-10  # with less, rounding would push a float64 fit about in directions that the data do not fix
MOST_ELIMINATED = 16  # unknowns that are solved for by hand, which compiles sooner than LAPACK loads
MOST_UNROLLED = 3  # of those, up to which that takes no loop

product = functools.partial(jnp.einsum, precision="highest")


def _one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of a matrix and of other arrays with the same leading axes. It has no derivative."""

    @custom_vmap
    def run(*arrays: Array) -> Any:
        batch = arrays[0].shape[:-2]
        flat = [x.reshape(-1, *x.shape[len(batch) :]) for x in arrays]
        found = lax.platform_dependent(
            *flat, cpu=lambda *x: lax.map(lambda one: function(*one), x), default=jax.vmap(function)
        )
        return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), found)

    @run.def_vmap
    def run_mapped(size: int, mapped: list[bool], *arrays: Array) -> Any:
        found = run(
            *(x if own else jnp.broadcast_to(x, (size, *x.shape)) for x, own in zip(arrays, mapped, strict=True))
        )
        return found, jax.tree.map(lambda _: True, found)

    return run


@_one_at_a_time
def _factor(matrix: Array) -> tuple[Array, Array]:
    root = jnp.linalg.cholesky(matrix)
    return root, lax.linalg.triangular_solve(root, jnp.eye(len(root), dtype=root.dtype), left_side=True, lower=True)


eigh = _one_at_a_time(lambda matrix: tuple(jnp.linalg.eigh(matrix)))
_solve = _one_at_a_time(jnp.linalg.solve)


@jax.custom_jvp
def cholesky(matrices: Array) -> tuple[Array, Array]:
    """The lower factors L of (..., E, E) positive definite matrices, and their inverses."""
    return (jnp.sqrt(matrices), lax.rsqrt(matrices)) if matrices.shape[-1] == 1 else _factor(matrices)


@cholesky.defjvp
def _differentiate(primals: tuple[Array], tangents: tuple[Array]) -> Any:
    """dL = L M and d(L^-1) = -M L^-1, where M + M' = L^-1 dS L^-T and M is lower triangular."""
    (root, inverse), times = cholesky(*primals), functools.partial(product, "...ef,...fg->...eg")
    whitened = times(times(inverse, tangents[0]), inverse.swapaxes(-1, -2))
    both = whitened + whitened.swapaxes(-1, -2)
    lower = (jnp.tril(both) + jnp.tril(both, -1)) / 4
    return (root, inverse), (times(root, lower), -times(lower, inverse))


def solve_free(curvature: Array, gradient: Array, free: Array) -> Array:
    """The Newton step in the `free` entries. `curvature` has the axes of `gradient` twice over.

    A ridge at the level of rounding keeps the step finite, and uphill, in directions that the data do not fix.
    """
    size = gradient.size
    curvature, diagonal = curvature.reshape(size, size), jnp.diagonal(curvature.reshape(size, size))
    free = free.ravel() & (diagonal > float(jnp.finfo(diagonal.dtype).tiny) ** 0.5)
    scale = jnp.where(free, jnp.where(free, diagonal, 1) ** -0.5, 0)
    ridge = jnp.where(free, max(4 * size * float(jnp.finfo(diagonal.dtype).eps), LEAST_RIDGE), 1).astype(diagonal.dtype)
    system = scale[:, None] * curvature * scale[None] + jnp.diag(ridge)
    return (scale * _solve_positive(system, scale * gradient.ravel())).reshape(gradient.shape)


def _solve_positive(system: Array, target: Array) -> Array:
    if len(target) > MOST_ELIMINATED:
        times = functools.partial(product, "ij,j->i", system)
        return lax.custom_linear_solve(times, target, lambda _, x: _solve(system, x), symmetric=True)

    def eliminate(rows: Array, i: int | Array) -> Array:
        """A step of Gauss-Jordan, which needs no pivoting on a positive definite system."""
        pivot = rows[i][None] / rows[i, i]
        return jnp.where(order[:, None] == i, pivot, rows - rows[:, i][:, None] * pivot)

    rows, order = jnp.concatenate([system, target[:, None]], 1), jnp.arange(len(target), dtype=jnp.int32)
    if len(target) <= MOST_UNROLLED:
        return functools.reduce(eliminate, range(len(target)), rows)[:, -1]
    return lax.scan(lambda rows, i: (eliminate(rows, i), None), rows, order)[0][:, -1]
