"""What the batch fitters share: several starts, float64 where float32 will not do, and durations that grow."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxhmm import frames, parameters, precision
from jaxhmm.engine.dynamics import MAX_DURATION
from jaxhmm.fit import numbering, steps
from jaxhmm.fit.dataset import Dataset, Impossible
from jaxhmm.fit.frozen import Frozen, free_mask
from jaxhmm.fit.objective import Objective, Tree
from jaxhmm.fit.prior import Prior
from jaxhmm.fit.result import Fit
from jaxhmm.models import HSMM, Model

PRESSING = 0.2  # the share of a state's visits that may outlast a default `max_duration`
FEWEST_VISITS = 3  # that say anything of how long a state lasts


class Unresolved(Exception):
    """A fit gives up on float32."""


def check_starts(model: Model | Sequence[Model]) -> list[Model]:
    starts: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    if not starts or not all(isinstance(start, Model) for start in starts):
        raise TypeError(
            "model must be an HMM or an HSMM, or a list of them. Other parameters need fit_gradient and build="
        )
    layouts = {(jax.tree.structure(start), *map(np.shape, jax.tree.leaves(start))) for start in starts}
    if len(layouts) > 1:
        raise ValueError("the models in a list must have the same families and shapes")
    return numbering.Unnumbered(starts) if isinstance(model, numbering.Unnumbered) else starts


def best_fit(
    climb: Callable[[Tree, Dataset], Fit[Any]],
    starts: Sequence[Tree],
    dataset: Dataset,
    objective: Objective,
    in_float64: bool = False,
) -> Fit[Any]:
    """The likeliest of the fits in which no state collapsed, if there are any. `climb` makes one from a start."""
    frozen, prior, is_built = objective.frozen, objective.prior, objective.build is not None
    if not is_built and objective.penalty is None:
        _require_determined(starts[0], dataset, frozen, prior)
    may_grow = not is_built and (prior is None or np.ndim(prior.durations) == 0)
    fits: list[Fit[Any] | None] = []
    for start in starts:
        try:
            wide = in_float64 or (not is_built and precision.is_wide(start))
            fits.append(_settled(climb, start, dataset.in_float64 if wide else dataset, may_grow, frozen))
        except Impossible:
            if len(fits) + 1 == len(starts) and not any(fits):
                raise
            fits.append(None)
    reached = np.array([-np.inf if fit is None else fit.log_probs[-1] for fit in fits])
    best = max(filter(None, fits), key=lambda fit: (not fit.collapsed.any(), fit.log_probs.max()))
    is_wider = parameters.floats(best.model)[0].dtype != dataset.dtype
    if isinstance(starts, numbering.Unnumbered):
        best = numbering.in_order(best, dataset.in_float64 if is_wider else dataset, objective)
    model = precision.with_room(best.model) if is_wider else best.model
    model = precision.narrowed(model, dataset.dtype)
    values = precision.narrowed(best.parameters, parameters.floats(model)[0].dtype)
    return dataclasses.replace(
        best, model=model, parameters=values, restarts=reached, objective=best.objective or objective
    )


def is_strained(model: Model, collapsed: np.ndarray | Array, dataset: Dataset) -> bool:
    """Whether a fit has gone where float32 cannot follow it."""
    return dataset.dtype == np.float32 and (
        bool(collapsed.any()) or parameters.needs_float64(precision.with_room(model))
    )


def _settled(climb: Any, start: Tree, dataset: Dataset, may_grow: bool, frozen: Frozen) -> Fit[Any]:
    """A fit is run again from its start in float64, or from its end with longer durations, until neither is needed."""
    while True:
        with dataset.scope():
            try:
                fit = climb(parameters.cast(start, dataset.dtype), dataset)
                if dataset.dtype == np.float32 and (fit.decreased or is_strained(fit.model, fit.collapsed, dataset)):
                    raise Unresolved
            except Unresolved:
                dataset = dataset.in_float64
                continue
            if not (may_grow and (grown := _grown(fit.model, dataset, frozen))):
                return fit
            start = grown


def _grown(model: Model, dataset: Dataset, frozen: Frozen) -> Model | None:
    """The model with twice its default `max_duration`, if too many visits outlast that."""
    longest = min(2 * model.longest, int(dataset.lengths.max()), MAX_DURATION)
    if not isinstance(model, HSMM) or longest <= model.longest or not getattr(model.durations, "grows", False):
        return None
    if not all(x is True for x in jax.tree.leaves(free_mask(model, frozen).durations)):
        return None
    anchored = frames.anchor(model, free_mask(model, frozen), *dataset.frames)[0]
    visits = np.asarray(dataset.expect(anchored, steps.totals, anchored)[1].counts.log_durations)
    pressed = (visits[:, -1] > PRESSING * visits.sum(1)) & (visits[:, -1] >= FEWEST_VISITS)
    return model.edit(durations=model.durations.grown(longest)) if pressed.any() else None


def _require_determined(model: Model, dataset: Dataset, frozen: Frozen, prior: Prior | None) -> None:
    """A matrix for each step is fitted to one move of each sequence, so it takes many sequences, or a prior."""
    if not model.listed:
        return
    if prior is not None and np.any(prior.transitions):
        return
    free: Any = np.broadcast_to(free_mask(model, frozen).transitions, model.transitions.shape).any((1, 2))
    moves = len(dataset.lengths) - np.searchsorted(np.sort(dataset.lengths), np.arange(1, len(free) + 1), "right")
    if (few := np.flatnonzero(free & (moves < model.num_states**2))).size:
        raise ValueError(
            f"transitions has a matrix for each step, but only {moves[few[0]]} of the sequences take step {few[0]}, "
            f'and it takes {model.num_states**2} or more to determine one. Pass frozen="transitions" to keep them, '
            "or use one matrix, transitions.Logistic or a Prior"
        )
