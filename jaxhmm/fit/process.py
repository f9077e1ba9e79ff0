"""The M-step of the hidden process."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxhmm import engine, parameters
from jaxhmm.constraints import normalise
from jaxhmm.engine import Dynamics, logspace
from jaxhmm.models import HSMM, Model
from jaxhmm.transitions import Transition

STEP_SIZES = (1.0, 0.5, 0.2, 0.05, 0.005, 0.0)


def m_step(model: Model, counts: Dynamics, regression: Any, free: Any) -> Model:
    """The model with the start, transitions and durations that best fit `counts`, or at least fit them better."""
    if not model.stationary:
        model = model.edit(initial=normalise(counts.log_initial, model.initial, free.initial))
    elif not isinstance(model.transitions, Transition):
        return _stationary_step(model, counts, free)
    return _closed_step(model, counts, regression, free)


def with_start(weights: Dynamics, counts: Dynamics, first: Array) -> Dynamics:
    """`counts` of the `weights`, and more that stand for the `first` states of a stationary start.

    The start depends on the other weights. Its term is linearised into counts, which gives the right fixed point.
    """
    period = weights.log_transitions.shape[-3] if weights.log_transitions.ndim > 2 else 1
    (pulled,) = jax.vjp(lambda x: engine.stationary(x, period).log_initial, weights)[1](first)

    def combine(own: Array, extra: Array, log_law: Array) -> Array:
        # Counts in proportion to the distribution itself move no fixed point, and can keep the sum positive.
        law = jnp.exp(log_law)
        shortfall = jnp.maximum(logspace.divide(-extra - own / 2, law).max(-1, keepdims=True), 0)
        return jnp.maximum(own + extra + shortfall * law, 0)

    return jax.tree.map(combine, counts, pulled, weights)


def inner(counts: Any, log_weights: Any) -> Array:
    """The sum of counts times log-weights, in which a count of 0 silences any weight."""
    terms = jax.tree.map(lambda count, x: (count * jnp.where(count == 0, 0, x)).sum(), counts, log_weights)
    return jnp.stack(jax.tree.leaves(terms)).sum()


def _closed_step(model: Model, counts: Dynamics, regression: Any, free: Any) -> Model:
    if isinstance(model.transitions, Transition):
        new = model.edit(transitions=model.transitions.m_step(regression, free.transitions))
    else:
        new = model.edit(transitions=normalise(counts.log_transitions, model.transitions, free.transitions))
    if isinstance(model, HSMM) and parameters.any_free(free.durations):
        assert counts.log_durations is not None
        new = new.edit(durations=model.durations.m_step(counts.log_durations, counts.log_tail, free.durations))
    return new


def _stationary_step(model: Model, counts: Dynamics, free: Any) -> Model:
    """There is no closed form, so a line search keeps the step uphill."""
    old = model.dynamics()
    target = _closed_step(model, with_start(old, counts, counts.log_initial), None, free)
    target = parameters.restore(model, target, free)

    def between(size: Array) -> Model:
        return parameters.map_parameters(lambda _, a, b: jnp.where(size == 1, b, a + size * (b - a)), model, target)

    def gain(size: Array) -> Array:
        return inner(counts, jax.tree.map(jnp.subtract, between(size).dynamics(), old))

    sizes = jnp.array(STEP_SIZES, model.dtype)
    slack = 8 * jnp.finfo(model.dtype).eps * jnp.stack([abs(x).sum() for x in jax.tree.leaves(counts)]).sum()
    gains = jax.lax.map(gain, sizes)
    return between(sizes[(gains >= jnp.nanmax(gains) - slack).argmax()])
