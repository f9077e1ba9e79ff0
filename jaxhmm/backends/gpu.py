"""The back end for accelerators."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

from jax import lax

from jaxhmm.backends import tuning
from jaxhmm.backends.job import Job
from jaxhmm.backends.tiled import rescaled
from jaxhmm.backends.tiled.backend import Tiled
from jaxhmm.backends.tiled.loops import PLAIN, Loops
from jaxhmm.engine.lattice import Lattice


@dataclasses.dataclass(frozen=True)
class Gpu(Tiled):
    """The blocked recursions in plain XLA, on a whole batch at once. A long HMM sequence runs as spans side by side."""

    loops: ClassVar[Loops] = PLAIN

    def plan(self, job: Job, workers: int) -> tuple[int, int]:
        return -(-job.rows // -(-job.rows * job.numbers // tuning.ACCELERATOR_PIECE)), job.length

    def _in_some_domain(self, scan: Callable[[bool], Any], lattice: Lattice) -> Any:
        """A second run for the proof would double the sequential steps, so only a model that needs none is rescaled."""
        if lattice.weights.ending is not None or lattice.weights.transitions is None:
            return scan(False)
        return lax.cond(rescaled.needs_no_proof(lattice.weights.transitions), lambda: scan(True), lambda: scan(False))

    def _spans(self, job: Job, linear: bool) -> int:
        return tuning.accelerator_spans(*job[:3])
