"""The scan of online EM over a chunk, for G learners with S streams each."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.engine import unrolling
from jaxhmm.engine.fusion import CHUNK_BYTES, fuse_transformable
from jaxhmm.engine.loops import fastest, same
from jaxhmm.fit.online import learner, processes, stream
from jaxhmm.fit.online.learner import Learner, Options
from jaxhmm.fit.online.schedule import Plan
from jaxhmm.models.data import Batch

MOST_UNROLLED = 2000  # operations in a step: about 3 states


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


def scan(learners: Learner, batch: Batch, plan: Plan, options: Options) -> tuple[Learner, Steps]:
    """`learners` is stacked (G, ...), `batch` is (G, S, T, ...), and `plan` is (G, T)."""
    length = batch.y.shape[2]
    active = jnp.arange(length, dtype=jnp.int32)[None, None] < batch.lengths[..., None]
    batch = batch.map_positions(lambda x: x[:, :, :, None])._replace(lengths=active)
    inputs = jax.tree.map(lambda x: jnp.moveaxis(x, 2, 0), batch), jax.tree.map(jnp.transpose, plan)
    (carry, masks), (rest, flags) = eqx.partition((learners, options), eqx.is_array)
    step = functools.partial(_step, rest, flags)

    def plain(carry: Learner, inputs: Any, masks: Any) -> Any:
        return lax.scan(lambda *x: step(same, masks, *x), carry, inputs)

    def unrolled(carry: Learner, inputs: Any, masks: Any) -> Any:
        carry = unrolling.scatter(carry._replace(streams=None), 1)._replace(streams=unrolling.scatter(carry.streams, 2))
        inputs = unrolling.scatter(inputs[0], 3), unrolling.scatter(inputs[1], 2)
        return unrolling.gather(lax.scan(lambda *x: step(unrolling.unroll, unrolling.scatter(masks, 0), *x), carry, inputs))

    costs: list[float] = []

    def weigh(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *x: costs.append(unrolling.cost(jax.make_jaxpr(function)(*x).jaxpr)) or function(*x)  # type: ignore[func-returns-value]

    first = jax.tree.map(lambda x: x[0], inputs)
    _, outputs = jax.eval_shape(functools.partial(step, weigh), masks, carry, first)
    run = fuse_transformable(unrolled if sum(costs) <= MOST_UNROLLED else plain, plain)

    step_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((first, outputs)))
    chunks = -(-length // max(CHUNK_BYTES // step_bytes, 32))
    size = -(-length // chunks)

    def cut(x: Array) -> Array:
        return jnp.pad(x, [(0, chunks * size - length)] + [(0, 0)] * (x.ndim - 1)).reshape(chunks, size, *x.shape[1:])

    def join(tree: Any, axis: int) -> Any:
        return jax.tree.map(lambda x: jnp.moveaxis(x.reshape(chunks * size, *x.shape[2:])[:length], 0, axis), tree)

    carry, found = lax.scan(lambda *x: run(*x, masks), carry, jax.tree.map(cut, inputs))
    history = found.history and eqx.combine(join(found.history, 1), rest.model)
    return eqx.combine(carry, rest), Steps(join(found.log_probs, 2).log(), join(found.filter, 2), history)


def _step(rest: Learner, flags: Options, form: Callable[..., Any], masks: Any, carry: Learner, inputs: Any) -> Any:
    """One step. `form` wraps each function of one learner or stream; `rest` and `flags` hold what is not an array."""
    (model, process, average, streams), (now, plan) = carry, inputs
    count = jax.tree.leaves(streams)[0].shape[1]

    def whole(model: Any) -> Any:
        return eqx.combine(model, rest.model)

    def per_stream(function: Callable[..., Any], shared: Any, *own: Any) -> Any:
        return jax.vmap(jax.vmap(form(function), (None, *(0,) * len(own))))(shared, *own)

    def expect(shared: Any, before: stream.Stream, now: Batch, prediction: Any) -> Any:
        model, process, plan = whole(shared[0]), *shared[1:]
        process = process or processes.of(model)
        after, evidence = stream.advance(model, process, before, now, plan, prediction)
        law = fastest().sum(same, jnp.atleast_2d(process.filter(after.belief))) if flags.filter else None
        return after, evidence, law

    def summarise(shared: Any, one: stream.Stream) -> stream.Summary:
        return stream.summarise(shared[1] or processes.of(shared[0]), one)

    def maximise(model: Any, summary: stream.Summary, plan: Plan, masks: Any) -> Any:
        return eqx.filter(learner.maximise(whole(model), summary, plan, count, eqx.combine(masks, flags)), eqx.is_array)

    def rebase(models: Any, before: stream.Stream) -> stream.Stream:
        return stream.rebase(*(whole(model).emissions for model in models), before)

    def update() -> Any:
        summaries = per_stream(summarise, (model, process), streams)
        summary = jax.tree.map(lambda x: fastest().sum(same, x.swapaxes(0, 1)), summaries)
        new, derived = jax.vmap(form(maximise), (0, 0, 0, None))(model, summary, plan, masks)
        return new, derived, per_stream(rebase, (model, new), streams)

    prediction = None
    if process is None:
        guess, doubtful = per_stream(lambda model, one: processes.of(model).guess(one.belief), model, streams)
        prediction = fastest().unless(
            jax.tree.leaves(doubtful)[0],
            lambda: guess,
            lambda: per_stream(lambda model, one: processes.of(model).predict(one.belief, one.started), model, streams),
        )
    streams, log_probs, filtered = per_stream(expect, (model, process, plan), streams, now, prediction)
    if flags.sparse_updates:
        due = fastest().max(same, jax.tree.leaves(plan.maximise)[0].astype(jnp.float32)) > 0
        model, process, streams = lax.cond(due, update, lambda: (model, process, streams))
    else:
        model, process, streams = update()
    if average is not None:
        average = jax.vmap(form(lambda *x: learner.average(*x, flags.free)))(model, average, plan.averaging)
    return Learner(model, process, average, streams), Steps(log_probs, filtered, model if flags.history else None)
