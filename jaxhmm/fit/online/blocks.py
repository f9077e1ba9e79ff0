"""Online EM by blocks: a forward-backward pass over each, so that a sample costs O(K^2) rather than O(K^4)."""

import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm import inference
from jaxhmm.engine import logspace
from jaxhmm.fit import steps
from jaxhmm.fit.online import learner, stream
from jaxhmm.fit.online.learner import Learner, Options
from jaxhmm.fit.online.scan import Steps
from jaxhmm.fit.online.schedule import Clock, Plan, Schedule
from jaxhmm.fit.online.stream import Summary, Sums
from jaxhmm.models import Model, positions
from jaxhmm.models.data import Batch


class Pending(NamedTuple):
    """Positions of S streams, time first."""

    rows: Batch
    active: Array  # (T, S) False in padding
    plan: Plan


class Blocks(NamedTuple):
    """What a learner keeps of its S streams, in place of a `Stream` for each."""

    window: Array  # (S, 1, K) the filter's state before the unfinished block
    pending: Pending  # that block so far
    summary: Summary
    mean: Array


def start(model: Model, log_initial: Array, like: Batch, streams: int, size: int) -> Blocks:
    dtype, states = model.dtype, model.num_states
    allowed = jnp.ones((1, states), bool)
    rows = like._replace(allowed=allowed).map_positions(lambda x: jnp.zeros((size, streams, *x.shape[1:]), x.dtype))
    plan = Plan(jnp.zeros(size, dtype), jnp.zeros(size, dtype), jnp.zeros(size, dtype), jnp.zeros(size, bool))
    shapes = jax.eval_shape(lambda: steps.emission_totals(model.emissions, like, allowed.astype(dtype)))
    weight, statistics = jax.tree.map(lambda x: jnp.zeros(x.shape, dtype), shapes)
    zero, sums = (
        jnp.zeros(model.emissions.event_shape, dtype),
        Sums(jnp.zeros((states, states), dtype), weight, statistics),
    )
    summary = Summary(sums, jnp.zeros(states, dtype), zero, jnp.zeros((), dtype))
    pending = Pending(rows, jnp.zeros((size, streams), bool), plan)
    return Blocks(jnp.broadcast_to(log_initial, (streams, 1, states)), pending, summary, zero)


def scan(
    learners: Learner, clock: Clock, batch: Batch, sizes: Array | None, schedule: Schedule, options: Options
) -> tuple[Learner, Clock, Steps]:
    """Like `scan.scan`. A stream that falls short of the longest one is taken as missing meanwhile."""
    size, taken = schedule.update_every, batch.lengths.max(1)
    ahead = jnp.arange(1, batch.y.shape[2] + 1, dtype=jnp.int32)[:, None]
    plan = schedule.plan(clock, ahead, ahead <= taken[None], None if sizes is None else sizes.T, batch.y.dtype)
    if batch.allowed is None:
        batch = batch._replace(allowed=jnp.ones((*batch.y.shape[:3], learners.model.initial.shape[-1]), bool))
    if learners.streams.pending.rows.inputs is None:
        batch = batch._replace(inputs=None)
    rows = batch.map_positions(lambda x: x.swapaxes(1, 2))._replace(lengths=None)
    chunk = Pending(rows, ahead[None] <= batch.lengths[:, None], jax.tree.map(jnp.transpose, plan))
    arrays, rest = eqx.partition(learners, eqx.is_array)

    one, own = functools.partial(_scan_one, rest, options, size), (arrays, chunk, clock.phase, taken)
    # Under `vmap` a block that is not full is learned from and then dropped, which a lone learner can skip.
    arrays, found = jax.vmap(one)(*own) if len(taken) > 1 else lax.map(lambda x: one(*x), own)
    log_probs, laws = jax.tree.map(lambda x: x.swapaxes(1, 2).reshape(-1, x.shape[1], *x.shape[3:]), found[:2])
    history = found.history and eqx.combine(found.history, rest.model)
    return eqx.combine(arrays, rest), clock.after(taken, size), Steps(log_probs, laws, history)


