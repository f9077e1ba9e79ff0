"""The back end for large jobs on a CPU: the engine's recursions again, laid out for vector instructions."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxhmm._utils.compiling import Effort
from jaxhmm.backends import tuning
from jaxhmm.backends.cpu import decoding, filtering, likelihood, problem, walks, wide
from jaxhmm.backends.cpu.likelihood import Depth
from jaxhmm.backends.cpu.problem import Problem
from jaxhmm.backends.cpu.spans import Spans
from jaxhmm.backends.cpu.tiles import Decoded, Output, Tiles, over_tiles
from jaxhmm.backends.job import Job
from jaxhmm.backends.loops import broadcasting
from jaxhmm.backends.scan import Backend, Vouched
from jaxhmm.engine.lattice import Expected, Lattice
from jaxhmm.engine.results import Filter, Viterbi


@dataclasses.dataclass(frozen=True)
class Cpu(Backend):
    """Fused kernels on 64 sequences at a time, on 64 spans of a long one, or on the states of one.

    Attributes:
        hopeful: Whether to take the two short cuts that can fail: plain weights, which may underflow, and spans, which
            may not join. It then vouches for the sequences on which they provably lost nothing.
    """

    on_cpu: bool = True
    hopeful: bool = True

    @property
    def defers(self) -> bool:
        return True

    def fallback(self, job: Job) -> Backend | None:
        """The plain scan; but a large job stays in these kernels, on logarithms, which are several times as fast."""
        if not self.hopeful:
            return None
        small = tuning.plain_seconds(job) * tuning.RUNS_WHEN_TRACED < tuning.TUNED_COMPILATION[bool(job.longest)]
        return Backend(on_cpu=True) if small else Cpu(hopeful=False)

    def plan(self, job: Job, workers: int) -> tuple[int, int]:
        size, semi_markov = job.numbers, bool(job.longest)
        threads = max(1, min(workers, job.rows * size * (4 if semi_markov else 1) // tuning.SMALLEST_PIECE))
        lanes = tuning.lanes_for(share := -(-job.rows // threads), job.states, semi_markov)
        spanned = tuning.span_passes(job._replace(rows=share))
        if spanned or lanes * size > tuning.LANES * tuning.CPU_PIECE:
            lanes = 1
        tiles = -(-job.rows // lanes)
        pieces = threads * -(-job.rows * size // (threads * tuning.CPU_PIECE * (1 if job.traces else 4)))
        least = -(-tuning.LEAST_SPANNED // job.length) if spanned else 1  # a smaller piece would not take spans
        return min(job.rows, max(lanes * -(-tiles // pieces), least)), job.length

    def stretch(self, job: Job) -> int:
        return tuning.stretch_span(job) if self.hopeful else 0

    def effort(self, job: Job) -> Effort:
        return Effort.QUICK if job.rows == 1 and job.numbers <= tuning.MOST_STAGED else Effort.FULL

    @broadcasting()
    def _log_prob(self, lattice: Lattice) -> Vouched[Array]:
        (total, exact), _, _ = self._likelihood("total", lattice)
        return total, self._vouch(total, exact, lattice)

    @broadcasting()
    def _expect(self, lattice: Lattice, counts: bool) -> Vouched[Expected]:
        (total, exact), tables, found = self._likelihood("counts" if counts else "posteriors", lattice)
        return problem.expected(lattice, total, tables if counts else None, found), self._vouch(total, exact, lattice)

    @broadcasting()
    def _viterbi(self, lattice: Lattice) -> Vouched[Viterbi]:
        given = Problem.of(lattice, width=1)
        (best, exact), _, found = self._tiles(lattice)(decoding.decode, given)
        for x in jax.tree.leaves((given.weights, given.scores._replace(emissions=None))):  # maxima pass over a NaN
            best = jnp.where(jnp.isnan(x).reshape(len(x), -1).any(1), jnp.nan, best)
        return _path(found, best), exact if lattice.lengths is None else exact | (lattice.lengths == 0)

    @broadcasting()
    def _sample(self, lattice: Lattice) -> Vouched[Viterbi]:
        (total, exact), found = walks.sample(self._rescales(lattice), self._tiles(lattice), lattice)
        return _path(found, total), self._vouch(total, exact, lattice)

    @broadcasting()
    def _filter(self, lattice: Lattice) -> Vouched[Filter[Array]]:
        return filtering.filter(self.hopeful, self._tiles(lattice), lattice)

    def _likelihood(self, depth: Depth, lattice: Lattice) -> Output:
        linear, given = self._rescales(lattice), Problem.of(lattice)
        if linear and wide.suits(given):
            return wide.run(depth, given, lattice.lengths)
        return self._tiles(lattice)(functools.partial(likelihood.run, depth, linear), given)

    def _tiles(self, lattice: Lattice) -> Tiles:
        job = Job.of(lattice)
        spans = Spans(tuning.forgetting(job), passes) if self.hopeful and (passes := tuning.span_passes(job)) else None
        return functools.partial(over_tiles, lengths=lattice.lengths, spans=spans)

    def _rescales(self, lattice: Lattice) -> bool:
        """The proof that plain weights are exact covers neither varying transitions nor scored ends."""
        return self.hopeful and lattice.scores.transitions is None and lattice.scores.segment_ends is None

    def _vouch(self, total: Array, exact: Array, lattice: Lattice) -> Array:
        """Invalid sequences are left to the fallback, and empty ones need no proof."""
        if not self.hopeful:
            return jnp.ones_like(exact)
        exact &= ~jnp.isnan(total)
        return exact if lattice.lengths is None else (exact & (lattice.lengths > 0)) | (lattice.lengths == 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stretch(Cpu):
    """For a stretch of LANES spans from a longer sequence. Its results are the share of all but the outer two.

    Attributes:
        last: Whether the sequence ends with this stretch, whose last span then counts too.
    """

    on_cpu: bool = dataclasses.field(default=True, metadata={"static": True})
    hopeful: bool = dataclasses.field(default=True, metadata={"static": True})
    last: Any = False

    def effort(self, job: Job) -> Effort:
        return Effort.FULL

    def _tiles(self, lattice: Lattice) -> Tiles:
        overlap = 2 * tuning.forgetting(Job.of(lattice))
        return functools.partial(over_tiles, lengths=lattice.lengths, spans=Spans(overlap, 1, self.last))


def _path(found: Decoded, total: Array) -> Viterbi:
    labels, ends = found
    if ends is None:
        ends = (labels > 0) & (labels != jnp.pad(labels[:, 1:], ((0, 0), (0, 1))))
    return Viterbi(labels - 1, ends, total)
