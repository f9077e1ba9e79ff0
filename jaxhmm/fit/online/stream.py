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
from jaxhmm.models import Model, tasks
from jaxhmm.models.data import Batch


class Sums(NamedTuple):
    """Running averages of statistics."""

    moves: Any
    weight: Array
    statistics: Any


class Stream(NamedTuple):
    """All that is kept of one stream's past."""

    belief: Any  # the process's form of the filter
    started: Array
    sums: Sums  # given each position, along their first axes
    newest: Array  # the weight of the last observation in the sums
    mean: Array
    spread: Array


class Evidence(NamedTuple):
    """An observation's probability. Its logarithm is quicker to take for a whole chunk, after the scan."""

    factor: Array
    log_scale: Array

    def log(self) -> Array:
        return logspace.log(self.factor) + self.log_scale


def start(model: Model, process: Process, like: Batch, window: Array | None) -> Stream:
    """An empty stream, whose observations will have the shapes of the one in `like`.

    With a stationary `window`, the process is taken to have been running already.
    """
    dtype, belief, no = model.initial.dtype, process.start(window), jnp.array(False)

    def fresh() -> Sums:
        moves = process.step(belief, no, model.initial, process.predict(belief, no)).moves
        return Sums(moves, *_emitted(model.emissions, like, no, process.filter(belief).shape))

    sums = jax.tree.map(lambda x: jnp.zeros(x.shape, dtype), jax.eval_shape(fresh))
    zero = jnp.zeros(model.emissions.event_shape, dtype)
    return Stream(belief, jnp.array(window is not None), sums, jnp.zeros((), dtype), zero, zero)


def advance(
    model: Model, process: Process, stream: Stream, now: Batch, plan: Plan, prediction: Any
) -> tuple[Stream, Evidence]:
    """Take in one observation. `now` has N = 1, and its `lengths` is False in padding."""
    active = now.lengths
    scores = tasks.flat_scores(model.emissions, now)[0]
    step = process.step(stream.belief, stream.started, scores, prediction)

    def blend(old: Array, new: Array) -> Array:
        carried = jnp.where(active, step.carry(old), old)
        return carried + plan.step_size * (new - carried)

    moves = jax.tree.map(lambda x: jnp.where(active, x, 0), step.moves)
    fresh = Sums(
        moves, *_emitted(model.emissions, now, active & (step.peak != -jnp.inf), stream.sums.weight.shape[:-1])
    )
    deviation = jnp.where(active, deviations(model.emissions, now.y, stream.mean)[0], 0)
    after = Stream(
        jax.tree.map(lambda new, old: jnp.where(active, new, old), step.belief, stream.belief),
        stream.started | active,
        jax.tree.map(blend, stream.sums, fresh),
        jnp.where(active, plan.step_size, (1 - plan.step_size) * stream.newest),
        stream.mean + plan.uniform * deviation,
        (1 - plan.uniform) * (stream.spread + plan.uniform * deviation**2),
    )
    # A maximum may pass over a NaN score, but this sum does not.
    poison = jnp.where(jnp.isnan(fastest().sum(same, scores)), jnp.nan, step.peak)
    return after, Evidence(jnp.where(active, step.evidence, 1), jnp.where(active, poison, 0))


def deviations(emissions: Emission, y: Array, mean: Array) -> Array:
    """(N, *event) the observations less `mean`, and 0 where they are missing."""
    newest = y[:, -1] if emissions.lags else y
    return jnp.where(emissions.is_missing(newest), 0, newest - mean[None])


class Summary(NamedTuple):
    """What the M-step needs of a stream. Those of several streams add up."""

    sums: Sums  # given the observations so far
    unfinished: Array  # the weight of the segment that is still open
    spread: Array
    newest: Array


def summarise(process: Process, stream: Stream) -> Summary:
    law = process.filter(stream.belief)

    def expect(sums: Array) -> Array:
        return fastest().sum(jnp.multiply, sums.reshape(law.size, *sums.shape[law.ndim :]), law.ravel())

    return Summary(jax.tree.map(expect, stream.sums), stream.newest * law, stream.spread, stream.newest)


def rebase(old: Emission, new: Emission, stream: Stream) -> Stream:
    """The stream, with its statistics relative to `new` parameters."""
    convert: Callable[..., Any] = lambda weight, statistics: old.rebase(weight, statistics, new)  # noqa: E731
    for _ in stream.sums.weight.shape[:-1]:
        convert = jax.vmap(convert)
    return stream._replace(sums=stream.sums._replace(statistics=convert(*stream.sums[1:])))


def _emitted(emissions: Emission, now: Batch, used: Array, positions: tuple[int, ...]) -> Any:
    """The observation's weight and statistics, given each position."""
    certain = np.eye(positions[-1], dtype=now.y.dtype)[:, None]
    totals = jax.vmap(lambda weights: emission_totals(emissions, now, weights))(certain)
    return jax.tree.map(lambda x: jnp.broadcast_to(jnp.where(used, x, 0), positions + x.shape[1:]), totals)
