"""Following a gradient fit."""

import numpy as np

from jaxhmm import progress
from jaxhmm.fit import stopping
from jaxhmm.fit.coordinates import Point, flatten
from jaxhmm.fit.dataset import Dataset, require_possible


class Record:
    """The iterations so far, and the best of them."""

    best: Point

    def __init__(self, dataset: Dataset, max_iterations: int, tolerance: float | None, progress_bar: bool | None):
        self.watch, self.limit = stopping.Watch(dataset.count, dataset.dtype, tolerance), max_iterations
        self.failure: str | None = None
        self._ticks = progress.track(range(max_iterations), max_iterations, "gradient ascent", progress_bar)

    def is_done(self, point: Point) -> bool:
        """Note an iteration that starts at `point`."""
        iteration, slope = next(self._ticks), float(np.linalg.norm(flatten(point.gradient))) / self.watch.count
        if not iteration:
            require_possible(point.log_probs)
        if not iteration or point.total >= self.best.total:
            self.best = point
        if not np.isfinite(point.total + slope):
            self.failure = f"the gradient was not finite after {iteration} iterations; try a lower learning rate"
            return True
        return self.watch.ascent_is_done(point.total, slope) or iteration + 1 == self.limit
