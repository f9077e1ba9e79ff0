"""The back ends for accelerators. They run the engine's own steps, and differ in what stands in for `lax.scan`."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxhmm._utils.compiling import Effort
from jaxhmm.backends import spans, tuning
from jaxhmm.backends.gpu import doubling
from jaxhmm.backends.job import Job
from jaxhmm.backends.scan import Backend, Vouched, each, vouched
from jaxhmm.engine import backward, filtering, logspace, paths
from jaxhmm.engine.forward import Scan
from jaxhmm.engine.lattice import Expected, Lattice, Scores, Weights


@dataclasses.dataclass(frozen=True)
class Gpu(Backend):
    """Plain XLA, for any card. A step costs a few launches however little it does, so this takes as few as it can."""

    def plan(self, job: Job, workers: int) -> tuple[int, int]:
        return tuning.gpu_rows(job), job.length

    def effort(self, job: Job) -> Effort:
        return Effort.FULL

    def _log_prob(self, lattice: Lattice) -> Vouched[Array]:
        if self._doubles(lattice):
            return vouched(each(doubling.log_prob, lattice), lattice)
        return super()._log_prob(lattice)

    def _expect(self, lattice: Lattice, counts: bool) -> Vouched[Expected]:
        return self._scan(functools.partial(backward.expect, most_stored=tuning.GPU_PIECE), lattice, keeps=True)

    def _smooth(self, lattice: Lattice, lag: int) -> Vouched[Array]:
        job = Job.of(lattice)
        if job.kept > tuning.GPU_PIECE:
            return super()._smooth(lattice, lag)
        return self._scan(functools.partial(filtering.smooth, lag=lag, at_once=job.length), lattice, keeps=True)

    def _scan[Result](self, function: Callable[..., Result], lattice: Lattice, keeps: bool = False) -> Vouched[Result]:
        """If the function `keeps` each position's kernel, the batch is taken in pieces that bound their memory."""
        add = paths.best if function is paths.viterbi else logspace.total_and_shares

        def one(weights: Weights, scores: Scores, length: Array) -> Result:
            scan = functools.partial(doubling.scan, weights, add) if self._doubles(lattice) else self._stepping(lattice)
            return function(weights, scores, length, scan=scan)

        return vouched(each(one, lattice, tuning.gpu_rows(Job.of(lattice)) if keeps else None), lattice)

    def _doubles(self, lattice: Lattice) -> bool:
        return tuning.doubles(Job.of(lattice))

    def _stepping(self, lattice: Lattice) -> Scan:
        loop, count = self._loop(lattice, tuning.GPU_UNROLLED), tuning.gpu_spans(Job.of(lattice))
        return loop if count == 1 else functools.partial(spans.scan, count, loop, self._loop(lattice, 2))

    def _loop(self, lattice: Lattice, unroll: int) -> Scan:
        return functools.partial(lax.scan, unroll=unroll)


@dataclasses.dataclass(frozen=True)
class GpuKernel(Gpu):
    """Each whole scan as one kernel. What that cannot take goes to plain XLA.

    Attributes:
        interpreted: Whether Mosaic's interpreter runs the kernels. Otherwise a CPU runs their code on plain arrays.
    """

    interpreted: bool = False

    def _doubles(self, lattice: Lattice) -> bool:
        """A few long sequences would leave most of a kernel's threads idle."""
        return super()._doubles(lattice) and (not _fits_a_kernel(lattice) or tuning.gpu_spans(Job.of(lattice)) > 1)

    def _loop(self, lattice: Lattice, unroll: int) -> Scan:
        if not _fits_a_kernel(lattice):
            return super()._loop(lattice, unroll)
        from jaxhmm.backends.gpu import mosaic  # Pallas takes a while to import

        return functools.partial(mosaic.scan, Job.of(lattice).states, self.interpreted)


def _fits_a_kernel(lattice: Lattice) -> bool:
    return tuning.fits_a_kernel(Job.of(lattice)) and lattice.scores.emissions.dtype == jnp.float32
