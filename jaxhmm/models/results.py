"""What a model's methods return, beside the engine's own results."""

from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple, Protocol, cast, overload

import numpy as np
from jax import Array

from jaxhmm._utils.checks import Numbers


class Sample(NamedTuple):
    """A draw from a model.

    If the chain leaves a state that has no transitions, the states that follow are -1, and the
    observations NaN (-1 if they are integers).

    Attributes:
        states: (T,).
        observations: (T, *event).
    """

    states: Array
    observations: Array


class FilterState(NamedTuple):
    """All that a filter needs of the past.

    Attributes:
        window: (..., R, K) the engine's state.
        past: (..., lags, *event) the last observations, if the emissions depend on them.
        started: (...) whether there was any position yet, if the transitions vary. The start may depend on the first.
    """

    window: Array
    past: Array | None = None
    started: Array | None = None


class Counts(NamedTuple):
    """How often each event is expected to have happened in a sequence, given its observations.

    Attributes:
        initial: (..., K) that the first visit is to each state.
        transitions: (..., K, K).
        durations: (..., K, D + 1) visits of each length, or None for an HMM. With a tail the last column is for D
            steps or more. A censored last segment is shared among the lengths that it could reach.
        tail: (..., K, 2) or None: the steps in the geometric tail at which a segment ended, and went on.
    """

    initial: Array
    transitions: Array
    durations: Array | None
    tail: Array | None


Sequences = list[Array] | list[np.ndarray]


class Method[**Options, Result](Protocol):
    """To a type checker, a method that gives a result for an array and a list of them for a list of sequences."""

    @overload
    def __call__(self, y: Sequences, *args: Options.args, **kwargs: Options.kwargs) -> list[Result]: ...

    @overload
    def __call__(self, y: Numbers, *args: Options.args, **kwargs: Options.kwargs) -> Result: ...


def for_each_sequence[**Options, Result](
    method: Callable[Concatenate[Any, Numbers, Options], Result],
) -> Method[Options, Result]:
    """Give a method the type `Method`. It is not changed."""
    return cast(Method[Options, Result], method)
