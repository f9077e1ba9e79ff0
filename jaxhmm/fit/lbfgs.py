"""The default optimiser. Its line search runs on the host, so it needs no compilation and uses every core."""

import numpy as np

from jaxhmm.fit import stopping
from jaxhmm.fit.coordinates import Chart, flatten, unflatten
from jaxhmm.fit.dataset import Dataset
from jaxhmm.fit.record import Record


def ascend(chart: Chart, dataset: Dataset, record: Record, basis: np.ndarray | None = None) -> None:
    """A `basis` (offsets, n) in which the curvature is about 1 in every direction makes for a short search."""
    from scipy.optimize import minimize

    latest = chart.evaluate(chart.zeros(), dataset, record.foreseen())
    done, wall = record.is_done(latest), ""

    def loss(position: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal latest, wall
        vector = position if basis is None else first + basis @ position
        if not np.array_equal(vector, flatten(latest.offsets)):
            latest = chart.evaluate(unflatten(vector, latest.offsets), dataset, record.foreseen())
        slope = flatten(latest.gradient)
        if not np.isfinite(latest.total + slope.sum()):  # a wall, from which the search backs away
            wall = f"; further on, {latest.fault}"
            return 1 - record.best.total / dataset.count, np.zeros_like(position)
        return -latest.total / dataset.count, -(slope if basis is None else slope @ basis) / dataset.count

    def note(_: np.ndarray) -> None:
        nonlocal done
        if done := record.is_done(latest):
            raise StopIteration

    limits = {"ftol": 0, "gtol": 0, "maxiter": np.inf, "maxfun": np.inf, "maxls": 12}
    while not done:  # it gives up when its memory misleads it, and then starts afresh
        before, first = record.best.total, flatten(record.best.offsets)
        minimize(
            loss,
            first if basis is None else np.zeros(basis.shape[1]),
            jac=True,
            method="L-BFGS-B",
            callback=note,
            options=limits,
        )
        if not done and record.best.total <= before:
            break
    # Rounding now hides any gain, so the remaining iterations stay where they are.
    for _ in range(record.limit if record.watch.tolerance is None else stopping.WINDOW + 1):
        done = done or record.is_done(record.best)
    if not done:
        record.failure = f"no step raises the likelihood, although its gradient is not small{wall}"
