"""The hidden semi-Markov model."""

from typing import Any, Literal

import equinox as eqx
from jax import Array

from jaxhmm import parameters
from jaxhmm._utils import checks
from jaxhmm._utils.checks import Numbers
from jaxhmm.constraints import NON_NEGATIVE, SIMPLEX, SIMPLEX_OR_ZERO
from jaxhmm.durations import Duration
from jaxhmm.emissions import Emission
from jaxhmm.models.base import Model
from jaxhmm.parameters import Field, parameter
from jaxhmm.transitions import Rates, Stationary, Transition


class HSMM(Model):
    """A hidden semi-Markov model, in which each visit to a state lasts a drawn number of steps.

    Attributes:
        initial: (K,) the distribution of the first visit's state, or "stationary", which starts part-way through one.
        transitions: (K, K); `transitions[i, j]` is from i to j. A row sums to 1 or is all zero. A
            transition from a state to itself starts a new segment. They may also be (T - 1, K, K), or a family
            from `jaxhmm.transitions`.
        durations: A family from `jaxhmm.durations`. Visits of no steps are summed out.
        emissions: A family from `jaxhmm.emissions`.
        final: (K,) or None: unnormalised weights of the last segment's state.
        censored: Whether the last segment may go on beyond the data, so that d steps of it weigh
            P(duration >= d). Otherwise it ends where they do.

    Example:
        >>> durations = jh.durations.Poisson(rate=[9.0, 4.0], max_duration=30)
        >>> jh.HSMM([0.5, 0.5], [[0, 1], [1, 0]], durations, jh.emissions.Gaussian([0.0, 2.0], 1.0)).longest
        30
    """

    initial: Field[Numbers | Literal["stationary"] | Stationary, Any] = parameter(SIMPLEX, {"stationary": Stationary()})
    transitions: Field[Numbers | Transition, Any] = parameter(SIMPLEX_OR_ZERO)
    durations: Duration
    emissions: Emission
    final: Field[Numbers | None, Array | None] = parameter(NON_NEGATIVE, default=None)
    censored: bool = eqx.field(default=True, static=True, converter=bool)

    def check_shapes(self) -> None:
        super().check_shapes()
        if isinstance(self.transitions, Rates):
            raise ValueError("Rates go with an HMM: an HSMM counts its durations in steps, not in time")
        self._check_family("durations", Duration)
        if self.durations.num_states != self.num_states:
            raise ValueError(f"durations has {self.durations.num_states} states, but emissions has {self.num_states}")
        if self.stationary and (tail := self.durations.log_table()[1]) is not None:
            checks.require("durations", tail[:, 0], tail[:, 0] > -float("inf"), "end some time, for a stationary start")

    @property
    def longest(self) -> int:
        return max(int(self.durations.limits.max()), 1)

    def _segments(self) -> dict[str, Any]:
        table, tail = parameters.cast(self.durations.log_table(), self.dtype)
        return {
            "log_durations": table,
            "log_tail": tail,
            "censored": self.censored,
            "empty_visits": self.durations.may_be_empty,
        }
