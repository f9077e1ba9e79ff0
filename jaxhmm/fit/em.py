"""Expectation-maximisation over a whole data set."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import parameters, progress
from jaxhmm.fit import steps, stopping
from jaxhmm.fit.dataset import Dataset, require_possible
from jaxhmm.fit.frozen import Frozen, free_mask
from jaxhmm.fit.result import Fit, describe
from jaxhmm.models import Model


def fit_em(
    model: Model,
    y: Any,
    lengths: Any = None,
    *,
    inputs: Any = None,
    allowed: Any = None,
    max_iterations: int = 500,
    tolerance: float | None = 1e-4,
    frozen: Frozen = (),
    progress_bar: bool | None = None,
) -> Fit:
    """Fit one model to all the sequences by EM, starting from `model`.

    Args:
        model, y, lengths, inputs, allowed: As for `model.log_prob`.
        max_iterations: The most iterations to run.
        tolerance: Stop when about this many nats are left to gain in total. None runs every iteration.
        frozen: Dotted names of parameters to keep, such as "emissions.mean", or a mapping from such
            names to boolean masks of the entries or rows to keep.
        progress_bar: Whether to show one. By default, long fits do in a terminal or a notebook.
    """
    stopping.check(max_iterations, tolerance)
    dataset = Dataset(model, y, lengths, inputs, allowed)
    dataset.require_observations()
    model, free = parameters.cast(model, dataset.dtype), free_mask(model, frozen)
    watch = stopping.Watch(len(dataset.observed), dataset.dtype, tolerance)
    collapsed = np.zeros(model.num_states, bool)
    for _ in progress.track(range(max_iterations), max_iterations, "EM", progress_bar):
        log_probs, totals = dataset.total(steps.e_step, model)
        require_possible(log_probs)
        new, floored, step = _maximise(model, totals, free, dataset.spread)
        if watch.em_is_done(log_probs.sum(), float(step)):
            break
        model, collapsed = new, np.asarray(floored)
    unvisited = totals.weight < stopping.NO_WEIGHT
    message = describe(watch.reason(), unvisited, collapsed)
    return Fit(model, np.array(watch.log_probs), watch.converged, message, unvisited, collapsed, watch.decreased)


@eqx.filter_jit
def _maximise(model: Model, totals: steps.Totals, free: Any, spread: Array) -> tuple[Model, Array, Array]:
    """The M-step, with the size of its largest move."""
    new, collapsed = steps.m_step(model, totals, free, spread)

    def size(rule: Any, unit: Array, old: Array, new: Array) -> Array:
        unresolved = abs(new - old) <= 4 * jnp.finfo(old.dtype).eps * abs(old)
        return jnp.where(unresolved, 0, abs(rule.change(old, new)) / unit).max()

    return new, collapsed, jnp.array(parameters.collect(size, model, new)).max()
