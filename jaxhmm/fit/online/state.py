"""Online EM as a pure pair: `init` makes a state, and `update` feeds it a chunk of the stream."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import backends, checks, parameters, precision, threads
from jaxhmm.backends import Name
from jaxhmm.backends.scan import padded_length
from jaxhmm.backends.tiled.backend import broadcasting
from jaxhmm.backends.tuning import LANES
from jaxhmm.checks import Numbers
from jaxhmm.compiling import is_eager
from jaxhmm.emissions import probing
from jaxhmm.fit.frozen import Frozen, free_mask
from jaxhmm.fit.online import anchoring, blocks, learner, processes, stream
from jaxhmm.fit.online.learner import Learner, Options
from jaxhmm.fit.online.scan import Steps, scan
from jaxhmm.fit.online.schedule import WORD, Average, Clock, Schedule
from jaxhmm.fit.steps import Totals
from jaxhmm.models import HSMM, Model, data, tasks
from jaxhmm.models.data import Batch

MOST_STATES = 64  # of an HMM without blocks, whose step costs K^4: 0.02 s at this limit
MOST_POSITIONS = 4096  # the statistics of an HSMM grow as the square of states times durations


class State(eqx.Module):
    """Everything that online EM remembers. Its size does not depend on how much it has seen."""

    learners: Learner  # stacked: one for each independent stream, or just one
    clock: Clock
    schedule: Schedule
    free: Any
    hold_unvisited: bool
    streams: int | None
    independent: bool
    stationary: bool
    past: Any  # (streams, lags, *event), if the emissions depend on earlier observations

    @property
    def model(self) -> Any:
        """The estimate, as `average` defines it."""
        if self.learners.record is not None:
            return self.presented(self.estimate()[0])
        return self.presented(self.learners.model if self.schedule.average is False else self.learners.average[0])

    @property
    def latest(self) -> Any:
        """The newest parameters."""
        return self.presented(self.learners.model)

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

    def estimate(self) -> Any:
        """For each learner with a record: its M-step, and which states are unvisited and which collapsed."""
        with precision.scope(precision.is_wide(self.learners)):
            return _estimate(self.learners, Options(self.free, self.hold_unvisited))

    def presented(self, models: Any) -> Any:
        """The learners' stack of models as users get it."""
        with precision.scope(precision.is_wide(models)):
            found = anchoring.leave(self.unstack(models), self.stationary)
        return precision.held(found)

    def unstack(self, tree: Any) -> Any:
        return tree if self.independent and self.streams is not None else _index(tree, 0)

    def _summary(self) -> Any:
        with precision.scope(precision.is_wide(self.learners)):
            found = self.unstack(_summarise(self.learners))
        return precision.held(found)


