"""What a model does with one piece of data, a batch (B, T, ...): the hand-over to a back end."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from jaxhmm import parameters
from jaxhmm._utils import checks
from jaxhmm._utils.compiling import ARRAYS
from jaxhmm.backends.deferred import Deferred
from jaxhmm.backends.operations import smoothing, with_uniforms, without_doubles
from jaxhmm.backends.scan import Backend, Operation, Vouched
from jaxhmm.backends.transforms import cotangent
from jaxhmm.engine import sampling
from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.engine.lattice import Expected, Lattice, Scores
from jaxhmm.engine.results import Filter, Path
from jaxhmm.models.data import Batch
from jaxhmm.models.positions import blank_padding, flatten, with_lags
from jaxhmm.models.results import Counts, FilterState, Sample
from jaxhmm.models.structure import Structure

FEW_PARAMETERS = 16  # for each state. A family with more costs too much to prepare anew for each chunk of a scan


def dynamics_for(model: Structure, batch: Batch) -> Dynamics:
    return model.dynamics(blank_padding(batch).inputs)


def lattice(model: Structure, batch: Batch, dynamics: Dynamics, defer: bool = False, causal: bool = False) -> Lattice:
    """What the engine reads. The scores are not kept: derivatives compute them anew, and with `defer` the scan may."""
    emissions = model.emissions
    scores: Any = jax.checkpoint(lambda: model.scores(batch))()
    arrays = all(isinstance(x, ARRAYS) for x in jax.tree.leaves(emissions))
    scalars = not (emissions.event_shape or emissions.lags) and batch.inputs is None and batch.allowed is None
    plain = not (model.varying or dynamics.in_progress) and scores.dtype == batch.y.dtype
    if (
        defer
        and arrays
        and scalars
        and plain
        and sum(x.size for x in parameters.floats(emissions)) <= FEW_PARAMETERS * model.num_states
    ):
        scores = Deferred(blank_padding(batch).y, emissions, type(emissions).scores, model.num_states)
    return parameters.cast(dynamics, scores.dtype).lattice(Scores(scores), batch.lengths, causal)


def counts_of(dynamics: Dynamics, found: Expected) -> tuple[Dynamics, Array]:
    """How often each weight of `dynamics` is expected to be used in a batch, and the (B, T, K) posteriors."""
    assert found.states is not None
    zeros = jnp.zeros((*found.states.shape[:2], dynamics.num_states), found.states.dtype)
    made, pull = jax.vjp(lambda dynamics, scores: dynamics.lattice(Scores(scores), None), dynamics, zeros)
    return pull(Lattice(*cotangent(made, found), None))


def infer(backend: Backend, model: Structure, batch: Batch, operation: Operation[Any]) -> Vouched[Any]:
    """`operation` is the back end's `log_prob`, `posterior` or `viterbi`."""
    found, exact = backend.run(operation, lattice(model, batch, dynamics_for(model, batch), backend.defers))
    return present(model, operation, found), exact


def present(model: Structure, operation: Operation[Any], found: Any) -> Any:
    return without_doubles(operation, found, model.num_states, model.stationary and bool(model.longest))


def filter(backend: Backend, model: Structure, batch: Batch) -> Vouched[Filter[FilterState]]:
    given = lattice(model, batch, dynamics_for(model, batch), backend.defers, causal=True)
    started = jnp.full(len(batch.y), batch.window is not None) if batch.started is None else batch.started
    if batch.window is not None:
        assert given.weights.window is not None
        window = jnp.where(started[:, None, None], batch.window, given.weights.window)
        given = given._replace(weights=given.weights._replace(window=window))
    (*found, window), exact = backend.run(Backend.filter, given)
    state = FilterState(window, with_lags(model.emissions, batch)[1])
    if model.varying:
        started |= True if batch.lengths is None else batch.lengths > 0
        state = FilterState(jnp.where(started[:, None, None], window, 0), state.past, started)
    return Filter._make([*found, state]), exact


def smooth(backend: Backend, model: Structure, batch: Batch, lag: int) -> Vouched[Array]:
    return backend.run(smoothing(lag), lattice(model, batch, dynamics_for(model, batch), causal=True))


def sample_paths(backend: Backend, model: Structure, batch: Batch, key: Array, samples: int) -> Vouched[Path]:
    """(B, T, samples)."""
    (rows, length), given = batch.y.shape[:2], lattice(model, batch, dynamics_for(model, batch))
    found, exact = backend.run(Backend.sample_path, with_uniforms(given, key, batch.serial, samples))
    found = present(model, Backend.sample_path, found)
    return jax.tree.map(lambda x: x.reshape(rows, samples, length).swapaxes(1, 2), found), exact


def expected_counts(backend: Backend, model: Structure, batch: Batch) -> Vouched[Counts]:
    def count(sequence: Batch, found: Expected) -> Counts:
        sequence, found = jax.tree.map(lambda x: x[None], (sequence, found))
        counts = counts_of(dynamics_for(model, sequence), found)[0]
        moves = counts.log_transitions.reshape(-1, model.num_states, model.num_states).sum(0)
        return Counts(counts.log_initial.ravel(), moves, counts.log_durations, counts.log_tail)

    found, exact = backend.run(Backend.counts, lattice(model, batch, dynamics_for(model, batch)))
    return jax.vmap(count)(batch, found), exact


def residuals(backend: Backend, model: Structure, batch: Batch) -> Vouched[Array]:
    emissions, ((_, _, predicted, _), exact) = model.emissions, filter(backend, model, batch)
    flat = flatten(emissions, batch)
    y, seen, bad = emissions.observed(flat.y)
    event = (1,) * len(emissions.event_shape)
    weights = predicted.reshape(len(y), model.num_states, *event)
    below, above = ((weights * tail).sum(1) for tail in emissions.tails(y, flat.inputs))
    found = jnp.where(below < above, ndtri(below), -ndtri(above))
    usable = (seen & ~bad).reshape(-1, *event) & (weights.sum(1) > 0)
    found = jnp.where(usable & ~emissions.is_missing(batch.y).reshape(found.shape), found, jnp.nan)
    return found.reshape(batch.y.shape), exact


def sample(model: Structure, key: Array, length: int, inputs: Array | None) -> Sample:
    hidden_key, emission_key = jax.random.split(key)
    model, inputs = parameters.cast((model, inputs), checks.float_type(*parameters.floats((model, inputs))))
    dynamics = model.dynamics(inputs)
    if model.varying:
        dynamics = dataclasses.replace(dynamics, log_transitions=dynamics.log_transitions[: max(length - 1, 0)])
    states = sampling.sample(dynamics, hidden_key, length)
    y = model.emissions.sample(emission_key, jnp.maximum(states, 0), inputs)
    ended = (states < 0).reshape(length, *(1,) * (y.ndim - 1))
    return Sample(states, jnp.where(ended, jnp.nan if jnp.issubdtype(y.dtype, jnp.floating) else -1, y))
