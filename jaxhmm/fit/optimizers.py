"""Gradient ascent with an optax optimiser."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxhmm._utils.compiling import compiled
from jaxhmm.backends import Request
from jaxhmm.backends.scan import Backend
from jaxhmm.backends.transforms import Transformable
from jaxhmm.fit.coordinates import Chart, differentiate
from jaxhmm.fit.dataset import Dataset, weighted
from jaxhmm.fit.record import Record
from jaxhmm.models import sharding
from jaxhmm.models.data import Batch

ADAM = optax.adam(lambda step: 0.1 / (1 + jnp.asarray(step, jnp.float32) / 50))


def ascend(
    optimizer: Any, chart: Chart, dataset: Dataset, record: Record, batch_size: int | None, rng: np.random.Generator
) -> None:
    ascent = _Ascent(optimizer or ADAM, chart, dataset)
    while not record.is_done(point := chart.evaluate(ascent.offsets, dataset, record.foreseen())):
        if batch_size is None and not dataset.streamed:
            ascent.step(point.total, point.gradient, next(dataset.groups()), 1.0)
            continue
        for group in dataset.groups() if batch_size is None else dataset.shuffled(batch_size, rng):
            ascent.step_on(group, len(point.log_probs))


class _Ascent:
    """An optimiser and where it has got to."""

    def __init__(self, optimizer: Any, chart: Chart, dataset: Dataset):
        self.optimizer, self.chart, self.dataset, self.held = optimizer, chart, dataset, chart.zeros()
        if isinstance(jax.eval_shape(optimizer.init, self.held), optax.LookaheadState):
            self.held = optax.LookaheadParams.init_synced(self.held)
        self.state = _start(optimizer, self.held)
        self.searches = _searches(optimizer, self.state, self.held, dataset.dtype)

    @property
    def offsets(self) -> Any:
        return _offsets(self.held)

    def step(self, total: float, gradient: Any, group: Batch | list[Batch], scale: float) -> None:
        """`total` and `gradient` are those of the log-prior plus `scale` times the log-likelihood of `group`."""
        loss, slope = jax.tree.map(lambda x: np.asarray(-x / self.dataset.count, self.dataset.dtype), (total, gradient))
        factors = (np.array([scale, 1]) / self.dataset.count).astype(self.dataset.dtype)
        asked, _, parts = self.dataset.plan(self.dataset.model, group) if self.searches else (None, None, [])
        data = [(piece.batch, sharding.of(piece.batch.y)) for piece in parts]
        found = _update(self.optimizer, self.state, self.held, loss, slope, (asked, self.chart), data, factors)
        self.held, self.state = sharding.to_host(found)

    def step_on(self, group: Batch | list[Batch], sequences: int) -> None:
        model, point = self.chart.at(self.offsets)[0], (self.chart, self.offsets)
        log_probs, sums = jax.device_get(self.dataset.expect_on(group, model, differentiate, point))
        if len(log_probs):
            scale, (log_prior, slope) = sequences / len(log_probs), self.chart.prior_terms(self.offsets)
            gradient = jax.tree.map(lambda data, prior: scale * data + prior, sums[0], slope)
            self.step(scale * log_probs.sum() + log_prior, gradient, group, scale)


def _offsets(held: Any) -> Any:
    """`optax.lookahead` holds two sets of parameters, and takes the gradient at the fast one."""
    return held.fast if isinstance(held, optax.LookaheadParams) else held


@compiled
def _start(optimizer: Any, held: Any) -> Any:
    # Without weak types the state keeps its type, and the update compiles once.
    return jax.tree.map(lambda x: jnp.asarray(x, x.dtype), optimizer.init(held))


def _apply(optimizer: Any, state: Any, held: Any, loss: Array, gradient: Any, loss_at: Any) -> Any:
    """Line searches call `value_fn`. Sophia differentiates `obj_fn` twice, and others refuse that argument."""
    extra = {"value": loss, "grad": gradient, "value_fn": loss_at}
    if any(map(_estimates_curvature, jax.tree.leaves(state, is_leaf=_estimates_curvature))):
        extra["obj_fn"] = loss_at
    with jax.numpy_dtype_promotion("standard"):  # optax mixes its counts with floats
        updates, state = optax.with_extra_args_support(optimizer).update(gradient, state, held, **extra)
        return optax.apply_updates(held, updates), state


def _estimates_curvature(state: Any) -> bool:
    return isinstance(state, optax.contrib.HutchinsonState)


def _searches(optimizer: Any, state: Any, held: Any, dtype: Any) -> bool:
    """Whether the optimiser evaluates the loss itself. Only then does it need the data."""
    calls: list[None] = []

    def loss_at(offsets: Any) -> Array:
        calls.append(None)
        return jnp.zeros((), dtype)

    jax.eval_shape(lambda: _apply(optimizer, state, held, jnp.zeros((), dtype), _offsets(held), loss_at))
    return bool(calls)


def _log_probs(point: tuple[Request, Chart, Any], batch: Batch) -> tuple[None, Array]:
    asked, chart, offsets = point
    found, _ = Transformable(asked=asked).run(Backend.log_prob, chart.lattice(offsets, batch))
    return None, weighted(found.log_prob, batch.weights).sum()


@compiled
def _update(
    optimizer: Any, state: Any, held: Any, loss: Array, gradient: Any, objective: Any, data: Any, factors: Array
) -> Any:
    def loss_at(offsets: Any) -> Array:
        def total(batch: Batch, divided: Any = None) -> Array:
            return sharding.over_shards(_log_probs, divided, (*objective, offsets), batch)[1]

        found = jnp.zeros_like(loss)
        for shape in dict.fromkeys(batch.y.shape for batch, _ in data):
            alike = [(batch, divided) for batch, divided in data if batch.y.shape == shape]
            stacked = len(alike) > 1 and jax.tree.map(lambda *x: jnp.stack(x), *(batch for batch, _ in alike))
            found += jax.lax.map(total, stacked).sum() if stacked else total(*alike[0])
        return -(factors[0] * found + factors[1] * objective[1].log_prior(offsets))

    return _apply(optimizer, state, held, loss, gradient, loss_at)
