"""The two steps of EM. Batch and online EM share the second."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxhmm import engine, parameters
from jaxhmm.constraints import normalise
from jaxhmm.emissions import Emission
from jaxhmm.models import HSMM, Model
from jaxhmm.models.base import flatten
from jaxhmm.models.data import Batch

BLOCK = 4096  # observations whose statistics are summed at once: this bounds memory and rounding


class Totals(NamedTuple):
    """Expected sufficient statistics."""

    counts: engine.Dynamics  # each field holds the expected uses of that weight
    weight: Array  # (K,) the observations of each state
    statistics: Any  # the emissions'


@eqx.filter_jit
def e_step(model: Model, batch: Batch) -> tuple[Array, Totals]:
    """Each sequence's log-likelihood, and the batch's statistics: the former's gradient by the log-weights."""
    batch = parameters.cast(batch, model.initial.dtype)
    log_probs, pull = jax.vjp(lambda *x: engine.log_prob(*x, batch.lengths), model.dynamics(), model.scores(batch))
    counts, states = pull(jnp.ones_like(log_probs))
    flat = flatten(batch)
    return log_probs, Totals(counts, *emission_totals(model.emissions, flat, states.reshape(len(flat.y), -1)))


def emission_totals(emissions: Emission, flat: Batch, states: Array) -> tuple[Array, Any]:
    """The weight and statistics of N observations, given their (N, K) posteriors."""
    y, seen = emissions.observed(flat.y)
    columns = y, jnp.where(seen[:, None], states, 0), flat.inputs

    def block(columns: tuple[Array, Array, Array | None]) -> tuple[Array, Any]:
        return columns[1].sum(0), emissions.statistics(*columns)

    if len(y) <= BLOCK:
        return block(columns)
    index = jnp.arange(BLOCK)

    def block_at(start: Array) -> tuple[Array, Any]:
        begin = jnp.minimum(start, len(y) - BLOCK)  # the last block overlaps the one before
        y_, weights, inputs = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, begin, BLOCK), columns)
        return block((y_, jnp.where((begin + index >= start)[:, None], weights, 0), inputs))

    return jax.tree.map(lambda x: x.sum(0), jax.lax.map(block_at, jnp.arange(0, len(y), BLOCK)))


def m_step(model: Model, totals: Totals, free: Any, spread: Array, least: Any = 0.0) -> tuple[Model, Array]:
    """The model that best fits `totals`, and which states are at their floor.

    Parameters that are not `free` stay, and so do the emissions of a state whose weight is at most `least`.
    """
    smallest = float(jnp.finfo(totals.weight.dtype).tiny) ** 0.5  # so that dividing by it has a finite derivative
    visited = model.emissions.for_states(totals.weight > jnp.maximum(least, smallest))
    free = free.replace(emissions=parameters.map_parameters(_both, model.emissions, free.emissions, visited))
    emissions = model.emissions.m_step(jnp.maximum(totals.weight, smallest), totals.statistics, free.emissions)
    emissions, collapsed = emissions.floored(spread)
    counts = totals.counts
    new = model.replace(
        initial=normalise(counts.log_initial, model.initial, free.initial),
        transitions=normalise(counts.log_transitions, model.transitions, free.transitions),
        emissions=emissions,
    )
    if isinstance(model, HSMM) and any(x is not False for x in jax.tree.leaves(free.durations)):
        assert counts.log_durations is not None
        new = new.replace(durations=model.durations.m_step(counts.log_durations, counts.log_tail, free.durations))
    return restore(model, new, free), collapsed & (totals.weight > jnp.maximum(least, smallest))


def restore(old: Any, new: Any, free: Any) -> Any:
    """`new`, with the values of `old` wherever it is not `free`."""
    return parameters.map_parameters(
        lambda _, __, old, new, free: (new if free else old) if isinstance(free, bool) else jnp.where(free, new, old),
        old,
        new,
        free,
    )


def _both(_: Any, __: Any, ___: Array, free: Any, visited: Array) -> Any:
    return free is not False and visited & free
