"""Special functions, in forms that do not cancel where the usual ones do."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm.engine import logspace

LOG_TWO_PI = math.log(2 * math.pi)
LARGEST_SHAPE = 1e10  # a gamma distribution is then a point, to 1 part in 1e5
QUADRATURE = np.polynomial.legendre.leggauss(32)


def poisson_log_prob(count: Array, rate: Array) -> Array:
    """The log-probability, as its value at rate = count less a deviance. `count` need not be whole.

    The usual count * log(rate) - rate - log(count!) cancels: in float32 it is a nat off at a million.
    """
    n, mean = jnp.where(count == 0, 1, count), jnp.where(rate == 0, 1, rate)
    peak = -0.5 * (jnp.log(n) + LOG_TWO_PI) - stirling_error(n)
    value = jnp.where(count == 0, -mean, peak - deviance(n, mean))
    return jnp.where(rate == 0, jnp.where(count == 0, 0, -jnp.inf).astype(value.dtype), value)


def negative_binomial_log_prob(count: Array, mean: Array, shape: Array, stacked: bool = False) -> Array:
    """The log-probability, through that of two Poisson counts given their sum.

    With `stacked` the three terms are computed as one array, which runs slower but compiles in a third of the time.
    """
    total = count + shape
    scale = total / (mean + shape)
    terms = (count, shape, total), (mean * scale, shape * scale, total)
    each = (
        poisson_log_prob(*(jnp.stack(jnp.broadcast_arrays(*x)) for x in terms))
        if stacked
        else map(poisson_log_prob, *terms, strict=True)
    )
    first, second, both = each
    return first + second - both - jnp.log1p(count / shape)


def gamma_log_density(x: Array, mean: Array, shape: Array) -> Array:
    return 0.5 * (jnp.log(shape) - LOG_TWO_PI) - stirling_error(shape) - shape * excess(x / mean) - jnp.log(x)


def stirling_error(n: Array) -> Array:
    """log(n!) - log(sqrt(2 pi n) (n / e)^n), for n > 0."""
    small, low, large, steps = _raised(n)
    series = polynomial([1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188], 1 / large**2) / large
    rising = functools.reduce(jnp.multiply, [(low + i) / (low + steps) for i in range(1, steps)])
    return series + jnp.where(small, (low + 0.5) * jnp.log1p(steps / low) - steps - jnp.log(rising), 0)


def log_minus_digamma(n: Array) -> Array:
    small, low, large, steps = _raised(n)
    series = 0.5 / large + polynomial([0, 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132], 1 / large**2)
    return series + jnp.where(small, sum(1 / (low + i) for i in range(steps)) - jnp.log1p(steps / low), 0)


def deviance(n: Array, mean: Array) -> Array:
    """n log(n / mean) + mean - n, for positive arguments, by its series in v where they are close."""
    v = (n - mean) / (n + mean)
    series = polynomial([1 / (2 * j + 3) for j in range(4 if v.dtype == jnp.float32 else 8)], v**2)
    return jnp.where(abs(v) < 0.1, (n - mean) * v + 2 * n * v**3 * series, mean - n - n * jnp.log(mean / n))


def excess(x: Array) -> Array:
    """x - 1 - log(x)."""
    return deviance(jnp.ones_like(x), x)


def gamma_shape(mean_excess: Array) -> Array:
    """The shape of the gamma distribution of mean 1 under which `excess` has this mean."""
    s = jnp.maximum(mean_excess, 0.25 / LARGEST_SHAPE)
    guess = (3 - s + jnp.sqrt((s - 3) ** 2 + 24 * s)) / (12 * s)  # within 1.5%
    return solve(log_minus_digamma, s, jnp.where(s < 100, guess, 1 / s))


def solve(function: Callable[[Array], Array], target: Array, guess: Array) -> Array:
    """The x > 0 near `guess` with `function(x) = target`, by Newton's method on the logarithms of both."""

    def step(_: int, x: Array) -> Array:
        value, slope = jax.jvp(function, (x,), (x,))
        return x * jnp.exp(jnp.log(target / value) * value / slope)

    return jax.lax.fori_loop(0, 4, step, guess)


def log_integral(log_density: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """The log of the integral of a smooth density, which is called with a new first axis of points."""
    half = (high - low) / 2
    nodes, weights = (jnp.asarray(x, half.dtype).reshape(-1, *(1,) * half.ndim) for x in QUADRATURE)
    return logspace.total(log_density(low[None] + half[None] * (1 + nodes)) + jnp.log(weights), 0) + logspace.log(half)


def polynomial(coefficients: list[float], x: Array) -> Array:
    """The constant term comes first."""
    return functools.reduce(lambda rest, c: rest * x + c, reversed(coefficients), jnp.zeros_like(x))


def _raised(n: Array) -> tuple[Array, Array, Array, int]:
    """Which of `n` are too small for an asymptotic series; those alone; and all, with those raised by some steps."""
    steps = 4 if n.dtype == jnp.float32 else 12
    small = n < steps
    return small, jnp.where(small, n, 1), jnp.where(small, n + steps, n), steps
