"""The scan of online EM over a chunk, for G learners with S streams each."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.backends import unrolling
from jaxhmm.backends.fusion import fuse_transformable
from jaxhmm.backends.loops import same
from jaxhmm.backends.tuning import CHUNK_BYTES, MOST_UNROLLED
from jaxhmm.fit.online import learner, processes, stream
from jaxhmm.fit.online.learner import Learner, Options
from jaxhmm.fit.online.schedule import Clock, Plan, Schedule
from jaxhmm.models.data import Batch


class Steps(NamedTuple):
    """What happened at each step of a chunk.

    Attributes:
        log_probs: (..., T) each observation's log-probability given the earlier ones; 0 in padding.
        filter: (..., T, K) the distribution of the state given the observations so far.
        history: The parameters after each step, as a stack of models, or None.
    """

    log_probs: Any
    filter: Any
    history: Any


def scan(
    learners: Learner, clock: Clock, batch: Batch, sizes: Array | None, schedule: Schedule, options: Options
) -> tuple[Learner, Clock, Steps]:
    """`learners` and `clock` are stacked (G, ...), `batch` is (G, S, T, ...), and the step `sizes` are (G, T)."""
    length, dtype = batch.y.shape[2], batch.y.dtype
    (carry, masks), (rest, flags) = eqx.partition((learners, options), eqx.is_array)

    def inputs(clock: Clock, start: Any, size: int) -> tuple[Batch, Array, Plan]:
        """The `size` steps from `start`, time first. Working by such tiles keeps every array in the cache."""
        start, done = jnp.minimum(start, length - size), start  # the last tile overlaps the one before
        index = jnp.arange(size, dtype=jnp.int32) + start
        active = (index >= done)[:, None, None] & (index[:, None, None] < batch.lengths[None])
        now = batch.map_positions(
            lambda x: jnp.moveaxis(lax.dynamic_slice_in_dim(x, start, size, 2), 2, 0)[:, :, :, None]
        )
        given = None if sizes is None else lax.dynamic_slice_in_dim(sizes, start, size, 1).T
        due = (index >= done)[:, None] & (index[:, None] < batch.lengths.max(1)[None])
        return now._replace(lengths=None), active, schedule.plan(clock, index[:, None] + 1, due, given, dtype)

    first = jax.tree.map(lambda x: x[0], inputs(clock, 0, 1))
    run, outputs = _compile(functools.partial(_step, rest, flags), options.loops.fused, masks, carry, first)
    step_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((first, outputs)))
    tiles = -(-length // max(CHUNK_BYTES // step_bytes, 32))
    size = -(-length // tiles)

    def arrange(found: Steps) -> Steps:
        """Time second, after the streams or the learners."""
        per_stream = jax.tree.map(lambda x: x.reshape(len(x), -1, *x.shape[3:]), (found.log_probs.log(), found.filter))
        return jax.tree.map(lambda x: x.swapaxes(0, 1), Steps(per_stream[0], per_stream[1], found.history))

    def tile(state: tuple[Learner, Steps], start: Array) -> Any:
        carry, found = run(state[0], inputs(clock, start, size), masks)
        begin = jnp.minimum(start, length - size)

        def write(whole: Array, part: Array) -> Array:
            new = (jnp.arange(size, dtype=jnp.int32) + begin >= start).reshape(1, size, *(1,) * (part.ndim - 2))
            part = jnp.where(new, part, lax.dynamic_slice_in_dim(whole, begin, size, 1))
            return lax.dynamic_update_slice_in_dim(whole, part, begin, 1)

        return (carry, jax.tree.map(write, state[1], arrange(found))), None

    shapes = jax.eval_shape(lambda x: arrange(jax.tree.map(lambda x: x[None], x)), outputs)
    empty = jax.tree.map(lambda x: jnp.zeros((x.shape[0], length, *x.shape[2:]), x.dtype), shapes)
    (carry, found), _ = lax.scan(tile, (carry, empty), jnp.arange(0, length, size, dtype=jnp.int32))
    found = found._replace(history=found.history and eqx.combine(found.history, rest.model))
    return eqx.combine(carry, rest), clock.after(batch.lengths.max(1), schedule.update_every), found


def _compile(
    step: Callable[..., Any], fused: bool, masks: Any, carry: Learner, first: Any
) -> tuple[Callable[..., Any], Steps]:
    """The scan of `step` over a tile, unrolled if it is small enough, and the shapes of a step's outputs."""
    costs = []

    def weigh(function: Callable[..., Any]) -> Callable[..., Any]:
        def weighed(*arguments: Any) -> Any:
            traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
            costs.append(unrolling.cost(traced.jaxpr))
            return jax.tree.map(jnp.zeros_like, shapes)

        return weighed

    def plain(carry: Learner, inputs: Any, masks: Any) -> Any:
        return lax.scan(functools.partial(step, same, masks), carry, inputs)

    def unrolled(carry: Learner, inputs: Any, masks: Any) -> Any:
        carry = unrolling.scatter(carry._replace(streams=None), 1)._replace(streams=unrolling.scatter(carry.streams, 2))
        inputs = *unrolling.scatter(inputs[:2], 3), unrolling.scatter(inputs[2], 2)
        body = functools.partial(step, unrolling.unroll, unrolling.scatter(masks, 0))
        return unrolling.gather(lax.scan(body, carry, inputs))

    _, outputs = jax.eval_shape(functools.partial(step, weigh), masks, carry, first)
    if not fused:
        return jax.checkpoint(plain), outputs
    return fuse_transformable(unrolled if sum(costs) <= MOST_UNROLLED else plain, plain), outputs


