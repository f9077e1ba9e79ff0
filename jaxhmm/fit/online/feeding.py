"""Feeding a chunk of the stream to a state of online EM."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import backends, parameters, precision
from jaxhmm._utils import checks, threads
from jaxhmm._utils.checks import Numbers
from jaxhmm._utils.compiling import is_eager
from jaxhmm.backends import Name
from jaxhmm.backends.loops import broadcasting
from jaxhmm.backends.scan import padded_length
from jaxhmm.backends.tuning import LANES
from jaxhmm.emissions import probing
from jaxhmm.fit.online import anchoring, blocks
from jaxhmm.fit.online.learner import Learner, Options
from jaxhmm.fit.online.scan import Steps, scan
from jaxhmm.fit.online.schedule import Clock, Schedule
from jaxhmm.fit.online.state import State, take
from jaxhmm.models import Model, data, positions
from jaxhmm.models.data import Batch


def update(
    state: State,
    y: Numbers,
    lengths: Numbers | None = None,
    *,
    inputs: Numbers | None = None,
    allowed: Numbers | None = None,
    history: bool = False,
    backend: Name = "auto",
) -> tuple[State, Steps]:
    """Take in the next chunk. How a stream is cut into chunks makes no difference.

    An impossible observation has a log-probability of -inf and is otherwise taken as missing.

    Args:
        state: From `init`, or from the last update.
        y: (T, *event), or for several streams (streams, T, *event) or a list.
        lengths, inputs, allowed, backend: As for `model.log_prob`.
        history: Whether to return the parameters after each step.

    Returns:
        The new state, and the `.log_probs`, `.filter` and, if `history` is set, parameters of each step.

    Example:
        >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
        >>> state, steps = jh.online.update(jh.online.init(model), [0, 1, 8])
        >>> int(state.steps), steps.filter.shape
        (3, (3, 2))
    """
    model = take(state.learners.model, 0, abstract=True)
    batch, streams = as_batch(model, y, lengths, inputs, allowed, is_batch=state.streams is not None)
    if streams != state.streams:
        raise ValueError(
            f"y must hold the streams that the state was made for, streams={state.streams}, got streams={streams}"
        )
    length = batch.y.shape[1]
    with precision.scope(wide := precision.is_wide(batch.y)):
        state = parameters.cast(state, np.float64) if wide else state
        if checks.is_concrete(state, batch):
            batch = batch.map_positions(lambda x: checks.grow(x, 1, padded_length(length) if length > 16 else 16))
        state, found = advance(state, batch, True, history, backend)
        found = crop(state, found, length)
    return precision.held((state, found)) if wide else (state, found)


def as_batch(
    model: Model, y: Any, lengths: Any, inputs: Any, allowed: Any, is_batch: bool = False
) -> tuple[Batch, int | None]:
    """A user's data as a batch (B, T, ...) with lengths, and the number of streams: None for a lone one."""
    given = model.read(y, lengths, inputs, allowed, is_batch=is_batch)
    if isinstance(given, list):
        if not given:
            raise ValueError("y must hold at least one stream, but it is an empty list")
        return data.stack_batches(given, len(given), max(len(x.y) for x in given)), len(given)
    rank = given.y.ndim - len(model.emissions.event_shape)
    if rank > 2:
        raise ValueError(f"y must be one stream or a batch with one axis, got shape {given.y.shape}")
    batch = given if rank == 2 else jax.tree.map(lambda x: x[None], given)
    if batch.lengths is None:
        batch = batch._replace(lengths=np.full(len(batch.y), batch.y.shape[1], np.int32))
    return batch, len(batch.y) if rank == 2 else None


def advance(state: State, batch: Batch, filter: bool, history: bool, backend: Name) -> tuple[State, Steps]:
    """Feed a checked batch to the state. The steps are (B, T, ...), and the history (learners, T, ...)."""
    groups, dtype = len(state.clock.low), state.learners.model.initial.dtype
    asked = backends.request(backend, batch.y, state.clock.low)
    batch = jax.tree.map(lambda x: x.reshape(groups, len(x) // groups, *x.shape[1:]), batch._replace(past=state.past))
    sizes = state.schedule.given_sizes(state.clock, batch.lengths.max(1), batch.y.shape[2], dtype)
    sparse = state.schedule.update_every > 1
    options = Options(state.free, state.hold_unvisited, sparse, filter, bool(history), backends.tuned(asked))
    shared, work = (_without_sizes(state.schedule), options), (state.learners, state.clock, batch, sizes)

    parts = min(threads.cores(), groups // LANES) if checks.is_concrete(work) and is_eager() and asked.on_cpu else 1
    width = None if batch.inputs is None else batch.inputs.shape[-1]
    if parts > 1 and not probing.calls_lapack(take(state.learners.model.emissions, 0, abstract=True), width):
        work, size = jax.device_get(work), -(-groups // parts)
        rows = [
            slice(i, i + size) if i + size <= groups else np.arange(i, i + size) % groups
            for i in range(0, groups, size)
        ]
        results = threads.in_threads(lambda i: jax.block_until_ready(_advance(shared, take(work, i))), rows)
        learners, clock, found, past = (_join(x, groups) for x in zip(*results, strict=True))
    else:
        learners, clock, found, past = _advance(shared, work)
    return dataclasses.replace(state, learners=learners, clock=clock, past=past), found


def crop(state: State, found: Steps, length: int) -> Steps:
    """The first `length` steps, with the axes of the user's data."""

    def cut(x: Any, lone: bool) -> Any:
        if not eqx.is_array(x) or (not lone and x.shape[1] <= length):
            return x
        array = checks.namespace(x).asarray(x)  # NumPy compiles nothing for each new length
        return jax.device_put(array[0, :length] if lone else array[:, :length])

    lone = state.streams is None
    history = jax.tree.map(lambda x: cut(x, lone or not state.independent), found.history)
    found = jax.tree.map(lambda x: cut(x, lone), found._replace(history=None))
    return found._replace(history=history and anchoring.leave(history, state.stationary))


@eqx.filter_jit
def _join(parts: tuple[Any, ...], rows: int) -> Any:
    return jax.tree.map(lambda *x: jnp.concatenate(x)[:rows] if eqx.is_array(x[0]) else x[0], *parts)


def _without_sizes(schedule: Schedule) -> Schedule:
    return dataclasses.replace(schedule, step_sizes=None)


@eqx.filter_jit
@broadcasting()
def _advance(shared: tuple[Schedule, Options], work: tuple[Learner, Clock, Batch, Array | None]) -> Any:
    (schedule, options), (learners, clock, batch, sizes) = shared, work
    dtype = learners.model.initial.dtype
    batch = parameters.cast(batch, dtype)
    bad = batch.lengths < 0  # only under tracing, where it must give NaN
    y = jnp.where(bad.reshape(*bad.shape, *(1,) * (batch.y.ndim - 2)), jnp.inf, batch.y)
    batch = batch._replace(y=y, lengths=jnp.where(bad, batch.y.shape[2], batch.lengths))
    learners = anchoring.first_frames(learners, batch, (clock.low == 0) & (clock.high == 0), options.free)
    emissions = take(learners.model.emissions, 0, abstract=True)
    batch, past = jax.vmap(lambda own: positions.with_lags(emissions, own))(batch)
    run = blocks.scan if isinstance(learners.streams, blocks.Blocks) else scan
    return *run(learners, clock, batch, sizes, schedule, options), None if past is None else past.reshape(
        -1, *past.shape[2:]
    )
