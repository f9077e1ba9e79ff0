"""Expectation-maximisation over a whole data set."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import frames, parameters, progress
from jaxhmm.compiling import compiled
from jaxhmm.fit import steps, stopping
from jaxhmm.fit.dataset import Dataset, require_possible
from jaxhmm.fit.frozen import Frozen, free_mask, num_parameters
from jaxhmm.fit.prior import Prior
from jaxhmm.fit.result import Fit, describe
from jaxhmm.models import Model
from jaxhmm.models.data import Batch


def fit_em(
    model: Model | Sequence[Model],
    y: Any,
    lengths: Any = None,
    *,
    inputs: Any = None,
    allowed: Any = None,
    max_iterations: int = 500,
    tolerance: float | None = 1e-4,
    frozen: Frozen = (),
    prior: Prior | None = None,
    progress_bar: bool | None = None,
) -> Fit:
    """Fit one model to all the sequences by EM.

    Args:
        model: Where to start. A list of models of one shape is run as one batch, and the best fit is returned:
            the most likely of those in which no state collapsed, if there are any.
        y, lengths, inputs, allowed: As for `model.log_prob`. `y` may also be `Batches`.
        max_iterations: The most iterations to run.
        tolerance: Stop when about this many nats are left to gain in total. None runs every iteration.
        frozen: Dotted names of parameters to keep, such as "emissions.mean", or a mapping from such
            names to boolean masks of the entries or rows to keep.
        prior: A `Prior`, whose log-density is then part of `Fit.log_probs`.
        progress_bar: Whether to show one. By default, long fits do in a terminal or a notebook.
    """
    stopping.check(max_iterations, tolerance)
    starts = _check_starts(model)
    dataset = Dataset(starts[0], y, lengths, inputs, allowed, copies=len(starts))
    starts, free = parameters.cast(starts, dataset.dtype), free_mask(starts[0], frozen)
    prior = prior and prior.checked(starts[0])
    anchored, masks = zip(*(frames.anchor(start, free, *dataset.frames) for start in starts), strict=True)
    models = jax.tree.map(lambda *x: np.stack(x) if eqx.is_array(x[0]) else x[0], *anchored)
    rest = eqx.filter(models, eqx.is_array, inverse=True)

    watches = [stopping.Watch(dataset.count, dataset.dtype, tolerance) for _ in starts]
    collapsed = np.zeros((len(starts), starts[0].num_states), bool)
    finished: dict[int, Any] = {}  # for each start: the models, its collapsed states and its weights; None if it failed
    for iteration in progress.track(range(1, max_iterations + 1), max_iterations, "EM", progress_bar):
        log_probs, totals = dataset.total(_expect, models)
        if not np.isfinite(log_probs).all(0).any() and not any(finished.values()):
            require_possible(log_probs[:, 0])
        new, floored, step, log_prior = jax.device_get(_maximise(models, totals, masks[0], dataset.spread, prior))
        new = eqx.combine(new, rest)
        for i, (watch, total) in enumerate(zip(watches, log_probs.sum(0) + log_prior, strict=True)):
            if i in finished:
                continue
            if not np.isfinite(total):
                finished[i] = None
            elif watch.em_is_done(total, float(step[i])):
                finished[i] = models, collapsed[i], totals.weight[i]
            elif iteration == max_iterations:
                finished[i] = new, floored[i], totals.weight[i]
        if len(finished) == len(starts):
            break
        models, collapsed = new, floored

    reached = np.array([watch.log_probs[-1] if finished[i] else -np.inf for i, watch in enumerate(watches)])
    sound = {i: result for i, result in finished.items() if result}
    best = max(sound, key=lambda i: (not sound[i][1].any(), reached[i]))
    (models, collapsed, weight), watch = sound[best], watches[best]
    fitted = frames.release(jax.tree.map(lambda x: jax.device_put(x[best]) if eqx.is_array(x) else x, models))
    unvisited = weight < stopping.NO_WEIGHT
    message, count = describe(watch.reason(), unvisited, collapsed), num_parameters(starts[best], frozen)
    log_probs = np.array(watch.log_probs)
    return Fit(
        fitted, log_probs, watch.converged, message, unvisited, collapsed, count, watch.decreased, restarts=reached
    )


def _check_starts(model: Any) -> list[Model]:
    starts = list(model) if isinstance(model, list | tuple) else [model]
    if not starts or not all(isinstance(start, Model) for start in starts):
        raise TypeError("model must be an HMM or an HSMM, or a list of them")
    layouts = {(jax.tree.structure(start), *map(np.shape, jax.tree.leaves(start))) for start in starts}
    if len(layouts) > 1:
        raise ValueError("the models in a list must have the same families and shapes")
    return starts


def _over_starts(function: Callable[..., Any], *stacked: Any) -> Any:
    if len(parameters.floats(stacked)[0]) > 1:
        return eqx.filter_vmap(function)(*stacked)
    alone = jax.tree.map(lambda x: x[0] if eqx.is_array(x) else x, stacked)
    return jax.tree.map(lambda x: x[None], function(*alone))


def _expect(models: Model, batch: Batch) -> tuple[Array, steps.Totals]:
    log_probs, totals = _over_starts(lambda model: steps.e_step(model, batch), models)
    return log_probs.T, totals


@compiled
def _maximise(models: Model, totals: steps.Totals, free: Any, spread: Array, prior: Prior | None) -> Any:
    """The M-step's arrays, its collapsed states, the size of its largest move, and the old models' log-priors."""

    def size(rule: Any, unit: Array, old: Array, new: Array) -> Array:
        unresolved = abs(new - old) <= 4 * jnp.finfo(old.dtype).eps * abs(old)
        return jnp.where(unresolved, 0, abs(rule.change(old, new)) / unit).max(initial=0)

    def maximise(model: Model, totals: steps.Totals) -> Any:
        new, collapsed = steps.m_step(model, totals if prior is None else prior.add_to(model, totals), free, spread)
        log_prior = jnp.zeros(()) if prior is None else prior.log_density(model)
        return (
            eqx.filter(new, eqx.is_array),
            collapsed,
            jnp.array(parameters.collect(size, model, new)).max(),
            log_prior,
        )

    return _over_starts(maximise, models, totals)
