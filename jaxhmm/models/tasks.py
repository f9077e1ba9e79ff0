"""What a model does with one piece of data, a batch (B, T, ...): the hand-over to the engine."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from jaxhmm import checks, engine, parameters
from jaxhmm.emissions import Emission
from jaxhmm.engine.calls import Untimed
from jaxhmm.engine.deferred import Deferred
from jaxhmm.engine.rescaled import scan_domain
from jaxhmm.models import pieces
from jaxhmm.models.data import Batch
from jaxhmm.models.results import Counts, FilterState, Sample

if TYPE_CHECKING:
    from jaxhmm.models.base import Model

FEW_PARAMETERS = 16  # for each state. A family with more costs too much to prepare anew for each chunk of a scan


def with_lags(emissions: Emission, batch: Batch) -> tuple[Batch, Array | None]:
    """The batch with each observation after those it depends on, and the `past` of whatever follows it."""
    lags, (rows, length, *event) = emissions.lags, batch.y.shape
    if not lags:
        return batch, None
    past = jnp.full((rows, lags, *event), jnp.nan, batch.y.dtype) if batch.past is None else batch.past
    joined = jnp.concatenate([past, batch.y], 1)
    ends = jnp.full(rows, length) if batch.lengths is None else batch.lengths
    windows = jnp.stack([joined[:, i : i + length] for i in range(lags + 1)], 2)
    return batch._replace(y=windows, past=None), jax.vmap(jax.lax.dynamic_slice_in_dim, (0, 0, None))(
        joined, ends, lags
    )


def blank_padding(batch: Batch) -> Batch:
    """The batch with its padding marked as missing."""
    if batch.lengths is None:
        return batch
    padding = checks.in_padding(jnp.asarray(batch.lengths), batch.y.shape[1])
    y = jnp.where(padding.reshape(*padding.shape, *(1,) * (batch.y.ndim - 2)), jnp.nan, batch.y)
    return batch._replace(y=y, inputs=None if batch.inputs is None else jnp.where(padding[..., None], 0, batch.inputs))


def flatten(emissions: Emission, batch: Batch) -> Batch:
    """A batch's positions along one axis, as a family takes them."""
    batch = with_lags(emissions, blank_padding(batch))[0]
    return batch.map_positions(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]))


def flat_scores(emissions: Emission, flat: Batch) -> Array:
    """(N, K) for the positions of a flattened batch."""
    scores = emissions.scores(flat.y, flat.inputs)
    return scores if flat.allowed is None else scores + jnp.where(flat.allowed, 0, -jnp.inf).astype(scores.dtype)


def align(dynamics: engine.Dynamics, steps: int) -> engine.Dynamics:
    """`dynamics`, with this many matrices if they vary. Any that are added lie in padding."""
    moves = dynamics.log_transitions
    if moves.ndim == 2:
        return dynamics
    moves = moves[..., : max(steps, 0), :, :]
    moves = jnp.pad(moves, [(0, 0)] * (moves.ndim - 3) + [(0, max(steps - moves.shape[-3], 0)), (0, 0), (0, 0)])
    return eqx.tree_at(lambda x: x.log_transitions, dynamics, moves)


def hand_over(model: "Model", batch: Batch) -> tuple[engine.Dynamics, Array]:
    """The engine's `dynamics` and `log_emissions`."""
    return _dynamics(model, batch, 0), model.scores(batch)


def _dynamics(model: "Model", batch: Batch, spare_matrices: int) -> engine.Dynamics:
    return align(model.dynamics(blank_padding(batch).inputs), batch.y.shape[1] - 1 + spare_matrices)


