"""What a model expects of the future: in the long run, and after a filter's state."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import parameters, precision
from jaxhmm._utils import checks
from jaxhmm._utils.checks import Numbers
from jaxhmm._utils.compiling import Effort, compiled
from jaxhmm.covariates import check_width, with_axis
from jaxhmm.emissions import Emission
from jaxhmm.engine import logspace
from jaxhmm.engine.equilibrium import stationary
from jaxhmm.engine.results import Filter
from jaxhmm.models import reading
from jaxhmm.models.results import FilterState
from jaxhmm.models.structure import Structure
from jaxhmm.transitions import Rates, Transition


def stationary_distribution(model: Structure, inputs: Numbers | None) -> Array:
    is_family = isinstance(model.transitions, Transition)
    width = model.transitions.num_inputs if is_family else 0
    if model.stacked or (model.varying and not is_family):
        raise ValueError("a stack of models, or of matrices for each step, has no one stationary distribution")
    if inputs is not None and not width:
        raise ValueError("inputs were given, but the transitions use no covariates")
    if inputs is None and isinstance(model.transitions, Rates):  # any time gives the same, so take one that suits them
        arrays = checks.namespace(model.transitions.rates)
        inputs = arrays.full(width, 1 / arrays.maximum(arrays.max(model.transitions.rates), 1e-30))
    covariates = np.zeros(0) if inputs is None else with_axis(model.transitions, checks.numbers("inputs", inputs))
    if width and (inputs is None or not covariates.ndim or covariates.shape[-1] < width):
        found = "none" if inputs is None else f"shape {covariates.shape}"
        raise ValueError(f"these transitions need inputs of shape (..., {width}), to be held constant; got {found}")
    checks.require("inputs", covariates, abs(covariates) < np.inf, "be finite")
    if width:
        check_width(model.transitions, covariates)
        model.transitions.check_inputs("inputs", covariates, np.zeros(covariates.shape[:-1], bool))
    with precision.scope(wide := precision.is_wide(model)):
        model = parameters.cast(model, model.dtype)
        flat = covariates.reshape(math.prod(covariates.shape[:-1]), covariates.shape[-1]).astype(model.dtype)
        shares, possible = _shares(model, flat, effort=Effort.LEAST)
    if checks.is_concrete(possible):
        _require_one_limit(np.asarray(possible))
    shares = precision.held(shares) if wide else shares
    return shares.reshape(*covariates.shape[:-1], model.num_states)


@compiled
def _shares(model: Structure, inputs: Array) -> tuple[Array, Array]:
    """(N, K) for `inputs` (N, P), and (N, K, K) which moves can happen."""
    is_family = isinstance(model.transitions, Transition)
    moves = model.transitions.along(inputs) if is_family else logspace.log(model.transitions)[None]
    uniform = jnp.full(model.num_states, 1 / model.num_states, model.dtype)
    dynamics = model.edit(initial=uniform, transitions=jnp.tile(uniform, (model.num_states, 1))).dynamics()

    def one(log_transitions: Array) -> Array:
        started = stationary(dataclasses.replace(dynamics, log_transitions=log_transitions))
        mean_stays = logspace.total(started.remaining_durations(), 1) if started.in_progress else 0
        return jnp.exp(started.log_initial + mean_stays)

    return jax.vmap(one)(moves), moves > -jnp.inf


def _require_one_limit(possible: np.ndarray) -> None:
    """A chain that never ends has one stationary distribution if some state can be reached from all."""
    if not possible.any(-1).all():
        raise ValueError("a state has no transitions, so the process ends, and has no stationary distribution")
    reach = possible | np.eye(possible.shape[-1], dtype=bool)
    for _ in range(possible.shape[-1].bit_length()):
        reach = reach @ reach
    if not reach.all(-2).any(-1).all():
        raise ValueError("some states never lead to each other, so the long run depends on where the process starts")


def draws(
    model: Structure,
    filter: Callable[..., Filter[FilterState]],
    key: Array,
    state: FilterState,
    steps: int,
    samples: int,
    inputs: Numbers | None,
) -> np.ndarray:
    """Each observation is drawn given all the earlier ones, by filtering those. `filter` is the model's."""
    if not isinstance(state, FilterState):
        raise TypeError(f"state must be the .state of model.filter(y), got {type(state).__name__}")
    if state.past is not None and model.emissions.is_missing(state.past).any():
        raise ValueError(f"the next observation depends on the last {model.emissions.lags}, but one is missing")
    batch, event = (samples, *state.window.shape[:-2]), model.emissions.event_shape
    if inputs is not None:
        inputs = reading.covariates("inputs", inputs, (*batch[1:], steps))
        inputs = np.broadcast_to(inputs, (samples, *inputs.shape))
    state = jax.tree.map(lambda x: np.broadcast_to(x, (samples, *x.shape)), state)
    unknown, drawn = np.full((*batch, 1, *event), np.nan, model.dtype), []
    for step in range(steps):
        now = None if inputs is None else inputs[..., step : step + 1, :]
        chances = filter(unknown, state=state, inputs=now).predicted
        with precision.scope(precision.is_wide(chances)):
            given = parameters.cast((model.emissions, chances, state.past, now), chances.dtype)
            y = _draw(key, np.uint32(step), *given, effort=Effort.QUICK)
        drawn.append(np.asarray(y).reshape(unknown.shape))
        state = filter(drawn[-1], state=state, inputs=now).state
    return np.concatenate(drawn, len(batch))


@compiled
def _draw(key: Array, step: Array, family: Emission, chances: Array, past: Array | None, inputs: Array | None) -> Array:
    state_key, key = jax.random.split(jax.random.fold_in(key, step))
    chances = chances.reshape(-1, family.num_states)
    inputs = None if inputs is None else inputs.reshape(len(chances), -1)
    states = jax.random.categorical(state_key, logspace.log(chances)).astype(jnp.int32)
    if past is None:
        y = family.sample(key, states, inputs)
    else:
        y = family.sample_after(key, states, past.reshape(len(states), family.lags, *family.event_shape))
    ended = ~(chances.sum(1) > 0).reshape(-1, *(1,) * (y.ndim - 1))
    return jnp.where(ended, jnp.nan, y.astype(chances.dtype))
