"""Maximum likelihood by gradient ascent."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from jaxhmm import frames
from jaxhmm._utils import checks
from jaxhmm._utils.checks import Numbers
from jaxhmm.backends import Name
from jaxhmm.fit import lbfgs, restarts, seeds, stopping
from jaxhmm.fit.coordinates import Chart, Point
from jaxhmm.fit.curvature import Curvature, describe_undetermined
from jaxhmm.fit.dataset import Batches, Dataset
from jaxhmm.fit.frozen import Frozen, independent
from jaxhmm.fit.objective import Objective, Penalty, Tree, read_starts
from jaxhmm.fit.prior import Prior
from jaxhmm.fit.record import Record
from jaxhmm.fit.result import Fit, describe
from jaxhmm.models import Model

if TYPE_CHECKING:
    import optax

PROBE = 30  # iterations of L-BFGS that measure what another optimiser has left
MOST_EXAMINED = 100  # parameters of `build` for which a fit takes the Hessian, to see if the data determine them


def fit_gradient[Fitted: Model](
    model: Fitted | Sequence[Fitted] | Tree,
    y: Numbers | Batches,
    lengths: Numbers | None = None,
    *,
    inputs: Numbers | None = None,
    allowed: Numbers | None = None,
    weights: Numbers | None = None,
    build: Callable[[Tree], Fitted] | None = None,
    penalty: Penalty | None = None,
    optimizer: "optax.GradientTransformation | None" = None,  # noqa: UP037 (so that `help` needs no optax)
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
        model: Where to start, or a list of starts, as for `fit_em`. With `build`, a start is any pytree of numbers.
        build: A function from those parameters to a model, which JAX can differentiate.
        penalty: A function from the parameters, or without `build` from the model, to the nats that are subtracted
            from the log-likelihood. `Fit.log_probs` includes it.
        optimizer: An optax optimiser. The default is SciPy's L-BFGS, or for minibatches Adam with a falling rate.
        batch_size: Step after each random minibatch of about this many sequences. If `y` is `Batches`, those are
            the minibatches. An iteration then scores all the data, and steps through them once.
        key: Shuffles the minibatches. Without one, the order is the same in each call.
        y, lengths, inputs, allowed, weights, backend: As for `fit_em`.
        max_iterations, tolerance, frozen, prior, progress_bar: Likewise.

    Returns:
        The fitted `.model`, and how the fit went. With `build`, also the fitted `.parameters`.

    Example:
        >>> start = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
        >>> [round(x) for x in jh.fit_gradient(start, [2, 1, 3, 20, 22, 18]).model.emissions.rate.tolist()]
        [2, 20]
        >>> def build(p):  # the second rate is ten times the first
        ...     return start.replace(emissions=jh.emissions.Poisson(p["rate"] * np.array([1, 10])))
        >>> round(float(jh.fit_gradient({"rate": 1.0}, [2, 1, 3, 20, 22, 18], build=build).parameters["rate"]), 2)
        2.0
    """
    stopping.check(max_iterations, tolerance)
    starts = restarts.check_starts(model) if build is None else read_starts(model)
    objective = Objective(frozen, prior, build, penalty).pinned(starts[0])
    data = Dataset(objective.model(starts[0]), y, lengths, inputs, allowed, backend, weights)
    if batch_size is not None:
        checks.count("batch_size", batch_size, least=1)
        if data.streamed:
            raise ValueError("batch_size does not go with Batches, whose items are the minibatches")
    elif key is not None:
        raise ValueError("key shuffles minibatches, so it needs batch_size")
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an optax optimiser, such as optax.adam(0.05), got {optimizer!r}")
    by_lbfgs = optimizer is None and not data.streamed and batch_size is None

    def by_optax(chart: Chart, dataset: Dataset, record: Record) -> None:
        from jaxhmm.fit import optimizers

        optimizers.ascend(optimizer, chart, dataset, record, batch_size, seeds.generator(key))

    climb = climber(objective, max_iterations, tolerance, progress_bar, None if by_lbfgs else by_optax)
    # A line search compares likelihoods, which float32 rounds by more than the usual tolerance.
    fit = restarts.best_fit(climb, starts, data, objective, in_float64=by_lbfgs and tolerance is not None)
    if build is None or not fit.converged or fit.collapsed.any() or (fit.num_parameters or 0) > MOST_EXAMINED:
        return fit
    with (wide := data.in_float64).scope():
        return examined(fit, Curvature.at(Chart.of(fit.parameters, wide, objective), wide, progress_bar))


def climber(
    objective: Objective,
    max_iterations: int,
    tolerance: float | None,
    progress_bar: bool | None = False,
    ascend: Callable[[Chart, Dataset, Record], None] | None = None,
) -> Callable[[Tree, Dataset], Fit[Any]]:
    """A function that fits from one start, by L-BFGS or by `ascend`."""

    def climb(start: Tree, dataset: Dataset) -> Fit[Any]:
        chart = Chart.of(start, dataset, objective)

        def left_at(point: Point) -> float:
            wide, reached = dataset.in_float64, chart.values_at(point.offsets)
            probe = Record(wide, PROBE, tolerance, False)
            with wide.scope():
                lbfgs.ascend(Chart.of(reached, wide, objective), wide, probe)
            return probe.best.total - probe.watch.log_probs[0]

        record = Record(dataset, max_iterations, tolerance, progress_bar, left_at if ascend else None)
        (ascend or lbfgs.ascend)(chart, dataset, record)
        return concluded(chart, record, objective)

    return climb


def concluded(chart: Chart, record: Record, objective: Objective) -> Fit[Any]:
    """The fit at the best point of a record."""
    watch, offsets, unvisited = record.watch, record.best.offsets, record.best.weight < stopping.NO_WEIGHT
    model, collapsed = jax.device_get(chart.at(offsets))
    return Fit(
        frames.release(model),
        np.array(watch.log_probs),
        watch.converged,
        describe(record.failure or watch.reason(), unvisited, collapsed),
        unvisited,
        collapsed,
        sum(int(mask.sum()) for mask in independent(chart.origin, chart.free)),
        parameters=None if chart.build is None else jax.device_get(chart.values_at(offsets)),
        objective=objective,
    )


def examined[Fitted: Model](fit: Fit[Fitted], curvature: Curvature) -> Fit[Fitted]:
    """The fit, with a note of what its curvature shows to be amiss."""
    if not curvature.is_maximum:
        message = "stopped at a saddle point, not a maximum; start from states that differ"
        return dataclasses.replace(fit, converged=False, message=message)
    if names := curvature.undetermined():
        return dataclasses.replace(fit, undetermined=names, message=f"{fit.message}; {describe_undetermined(names)}")
    return fit