def _deferring(model: "Model", batch: Batch, spare_matrices: int = 0) -> tuple[engine.Dynamics, Any]:
    """`hand_over`, with scores that are not kept: derivatives compute them anew, and an eager scan as it goes."""
    dynamics, emissions = _dynamics(model, batch, spare_matrices), model.emissions
    scores = jax.checkpoint(lambda: model.scores(batch))()
    scalars = not (emissions.event_shape or emissions.lags) and batch.inputs is None and batch.allowed is None
    plain = not (model.varying or dynamics.in_progress) and scores.size and scores.dtype == batch.y.dtype
    small = sum(x.size for x in parameters.floats(emissions)) <= FEW_PARAMETERS * model.num_states
    if scan_domain.value == "linear" and scalars and plain and small:
        return dynamics, Deferred(blank_padding(batch).y, lambda y: emissions.scores(y), model.num_states)
    return dynamics, scores


def run(shared: tuple[Callable[..., Any], "Model", Any], batch: Batch) -> tuple[Any, None]:
    """A task, in the widest float type of the model and the data."""
    task, model, options = shared
    model, batch = parameters.cast((model, batch), checks.float_type(batch.y, *parameters.floats(model)))
    return task(model, batch, *options), None


def infer(model: "Model", batch: Batch, function: Callable[..., Any]) -> Any:
    """`function` is the engine's `log_prob`, `posterior` or `viterbi`."""
    return pieces.in_turn(lambda piece: function(*_deferring(model, piece), piece.lengths), batch, model.shape)


def filter(model: "Model", batch: Batch) -> engine.Filter:
    found = engine.filter(*_deferring(model, batch, 1), batch.lengths, state=batch.extra)
    return found._replace(state=Untimed(FilterState(found.state, with_lags(model.emissions, batch)[1])))


def smooth(model: "Model", batch: Batch, lag: int) -> Array:
    return engine.smooth(*hand_over(model, batch), batch.lengths, lag=lag)


def sample_paths(model: "Model", batch: Batch, key: Array, samples: int) -> engine.Path:
    """(B, T, samples). `batch.extra` numbers the sequences, so that pieces draw apart."""
    dynamics, scores = hand_over(model, batch)
    keys = jax.random.split(jax.random.fold_in(key, batch.extra[0]), samples)
    return jax.vmap(lambda key: engine.sample_path(dynamics, key, scores, batch.lengths), out_axes=-1)(keys)


def expected_counts(model: "Model", batch: Batch) -> Untimed:
    def count(sequence: Batch) -> Counts:
        one = jax.tree.map(lambda x: x[None], sequence)
        dynamics, scores = hand_over(model, one)
        found = jax.grad(lambda dynamics: engine.log_prob(dynamics, scores, one.lengths)[0])(dynamics)
        moves = found.log_transitions.reshape(-1, model.num_states, model.num_states).sum(0)
        return Counts(found.log_initial, moves, found.log_durations, found.log_tail)

    return Untimed(jax.vmap(count)(batch))


def residuals(model: "Model", batch: Batch) -> Array:
    emissions, predicted = model.emissions, filter(model, batch).predicted
    flat = flatten(emissions, batch)
    y, seen, bad = emissions.observed(flat.y)
    event = (1,) * len(emissions.event_shape)
    weights = predicted.reshape(len(y), model.num_states, *event)
    below, above = ((weights * tail).sum(1) for tail in emissions.tails(y, flat.inputs))
    found = jnp.where(below < above, ndtri(below), -ndtri(above))
    usable = (seen & ~bad).reshape(-1, *event) & (weights.sum(1) > 0)
    return jnp.where(usable & ~emissions.is_missing(batch.y).reshape(found.shape), found, jnp.nan).reshape(
        batch.y.shape
    )


def sample(model: "Model", key: Array, length: int, inputs: Array | None) -> Sample:
    hidden_key, emission_key = jax.random.split(key)
    inputs = parameters.cast(inputs, model.dtype)
    states = engine.sample(align(model.dynamics(inputs), length - 1), hidden_key, length)
    y = model.emissions.sample(emission_key, jnp.maximum(states, 0), inputs)
    ended = (states < 0).reshape(length, *(1,) * (y.ndim - 1))
    return Sample(states, jnp.where(ended, jnp.nan if jnp.issubdtype(y.dtype, jnp.floating) else -1, y))
