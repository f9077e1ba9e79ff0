"""Arithmetic on logarithms whose values and derivatives of every order are safe at -inf."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike


def log(x: ArrayLike) -> Array:
    """The logarithm, with a structural zero: log(0) is -inf and every derivative there is 0."""
    zero = jnp.equal(x, 0)
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, x)))


def log_complement(x: ArrayLike) -> Array:
    """log(1 - x), accurate for small x, with a structural zero at x = 1."""
    one = jnp.equal(x, 1)
    return jnp.where(one, -jnp.inf, jnp.log1p(-jnp.where(one, 0, x)))


def divide(numerator: ArrayLike, denominator: Array) -> Array:
    """A quotient for a numerator that is 0 wherever the denominator is, in which case it is 0."""
    return jnp.divide(numerator, jnp.where(denominator == 0, 1, denominator))


def finite(x: Array) -> Array:
    """`x` with 0 in place of -inf, so that subtracting it from terms that are all -inf leaves them so."""
    return jnp.where(x == -jnp.inf, 0, x)


def offset(peak: Array) -> Array:
    """What to subtract from logarithms whose largest is `peak`, so that they can be exponentiated."""
    return lax.stop_gradient(finite(peak))


def add(a: Array, b: Array) -> Array:
    """log(exp(a) + exp(b))."""
    shift = offset(jnp.maximum(a, b))
    return log(jnp.exp(a - shift) + jnp.exp(b - shift)) + shift


def chances(probs: Array, offsets: Array | None = None) -> tuple[Array, Array]:
    """log(p) and log(1 - p), after `offsets` are added to the log-odds. Both are accurate at any offset."""
    yes, no = log(probs), log_complement(probs)
    if offsets is None:
        return yes, no
    sure, odds = (probs == 0) | (probs == 1), finite(yes) - finite(no) + offsets
    moved = _log_sigmoids(odds)
    return jnp.where(sure, yes, moved[0]), jnp.where(sure, no, moved[1])


@jax.custom_jvp
def _log_sigmoids(x: Array) -> tuple[Array, Array]:
    """log sigmoid(x) and log sigmoid(-x), from one exponential and one logarithm."""
    shared = lax.log1p(lax.exp(-abs(x)))
    return jnp.minimum(x, 0) - shared, jnp.minimum(-x, 0) - shared


_log_sigmoids.defjvps(lambda tangent, _, x: (tangent * lax.logistic(-x), -tangent * lax.logistic(x)))


def total(x: Array, axis: int | tuple[int, ...]) -> Array:
    """log(sum(exp(x)))."""
    shift = offset(x.max(axis, keepdims=True))
    return log(jnp.exp(x - shift).sum(axis)) + shift.squeeze(axis)


def shares(x: Array, axis: int | tuple[int, ...]) -> Array:
    """exp(x), normalised to sum to 1; all 0 where every term is -inf."""
    terms = jnp.exp(x - offset(x.max(axis, keepdims=True)))
    return divide(terms, terms.sum(axis, keepdims=True))


def total_and_shares(x: Array) -> tuple[Array, Array]:
    """`total` and `shares` over the first axis, from one set of exponentials."""
    shift = offset(x.max(0))
    terms = jnp.exp(x - shift[None])
    summed = terms.sum(0)
    return log(summed) + shift, divide(terms, summed[None])


def totals_from(rows: Array) -> Array:
    """For each row of (N, K), the `total` of that row and all later ones. It goes by blocks, so it needs no scan."""
    if len(rows) <= (block := 64):
        later = np.triu(np.ones((len(rows), len(rows)), bool))
        return total(jnp.where(later[..., None], rows[None], -jnp.inf), 1)
    padded = jnp.pad(rows, ((0, -len(rows) % block), (0, 0)), constant_values=-jnp.inf)
    within = jax.vmap(totals_from)(padded.reshape(-1, block, rows.shape[1]))
    beyond = jnp.pad(totals_from(within[1:, 0]), ((0, 1), (0, 0)), constant_values=-jnp.inf)
    return add(within, beyond[:, None]).reshape(padded.shape)[: len(rows)]
