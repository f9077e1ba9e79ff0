"""The hidden semi-Markov model."""

import equinox as eqx
from jax import Array

from jaxhmm import engine
from jaxhmm.constraints import NON_NEGATIVE, SIMPLEX, SIMPLEX_OR_ZERO
from jaxhmm.durations import Duration
from jaxhmm.emissions import Emission
from jaxhmm.models.base import Model
from jaxhmm.parameters import parameter


class HSMM(Model):
    """A hidden semi-Markov model, in which each visit to a state lasts a drawn number of steps.

    Attributes:
        initial: (K,) the law of the first visit's state.
        transitions: (K, K); `transitions[i, j]` is from i to j. A row sums to 1 or is all zero. A
            transition from a state to itself starts a new segment.
        durations: A family from `jaxhmm.durations`. Visits of no steps are summed out.
        emissions: A family from `jaxhmm.emissions`.
        final: (K,) or None: unnormalised weights of the last segment's state.
        censored: Whether the last segment may go on beyond the data, so that d steps of it weigh
            P(duration >= d). Otherwise it ends where they do.
    """

    initial: Array = parameter(SIMPLEX)
    transitions: Array = parameter(SIMPLEX_OR_ZERO)
    durations: Duration
    emissions: Emission
    final: Array | None = parameter(NON_NEGATIVE, default=None)
    censored: bool = eqx.field(default=True, static=True, converter=bool)

    def check_shapes(self) -> None:
        super().check_shapes()
        self._check_family("durations", Duration)

    def dynamics(self) -> engine.Dynamics:
        table, tail = self.durations.log_table()
        return engine.Dynamics(**self._log_weights(), log_durations=table, log_tail=tail, censored=self.censored)
