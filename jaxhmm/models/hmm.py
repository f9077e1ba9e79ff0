"""The hidden Markov model."""

from typing import Any

from jax import Array

from jaxhmm.constraints import NON_NEGATIVE, SIMPLEX_OR_ZERO
from jaxhmm.emissions import Emission
from jaxhmm.models.base import Model, initial_field
from jaxhmm.parameters import parameter


class HMM(Model):
    """A hidden Markov model.

    Attributes:
        initial: (K,) the law of the first observation's state, or "stationary".
        transitions: (K, K); `transitions[i, j]` is from i to j. A row sums to 1 or is all zero. They vary if
            they are (T - 1, K, K), or a `jaxhmm.transitions.Logistic`.
        emissions: A family from `jaxhmm.emissions`.
        final: (K,) or None: unnormalised weights of the last state, such as a mask of those it may be.
    """

    initial: Any = initial_field()
    transitions: Any = parameter(SIMPLEX_OR_ZERO)
    emissions: Emission
    final: Array | None = parameter(NON_NEGATIVE, default=None)

    def _segments(self) -> dict[str, Any]:
        return {}
