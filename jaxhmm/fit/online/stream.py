"""The E-step of online EM: a filter, and the expected statistics given each position that the process may be in."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm.emissions import Emission
from jaxhmm.engine import logspace
from jaxhmm.engine.loops import fastest, same
from jaxhmm.fit.online.processes import Process
from jaxhmm.fit.online.schedule import Plan
from jaxhmm.fit.steps import emission_totals
from jaxhmm.models import Model
from jaxhmm.models.data import Batch


class Sums(NamedTuple):
    """Running averages of statistics."""

    moves: Any
    weight: Array
    statistics: Any


class Stream(NamedTuple):
    """All that is kept of one stream's past."""

    log_weights: Array  # of each position, in logarithms so that one far behind can still win
    filter: Array  # the same as probabilities
    started: Array
    sums: Sums  # given each position, along their first axes
    newest: Array  # the weight of the last observation in the sums
    mean: Array
    spread: Array


def start(model: Model, process: Process, like: Batch) -> Stream:
    """An empty stream, whose observations will have the shapes of the one in `like`."""
    dtype = model.initial.dtype
    never, zero = jnp.full(process.positions, -jnp.inf, dtype), jnp.zeros(model.emissions.event_shape, dtype)

    def fresh() -> Sums:
        moves = process.predict(never, jnp.array(False)).moves
        return Sums(moves, *_emitted(model.emissions, like, jnp.array(True), never.shape))

    sums = jax.tree.map(lambda x: jnp.zeros(x.shape, dtype), jax.eval_shape(fresh))
    return Stream(never, jnp.zeros_like(never), jnp.array(False), sums, jnp.zeros((), dtype), zero, zero)


def advance(model: Model, process: Process, stream: Stream, now: Batch, plan: Plan) -> tuple[Stream, Array]:
    """Take in one observation, and give its log-probability. `now` has N = 1, and its `lengths` is False in padding."""
    loops, active, rank = fastest(), now.lengths, stream.filter.ndim
    log_base, factor, carry, moves = process.predict(stream.log_weights, stream.started)
    scores = model.scores(now.map_positions(lambda x: x[None])._replace(lengths=None))[0, 0]
    scores = scores.reshape((1,) * (rank - 1) + scores.shape)
    visible = log_base if process.lasting is None else log_base + process.lasting

    peak = _reduce(loops.max, visible + scores, rank)
    possible = peak != -jnp.inf
    peak = logspace.offset(peak)
    gain = jnp.where(possible, scores - peak, 0)
    terms = jnp.exp(visible + gain) if factor is None else factor * jnp.exp(visible + gain)
    evidence = _reduce(loops.sum, terms, rank)
    log_evidence = jnp.log(jnp.where(evidence == 0, 1, evidence))
    log_weights = (log_base if factor is None else log_base + logspace.log(factor)) + (gain - log_evidence)

    def blend(old: Array, new: Array) -> Array:
        carried = jnp.where(active, carry(old), old)
        return carried + plan.step_size * (new - carried)

    moves = jax.tree.map(lambda x: jnp.where(active, x, 0), moves)
    fresh = Sums(moves, *_emitted(model.emissions, now, active & possible, terms.shape))
    deviation = jnp.where(active & ~model.emissions.is_missing(now.y[0]), now.y[0] - stream.mean, 0)
    after = Stream(
        jnp.where(active, log_weights, stream.log_weights),
        jnp.where(active, terms * logspace.divide(1, evidence), stream.filter),
        stream.started | active,
        jax.tree.map(blend, stream.sums, fresh),
        jnp.where(active, plan.step_size, (1 - plan.step_size) * stream.newest),
        stream.mean + plan.uniform * deviation,
        (1 - plan.uniform) * (stream.spread + plan.uniform * deviation**2),
    )
    return after, jnp.where(active, jnp.where(possible, peak + log_evidence, -jnp.inf), 0)


class Summary(NamedTuple):
    """What the M-step needs of a stream. Those of several streams add up."""

    sums: Sums  # given the observations so far
    unfinished: Array  # the weight of the segment that is still open
    spread: Array
    newest: Array


def summarise(stream: Stream) -> Summary:
    def expect(sums: Array) -> Array:
        for _ in range(stream.filter.ndim - 1):
            sums = sums.reshape(-1, *sums.shape[2:])
        return fastest().sum(jnp.multiply, sums, stream.filter.ravel())

    return Summary(jax.tree.map(expect, stream.sums), stream.newest * stream.filter, stream.spread, stream.newest)


def rebase(old: Emission, new: Emission, stream: Stream) -> Stream:
    """The stream, with its statistics relative to `new` parameters."""
    convert: Callable[..., Any] = lambda *sums: old.rebase(*sums, new)  # noqa: E731
    for _ in stream.filter.shape:
        convert = jax.vmap(convert)
    return stream._replace(sums=stream.sums._replace(statistics=convert(*stream.sums[1:])))


def _emitted(emissions: Emission, now: Batch, used: Array, positions: tuple[int, ...]) -> Any:
    """The observation's weight and statistics, given each position."""
    states = positions[-1]
    totals = emission_totals(emissions, now, jnp.broadcast_to(used.astype(now.y.dtype), (1, states)))

    def given_state(x: Array) -> Array:
        own = np.eye(states, dtype=bool).reshape(states, states, *(1,) * (x.ndim - 1))
        return jnp.broadcast_to(jnp.where(own, x[None], 0), positions + x.shape)

    return jax.tree.map(given_state, totals)


def _reduce(over_rows: Callable[..., Array], x: Array, rank: int) -> Array:
    for _ in range(rank):
        x = over_rows(same, x)
    return x
