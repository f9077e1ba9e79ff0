"""Maximum likelihood by gradient ascent."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from jaxhmm import checks, frames
from jaxhmm.backends import Name
from jaxhmm.checks import Numbers
from jaxhmm.fit import lbfgs, restarts, seeds, stopping
from jaxhmm.fit.coordinates import Chart, Point
from jaxhmm.fit.dataset import Batches, Dataset
from jaxhmm.fit.frozen import Frozen, num_parameters
from jaxhmm.fit.prior import Prior
from jaxhmm.fit.record import Record
from jaxhmm.fit.result import Fit, Fitted, describe
from jaxhmm.models import Model

if TYPE_CHECKING:
    import optax

PROBE = 30  # iterations of L-BFGS that measure what another optimiser has left


def fit_gradient(
    model: Fitted | Sequence[Fitted],
    y: Numbers | Batches,
    lengths: Numbers | None = None,
    *,
    inputs: Numbers | None = None,
    allowed: Numbers | None = None,
    optimizer: "optax.GradientTransformation | None" = None,
    batch_size: int | None = None,
    key: Array | None = None,
    max_iterations: int = 1000,
    tolerance: float | None = 1e-4,
    frozen: Frozen = (),
    prior: Prior | None = None,
    progress_bar: bool | None = None,
    backend: Name = "auto",
) -> Fit[Fitted]:
    """Fit one model to all the sequences by gradient ascent, and return the best that was seen.

    The optimiser sees the negative log-likelihood per observation, as a function of unconstrained
    offsets from `model` that are free of the data's units. So constraints and zeros are kept, a
    learning rate means the same on any data, and weight decay pulls towards the start.

    Args:
        optimizer: An optax optimiser. The default is SciPy's L-BFGS, or for minibatches Adam with a falling rate.
        batch_size: Step after each random minibatch of about this many sequences. If `y` is `Batches`, those are
            the minibatches. An iteration then scores all the data, and steps through them once.
        key: Shuffles the minibatches. Without one, the order is the same in each call.
        model, y, lengths, inputs, allowed, backend: As for `fit_em`.
        max_iterations, tolerance, frozen, prior, progress_bar: Likewise.

    Returns:
        The fitted `.model`, and how the fit went.

    Example:
        >>> start = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
        >>> [round(x) for x in jh.fit_gradient(start, [2, 1, 3, 20, 22, 18]).model.emissions.rate.tolist()]
        [2, 20]
    """
    stopping.check(max_iterations, tolerance)
    starts = restarts.check_starts(model)
    data = Dataset(starts[0], y, lengths, inputs, allowed, backend)
    if batch_size is not None:
        checks.count("batch_size", batch_size, least=1)
        if data.streamed:
            raise ValueError("batch_size does not go with Batches, whose items are the minibatches")
    elif key is not None:
        raise ValueError("key shuffles minibatches, so it needs batch_size")
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an optax optimiser, such as optax.adam(0.05), got {optimizer!r}")
    by_lbfgs = optimizer is None and not data.streamed and batch_size is None

    def climb(start: Model, dataset: Dataset) -> Fit[Any]:
        chart = Chart.around(start, dataset, frozen, prior)

        def left_at(point: Point) -> float:
            wide, reached = dataset.in_float64, frames.release(chart.at(point.offsets)[0])
            probe = Record(wide, PROBE, tolerance, False)
            with wide.scope():
                lbfgs.ascend(Chart.around(reached, wide, frozen, prior), wide, probe)
            return probe.best.total - probe.watch.log_probs[0]

        record = Record(dataset, max_iterations, tolerance, progress_bar, None if by_lbfgs else left_at)
        if by_lbfgs:
            lbfgs.ascend(chart, dataset, record)
        else:
            from jaxhmm.fit import optimizers

            optimizers.ascend(optimizer, chart, dataset, record, batch_size, seeds.generator(key))
        watch, unvisited = record.watch, record.best.weight < stopping.NO_WEIGHT
        fitted, collapsed = jax.device_get(chart.at(record.best.offsets))
        message, count = describe(record.failure or watch.reason(), unvisited, collapsed), num_parameters(start, frozen)
        return Fit(
            frames.release(fitted), np.array(watch.log_probs), watch.converged, message, unvisited, collapsed, count
        )

    # A line search compares likelihoods, which float32 rounds by more than the usual tolerance.
    return restarts.best_fit(climb, starts, data, frozen, prior, in_float64=by_lbfgs and tolerance is not None)