def _step(rest: Learner, flags: Options, form: Callable[..., Any], masks: Any, carry: Learner, inputs: Any) -> Any:
    """One step. `form` wraps each function of one learner or stream; `rest` and `flags` hold what is not an array."""
    (model, process, average, streams, record), (now, active, plan) = carry, inputs
    count, loops = jax.tree.leaves(streams)[0].shape[1], flags.loops

    def whole(model: Any) -> Any:
        return eqx.combine(model, rest.model)

    def per_stream(function: Callable[..., Any], shared: Any, *own: Any) -> Any:
        return jax.vmap(jax.vmap(form(function), (None, *(0,) * len(own))))(shared, *own)

    def any_of(flags: Any) -> Array:
        return loops.max(same, jax.tree.leaves(flags)[0].astype(jnp.float32)) > 0

    def expect(shared: Any, before: stream.Stream, now: Batch, active: Array, prediction: Any) -> Any:
        model, plan = whole(shared[0]), shared[2]
        process = shared[1] or processes.of(model)
        after, evidence = stream.advance(loops, model, process, before, now, active, plan, prediction)
        states = loops.sum(same, jnp.atleast_2d(process.filter(loops, after.belief))) if flags.filter else None
        return after, evidence, states

    def summarise(shared: Any, one: stream.Stream) -> stream.Summary:
        return stream.summarise(loops, shared[1] or processes.of(shared[0]), one)

    def maximise(model: Any, summary: stream.Summary, record: Any, plan: Plan, masks: Any) -> Any:
        record, options = eqx.combine((record, masks), (rest.record, flags))
        return eqx.filter(learner.maximise(whole(model), summary, record, plan, count, options), eqx.is_array)

    def rebase(models: Any, before: stream.Stream) -> stream.Stream:
        return stream.rebase(whole(models[0]).emissions, whole(models[1]).emissions, before)

    def remember(record: Any, model: Any, summary: stream.Summary, plan: Plan) -> Any:
        record = learner.remember(eqx.combine(record, rest.record), whole(model).emissions, summary, plan)
        return eqx.filter(record, eqx.is_array)

    def update() -> Any:
        summaries = per_stream(summarise, (model, process), streams)
        summary = jax.tree.map(lambda x: loops.sum(same, x.swapaxes(0, 1)), summaries)
        new, derived = jax.vmap(form(maximise), (0, 0, 0, 0, None))(model, summary, record, plan, masks)
        kept = record and lax.cond(
            any_of(jax.vmap(form(learner.is_due))(record.time, plan)),
            lambda: jax.vmap(form(remember))(record, model, summary, plan),
            lambda: record,
        )
        return new, derived, per_stream(rebase, (model, new), streams), kept

    def predict(model: Any, one: stream.Stream) -> Any:
        return processes.of(model).predict(loops, one.belief, one.started)

    prediction = None
    if process is None:
        guess, doubtful = per_stream(lambda model, one: processes.of(model).guess(loops, one.belief), model, streams)
        prediction = loops.unless(
            jax.tree.leaves(doubtful)[0], lambda: guess, lambda: per_stream(predict, model, streams)
        )
    streams, log_probs, filtered = per_stream(expect, (model, process, plan), streams, now, active, prediction)
    if flags.sparse_updates:
        model, process, streams, record = lax.cond(
            any_of(plan.maximise), update, lambda: (model, process, streams, record)
        )
    else:
        model, process, streams, record = update()
    if average is not None:
        average = jax.vmap(form(functools.partial(learner.average, free=flags.free)))(model, average, plan.averaging)
    return Learner(model, process, average, streams, record), Steps(
        log_probs, filtered, model if flags.history else None
    )
