"""Following a gradient fit."""

from collections.abc import Callable

import numpy as np

from jaxhmm._utils import progress
from jaxhmm.fit import stopping
from jaxhmm.fit.coordinates import Point, flatten
from jaxhmm.fit.dataset import Dataset, Impossible, require_possible


class Record:
    """The iterations so far, and the best of them."""

    best: Point

    def __init__(
        self,
        dataset: Dataset,
        max_iterations: int,
        tolerance: float | None,
        progress_bar: bool | None,
        left_at: Callable[[Point], float] | None = None,
        later: int = 0,
    ):
        """`left_at` measures the nats left to gain from a point, for an optimiser whose stalling does not show that.

        `later` is how many passes over the data are foreseen after this fit.
        """
        self.watch, self.limit = stopping.Watch(dataset.count, dataset.dtype, tolerance), max_iterations
        self.failure: str | None = None
        self._ticks = progress.track(range(max_iterations), max_iterations, "gradient ascent", progress_bar)
        self._left_at, self._next_measured, self._later = left_at, 0, later

    def is_done(self, point: Point) -> bool:
        """Note an iteration that starts at `point`."""
        iteration, slope = next(self._ticks), float(np.linalg.norm(flatten(point.gradient))) / self.watch.count
        if not iteration:
            require_possible(point.log_probs)
            if not np.isfinite(slope):
                raise Impossible(
                    "the likelihood has no finite gradient at the starting parameters. Look for a logarithm, a root or "
                    "a quotient at 0 in your own family or build, even in a branch that jnp.where does not take"
                )
        if not iteration or point.total >= self.best.total:
            self.best = point
        if not np.isfinite(point.total + slope):
            self.failure = f"{point.fault} after {iteration} iterations; try a lower learning rate"
            return True
        if self.watch.has_stalled(point.total, slope) and iteration >= self._next_measured:
            self._next_measured = iteration * 3 // 2
            if self._left_at is not None:
                self.best = point  # rounding may have flattered an earlier one
            self.watch.converged = not self._left_at or bool(self._left_at(point) <= 2 * (self.watch.tolerance or 0))
        return self.watch.converged or iteration + 1 == self.limit

    def foreseen(self) -> int:
        """A gradient fit gives no sign of how long it has to go, so it is taken to be half way."""
        done = len(self.watch.log_probs)
        return self._later + (self.limit - done if self.watch.tolerance is None else done)
