"""What a model's methods return, beside the engine's own results."""

from typing import Any, NamedTuple

from jax import Array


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
    """

    window: Array
    past: Any = None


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
    durations: Any
    tail: Any
