"""Online EM as a pure pair: `init` makes a state, and `update` feeds it a chunk of the stream."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import checks, parameters
from jaxhmm.engine.tiles import LANES
from jaxhmm.fit.frozen import Frozen, free_mask
from jaxhmm.fit.online import learner
from jaxhmm.fit.online.learner import Learner, Options
from jaxhmm.fit.online.scan import Steps, scan
from jaxhmm.fit.online.schedule import WORD, Clock, Schedule
from jaxhmm.fit.steps import Totals
from jaxhmm.models import Model, data, pieces
from jaxhmm.models.data import Batch

SHORT = 4096  # shorter chunks are padded to a power of 2, so that few sizes are compiled


class State(eqx.Module):
    """Everything that online EM remembers. Its size does not depend on how much it has seen."""

    learners: Learner  # stacked: one for each independent stream, or just one
    clock: Clock
    schedule: Schedule
    free: Any
    hold_unvisited: bool
    streams: int | None
    independent: bool

    @property
    def model(self) -> Any:
        """The estimate: the average of the parameters, or the newest if there is no averaging."""
        return self.unstack(self.learners.model if self.schedule.average is False else self.learners.average[0])

    @property
    def latest(self) -> Any:
        """The newest parameters."""
        return self.unstack(self.learners.model)

    @property
    def steps(self) -> Any:
        """How many steps have been taken, as NumPy int64."""
        return self.unstack(np.asarray(self.clock.high, np.int64) * WORD + np.asarray(self.clock.low))

    @property
    def totals(self) -> Totals:
        """The running average of the expected statistics, in the form of batch EM's, summed over shared streams."""
        return self._summary()[0]

    @property
    def unvisited(self) -> Array:
        """(K,) which states have too little weight in recent data for their emissions to be updated."""
        return self._summary()[1]

    @property
    def collapsed(self) -> Array:
        """(K,) which states' spread is held at its floor."""
        return self._summary()[2]

    def _summary(self) -> Any:
        return self.unstack(_summarise(self.learners))

    def unstack(self, tree: Any) -> Any:
        return tree if self.independent and self.streams is not None else _index(tree, 0)


def init(
    model: Model,
    streams: int | None = None,
    *,
    step_sizes: Any = None,
    warmup: int = 20,
    average: bool | int = True,
    hold_unvisited: bool = True,
    independent: bool = False,
    update_every: int = 1,
    frozen: Frozen = (),
) -> State:
    """The state before any data, for one stream or a batch of `streams`. The options are those of `fit_online`."""
    if streams is not None:
        checks.count("streams", streams, least=1)
    schedule = Schedule(step_sizes, warmup, average, update_every)
    groups, members = (streams or 1, 1) if independent else (1, streams or 1)
    learners, clock = _start(model, model.shape and groups, members, average is not False)
    free = free_mask(model, frozen, also=["initial"])
    return State(learners, clock, schedule, free, bool(hold_unvisited), streams, bool(independent))


def update(
    state: State, y: Any, lengths: Any = None, *, inputs: Any = None, allowed: Any = None, history: bool = False
) -> tuple[State, Steps]:
    """Take in the next chunk: `y` is (T, *event), or (streams, T, *event) with optional `lengths`, or a list.

    How a stream is cut into chunks makes no difference. An impossible observation has a
    log-probability of -inf and is otherwise taken as missing.

    Returns:
        The new state, and the `.log_probs`, `.filter` and, if `history` is set, parameters of each step.
    """
    batch, streams = as_batch(_index(state.learners.model.emissions, 0, abstract=True), y, lengths, inputs, allowed)
    if streams != state.streams:
        raise ValueError(
            f"y must hold the streams that the state was made for, streams={state.streams}, got streams={streams}"
        )
    length = batch.y.shape[1]
    if length < SHORT and checks.is_concrete(state, batch):
        batch = batch.map_positions(lambda x: pieces.grow(x, 1, pieces.power_of_two(max(length, 16))))
    state, found = advance(state, batch, filter=True, history=history)
    return state, crop(state, found, length)


def as_batch(emissions: Any, *arguments: Any) -> tuple[Batch, int | None]:
    """A user's data as a batch (B, T, ...) with lengths, and the number of streams: None for a lone one."""
    given = data.read(emissions, *arguments)
    if isinstance(given, list):
        if not given:
            raise ValueError("y must hold at least one stream, but it is an empty list")
        lengths = np.array([len(x.y) for x in given], np.int32)
        return jax.tree.map(lambda *x: data.stack(x, len(given), lengths.max()), *given)._replace(lengths=lengths), len(
            given
        )
    rank = given.y.ndim - len(emissions.event_shape)
    if rank > 2:
        raise ValueError(f"y must be one stream or a batch with one axis, got shape {given.y.shape}")
    batch = given if rank == 2 else jax.tree.map(lambda x: x[None], given)
    if batch.lengths is None:
        batch = batch._replace(lengths=np.full(len(batch.y), batch.y.shape[1], np.int32))
    return batch, len(batch.y) if rank == 2 else None


