"""Maximum likelihood with any optax optimiser."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import checks, frames
from jaxhmm.compiling import compiled
from jaxhmm.fit import lbfgs, stopping
from jaxhmm.fit.coordinates import Chart, differentiate
from jaxhmm.fit.dataset import Dataset, add_up
from jaxhmm.fit.frozen import Frozen, num_parameters
from jaxhmm.fit.prior import Prior
from jaxhmm.fit.record import Record
from jaxhmm.fit.result import Fit, describe
from jaxhmm.models import Model, sharding
from jaxhmm.models.data import Batch
from jaxhmm.models.pieces import Piece


def fit_gradient(
    model: Model,
    y: Any,
    lengths: Any = None,
    *,
    inputs: Any = None,
    allowed: Any = None,
    optimizer: Any = None,
    batch_size: int | None = None,
    key: Array | None = None,
    max_iterations: int = 1000,
    tolerance: float | None = 1e-4,
    frozen: Frozen = (),
    prior: Prior | None = None,
    progress_bar: bool | None = None,
) -> Fit:
    """Fit one model to all the sequences by gradient ascent, and return the best that was seen.

    The optimiser sees the negative log-likelihood per observation, as a function of unconstrained
    offsets from `model` that are free of the data's units. So constraints and zeros are kept, a
    learning rate means the same on any data, and weight decay pulls towards the start.

    Args:
        optimizer: An optax optimiser. The default is SciPy's L-BFGS, or for minibatches Adam with a falling rate.
        batch_size: Step after each random minibatch of about this many sequences. If `y` is `Batches`, those are
            the minibatches. An iteration then scores all the data, and steps through them once.
        key: Shuffles the minibatches. Without one, the order is the same in each call.
        The others: As for `fit_em`.
    """
    stopping.check(max_iterations, tolerance)
    dataset = Dataset(model, y, lengths, inputs, allowed)
    if batch_size is not None:
        checks.count("batch_size", batch_size, least=1)
        if dataset.streamed:
            raise ValueError("batch_size does not go with Batches, whose items are the minibatches")
    stochastic = dataset.streamed or batch_size is not None
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an optax optimiser, such as optax.adam(0.05), got {optimizer!r}")
    chart = Chart.around(model, dataset, frozen, prior)
    record = Record(dataset, max_iterations, tolerance, progress_bar)
    if optimizer is None and not stochastic:
        lbfgs.ascend(chart, dataset, record)
    else:
        rng = np.random.default_rng(0 if key is None else np.asarray(jax.random.bits(key, (4,), jnp.uint32)))
        ascent = _Ascent(optimizer or _adam(), chart, dataset)
        while not record.is_done(point := chart.evaluate(ascent.offsets, dataset)):
            if not stochastic:
                ascent.step(point.total, point.gradient, next(dataset.groups()), 1.0)
                continue
            for group in filter(None, dataset.groups() if batch_size is None else dataset.shuffled(batch_size, rng)):
                ascent.step_on(group, len(point.log_probs))

    watch, unvisited = record.watch, record.best.weight < stopping.NO_WEIGHT
    arrays, collapsed = jax.device_get(_model_at(chart, record.best.offsets))
    fitted = frames.release(eqx.combine(jax.device_put(arrays), chart.origin))
    message = describe(record.failure or watch.reason(), unvisited, collapsed)
    count = num_parameters(model, frozen)
    return Fit(fitted, np.array(watch.log_probs), watch.converged, message, unvisited, collapsed, count)


class _Ascent:
    """An optimiser and where it has got to."""

    def __init__(self, optimizer: Any, chart: Chart, dataset: Dataset):
        self.optimizer, self.chart, self.dataset, self.offsets = optimizer, chart, dataset, chart.zeros()
        self.state = _start(optimizer, self.offsets)
        self.searches = _searches(optimizer, self.state, self.offsets, dataset.dtype)

    def step(self, total: float, gradient: Any, group: list[Piece], scale: float) -> None:
        """`total` and `gradient` are those of the log-prior plus `scale` times the log-likelihood of `group`."""
        loss, slope = jax.tree.map(lambda x: np.asarray(-x / self.dataset.count, self.dataset.dtype), (total, gradient))
        factors = np.array([scale, 1], self.dataset.dtype) / self.dataset.count
        data = [(piece.batch, sharding.of(piece.batch.y)) for piece in group if self.searches]
        found = _update(self.optimizer, self.state, self.offsets, loss, slope, self.chart, data, factors)
        self.offsets, self.state = sharding.to_host(found)

    def step_on(self, group: list[Piece], sequences: int) -> None:
        log_probs, (gradient, _) = add_up(differentiate, (self.chart, self.offsets), group)
        scale, (log_prior, slope) = sequences / len(log_probs), self.chart.prior_terms(self.offsets)
        gradient = jax.tree.map(lambda data, prior: scale * data + prior, gradient, slope)
        self.step(scale * log_probs.sum() + log_prior, gradient, group, scale)


@functools.cache
def _adam() -> Any:
    import optax

    return optax.adam(lambda step: 0.1 / (1 + step / 50))


@compiled
def _model_at(chart: Chart, offsets: Any) -> Any:
    return eqx.filter(chart.model(offsets), eqx.is_array)


@compiled
def _start(optimizer: Any, offsets: Any) -> Any:
    # Without weak types the state keeps its type, and the update compiles once.
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), optimizer.init(offsets))


def _apply(optimizer: Any, state: Any, offsets: Any, loss: Array, gradient: Any, loss_at: Any) -> Any:
    import optax

    update = optax.with_extra_args_support(optimizer).update
    updates, state = update(gradient, state, offsets, value=loss, grad=gradient, value_fn=loss_at)
    return optax.apply_updates(offsets, updates), state


def _searches(optimizer: Any, state: Any, offsets: Any, dtype: Any) -> bool:
    """Whether the optimiser evaluates the loss itself, as a line search does. Only then does it need the data."""
    calls: list[None] = []

    def loss_at(offsets: Any) -> Array:
        calls.append(None)
        return jnp.zeros((), dtype)

    jax.eval_shape(lambda: _apply(optimizer, state, offsets, jnp.zeros((), dtype), offsets, loss_at))
    return bool(calls)


def _log_probs(point: tuple[Chart, Any], batch: Batch) -> tuple[None, Array]:
    return None, point[0].log_probs(point[1], batch).sum()


@compiled
def _update(
    optimizer: Any, state: Any, offsets: Any, loss: Array, gradient: Any, chart: Chart, data: Any, factors: Array
) -> Any:
    def loss_at(offsets: Any) -> Array:
        def total(batch: Batch, divided: Any = None) -> Array:
            return sharding.over_shards(_log_probs, divided, (chart, offsets), batch)[1]

        found = jnp.zeros_like(loss)
        for shape in dict.fromkeys(batch.y.shape for batch, _ in data):
            alike = [(batch, divided) for batch, divided in data if batch.y.shape == shape]
            stacked = len(alike) > 1 and jax.tree.map(lambda *x: jnp.stack(x), *(batch for batch, _ in alike))
            found += jax.lax.map(total, stacked).sum() if stacked else total(*alike[0])
        return -(factors[0] * found + factors[1] * chart.log_prior(offsets))

    return _apply(optimizer, state, offsets, loss, gradient, loss_at)
