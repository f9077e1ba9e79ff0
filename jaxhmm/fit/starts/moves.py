"""From a fitted transition matrix to a family of transitions."""

import itertools

import numpy as np

from jaxhmm.models import Model
from jaxhmm.transitions import Transition

MOST_PERMUTED = 7  # states, all of whose orders are compared


def family(kind: type[Transition] | Transition, states: int, inputs: np.ndarray | None) -> Transition:
    """`kind` is the `transitions` of `initialize`."""
    if isinstance(kind, type) and issubclass(kind, Transition):
        if inputs is None:
            raise ValueError(f"{kind.__name__} transitions need inputs")
        return kind.like(states, inputs)
    if not isinstance(kind, Transition):
        raise TypeError(f"transitions must be a class from jaxhmm.transitions, or an instance; got {kind!r}")
    return kind


def with_family(model: Model, template: Transition, inputs: np.ndarray | None) -> Model:
    return model.replace(transitions=template.resembling(np.asarray(model.transitions, float), inputs))


def orders(model: Model, template: Transition) -> list[tuple[int, ...]]:
    """The few numberings of the model's states under which the template allows most of its moves."""
    matrix, possible, states = np.asarray(model.transitions), template.possible_moves(), model.num_states
    if possible[~np.eye(states, dtype=bool)].all() or states > MOST_PERMUTED:
        return [tuple(range(states))]
    every = itertools.permutations(range(states))
    return sorted(every, key=lambda order: matrix[np.ix_(order, order)][~possible].sum().round(6))[: 2 * states]
