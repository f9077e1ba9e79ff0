"""The back end for large jobs on a CPU."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

from jaxhmm.backends import tuning
from jaxhmm.backends.cpu import wide
from jaxhmm.backends.cpu.loops import FUSED
from jaxhmm.backends.job import Job
from jaxhmm.backends.scan import Backend
from jaxhmm.backends.tiled.backend import Tiled
from jaxhmm.backends.tiled.likelihood import Depth
from jaxhmm.backends.tiled.loops import Loops
from jaxhmm.backends.tiled.problem import Problem
from jaxhmm.backends.tiled.tiles import Output
from jaxhmm.compiling import Effort
from jaxhmm.engine.lattice import Lattice


@dataclasses.dataclass(frozen=True)
class Cpu(Tiled):
    """Fused kernels on 64 sequences at a time, or on the states of one.

    Attributes:
        rescaled: Whether to scan plain weights, and vouch for the sequences on which that provably lost nothing.
    """

    on_cpu: bool = True
    rescaled: bool = True
    loops: ClassVar[Loops] = FUSED
    defers: ClassVar[bool] = True

    def fallback(self, job: Job) -> Backend | None:
        """The plain scan; but a large job stays in these kernels, on logarithms, which are several times as fast."""
        if not self.rescaled:
            return None
        small = tuning.plain_seconds(job) * tuning.RUNS_WHEN_TRACED < tuning.TUNED_COMPILATION[bool(job.longest)]
        return Backend(on_cpu=True) if small else Cpu(rescaled=False)

    def plan(self, job: Job, workers: int) -> tuple[int, int]:
        size, semi_markov = job.numbers, bool(job.longest)
        threads = max(1, min(workers, job.rows * size * (4 if semi_markov else 1) // tuning.SMALLEST_PIECE))
        lanes = tuning.lanes_for(-(-job.rows // threads), job.states, semi_markov)
        if lanes * size > tuning.LANES * tuning.CPU_PIECE:
            lanes = 1
        tiles = -(-job.rows // lanes)
        pieces = threads * -(-job.rows * size // (threads * tuning.CPU_PIECE * (1 if job.traces else 4)))
        return min(job.rows, lanes * -(-tiles // pieces)), job.length

    def effort(self, job: Job) -> Effort:
        return Effort.QUICK if job.rows == 1 and job.numbers <= tuning.MOST_STAGED else Effort.FULL

    def _in_some_domain(self, scan: Callable[[bool], Any], lattice: Lattice) -> Any:
        return scan(self.rescaled)

    def _spans(self, job: Job, linear: bool) -> int:
        return 1 if linear else tuning.cpu_spans(*job[:3])  # spans gain nothing over the rescaled scan

    def _likelihood(self, depth: Depth, linear: bool, lattice: Lattice) -> Output:
        if linear and wide.suits(problem := Problem.of(lattice)):
            return wide.run(depth, problem, lattice.lengths)
        return super()._likelihood(depth, linear, lattice)
