"""A stable order for the states of automatic fits: by the mean of the observations' first coordinate."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import parameters
from jaxhmm._utils.compiling import compiled
from jaxhmm.emissions import weighted_sum
from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.engine.lattice import Expected
from jaxhmm.fit.dataset import Dataset
from jaxhmm.fit.objective import Objective
from jaxhmm.fit.result import Fit, describe
from jaxhmm.models import Model, ordering, tasks
from jaxhmm.models.data import Batch


class Unnumbered(list[Model]):
    """Starts in which the states' numbers mean nothing, so that a fitter may put the winner's in order."""


jax.tree_util.register_pytree_node(
    Unnumbered, lambda starts: (list(starts), None), lambda _, starts: Unnumbered(starts)
)


def is_exchangeable(template: Model) -> bool:
    """Whether nothing tells the template's states apart, and they can be reordered."""
    if not all(map(ordering.can_reorder, parameters.parts(template))):
        return False
    template = jax.device_get(template)
    return bool(eqx.tree_equal(template, template.reordered(np.roll(np.arange(template.num_states), 1))))


def in_order(fit: Fit[Any], dataset: Dataset, objective: Objective) -> Fit[Any]:
    """The fit with its states in order, unless some argument of the fitter refers to them by number."""
    if objective.prior is not None or objective.penalty is not None or isinstance(objective.frozen, Mapping):
        return fit
    if not all(map(ordering.can_reorder, parameters.parts(fit.model))):
        return fit
    with dataset.scope():
        sums, weights, labelled = dataset.expect(fit.model, _levels, fit.model)[1]
    order = np.argsort(np.asarray(sums) / np.maximum(np.asarray(weights), 1e-30), kind="stable")
    if labelled or (np.diff(order) > 0).all():
        return fit
    unvisited, collapsed = fit.unvisited[order], fit.collapsed[order]
    reason = fit.message.removesuffix(describe("", fit.unvisited, fit.collapsed))
    model, message = jax.device_get(fit.model).reordered(order), describe(reason, unvisited, collapsed)
    return dataclasses.replace(fit, model=model, message=message, unvisited=unvisited, collapsed=collapsed)


@compiled
def _levels(model: Model, batch: Batch, dynamics: Dynamics, found: Expected) -> tuple[Array, Array, Array]:
    """Each state's sum of the first coordinate, and its weight; and whether any states were known."""
    states = tasks.counts_of(dynamics, found)[1].reshape(-1, model.num_states)
    first, missing = (x.reshape(len(states), -1)[:, :1] for x in (batch.y, model.emissions.is_missing(batch.y)))
    weights = jnp.where(missing, 0, states)
    return weighted_sum(weights, first), weights.sum(0), jnp.asarray(batch.allowed is not None, states.dtype)
