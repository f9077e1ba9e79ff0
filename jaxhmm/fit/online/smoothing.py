"""The E-step of online EM: a filter, and the expected statistics given each value of the current state."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxhmm import engine
from jaxhmm.engine import logspace
from jaxhmm.engine.loops import fastest, same
from jaxhmm.fit.steps import Totals, emission_totals
from jaxhmm.models import Model
from jaxhmm.models.data import Batch


class Sums(NamedTuple):
    """Running averages of statistics. Each has a first axis for the current state that it is conditional on."""

    moves: Any
    weight: Array
    statistics: Any


class Stream(NamedTuple):
    """All that is kept of one stream's past."""

    log_filter: Array  # in logarithms, so that a state far behind can still win
    filter: Array
    started: Array
    sums: Sums
    mean: Array
    spread: Array


def start(model: Model, like: Batch) -> Stream:
    """An empty stream, whose observations will have the shapes of the one in `like`."""
    states, dtype = model.num_states, model.initial.dtype
    weight, statistics = jax.eval_shape(lambda: emission_totals(model.emissions, like, jnp.ones((1, states), dtype)))
    sums = jax.tree.map(lambda x: jnp.zeros((states, *x.shape), dtype), Sums(model.transitions, weight, statistics))
    zero = jnp.zeros(model.emissions.event_shape, dtype)
    return Stream(jnp.zeros(states, dtype), jnp.zeros(states, dtype), jnp.array(False), sums, zero, zero)


def advance(model: Model, stream: Stream, now: Batch, step_size: Array, uniform: Array) -> tuple[Stream, Array]:
    """Take in one observation, `now` with N = 1, whose `lengths` is 0 in padding. Also gives its log-probability."""
    loops, active = fastest(), now.lengths > 0
    eye = jnp.eye(model.num_states, dtype=model.initial.dtype)

    # Each column is scaled by its own best source, so none underflows.
    sources = jnp.where(model.transitions > 0, stream.log_filter[:, None], -jnp.inf)
    shift = logspace.offset(loops.max(same, sources))
    joint = jnp.exp(sources - shift[None]) * model.transitions
    total = loops.sum(same, joint)
    moved = active & stream.started
    kernel = jnp.where(moved, logspace.divide(joint, total[None]), eye)  # P(previous state | current state)
    predicted = logspace.log(jnp.where(stream.started, total, model.initial)) + jnp.where(stream.started, shift, 0)

    scores = model.scores(now.map_positions(lambda x: x[None])._replace(lengths=None))[0, 0]
    peak = loops.max(jnp.add, predicted, scores)
    possible = peak != -jnp.inf
    peak = logspace.offset(peak)
    log_filter = predicted + jnp.where(possible, scores - peak, 0)
    terms = jnp.exp(log_filter)
    evidence = loops.sum(same, terms)
    log_evidence = logspace.log(evidence)

    used = jnp.where(active & possible, jnp.ones_like(scores), 0)
    weight, statistics = emission_totals(model.emissions, now, used[None])
    moves = jnp.where(moved, kernel.T[:, :, None] * eye[:, None, :], 0)
    fresh = Sums(moves, *jax.tree.map(lambda x: _expand(eye, x.ndim + 1) * x[None], (weight, statistics)))

    def blend(old: Array, new: Array) -> Array:
        carried = loops.sum(lambda row, back: _expand(back, old.ndim) * row[None], old, kernel)
        return carried + step_size * (new - carried)

    deviation = jnp.where(active & ~model.emissions.is_missing(now.y[0]), now.y[0] - stream.mean, 0)
    after = Stream(
        jnp.where(active, log_filter - logspace.finite(log_evidence), stream.log_filter),
        jnp.where(active, logspace.divide(terms, evidence), stream.filter),
        stream.started | active,
        jax.tree.map(blend, stream.sums, fresh),
        stream.mean + uniform * deviation,
        (1 - uniform) * (stream.spread + uniform * deviation**2),
    )
    return after, jnp.where(active, jnp.where(possible, peak + log_evidence, -jnp.inf), 0)


def totals(model: Model, stream: Stream) -> Totals:
    """The statistics given the observations so far."""
    moves, weight, statistics = jax.tree.map(lambda x: fastest().sum(jnp.multiply, x, stream.filter), stream.sums)
    return Totals(engine.Dynamics(jnp.zeros_like(weight), moves), weight, statistics)


def rebase(old: Model, new: Model, stream: Stream) -> Stream:
    """The stream, with its statistics relative to `new` parameters."""
    convert = jax.vmap(functools.partial(old.emissions.rebase, new=new.emissions))
    return stream._replace(sums=stream.sums._replace(statistics=convert(stream.sums.weight, stream.sums.statistics)))


def _expand(x: Array, rank: int) -> Array:
    return x.reshape(*x.shape, *(1,) * (rank - x.ndim))
