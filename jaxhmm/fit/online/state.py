"""The state of online EM, and `init`, which makes one."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import parameters, precision
from jaxhmm._utils import checks
from jaxhmm.emissions import probing
from jaxhmm.fit.frozen import Frozen, free_mask
from jaxhmm.fit.online import anchoring, blocks, learner, processes, stream
from jaxhmm.fit.online.learner import Learner, Options
from jaxhmm.fit.online.schedule import WORD, Average, Clock, Schedule
from jaxhmm.fit.steps import Totals
from jaxhmm.models import HSMM, Model, positions
from jaxhmm.models.data import Batch
from jaxhmm.transitions import Transition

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
        return tree if self.independent and self.streams is not None else take(tree, 0)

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
    if model.varying or isinstance(model.transitions, Transition):
        raise ValueError("online EM needs transitions that do not vary, as one (K, K) array")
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
        model, num_inputs = parameters.cast(model, model.dtype), num_inputs or model.emissions.num_inputs
        held, free = anchoring.enter(model, free_mask(model, frozen), num_inputs)
        learners, clock = _start(model, held, num_inputs, groups, members, average, block)
        shape = streams or 1, model.emissions.lags, *model.emissions.event_shape
        past = jax.device_put(np.full(shape, np.nan, model.dtype)) if model.emissions.lags else None
    options = bool(hold_unvisited), streams, bool(independent), model.stationary
    return precision.held(State(learners, clock, schedule, free, *options, past))


def take(tree: Any, index: Any, abstract: bool = False) -> Any:
    """Index the first axis of each array. If only shapes matter, `abstract` leaves the device alone."""

    def one(x: Any) -> Any:
        if abstract:
            return np.broadcast_to(np.zeros((), x.dtype), x.shape[1:])
        if isinstance(x, Array) and checks.on_host(x):  # NumPy compiles nothing for each shape
            return jax.device_put(np.asarray(x)[index])
        return x[index]

    return jax.tree.map(lambda x: one(x) if eqx.is_array(x) else x, tree)


@eqx.filter_jit
def _start(
    model: Model, held: Model, num_inputs: int | None, groups: int, members: int, average: Average, block: int | None
) -> tuple[Learner, Clock]:
    dtype, emissions, dynamics = model.dtype, model.emissions, model.dynamics()
    held = held.edit(initial=held.initial + jnp.where(parameters.is_valid(model), 0, jnp.nan).astype(dtype))
    like = Batch(
        jnp.ones((1, 1, *emissions.event_shape), dtype), jnp.ones((1, 1, num_inputs), dtype) if num_inputs else None
    )
    like = positions.flatten(emissions, like)
    if block:
        streams = blocks.start(held, dynamics.log_initial, like, members, block)
    else:
        empty = stream.start(held, processes.of(held), like, dynamics.first_window() if model.stationary else None)
        streams = jax.tree.map(lambda x: jnp.broadcast_to(x, (members, *x.shape)), empty)
    one = learner.start(held, streams, average), Clock(*jnp.zeros(3, jnp.int32))
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (groups, *x.shape)) if eqx.is_array(x) else x, one)


@eqx.filter_jit
def _summarise(learners: Learner) -> Any:
    return eqx.filter_vmap(learner.summarise)(learners)


@eqx.filter_jit
def _estimate(learners: Learner, options: Options) -> Any:
    return eqx.filter_vmap(lambda one: learner.estimate(one, options))(learners)