def advance(state: State, batch: Batch, filter: bool, history: bool) -> tuple[State, Steps]:
    """Feed a checked batch to the state. The steps are (B, T, ...), and the history (learners, T, ...)."""
    groups, dtype = len(state.clock.low), state.learners.model.initial.dtype
    batch = jax.tree.map(lambda x: x.reshape(groups, len(x) // groups, *x.shape[1:]), batch)
    sizes = state.schedule.given_sizes(state.clock, batch.lengths.max(1), batch.y.shape[2], dtype)
    options = Options(state.free, state.hold_unvisited, state.schedule.update_every > 1, filter, bool(history))
    shared, work = (_without_sizes(state.schedule), options), (state.learners, state.clock, batch, sizes)

    parts = min(pieces.cores(), groups // LANES) if checks.is_concrete(work) and jax.default_backend() == "cpu" else 1
    if parts > 1:
        work, size = jax.device_get(work), -(-groups // parts)
        rows = [
            slice(i, i + size) if i + size <= groups else np.arange(i, i + size) % groups
            for i in range(0, groups, size)
        ]
        learners, clock, found = zip(*pieces.each(_advance, shared, [_index(work, i) for i in rows]), strict=True)
        learners, clock, found = _join(learners, groups), _join(clock, groups), _join(found, groups)
    else:
        learners, clock, found = _advance(shared, work)
    return dataclasses.replace(state, learners=learners, clock=clock), found


def crop(state: State, found: Steps, length: int) -> Steps:
    """The first `length` steps, with the axes of the user's data."""

    def cut(x: Any, lone: bool) -> Any:
        if not eqx.is_array(x) or (not lone and x.shape[1] <= length):
            return x
        array = checks.namespace(x).asarray(x)  # NumPy compiles nothing for each new length
        return jax.device_put(array[0, :length] if lone else array[:, :length])

    lone = state.streams is None
    history = jax.tree.map(lambda x: cut(x, lone or not state.independent), found.history)
    return Steps(*jax.tree.map(lambda x: cut(x, lone), found[:2]), history)


@eqx.filter_jit
def _join(parts: tuple[Any, ...], rows: int) -> Any:
    return jax.tree.map(lambda *x: jnp.concatenate(x)[:rows] if eqx.is_array(x[0]) else x[0], *parts)


def _without_sizes(schedule: Schedule) -> Schedule:
    return dataclasses.replace(schedule, step_sizes=None)


def _index(tree: Any, index: Any, abstract: bool = False) -> Any:
    """Index the first axis of each array. If only shapes matter, `abstract` leaves the device alone."""
    take = (lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape[1:])) if abstract else lambda x: x[index]
    return jax.tree.map(lambda x: take(x) if eqx.is_array(x) else x, tree)


@eqx.filter_jit
def _start(model: Model, groups: int, members: int, average: bool) -> tuple[Learner, Clock]:
    model = parameters.cast(model, checks.float_type(*parameters.floats(model)))
    model = model.replace(
        initial=model.initial + jnp.where(parameters.is_valid(model), 0, jnp.nan).astype(model.initial.dtype)
    )
    like = Batch(jnp.ones((1, *model.emissions.event_shape), model.initial.dtype))
    one = learner.start(model, like, members, average), Clock(*jnp.zeros(3, jnp.int32))
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (groups, *x.shape)) if eqx.is_array(x) else x, one)


@eqx.filter_jit
def _advance(shared: tuple[Schedule, Options], work: tuple[Learner, Clock, Batch, Array | None]) -> Any:
    (schedule, options), (learners, clock, batch, sizes) = shared, work
    dtype = learners.model.initial.dtype
    batch = parameters.cast(batch, dtype)
    bad = batch.lengths < 0  # only under tracing, where it must give NaN
    y = jnp.where(bad.reshape(*bad.shape, *(1,) * (batch.y.ndim - 2)), jnp.inf, batch.y)
    batch = batch._replace(y=y, lengths=jnp.where(bad, batch.y.shape[2], batch.lengths))
    return scan(learners, clock, batch, sizes, schedule, options)


@eqx.filter_jit
def _summarise(learners: Learner) -> Any:
    return eqx.filter_vmap(learner.summarise)(learners)
