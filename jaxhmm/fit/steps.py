"""The two steps of EM. Batch and online EM share the second."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxhmm import parameters
from jaxhmm._utils.blocks import summed_by_blocks
from jaxhmm._utils.compiling import compiled
from jaxhmm.emissions import Emission
from jaxhmm.emissions.base import least_weight
from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.engine.lattice import Expected
from jaxhmm.fit import process
from jaxhmm.models import Model, positions, tasks
from jaxhmm.models.data import Batch
from jaxhmm.transitions import Transition

BLOCK = 4096  # observations whose statistics are summed at once


class Totals(NamedTuple):
    """Expected sufficient statistics."""

    counts: Dynamics  # each field holds the expected uses of that weight
    weight: Array  # (K,) the observations of each state
    statistics: Any  # the emissions'
    regression: Any = None  # those of a family of transitions


@compiled
def totals(model: Model, batch: Batch, dynamics: Dynamics, found: Expected) -> Totals:
    """The E-step's statistics, from what a back end found on the lattice of this batch and `dynamics`."""
    flat = positions.flatten(model.emissions, parameters.cast(batch, model.dtype))
    (counts, states), regression = tasks.counts_of(dynamics, found), None
    if isinstance(model.transitions, Transition):
        counts, regression = _transition_totals(model, flat.inputs, counts)
    weight, statistics = emission_totals(model.emissions, flat, states.reshape(len(flat.y), model.num_states))
    return Totals(counts, weight, statistics, regression)


def emission_totals(emissions: Emission, flat: Batch, states: Array) -> tuple[Array, Any]:
    """The weight and statistics of N observations, given their (N, K) posteriors."""
    return summed_by_blocks(
        lambda weights, y, inputs: emissions.totals(y, weights, inputs), BLOCK, states, flat.y, flat.inputs
    )


def m_step(model: Model, totals: Totals, free: Any, spread: Array, least: Any = 0.0) -> tuple[Model, Array]:
    """The model that best fits `totals`, and which states are at their floor.

    Parameters that are not `free` stay, and so do the emissions of a state whose weight is at most `least`.
    """
    emissions = model.emissions.updated(totals.weight, totals.statistics, free.emissions, least)
    emissions, collapsed = emissions.floored(spread)
    new = process.m_step(model, totals.counts, totals.regression, free).edit(emissions=emissions)
    visited = totals.weight > jnp.maximum(least, least_weight(totals.weight))
    return parameters.restore(model, new, free), collapsed & visited


def _transition_totals(model: Model, inputs: Array | None, counts: Dynamics) -> tuple[Dynamics, Any]:
    """The counts, summed over all positions, and the statistics of a family of transitions, for (N, P) `inputs`."""

    def statistics(moves: Array, inputs: Array) -> Any:
        moves = moves.reshape(-1, *moves.shape[-2:])
        inputs = inputs.reshape(len(moves), inputs.shape[-1])
        return summed_by_blocks(lambda x, y: model.transitions.statistics(y, x), BLOCK, moves, inputs)

    moves, first = counts.log_transitions, counts.log_initial
    inputs = (
        inputs.reshape(*moves.shape[:-2], -1) if model.varying and inputs is not None else jnp.zeros(0, model.dtype)
    )
    found = statistics(moves, inputs)
    if model.stationary:
        cycle, weights = model.opening(inputs)
        own = dataclasses.replace(
            counts,
            log_initial=weights.log_initial,
            log_transitions=jnp.zeros_like(weights.log_transitions),
            in_progress=False,
        )
        own = process.with_start(weights, own, first)
        found = jax.tree.map(jnp.add, found, statistics(own.log_transitions, cycle))
        counts = dataclasses.replace(counts, log_durations=own.log_durations, log_tail=own.log_tail)
    first, moves = first.reshape(-1, model.num_states).sum(0), moves.reshape(-1, *moves.shape[-2:]).sum(0)
    return dataclasses.replace(counts, log_initial=first, log_transitions=moves), found
