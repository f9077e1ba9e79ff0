"""From a fitted transition matrix to a family of transitions."""

import itertools
from collections.abc import Callable

import numpy as np

from jaxhmm.models import Model
from jaxhmm.transitions import Transition
from jaxhmm.transitions.base import Recipe

Kind = type[Transition] | Recipe[Transition] | Transition

MOST_PERMUTED = 7  # states, all of whose orders are compared


def family(kind: Kind, states: int, inputs: np.ndarray | None) -> Transition:
    """`kind` is the `transitions` of `initialize`."""
    if isinstance(kind, Recipe) or (isinstance(kind, type) and issubclass(kind, Transition)):
        if inputs is None:
            raise ValueError(f"{getattr(kind, '__name__', 'these')} transitions need inputs")
        return kind.like(states, inputs)
    if not isinstance(kind, Transition):
        raise TypeError(f"transitions must be a class from jaxhmm.transitions, or an instance; got {kind!r}")
    return kind


def with_family(
    model: Model, template: Transition, inputs: np.ndarray | None, log_prob: Callable[[Model], float] | None
) -> Model:
    """The model with transitions like the template's. Given a `log_prob`, its states may be renumbered to suit them."""

    def convert(model: Model) -> Model:
        return model.replace(transitions=template.resembling(np.asarray(model.transitions, float), inputs))

    matrix, states = np.asarray(model.transitions), model.num_states
    barred = ~template.possible_moves() & ~np.eye(states, dtype=bool)
    if log_prob is None or not barred.any() or states > MOST_PERMUTED:
        return convert(model)
    # The matrix was fitted to all the sequences end to end, so it only draws up a short list.
    orders = sorted(itertools.permutations(range(states)), key=lambda x: matrix[np.ix_(x, x)][barred].sum().round(6))
    return max((convert(model.reordered(x)) for x in orders[: 2 * states]), key=lambda x: round(log_prob(x), 1))