def _scan_one(
    rest: Learner, options: Options, size: int, arrays: Learner, chunk: Pending, phase: Array, taken: Array
) -> Any:
    length = len(chunk.active)
    count = -(-length // size) + 1

    def join(pending: Array, new: Array) -> Array:
        whole = jnp.pad(pending, [(0, (count - 1) * size)] + [(0, 0)] * (pending.ndim - 1))
        return lax.dynamic_update_slice_in_dim(whole, new, phase, 0).reshape(count, size, *pending.shape[1:])

    def block(arrays: Learner, inputs: Any) -> Any:
        (rows, active, plan), filled = inputs
        current, active = eqx.combine(arrays, rest), active.T
        flat = positions.blank(rows.map_positions(lambda x: x.swapaxes(0, 1)), ~active)
        flat = flat.map_positions(lambda x: x.reshape(-1, *x.shape[2:]))
        scores = positions.flat_scores(current.model.emissions, flat).reshape(*active.shape, -1)
        impossible = (scores == -jnp.inf).all(-1)
        scores = jnp.where(impossible[..., None], 0, scores)
        found = inference.filter(
            current.model.dynamics(), scores, state=current.streams.window, backend=options.backend
        )

        def learn() -> Learner:
            return eqx.filter(
                _learn(current, flat, scores, active & ~impossible, found.state, plan, options), eqx.is_array
            )

        after = lax.cond(filled >= size, learn, lambda: arrays)
        history = None
        if options.history:
            history = jax.tree.map(lambda old, new: jnp.stack([old] * (size - 1) + [new]), arrays.model, after.model)
        log_probs = jnp.where(active, jnp.where(impossible, -jnp.inf, found.log_probs), 0)
        laws = jnp.where(active[..., None], found.states, 0).swapaxes(0, 1) if options.filter else None
        return after, Steps(log_probs.T, laws, history)

    joined = jax.tree.map(join, arrays.streams.pending, chunk)
    arrays, found = lax.scan(block, arrays, (joined, phase + taken - size * jnp.arange(count, dtype=jnp.int32)))
    pending = jax.tree.map(lambda x: x[(phase + taken) // size], joined)
    found = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x.reshape(-1, *x.shape[2:]), phase, length), found)
    return arrays._replace(streams=arrays.streams._replace(pending=pending)), found


def _learn(
    current: Learner, flat: Batch, scores: Array, used: Array, window: Array, plan: Plan, options: Options
) -> Learner:
    """Blend in a whole block, with the weight that its samples' step sizes would have given them together."""
    model, (before, pending, old, mean), (streams, size) = current.model, current.streams, used.shape
    dynamics = model.dynamics()

    def total(log_transitions: Array, scores: Array) -> Array:
        def one(window: Array, scores: Array) -> Array:
            return inference.log_prob(
                dataclasses.replace(dynamics, log_initial=window[0], log_transitions=log_transitions),
                scores,
                backend=options.backend,
            )

        return jax.vmap(one)(before, scores).sum()

    moves, states = jax.grad(total, (0, 1))(dynamics.log_transitions, scores)
    weights = jnp.where(used[..., None], states, 0).reshape(len(flat.y), -1)
    fresh = Sums(moves, *steps.emission_totals(model.emissions, flat, weights))
    rate, averaging, uniform = (-jnp.expm1(logspace.log_complement(x).sum()) for x in plan[:3])
    sums = jax.tree.map(lambda old, new: old + rate * (new / size - old), old.sums, fresh)

    deviations = stream.deviations(model.emissions, flat.y, mean)
    step = uniform * deviations.mean(0)
    spread = old.spread + uniform * (streams * jnp.square(deviations).mean(0) - old.spread) - streams * step**2
    summary = Summary(sums, old.unfinished, jnp.maximum(spread, 0), streams * rate / size)
    last = Plan(rate / size, averaging, plan.uniform[-1], plan.maximise[-1])
    new, _ = learner.maximise(model, summary, current.record, last, streams, options)
    record = current.record and learner.remember(current.record, model.emissions, summary, last)
    sums = sums._replace(statistics=model.emissions.rebase(sums.weight, sums.statistics, new.emissions))

    window = jnp.where((window == -jnp.inf).all(-1, keepdims=True), dynamics.log_initial[None, None], window)
    average = current.average and learner.average(new, current.average, averaging, options.free)
    return Learner(new, None, average, Blocks(window, pending, summary._replace(sums=sums), mean + step), record)
