"""The hidden Markov model."""

from jax import Array

from jaxhmm import engine
from jaxhmm.constraints import NON_NEGATIVE, SIMPLEX, SIMPLEX_OR_ZERO
from jaxhmm.emissions import Emission
from jaxhmm.models.base import Model
from jaxhmm.parameters import parameter


class HMM(Model):
    """A hidden Markov model.

    Attributes:
        initial: (K,) the law of the first observation's state.
        transitions: (K, K); `transitions[i, j]` is from i to j. A row sums to 1 or is all zero.
        emissions: A family from `jaxhmm.emissions`.
        final: (K,) or None: unnormalised weights of the last state, such as a mask of those it may be.
    """

    initial: Array = parameter(SIMPLEX)
    transitions: Array = parameter(SIMPLEX_OR_ZERO)
    emissions: Emission
    final: Array | None = parameter(NON_NEGATIVE, default=None)

    def dynamics(self) -> engine.Dynamics:
        return engine.Dynamics(**self._log_weights())
