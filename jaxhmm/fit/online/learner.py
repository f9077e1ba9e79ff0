"""One step of online EM for a model and the streams that share it, and the scan of that step."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm import parameters
from jaxhmm.engine.fusion import CHUNK_BYTES, fuse_transformable
from jaxhmm.engine.loops import fastest, same
from jaxhmm.fit import steps
from jaxhmm.fit.online import smoothing
from jaxhmm.fit.online.schedule import Plan
from jaxhmm.models import Model
from jaxhmm.models.data import Batch

ENOUGH = 3  # recent observations that a state needs before its emissions move
RARE = 0.01  # recent occurrences below which an event's chance is not lowered further


class Learner(NamedTuple):
    model: Any  # the newest parameters
    average: Any
    error: Any  # what rounding has kept out of the average
    streams: smoothing.Stream  # stacked
    unvisited: Array
    collapsed: Array


class Options(NamedTuple):
    free: Any
    hold_unvisited: bool
    sparse_updates: bool  # whether most steps have no M-step
    filter: bool
    history: bool


class Steps(NamedTuple):
    """What happened at each step of a chunk.

    Attributes:
        log_probs: (..., T) each observation's log-probability given the earlier ones; 0 in padding.
        filter: (..., T, K) the law of the state given the observations so far.
        history: The parameters after each step, as a stack of models, or None.
    """

    log_probs: Any
    filter: Any
    history: Any


def start(model: Model, like: Batch, streams: int) -> Learner:
    stacked = jax.tree.map(lambda x: jnp.broadcast_to(x, (streams, *x.shape)), smoothing.start(model, like))
    error = parameters.map_parameters(lambda _, __, x: jnp.zeros_like(x), model)
    return Learner(model, model, error, stacked, jnp.ones(model.num_states, bool), jnp.zeros(model.num_states, bool))


def totals(learner: Learner) -> steps.Totals:
    """The running average of the statistics, summed over the streams."""
    return _over_streams(jax.vmap(lambda stream: smoothing.totals(learner.model, stream))(learner.streams))


def _over_streams(tree: Any) -> Any:
    return jax.tree.map(lambda x: fastest().sum(same, x), tree)


def _expect(learner: Learner, now: Batch, plan: Plan) -> tuple[Learner, Array]:
    streams, log_probs = jax.vmap(lambda *x: smoothing.advance(learner.model, *x, plan.step_size, plan.uniform))(learner.streams, now)
    return learner._replace(streams=streams), log_probs


def _maximise(learner: Learner, plan: Plan, options: Options) -> Learner:
    old, found = learner.model, totals(learner)
    enough = jnp.minimum(ENOUGH * plan.step_size, 0.5 / old.num_states)
    spread = _over_streams(learner.streams.spread) / len(learner.streams.started)
    new, collapsed = steps.m_step(old, found, options.free, spread, enough if options.hold_unvisited else 0.0)
    if options.hold_unvisited:
        least = RARE * plan.step_size / len(learner.streams.started)
        new = parameters.map_parameters(
            lambda rule, _, old, new, free: old if free is False else rule.keep_possible(old, new, least, free), old, new, options.free
        )
    new = parameters.map_parameters(lambda _, __, new, old: jnp.where(plan.maximise, new, old), new, old)
    return learner._replace(
        model=new,
        streams=jax.vmap(lambda stream: smoothing.rebase(old, new, stream))(learner.streams),
        unvisited=jnp.where(plan.maximise, found.weight <= enough, learner.unvisited),
        collapsed=jnp.where(plan.maximise, collapsed, learner.collapsed),
    )


def _average(learner: Learner, share: Array) -> Learner:
    """Compensated summation: after 2**24 steps, float32 would round each increment away."""

    def each(function: Any, *trees: Any) -> Any:
        return parameters.map_parameters(lambda _, __, *x: function(*x), *trees)

    model, average, error = learner[:3]
    increment = each(lambda new, mean, error: share * (new - mean - error) + error, model, average, error)
    after = each(lambda new, mean, step: jnp.where(share == 1, new, jnp.where(share == 0, mean, mean + step)), model, average, increment)
    error = each(lambda after, mean, step: jnp.where(share == 1, 0, step - (after - mean)), after, average, increment)
    return learner._replace(average=after, error=error)


def scan(learners: Learner, batch: Batch, plan: Plan, options: Options) -> tuple[Learner, Steps]:
    """Run G learners with S streams each: `batch` is (G, S, T, ...), and `plan` is (G, T)."""
    length = batch.y.shape[2]
    active = jnp.arange(length, dtype=jnp.int32)[None, None] < batch.lengths[..., None]
    batch = batch.map_positions(lambda x: x[:, :, :, None])._replace(lengths=active.astype(jnp.int32))
    carry, rest = eqx.partition(learners, eqx.is_array)
    masks, flags = eqx.partition(options, eqx.is_array)

    def lanes(function: Any, carry: Learner, *inputs: Any) -> Any:
        """Map over the learners, which lie along the last axis so that a CPU vectorises over them."""
        return jax.vmap(lambda learner, *x: eqx.filter(function(eqx.combine(learner, rest), *x), eqx.is_array), -1, -1)(carry, *inputs)

    def chunk(carry: Learner, inputs: Any, masks: Any) -> Any:
        options = eqx.combine(masks, flags)

        def step(carry: Learner, inputs: tuple[Batch, Plan]) -> Any:
            now, plan = inputs
            carry, log_probs = lanes(_expect, carry, now, plan)

            def maximise() -> Learner:
                return lanes(lambda *x: _maximise(*x, options), carry, plan)

            carry = lax.cond(plan.maximise.any(), maximise, lambda: carry) if options.sparse_updates else maximise()
            carry = lanes(_average, carry, plan.averaging)
            return carry, Steps(log_probs, carry.streams.filter if options.filter else None, carry.model if options.history else None)

        return lax.scan(step, carry, inputs)

    widest = batch.y.shape[0] * batch.y.shape[1] * batch.y.dtype.itemsize * (learners.unvisited.shape[-1] ** 2 if options.filter or options.history else 1)
    chunks = -(-length // max(CHUNK_BYTES // widest, 64))
    size = -(-length // chunks)

    def enter(x: Array, axis: int) -> Array:
        x = jnp.moveaxis(x, (axis, 0), (0, -1))
        return jnp.pad(x, [(0, chunks * size - length)] + [(0, 0)] * (x.ndim - 1)).reshape(chunks, size, *x.shape[1:])

    def leave(x: Array, axis: int) -> Array:
        return jnp.moveaxis(x.reshape(chunks * size, *x.shape[2:])[:length], (0, -1), (axis, 0))

    inputs = jax.tree.map(lambda x: enter(x, 2), batch), jax.tree.map(lambda x: enter(x, 1), plan)
    run = fuse_transformable(chunk)
    carry, found = lax.scan(lambda *x: run(*x, masks), jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), carry), inputs)
    learners = eqx.combine(jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), carry), rest)
    history = found.history and eqx.combine(jax.tree.map(lambda x: leave(x, 1), found.history), rest.model)
    return learners, Steps(*jax.tree.map(lambda x: leave(x, 2), found[:2]), history)
