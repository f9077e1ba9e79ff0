"""The two ways to hold a weight: as its logarithm, which is always exact, or as it is, which is faster.

The semi-Markov recursion is written once, against these. `rescaled` says when the second may be used.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxhmm.backends.cpu.fused import FusedLoops, absorb
from jaxhmm.backends.cpu.product import Factor, Flow, product, share
from jaxhmm.backends.loops import Rows, larger
from jaxhmm.engine import logspace
from jaxhmm.engine.compensated import Sum

Sharing = Callable[[Array, Array], Array]  # a term's two factors to its part of the posterior mass on a sum


@dataclasses.dataclass(frozen=True)
class Logs:
    """Tables held as logarithms."""

    loops: FusedLoops
    zero: ClassVar[float] = -jnp.inf
    one: ClassVar[float] = 0.0

    def times(self, a: Array, b: Array) -> Array:
        return a + b

    def dot(self, rows: Array, weights: Array, start: Array) -> Array:
        """`start` plus the sum of `rows` times `weights`."""
        shift = logspace.offset(larger(start, self.loops.max(jnp.add, rows, weights)))
        terms = self.loops.sum(lambda row, weight: jnp.exp(row + weight - shift), rows, weights)
        return logspace.log(terms + jnp.exp(start - shift)) + shift

    def sharing(self, result: Array, mass: Array) -> Sharing:
        """How the `mass` on the `result` of a `dot` is shared among its terms."""
        return lambda source, weight: share(source, weight, logspace.finite(result), mass)

    def factor(self, weights: Array, peak: Array) -> Any:
        """`weights`, made ready for many products."""
        return Factor.of(weights, peak)

    def product(self, source: Array, weights: Any, rows: Callable[[Array], Rows], possible: Array) -> Array:
        """`rows(weights)[i]` is the row of source i; `possible` marks the columns with any weight."""
        return product(self.loops, source, weights, rows, possible)

    def flow(self, source: Array, weights: Any, result: Array, mass: Array) -> Any:
        """The `mass` on the `result` of a product, on its way back."""
        return Flow.of(self.loops, source, weights, result, mass)

    def absorb(self, scale: Sum, carried: Array, emissions: Array) -> tuple[Sum, Array]:
        """Move from `emissions` to the scale what keeps the best of `carried` times `emissions` at one."""
        return absorb(self.loops, scale, carried, emissions)


@dataclasses.dataclass(frozen=True)
class Linear:
    """The same for plain weights. `floor` is added to every result that could have underflowed."""

    loops: FusedLoops
    floor: float = 0.0
    zero: ClassVar[float] = 0.0
    one: ClassVar[float] = 1.0

    def raised(self, x: Array) -> Array:
        return x + self.floor if self.floor else x

    def exp(self, logs: Array) -> Array:
        return jnp.where(logs == -jnp.inf, 0, self.raised(jnp.exp(logs))) if self.floor else jnp.exp(logs)

    def times(self, a: Array, b: Array) -> Array:
        return self.raised(a * b)

    def emit(self, weights: Array, likelihoods: Array) -> Array:
        """`times`, with no floor where an observation is impossible, since nothing is lost there."""
        return jnp.where(likelihoods == 0, 0, self.times(weights, likelihoods)) if self.floor else weights * likelihoods

    def dot(self, rows: Array, weights: Array, start: Array) -> Array:
        return self.raised(start + self.loops.sum(jnp.multiply, rows, weights))

    def sharing(self, result: Array, mass: Array) -> Sharing:
        ratio = logspace.divide(mass, result)
        return lambda source, weight: source * weight * ratio

    def factor(self, weights: Array, peak: Array) -> Array:
        return weights

    def product(self, source: Array, weights: Array, rows: Callable[[Array], Rows], possible: Array) -> Array:
        return self.raised(self.loops.sum(jnp.multiply, source, rows(weights)))

    def flow(self, source: Array, weights: Array, result: Array, mass: Array) -> LinearFlow:
        return LinearFlow(source, logspace.divide(mass, result))

    def absorb(self, scale: Sum, carried: Array, emissions: Array) -> tuple[Sum, Array]:
        best = self.loops.max(jnp.multiply, carried, emissions)
        best = jnp.where(best > 0, best, 1)
        return scale.add(jnp.log(best)), self.times(emissions, 1 / best)


class LinearFlow(NamedTuple):
    """Like `Flow`. The factor that all the terms of a sum share is taken out of it."""

    source: Array
    ratio: Array

    def to_weights(self, loops: FusedLoops, weights: Array, add_up: Callable[..., Array]) -> Array:
        return weights * add_up(lambda source, _, ratio: source * ratio, self.source, weights, self.ratio)

    def to_source(self, loops: FusedLoops, weights: Array, columns: Callable[[Array], Rows]) -> Array:
        return self.source * loops.sum(jnp.multiply, columns(weights), self.ratio)


Domain = Logs | Linear
