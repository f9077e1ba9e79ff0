"""Maximum likelihood with any optax optimiser."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import engine, parameters, progress
from jaxhmm.fit import stopping
from jaxhmm.fit.coordinates import Chart
from jaxhmm.fit.dataset import Dataset, require_possible
from jaxhmm.fit.frozen import Frozen, free_mask
from jaxhmm.fit.result import Fit, describe
from jaxhmm.models import Model
from jaxhmm.models.data import Batch


def fit_gradient(
    model: Model,
    y: Any,
    lengths: Any = None,
    *,
    inputs: Any = None,
    allowed: Any = None,
    optimizer: Any = None,
    max_iterations: int = 1000,
    tolerance: float | None = 1e-4,
    frozen: Frozen = (),
    progress_bar: bool | None = None,
) -> Fit:
    """Fit one model to all the sequences by gradient ascent, and return the best that was seen.

    The optimiser sees the negative log-likelihood per observation, as a function of unconstrained
    offsets from `model` that are free of the data's units. So constraints and zeros are kept, a
    learning rate means the same on any data, and weight decay pulls towards the start.

    Args:
        optimizer: An optax optimiser; L-BFGS by default.
        The others: As for `fit_em`.
    """
    stopping.check(max_iterations, tolerance)
    dataset = Dataset(model, y, lengths, inputs, allowed)
    dataset.require_observations()
    chart = Chart(parameters.cast(model, dataset.dtype), free_mask(model, frozen), dataset.spread)
    count = np.asarray(len(dataset.observed), dataset.dtype)
    optimizer = _lbfgs() if optimizer is None else optimizer
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be an optax optimiser, such as optax.adam(0.05), got {optimizer!r}")

    offsets, state = _start(optimizer, chart)
    watch = stopping.Watch(len(dataset.observed), dataset.dtype, tolerance)
    failure = None
    for iteration in progress.track(range(max_iterations), max_iterations, "gradient ascent", progress_bar):
        log_probs, (gradient, weight) = dataset.total(_evaluate, (chart, offsets, count))
        slope = float(np.sqrt(sum(np.square(x, dtype=float).sum() for x in jax.tree.leaves(gradient))))
        if not iteration:
            require_possible(log_probs)
        elif not np.isfinite(log_probs.sum() + slope):
            failure = f"the optimiser diverged after {iteration} iterations; try a lower learning rate"
            break
        if log_probs.sum() >= max(watch.log_probs, default=-np.inf):
            best, unvisited = offsets, weight < stopping.NO_WEIGHT
        if watch.ascent_is_done(log_probs.sum(), slope):
            break
        loss = np.asarray(-log_probs.sum() / count, dataset.dtype)
        offsets, state = _update(optimizer, state, offsets, loss, gradient, chart, dataset.batches, count)
    model, collapsed = eqx.filter_jit(Chart.model)(chart, best)
    message = describe(failure or watch.reason(), unvisited, np.asarray(collapsed))
    return Fit(model, np.array(watch.log_probs), watch.converged, message, unvisited, np.asarray(collapsed))


@functools.cache
def _lbfgs() -> Any:
    import optax

    return optax.lbfgs()


def _loss(offsets: Any, nudge: Any, chart: Chart, batch: Batch, count: Array) -> tuple[Array, Array]:
    """The derivative by `nudge`, which is added to the scores, counts each state's observations."""
    model, _ = chart.model(offsets)
    batch = parameters.cast(batch, model.initial.dtype)
    log_probs = engine.log_prob(model.dynamics(), model.scores(batch) - nudge * count, batch.lengths)
    return -log_probs.sum() / count, log_probs


@eqx.filter_jit
def _evaluate(point: tuple[Chart, Any, Array], batch: Batch) -> tuple[Array, Any]:
    chart, offsets, count = point
    nudge = jnp.zeros((1, 1, chart.origin.num_states), count.dtype)
    (gradient, weight), log_probs = jax.grad(_loss, (0, 1), has_aux=True)(offsets, nudge, chart, batch, count)
    return log_probs, (gradient, weight[0, 0])


@eqx.filter_jit
def _start(optimizer: Any, chart: Chart) -> tuple[Any, Any]:
    offsets = chart.zeros()
    # Without weak types the state keeps its type, and the update compiles once.
    return offsets, jax.tree.map(lambda x: jnp.asarray(x, x.dtype) if eqx.is_array(x) else x, optimizer.init(offsets))


@eqx.filter_jit
def _update(
    optimizer: Any,
    state: Any,
    offsets: Any,
    loss: Array,
    gradient: Any,
    chart: Chart,
    batches: list[Batch],
    count: Array,
) -> Any:
    import optax

    def total_loss(offsets: Any) -> Array:
        """Traced only by optimisers that search along a line."""
        total = jnp.zeros_like(loss)
        for shape in dict.fromkeys(batch.y.shape for batch in batches):
            alike = jax.tree.map(lambda *x: jnp.stack(x), *(batch for batch in batches if batch.y.shape == shape))
            total += jax.lax.map(lambda batch: _loss(offsets, 0, chart, batch, count)[0], alike).sum()
        return total

    update = optax.with_extra_args_support(optimizer).update
    updates, state = update(gradient, state, offsets, value=loss, grad=gradient, value_fn=total_loss)
    return optax.apply_updates(offsets, updates), state
