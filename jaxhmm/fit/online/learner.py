"""The M-step of online EM, and the estimates that average over its steps."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import parameters
from jaxhmm.backends.cpu import Cpu
from jaxhmm.backends.cpu.fused import FUSED
from jaxhmm.backends.loops import PLAIN, Loops
from jaxhmm.backends.scan import Backend
from jaxhmm.emissions import Emission
from jaxhmm.emissions.base import least_weight
from jaxhmm.engine import logspace
from jaxhmm.fit import steps
from jaxhmm.fit.online import processes, stream
from jaxhmm.fit.online.schedule import Average, Plan
from jaxhmm.fit.online.stream import Stream, Summary
from jaxhmm.models import HSMM, Model

ENOUGH = 3  # recent observations that a state needs before its emissions move
RARE = 0.01  # recent occurrences below which an event's chance is not lowered further

# How a record is kept, and how it steadies the M-step. These did best on simulated streams with stays of 2 to 2,000
# steps, levels 1.5 to 8 standard deviations apart, and starts from the truth or from a rough guess.
POWER = 1.5  # the first t steps weigh t**POWER together. Higher forgets a bad start sooner, and wastes more data
START_VISITS, START_SHARE = 0.5, 0.3  # the start's transitions weigh so many visits to each state, up to this share
ENOUGH_RECENT, ENOUGH_EVER = 10, 300  # observations that a state then needs, lately or over the stream


class Record(NamedTuple):
    """The summaries so far, averaged. Its M-step is the default estimate.

    An average of parameters would not do: while a state is away for longer than the running statistics remember,
    its row of transitions is fitted to noise. In an average of counts, that time simply adds nothing to the row.
    """

    emissions: Any  # to which the statistics are relative
    summary: Summary
    time: Array  # the step up to which it goes
    start: Array | None  # an HMM's first transitions


class Learner(NamedTuple):
    """A model, and the streams that share it."""

    model: Any  # the newest parameters
    process: Any  # derived from them, where that is costly
    average: Any  # the parameters' average, and what rounding has kept out of it; or None
    streams: Any  # a stack of Stream, or Blocks
    record: Record | None = None


class Options(NamedTuple):
    free: Any
    hold_unvisited: bool
    sparse_updates: bool = False  # whether most steps have no M-step
    filter: bool = False
    history: bool = False
    backend: Backend = Backend()

    @property
    def loops(self) -> Loops:
        return FUSED if isinstance(self.backend, Cpu) else PLAIN


def start(model: Model, streams: Any, average: Average) -> Learner:
    learner = Learner(model, _derive(model), None, streams)
    if average is True:
        nothing = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(lambda: _summary(learner)[0]))
        return learner._replace(
            record=Record(
                model.emissions, nothing, jnp.zeros((), model.dtype), None if model.longest else model.transitions
            )
        )
    error = parameters.map_parameters(lambda _, x: jnp.zeros_like(x), model)
    return learner if average is False else learner._replace(average=(model, error))


def maximise(
    model: Model, summary: Summary, record: Record | None, plan: Plan, streams: int, options: Options
) -> tuple[Model, Any]:
    """The next model and its `process`, from the summed summaries of `streams` streams."""
    enough = _enough(model, plan.step_size) if options.hold_unvisited else 0.0
    if record is not None and options.hold_unvisited:
        summary = _steadied(model, summary, record, plan)
        enough = jnp.minimum(ENOUGH_RECENT * plan.step_size, ENOUGH_EVER * plan.uniform)
    new, _ = steps.m_step(model, _totals(model, summary), options.free, summary.spread / streams, enough)

    def settle(rule: Any, old: Array, new: Array, free: Any) -> Array:
        if free is not False and options.hold_unvisited:
            new = rule.keep_possible(old, new, RARE / streams * plan.step_size, free)
        return old if free is False else jnp.where(plan.maximise, new, old)

    new = parameters.map_parameters(settle, model, new, options.free)
    return new, _derive(new)


def average(model: Model, running: tuple[Model, Model], share: Array, free: Any) -> tuple[Model, Model]:
    """Compensated summation: after 2**24 steps, float32 would round each increment away."""

    def add(new: Array, mean: Array, error: Array, free: Any) -> tuple[Array, Array]:
        if free is False:
            return mean, error
        increment = share * (new - mean - error) + error
        after = jnp.where(share == 1, new, mean + increment)
        return after, jnp.where(share == 1, 0, increment - (after - mean))

    pairs = jax.tree.map(add, model, *running, free)
    mean, error = (jax.tree.map(lambda _, pair, i=i: pair[i], model, pairs) for i in range(2))
    return mean, error


def is_due(time: Array, plan: Plan) -> Array:
    """Whether to add to a record that goes up to `time`. The summary remembers over 4 times as far back as that."""
    now = logspace.divide(1, plan.uniform)
    return plan.maximise & (16 * jnp.square(now - time) >= now)


def remember(record: Record, emissions: Emission, summary: Summary, plan: Plan) -> Record:
    """The record with a summary added, whose statistics are relative to `emissions`."""
    now, old = logspace.divide(1, plan.uniform), _relative(record, emissions)
    share = 1 - jax.lax.stop_gradient(record.time * plan.uniform) ** POWER
    new = Record(emissions, jax.tree.map(lambda old, new: old + share * (new - old), old, summary), now, record.start)
    due = is_due(record.time, plan)
    return jax.tree.map(lambda new, old: jnp.where(due, new, old) if eqx.is_array(new) else new, new, record)


def estimate(learner: Learner, options: Options) -> tuple[Model, Array, Array]:
    """The M-step of the record, and which of its states are unvisited and which collapsed."""
    assert learner.record is not None
    (emissions, summary, time, _), streams = learner.record, _summary(learner)[1]
    step_size = 1 / jnp.maximum(time, 1)
    plan = Plan(step_size, step_size, step_size, time > 0)
    model, _ = maximise(learner.model.edit(emissions=emissions), summary, None, plan, streams, options)
    return model, *_degenerate(model, summary._replace(newest=streams * step_size), streams)


def summarise(learner: Learner) -> tuple[steps.Totals, Array, Array]:
    """The running statistics, and which states are unvisited and which collapsed."""
    summary, streams = _summary(learner)
    return _totals(learner.model, summary), *_degenerate(learner.model, summary, streams)


def _steadied(model: Model, summary: Summary, record: Record, plan: Plan) -> Summary:
    """The summary with some of the record and of the start added, so that a state is not forgotten while it is away.

    The record is stale, and would slow EM down. So it counts only as far as some state has less than its usual weight.
    """
    kept = _relative(record, model.emissions)
    usual = jnp.maximum(kept.sums.weight, least_weight(kept.sums.weight))
    support = jnp.square(jnp.maximum(1 - summary.sums.weight / usual, 0).max())
    sums, unfinished = jax.tree.map(lambda new, old: new + support * old, summary[:2], kept[:2])
    if record.start is not None:
        leaving = jnp.where(np.eye(len(record.start), dtype=bool), 0, record.start).sum(1, keepdims=True)
        steps = START_VISITS * plan.uniform / jnp.maximum(leaving, 1e-12)
        sums = sums._replace(moves=sums.moves + jnp.minimum(steps, START_SHARE / len(record.start)) * record.start)
    return summary._replace(sums=sums, unfinished=unfinished)


def _relative(record: Record, emissions: Emission) -> Summary:
    sums = record.summary.sums
    return record.summary._replace(sums=sums._replace(statistics=record.emissions.rebase(*sums[1:], emissions)))


def _summary(learner: Learner) -> tuple[Summary, int]:
    """The sum over the streams, and their number."""
    if not isinstance(learner.streams, Stream):
        return learner.streams.summary, len(learner.streams.window)
    each = jax.vmap(functools.partial(stream.summarise, PLAIN, processes.of(learner.model)))(learner.streams)
    return jax.tree.map(lambda x: x.sum(0), each), len(learner.streams.started)


def _degenerate(model: Model, summary: Summary, streams: int) -> tuple[Array, Array]:
    unvisited = summary.sums.weight <= _enough(model, summary.newest / streams)
    return unvisited, model.emissions.floored(1.01 * summary.spread / streams)[1]


def _totals(model: Model, summary: Summary) -> steps.Totals:
    counts = processes.of(model).counts(model, summary.sums.moves, summary.unfinished)
    return steps.Totals(counts, summary.sums.weight, summary.sums.statistics)


def _enough(model: Model, step_size: Array) -> Array:
    return jnp.minimum(ENOUGH * step_size, 0.5 / model.num_states)


def _derive(model: Model) -> Any:
    return processes.of(model) if isinstance(model, HSMM) else None
