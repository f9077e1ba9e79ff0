"""Expectation-maximisation over a whole data set."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import frames, parameters, scoring
from jaxhmm._utils import progress
from jaxhmm._utils.checks import Numbers
from jaxhmm._utils.compiling import Effort, compiled
from jaxhmm.backends import Name
from jaxhmm.fit import restarts, steps, stopping
from jaxhmm.fit.dataset import Batches, Dataset, require_possible
from jaxhmm.fit.frozen import Frozen, free_mask, num_parameters
from jaxhmm.fit.objective import Objective
from jaxhmm.fit.prior import Prior
from jaxhmm.fit.result import Fit, describe
from jaxhmm.models import Model

FEW_PARAMETERS, MANY_PARAMETERS = 2**8, 2**14  # an M-step on so few is never worth optimising, and on so many always
MOST_RETREATS = 8  # times that one M-step is shortened
CHECKED_EVERY = 32  # iterations between looks at whether float32 still resolves the parameters


def fit_em[Fitted: Model](
    model: Fitted | Sequence[Fitted],
    y: Numbers | Batches,
    lengths: Numbers | None = None,
    *,
    inputs: Numbers | None = None,
    allowed: Numbers | None = None,
    weights: Numbers | None = None,
    max_iterations: int = 500,
    tolerance: float | None = 1e-4,
    frozen: Frozen = (),
    prior: Prior | None = None,
    progress_bar: bool | None = None,
    backend: Name = "auto",
) -> Fit[Fitted]:
    """Fit one model to all the sequences by EM.

    Args:
        model: Where to start. Of a list of models of one shape, the best fit is returned: the most likely of those
            in which no state collapsed, if there are any.
        y, lengths, inputs, allowed, backend: As for `model.log_prob`. `y` may also be `Batches`.
        weights: One for each sequence, which counts as that many copies of itself. Its log-likelihood does too.
        max_iterations: The most iterations to run.
        tolerance: Stop when about this many nats are left to gain in total. None runs every iteration.
        frozen: Dotted names of parameters to keep, such as "emissions.mean", or a mapping from such
            names to boolean masks of the entries or rows to keep.
        prior: A `Prior`, whose log-density is then part of `Fit.log_probs`.
        progress_bar: Whether to show one. By default, long fits do in a terminal or a notebook.

    Returns:
        The fitted `.model`, and how the fit went.

    Example:
        >>> start = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
        >>> [round(x) for x in jh.fit_em(start, [2, 1, 3, 20, 22, 18]).model.emissions.rate.tolist()]
        [2, 20]
    """
    stopping.check(max_iterations, tolerance)
    starts = restarts.check_starts(model)

    def climb(start: Model, dataset: Dataset) -> Fit[Any]:
        run = Climb(
            *frames.anchor(start, free_mask(start, frozen), *dataset.frames),
            dataset,
            prior and prior.checked(start),
            tolerance,
        )
        run.rehearse(max_iterations - 1)
        for iteration in progress.track(range(1, max_iterations + 1), max_iterations, "EM", progress_bar):
            if run.iterate(max_iterations - iteration):
                break
            due = dataset.dtype == np.float32 and (iteration % CHECKED_EVERY == 0 or run.collapsed.any())
            if due and (
                run.watch.is_adrift() or restarts.is_strained(frames.release(run.model), run.collapsed, dataset)
            ):
                raise restarts.Unresolved
        watch, unvisited = run.watch, np.asarray(run.totals.weight) < stopping.NO_WEIGHT
        message, count = describe(watch.reason(), unvisited, run.collapsed), num_parameters(start, frozen)
        fitted, log_probs = frames.release(run.model), np.array(watch.log_probs)
        return Fit(fitted, log_probs, watch.converged, message, unvisited, run.collapsed, count, watch.decreased)

    data = Dataset(starts[0], y, lengths, inputs, allowed, backend, weights)
    return restarts.best_fit(climb, starts, data, Objective(frozen, prior))


class Climb:
    """EM from one start, whose frames are set.

    Attributes:
        model: Where it has got to.
        collapsed: (K,) which of that model's states are at their floor.
        totals: Those of the last E-step.
    """

    totals: steps.Totals

    def __init__(self, model: Model, free: Any, dataset: Dataset, prior: Prior | None, tolerance: float | None):
        self.model, self.free, self.dataset, self.prior = model, free, dataset, prior
        self.watch = stopping.Watch(dataset.count, dataset.dtype, tolerance)
        self.collapsed = np.zeros(model.num_states, bool)
        self._before = model

    def iterate(self, most_left: int, retreats: int = MOST_RETREATS) -> bool:
        """An E-step and an M-step. If they show that the fit is done, the model stays, and True is returned."""
        runs = min(self.watch.foreseen(), most_left)
        log_probs, self.totals = self.dataset.expect(self.model, steps.totals, self.model, runs)
        new, collapsed, step, log_prior = self.maximise(self.totals)
        if retreats and self.watch.would_fall(log_probs.sum() + log_prior) and scoring.may_overshoot(self.model):
            self.model = scoring.shortened(self._before, self.model)
            return self.iterate(most_left, retreats - 1)
        require_possible(log_probs)
        if collapsed.any() and not self.collapsed.any() and not self.watch.log_probs:
            # A start below the floors is likelier than any model that the M-step may give.
            self.model, self.collapsed = (
                eqx.combine(_floored(self.model, self.free, self.dataset.spread), new),
                collapsed,
            )
            return self.iterate(most_left)
        if self.watch.em_is_done(log_probs.sum() + log_prior, step, at_floor=bool(self.collapsed.any())):
            return True
        self._before, self.model, self.collapsed = self.model, new, collapsed
        return False

    def rehearse(self, most_left: int = 0) -> None:
        """Compile an iteration's programs side by side."""
        runs = min(self.watch.foreseen(), most_left)
        if (totals := self.dataset.rehearse(self.model, steps.totals, self.model, runs)) is not None:
            self._m_step(totals)

    def maximise(self, totals: steps.Totals) -> tuple[Model, np.ndarray, float, float]:
        """The M-step's model, its collapsed states, the size of its largest move, and the present log-prior."""
        (leaves, structure), (arrays, report) = jax.tree.flatten(self.model), self._m_step(totals)
        new = jax.tree.unflatten(structure, [old if x is None else x for old, x in zip(leaves, arrays, strict=True)])
        report = np.asarray(report)
        return new, report[2:] > 0, float(report[0]), float(report[1])

    def _m_step(self, totals: steps.Totals) -> Any:
        size = sum(getattr(x, "size", 0) for x in jax.tree.leaves(self.model))
        small = not self.model.longest and size <= FEW_PARAMETERS
        effort = Effort.LEAST if small else self.dataset.effort if size <= MANY_PARAMETERS else Effort.FULL
        return _maximise(self.model, totals, self.free, self.dataset.spread, self.prior, effort=effort)


@compiled
def _maximise(model: Model, totals: steps.Totals, free: Any, spread: Array, prior: Prior | None) -> Any:
    """The new model's arrays; and in one vector, since each costs a transfer, the rest of what `maximise` gives."""

    def size(rule: Any, unit: Array, old: Array, new: Array) -> Array:
        unresolved = abs(new - old) <= 4 * jnp.finfo(old.dtype).eps * abs(old)
        return jnp.where(unresolved, 0, abs(rule.change(old, new)) / unit).ravel()

    new, collapsed = steps.m_step(model, totals if prior is None else prior.add_to(model, totals), free, spread)
    step = jnp.concatenate(parameters.floats(parameters.map_with_units(size, model, new))).max()
    log_prior = jnp.zeros_like(step) if prior is None else prior.log_density(model)
    report = jnp.concatenate([step[None], log_prior[None], collapsed.astype(step.dtype)])
    return [x if eqx.is_array(x) else None for x in jax.tree.leaves(new)], report


@compiled
def _floored(model: Model, free: Any, spread: Array) -> Model:
    floored = parameters.restore(model, model.edit(emissions=model.emissions.floored(spread)[0]), free)
    return eqx.filter(floored, eqx.is_array)
