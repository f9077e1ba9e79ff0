"""The step from the segments that end at one position to those that start at the next."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxhmm.engine.lattice import Scores, Weights
from jaxhmm.engine.loops import Loops, Term, same
from jaxhmm.engine.product import Factor, Flow, product


class Matrix(NamedTuple):
    """Transition weights, laid out for both directions."""

    rows: Factor
    columns: Factor
    possible: Array

    @classmethod
    def of(cls, loops: Loops, log: Array) -> "Matrix":
        best = loops.max(same, log)
        rows = Factor.of(log, loops.max(same, best))
        return cls(rows, Factor(log.swapaxes(0, 1), rows.linear.swapaxes(0, 1), rows.peak), best > -jnp.inf)


class Transitions:
    """Initial and transition weights, whether or not the latter vary with the position."""

    def __init__(self, loops: Loops, weights: Weights):
        self.loops, self.initial = loops, weights.initial
        self.constant = None if weights.transitions is None else Matrix.of(loops, weights.transitions)

    def into(self, position: Scores) -> Matrix:
        return self.constant or Matrix.of(self.loops, position.arrivals)

    def starts(self, ends: Array, position: Scores) -> Array:
        """The weights of starting each state at `position`, given those of ending just before."""
        matrix = self.into(position)
        return jnp.where(position.first, self.initial, product(self.loops, ends, matrix.rows, same, matrix.possible))

    def flow(self, matrix: Matrix, ends: Array, starts: Array, mass: Array, position: Scores) -> Flow:
        """The posterior `mass` of `starts`, on its way back to `ends`."""
        return Flow.of(self.loops, ends, matrix.rows, starts, jnp.where(position.first, 0, mass))

    def count(self, counts: Weights, flows: Flow, block: Scores) -> tuple[Weights, Array | None]:
        """A block's expected transitions: added to `counts`, or for each position if the weights vary."""

        def each(term: Term, sources: Array, weights: Array, *targets: Array) -> Array:
            return term(sources[..., None, :], weights, *(x[..., None, :, :] for x in targets))

        def summed(term: Term, sources: Array, weights: Array, *targets: Array) -> Array:
            return self.loops.sum(lambda source, *target: each(term, source, weights, *target), sources, *targets)

        if self.constant is None:
            _, rows = self.loops.scan(lambda _, position: (None, self.into(position).rows), None, block)
            return counts, flows.total(self.loops, rows, each)
        moved = flows.total(self.loops, self.constant.rows, summed)
        return counts._replace(transitions=counts.transitions + moved), None
