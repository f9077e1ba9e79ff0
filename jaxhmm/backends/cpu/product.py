"""The product result[j] = log sum_i exp(source[i] + weights[i, j]), and the flow of posterior mass back through it.

Exponentiating each factor once turns the product into multiplications. That is exact to rounding
unless a sum comes out so small that terms lost to underflow could matter. Such sums are redone in
the log domain: a forward pass cannot know which of its paths will win later.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxhmm.backends.cpu.fused import FusedLoops
from jaxhmm.backends.loops import Rows, Term, same
from jaxhmm.engine import logspace

# Each factor is scaled to this peak rather than to 1, which extends its range by 35 nats.
HEADROOM = 2.0**50
LOG_HEADROOM = math.log(HEADROOM)
MOST_TERMS = 2.0**12


class Factor(NamedTuple):
    """One array in both domains: linear = HEADROOM * exp(log - peak)."""

    log: Array
    linear: Array
    peak: Array

    @classmethod
    def of(cls, log: Array, peak: Array) -> Factor:
        peak = logspace.offset(peak)
        return cls(log, _exp(log - peak), peak)


class Flow(NamedTuple):
    """Posterior `mass` on a product's `result`, to be shared among its terms."""

    source: Factor
    result: Array
    mass: Array
    ratio: Array
    doubtful: Array

    @classmethod
    def of(cls, loops: FusedLoops, source: Array, weights: Factor, result: Array, mass: Array) -> Flow:
        factor = Factor.of(source, loops.max(same, source))
        sums = _exp(result - factor.peak - weights.peak)
        small = sums < least_exact(sums)
        ratio = jnp.where(small | (mass == 0), 0, mass / sums)
        return cls(factor, logspace.finite(result), mass, ratio, small & (mass > 0))

    def to_weights(self, loops: FusedLoops, weights: Factor, add_up: Callable[..., Array]) -> Array:
        """The mass that each weight carried.

        `add_up(term, source, weights, *targets)` lines up the operands and adds their `term`s.
        """
        return loops.unless(
            self.doubtful,
            lambda: add_up(_linear_share, self.source.linear, weights.linear, self.ratio) / HEADROOM,
            lambda: add_up(share, self.source.log, weights.log, self.result, self.mass),
        )

    def to_source(self, loops: FusedLoops, weights: Factor, columns: Callable[[Array], Rows]) -> Array:
        """The mass that came from each source. `columns(weights)[j]` is the column of result j."""

        def add_up(term: Term, source: Array, table: Array, *targets: Array) -> Array:
            return loops.sum(lambda *column: term(source, *column), columns(table), *targets)

        return self.to_weights(loops, weights, add_up)


def product(loops: FusedLoops, source: Array, weights: Factor, rows: Callable[[Array], Rows], possible: Array) -> Array:
    """The product. `rows(weights)[i]` is the row of source i; `possible` marks columns with any weight."""
    peak = loops.max(same, source)
    factor = Factor.of(source, peak)
    sums = loops.sum(jnp.multiply, factor.linear, rows(weights.linear))
    return loops.unless(
        (sums < HEADROOM * least_exact(sums)) & possible & (peak > -jnp.inf),
        lambda: _log(sums) + weights.peak + factor.peak,
        lambda: loops.log_sum(jnp.add, source, rows(weights.log)),
    )


def share(source: Array, weight: Array, result: Array, mass: Array) -> Array:
    """The part of the `mass` on a log-sum `result` that is due to the term source + weight."""
    # A term exceeds its sum only by rounding, which at 1e9 nats would be enough to overflow.
    excess = source + weight - result
    return mass * jnp.exp(jnp.where(excess > 1, 1, excess))


def _linear_share(source: Array, weight: Array, ratio: Array) -> Array:
    return source * weight * ratio


def least_exact(like: Array) -> float:
    """Above this, MOST_TERMS underflows together change a sum by less than one rounding."""
    info = jnp.finfo(like.dtype)
    return MOST_TERMS * float(info.tiny) / float(info.eps)


def _exp(x: Array) -> Array:
    """HEADROOM * exp(x). Adding the logarithm to a small x would round it."""
    low = x < -LOG_HEADROOM
    value = jnp.exp(jnp.where(low, x + LOG_HEADROOM, x))
    return jnp.where(low, value, value * HEADROOM)


def _log(x: Array) -> Array:
    """log(x / HEADROOM**2)."""
    low = x < 1
    value = jnp.log(jnp.where(low, x, x / HEADROOM**2))
    return jnp.where(low, value - 2 * LOG_HEADROOM, value)
