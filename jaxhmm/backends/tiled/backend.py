"""What the CPU and GPU back ends share."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxhmm.backends.job import Job
from jaxhmm.backends.scan import Backend, Vouched
from jaxhmm.backends.tiled import decoding, filtering, likelihood, problem, walks
from jaxhmm.backends.tiled.likelihood import Depth
from jaxhmm.backends.tiled.loops import Loops
from jaxhmm.backends.tiled.problem import Problem
from jaxhmm.backends.tiled.tiles import Decoded, Output
from jaxhmm.compiling import Effort
from jaxhmm.engine.lattice import Expected, Lattice
from jaxhmm.engine.results import Filter, Viterbi


@contextlib.contextmanager
def broadcasting() -> Iterator[None]:
    """The blocked recursions line every array up by its last axis, the lanes, so they rely on rank promotion."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@dataclasses.dataclass(frozen=True)
class Tiled(Backend, abc.ABC):
    """Runs the blocked recursions. A subclass says how they are compiled, and when they may leave the logarithms."""

    loops: ClassVar[Loops]

    @abc.abstractmethod
    def _in_some_domain(self, scan: Callable[[bool], Any], lattice: Lattice) -> Any:
        """`scan(True)`, on rescaled weights, or `scan(False)`, on logarithms."""

    @abc.abstractmethod
    def _spans(self, job: Job, linear: bool) -> int:
        """Into how many spans to cut each sequence of an HMM with constant transitions."""

    def effort(self, job: Job) -> Effort:
        return Effort.FULL

    def _likelihood(self, depth: Depth, linear: bool, lattice: Lattice) -> Output:
        spans = self._spans_for(lattice, linear)
        return likelihood.run(depth, linear, self.loops, spans, Problem.of(lattice), lattice.lengths)

    @broadcasting()
    def _log_prob(self, lattice: Lattice) -> Vouched[Array]:
        (total, exact), _, _ = self._rescaled_if_possible(lambda x: self._likelihood("total", x, lattice), lattice)
        return total, self._vouch(total, exact, lattice)

    @broadcasting()
    def _expect(self, lattice: Lattice, counts: bool) -> Vouched[Expected]:
        depth: Depth = "counts" if counts else "posteriors"
        (total, exact), tables, found = self._rescaled_if_possible(
            lambda x: self._likelihood(depth, x, lattice), lattice
        )
        return problem.expected(lattice, total, tables if counts else None, found), self._vouch(total, exact, lattice)

    @broadcasting()
    def _viterbi(self, lattice: Lattice) -> Vouched[Viterbi]:
        given = Problem.of(lattice, width=1)
        best, _, found = decoding.decode(self.loops, self._spans_for(lattice, False), given, lattice.lengths)
        for x in jax.tree.leaves((given.weights, given.scores._replace(emissions=None))):  # maxima pass over a NaN
            best = jnp.where(jnp.isnan(x).reshape(len(x), -1).any(1), jnp.nan, best)
        return _path(found, best), jnp.ones(best.shape, bool)

    @broadcasting()
    def _sample(self, lattice: Lattice) -> Vouched[Viterbi]:
        (total, exact), found = self._rescaled_if_possible(lambda x: walks.sample(x, self.loops, lattice), lattice)
        return _path(found, total), self._vouch(total, exact, lattice)

    @broadcasting()
    def _filter(self, lattice: Lattice) -> Vouched[Filter[Array]]:
        found = filtering.filter(self.loops, lattice)
        return found, jnp.ones(len(found.log_probs), bool)

    def _rescaled_if_possible(self, scan: Callable[[bool], Any], lattice: Lattice) -> Any:
        """The proof that rescaled weights are exact covers neither varying transitions nor scored ends."""
        if lattice.scores.transitions is not None or lattice.scores.segment_ends is not None:
            return scan(False)
        return self._in_some_domain(scan, lattice)

    def _spans_for(self, lattice: Lattice, linear: bool) -> int:
        plain = lattice.weights.ending is None and lattice.weights.transitions is not None
        return self._spans(Job.of(lattice), linear) if plain else 1

    def _vouch(self, total: Array, exact: Array, lattice: Lattice) -> Array:
        """Invalid sequences are left to the fallback, and empty ones need no proof."""
        if self.fallback(Job.of(lattice)) is None:
            return jnp.ones_like(exact)
        exact &= ~jnp.isnan(total)
        return exact if lattice.lengths is None else (exact & (lattice.lengths > 0)) | (lattice.lengths == 0)


def _path(found: Decoded, total: Array) -> Viterbi:
    labels, ends = found
    if ends is None:
        ends = (labels > 0) & (labels != jnp.pad(labels[:, 1:], ((0, 0), (0, 1))))
    return Viterbi(labels - 1, ends, total)
