"""The form in which online EM holds a model: with frames, and with an array for its initial distribution."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxhmm import frames
from jaxhmm._utils import checks
from jaxhmm.fit.online.learner import Learner
from jaxhmm.frames import Frame
from jaxhmm.models import Model
from jaxhmm.models.data import Batch
from jaxhmm.transitions import Stationary


def enter(model: Model, free: Any, num_inputs: int | None) -> tuple[Model, Any]:
    """The model and its mask of `free` parameters. The frames stand in for those of the first chunk."""
    if model.stationary:  # the streams start in that distribution, so this one is never read
        model = model.edit(initial=jnp.full(model.num_states, 1 / model.num_states, model.dtype))
    shapes = model.emissions.event_shape, (num_inputs or 0,)
    if not frames.present(model):
        return model, free.edit(initial=False)
    unit = (Frame(jnp.zeros(shape, model.dtype), jnp.ones(shape, model.dtype)) for shape in shapes)
    return frames.anchor(model, free.edit(initial=False), *unit)


def leave(model: Any, stationary: bool) -> Any:
    """The inverse of `enter`, for a model or a stack of them."""
    if frames.present(model):
        release = frames.release
        for _ in range(model.initial.ndim - 1):
            release = eqx.filter_vmap(release)
        model = release(model)
    return model.edit(initial=Stationary()) if stationary else model


def first_frames(learners: Learner, batch: Batch, fresh: Array, free: Any) -> Learner:
    """The learners, of which those that are `fresh` take their frames from this batch, (G, S, T, ...)."""

    def frame(values: Array, lengths: Array) -> Frame:
        present = jnp.isfinite(values) & ~checks.in_padding(lengths, values.shape[1], values.ndim - 2)
        origin = jnp.where(present, values, 0).sum((0, 1)) / jnp.maximum(present.sum((0, 1), values.dtype), 1)
        radius = jnp.where(present, abs(values - origin[None, None]), 0).max((0, 1))
        radius = jnp.where(radius > 0, radius, abs(origin))
        return jax.lax.stop_gradient(Frame(origin, jnp.where(radius > 0, radius, 1)))

    def one(old: Learner, batch: Batch, fresh: Array) -> Learner:
        own = (None if x is None else frame(x, batch.lengths) for x in (batch.y, batch.inputs))
        model, _ = frames.anchor(frames.release(old.model), free, *own)
        record = old.record and old.record._replace(emissions=model.emissions)
        new = old._replace(model=model, average=old.average and (model, old.average[1]), record=record)
        return jax.tree.map(lambda a, b: jnp.where(fresh, a, b) if eqx.is_array(a) else a, new, old)

    return eqx.filter_vmap(one)(learners, batch, fresh) if frames.present(learners.model) else learners