def init(
    model: Model,
    streams: int | None = None,
    *,
    step_sizes: Any = None,
    warmup: int = 20,
    average: Average = True,
    hold_unvisited: bool = True,
    independent: bool = False,
    update_every: int = 1,
    block: int | None = None,
    frozen: Frozen = (),
    num_inputs: int | None = None,
) -> State:
    """The state before any data, for one stream or a batch of `streams`.

    Args:
        model: Where to start.
        streams: How many are fed side by side; None for a lone one, whose chunks have no batch axis.
        step_sizes, warmup, average, hold_unvisited, independent, update_every, block, frozen: As for `fit_online`.
        num_inputs: P, for a family of your own that takes covariates.

    Returns:
        The state.

    Example:
        >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
        >>> int(jh.online.init(model).steps)
        0
    """
    model.read([])
    counts = streams, warmup, average, update_every, block  # NumPy's integers would be traced as arrays
    streams, warmup, average, update_every, block = jax.tree.map(lambda x: np.asarray(x).tolist(), counts)
    if model.varying:
        raise ValueError("online EM needs transitions that do not vary")
    if block is not None:
        checks.count("block", block, least=2)
        if isinstance(model, HSMM) or update_every != 1:
            raise ValueError("block goes with an HMM, and takes the place of update_every")
    elif not model.longest and model.num_states > MOST_STATES:
        raise ValueError(
            f"a step of online EM costs K^4, so it takes up to {MOST_STATES} states, got {model.num_states}; "
            "pass block=, such as block=256, which costs K^2"
        )
    if model.longest * model.num_states > MOST_POSITIONS:
        raise ValueError(
            f"online EM takes an HSMM with states x longest duration up to {MOST_POSITIONS}, "
            f"got {model.longest * model.num_states}; give the durations a geometric tail sooner"
        )
    if num_inputs and not probing.reads_inputs(model.emissions, num_inputs):
        raise ValueError(f"num_inputs was given, but {type(model.emissions).__name__} emissions use no covariates")
    if streams is not None:
        checks.count("streams", streams, least=1)
    schedule = Schedule(step_sizes, warmup, average, block or update_every, block or 1)
    groups, members = (streams or 1, 1) if independent else (1, streams or 1)
    with precision.scope(precision.is_wide(model)):
        model, num_inputs = parameters.cast(model, model.dtype), model.emissions.num_inputs or num_inputs
        held, free = anchoring.enter(model, free_mask(model, frozen), num_inputs)
        learners, clock = _start(model, held, num_inputs, groups, members, average, block)
        shape = streams or 1, model.emissions.lags, *model.emissions.event_shape
        past = jax.device_put(np.full(shape, np.nan, model.dtype)) if model.emissions.lags else None
    options = bool(hold_unvisited), streams, bool(independent), model.stationary
    return precision.held(State(learners, clock, schedule, free, *options, past))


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
    model = _index(state.learners.model, 0, abstract=True)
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
    if parts > 1 and not probing.calls_lapack(_index(state.learners.model.emissions, 0, abstract=True), width):
        work, size = jax.device_get(work), -(-groups // parts)
        rows = [
            slice(i, i + size) if i + size <= groups else np.arange(i, i + size) % groups
            for i in range(0, groups, size)
        ]
        results = threads.in_threads(lambda i: jax.block_until_ready(_advance(shared, _index(work, i))), rows)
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


def _index(tree: Any, index: Any, abstract: bool = False) -> Any:
    """Index the first axis of each array. If only shapes matter, `abstract` leaves the device alone."""
    take = (lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape[1:])) if abstract else lambda x: x[index]
    if not abstract and checks.on_host(tree):  # NumPy compiles nothing for each shape
        return jax.tree.map(
            lambda x: (
                jax.device_put(np.asarray(x)[index]) if isinstance(x, Array) else take(x) if eqx.is_array(x) else x
            ),
            tree,
        )
    return jax.tree.map(lambda x: take(x) if eqx.is_array(x) else x, tree)


@eqx.filter_jit
def _start(
    model: Model, held: Model, num_inputs: int | None, groups: int, members: int, average: Average, block: int | None
) -> tuple[Learner, Clock]:
    dtype, emissions, dynamics = model.dtype, model.emissions, model.dynamics()
    held = held.edit(initial=held.initial + jnp.where(parameters.is_valid(model), 0, jnp.nan).astype(dtype))
    like = Batch(
        jnp.ones((1, 1, *emissions.event_shape), dtype), jnp.ones((1, 1, num_inputs), dtype) if num_inputs else None
    )
    like = tasks.flatten(emissions, like)
    if block:
        streams = blocks.start(held, dynamics.log_initial, like, members, block)
    else:
        empty = stream.start(held, processes.of(held), like, dynamics.first_window() if model.stationary else None)
        streams = jax.tree.map(lambda x: jnp.broadcast_to(x, (members, *x.shape)), empty)
    one = learner.start(held, streams, average), Clock(*jnp.zeros(3, jnp.int32))
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (groups, *x.shape)) if eqx.is_array(x) else x, one)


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
    emissions = _index(learners.model.emissions, 0, abstract=True)
    batch, past = jax.vmap(lambda own: tasks.with_lags(emissions, own))(batch)
    run = blocks.scan if isinstance(learners.streams, blocks.Blocks) else scan
    return *run(learners, clock, batch, sizes, schedule, options), None if past is None else past.reshape(
        -1, *past.shape[2:]
    )


@eqx.filter_jit
def _summarise(learners: Learner) -> Any:
    return eqx.filter_vmap(learner.summarise)(learners)


@eqx.filter_jit
def _estimate(learners: Learner, options: Options) -> Any:
    return eqx.filter_vmap(lambda one: learner.estimate(one, options))(learners)
