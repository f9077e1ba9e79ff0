"""The step from the segments that end at one position to those that start at the next."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.backends.cpu.domains import Domain
from jaxhmm.backends.cpu.problem import Positions, Tables
from jaxhmm.backends.loops import Term, same


class Matrix(NamedTuple):
    """Transition weights, laid out for both directions."""

    rows: Any
    columns: Any
    possible: Array

    @classmethod
    def of(cls, domain: Domain, weights: Array) -> Matrix:
        best = domain.loops.max(same, weights)
        rows = domain.factor(weights, domain.loops.max(same, best))
        return cls(rows, jax.tree.map(lambda x: x.swapaxes(0, 1) if x.ndim > 1 else x, rows), best > domain.zero)


class Transitions:
    """Initial and transition weights, whether or not the latter vary with the position."""

    def __init__(self, domain: Domain, weights: Tables):
        self.domain, self.loops, self.initial = domain, domain.loops, weights.initial
        self.constant = None if weights.transitions is None else Matrix.of(domain, weights.transitions)

    def into(self, position: Positions) -> Matrix:
        return self.constant or Matrix.of(self.domain, position.arrivals)

    def starts(self, ends: Array, position: Positions) -> Array:
        """The weights of starting each state at `position`, given those of ending just before."""
        matrix = self.into(position)
        return jnp.where(position.first, self.initial, self.domain.product(ends, matrix.rows, same, matrix.possible))

    def flow(self, matrix: Matrix, ends: Array, starts: Array, mass: Array, position: Positions) -> Any:
        """The posterior `mass` of `starts`, on its way back to `ends`."""
        return self.domain.flow(ends, matrix.rows, starts, jnp.where(position.first, 0, mass))

    def count(self, counts: Tables, flows: Any, block: Positions) -> tuple[Tables, Array | None]:
        """A block's expected transitions: added to `counts`, or for each position if the weights vary."""

        def each(term: Term, sources: Array, weights: Array, *targets: Array) -> Array:
            return term(sources[..., None, :], weights, *(x[..., None, :, :] for x in targets))

        def summed(term: Term, sources: Array, weights: Array, *targets: Array) -> Array:
            return self.loops.sum(lambda source, *target: each(term, source, weights, *target), sources, *targets)

        if self.constant is None:
            _, rows = lax.scan(lambda _, position: (None, self.into(position).rows), None, block)
            return counts, flows.to_weights(self.loops, rows, each)
        moved = flows.to_weights(self.loops, self.constant.rows, summed)
        return counts._replace(transitions=counts.transitions + moved), None
