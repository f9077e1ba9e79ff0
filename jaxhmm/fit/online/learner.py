"""The M-step of online EM, and the averaging of its results."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxhmm import parameters
from jaxhmm.fit import steps
from jaxhmm.fit.online import processes, stream
from jaxhmm.fit.online.schedule import Plan
from jaxhmm.fit.online.stream import Stream, Summary
from jaxhmm.models import HSMM, Model

ENOUGH = 3  # recent observations that a state needs before its emissions move
RARE = 0.01  # recent occurrences below which an event's chance is not lowered further


class Learner(NamedTuple):
    """A model, and the streams that share it."""

    model: Any  # the newest parameters
    process: Any  # derived from them, where that is costly
    average: Any  # the average, and what rounding has kept out of it; or None
    streams: Any  # a stack of Stream, or Blocks


class Options(NamedTuple):
    free: Any
    hold_unvisited: bool
    sparse_updates: bool  # whether most steps have no M-step
    filter: bool
    history: bool


def start(model: Model, streams: Any, average: bool) -> Learner:
    error = parameters.map_parameters(lambda _, __, x: jnp.zeros_like(x), model)
    return Learner(model, _derive(model), (model, error) if average else None, streams)


def maximise(model: Model, summary: Summary, plan: Plan, streams: int, options: Options) -> tuple[Model, Any]:
    """The next model and its `process`, from the summed summaries of `streams` streams."""
    enough = _enough(model, plan.step_size) if options.hold_unvisited else 0.0
    new, _ = steps.m_step(model, _totals(model, summary), options.free, summary.spread / streams, enough)

    def settle(rule: Any, _: Any, old: Array, new: Array, free: Any) -> Array:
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


def summarise(learner: Learner) -> tuple[steps.Totals, Array, Array]:
    """The statistics, and which states are unvisited and which collapsed."""
    model = learner.model
    if isinstance(learner.streams, Stream):
        each = jax.vmap(stream.summarise, (None, 0))(processes.of(model), learner.streams)
        summary, streams = jax.tree.map(lambda x: x.sum(0), each), len(learner.streams.started)
    else:
        summary, streams = learner.streams.summary, len(learner.streams.window)
    unvisited = summary.sums.weight <= _enough(model, summary.newest / streams)
    return _totals(model, summary), unvisited, model.emissions.floored(1.01 * summary.spread / streams)[1]


def _totals(model: Model, summary: Summary) -> steps.Totals:
    counts = processes.of(model).counts(model, summary.sums.moves, summary.unfinished)
    return steps.Totals(counts, summary.sums.weight, summary.sums.statistics)


def _enough(model: Model, step_size: Array) -> Array:
    return jnp.minimum(ENOUGH * step_size, 0.5 / model.num_states)


def _derive(model: Model) -> Any:
    return processes.of(model) if isinstance(model, HSMM) else None
