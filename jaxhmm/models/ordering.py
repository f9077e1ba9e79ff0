"""The same model, with its states numbered in another order."""

import dataclasses
import itertools
from typing import Any, cast

import equinox as eqx
import jax
import numpy as np
from jax import Array

from jaxhmm import durations, emissions, parameters, transitions
from jaxhmm._utils import checks
from jaxhmm._utils.checks import Numbers
from jaxhmm.models.structure import Structure
from jaxhmm.parameters import Parameters


def reordered[Whole: Structure](model: Whole, order: Numbers) -> Whole:
    index, states = np.array(checks.integers("order", order)), model.num_states
    if sorted(index) != list(range(states)):
        raise ValueError(f"order must hold each of the states 0 to {states - 1} once, got {index.tolist()}")
    if model.stacked:
        raise ValueError("this is a stack of models; reorder each, or use jax.vmap")
    changes = {}
    for name, value in parameters.fields(model).items():
        if isinstance(value, emissions.Emission | durations.Duration | transitions.Transition):
            changes[name] = _family(value, index)
        elif eqx.is_array(value):
            changes[name] = value[..., index, :][..., index] if name == "transitions" else value[index]
    return model.edit(**changes)


def can_reorder(part: Parameters) -> bool:
    """Whether it is known which axes of the part's own arrays belong to the states."""
    return type(part).__module__.startswith("jaxhmm.") or hasattr(part, "reordered")


def _family(family: Any, index: np.ndarray) -> Any:
    """The family of these states, which for durations may be only some."""
    if not can_reorder(family):
        raise TypeError(f"to reorder the states, {type(family).__name__} needs a method reordered(order)")
    if hasattr(family, "reordered"):
        return family.reordered(index)
    if isinstance(family, emissions.Shared):
        return family.edit(index=tuple(family.index[k] for k in index))
    if isinstance(family, emissions.Mixture):
        components = np.arange(family.weights.size).reshape(family.weights.shape)[index]
        return family.edit(weights=family.weights[index], family=_family(family.family, components.ravel()))
    if isinstance(family, durations.Mixed):
        owners = [(number, k) for number, part in enumerate(family.parts) for k in range(part.num_states)]
        runs = itertools.groupby((owners[k] for k in index), lambda owner: owner[0])
        return family.edit(parts=tuple(_family(family.parts[n], np.array([k for _, k in run])) for n, run in runs))
    return family.edit(**{x.name: _field(family, x, index) for x in dataclasses.fields(family)})


def _field(family: Any, field: dataclasses.Field[Any], index: np.ndarray) -> Any:
    value, is_square = getattr(family, field.name), isinstance(family, transitions.Transition)
    if field.name == "possible" and value is not None:
        return tuple(tuple(value[i][j] for j in index) for i in index)
    if field.metadata.get("static"):  # a tuple among a duration's options has an entry for each state
        is_listed = isinstance(family, durations.Duration) and isinstance(value, tuple) and len(value) > 1
        return tuple(value[k] for k in index) if is_listed else value
    if isinstance(family, emissions.Emission) and eqx.is_array(value):
        is_per_state = getattr(family.for_states(cast(Array, np.ones(family.num_states, bool))), field.name).ndim
        return value[index] if is_per_state else value

    def take(x: Any) -> Any:
        if isinstance(x, Parameters):
            return _family(x, index)
        return x if not np.ndim(x) else x[index][:, index] if is_square else x[index]

    return jax.tree.map(take, value, is_leaf=lambda x: isinstance(x, Parameters))
