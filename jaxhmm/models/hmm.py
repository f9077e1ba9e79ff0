"""The hidden Markov model."""

from typing import Any, Literal

from jax import Array

from jaxhmm._utils.checks import Numbers
from jaxhmm.constraints import NON_NEGATIVE, SIMPLEX, SIMPLEX_OR_ZERO
from jaxhmm.emissions import Emission
from jaxhmm.models.base import Model
from jaxhmm.parameters import Field, parameter
from jaxhmm.transitions import Stationary, Transition


class HMM(Model):
    """A hidden Markov model.

    Attributes:
        initial: (K,) the distribution of the first observation's state, or "stationary".
        transitions: (K, K); `transitions[i, j]` is from i to j. A row sums to 1 or is all zero. They may also
            be (T - 1, K, K), or a family from `jaxhmm.transitions`.
        emissions: A family from `jaxhmm.emissions`.
        final: (K,) or None: unnormalised weights of the last state, such as a mask of those it may be.

    Example:
        >>> jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Gaussian([0.0, 2.0], 1.0)).num_states
        2
    """

    initial: Field[Numbers | Literal["stationary"] | Stationary, Any] = parameter(SIMPLEX, {"stationary": Stationary()})
    transitions: Field[Numbers | Transition, Any] = parameter(SIMPLEX_OR_ZERO)
    emissions: Emission
    final: Field[Numbers | None, Array | None] = parameter(NON_NEGATIVE, default=None)

    def _segments(self) -> dict[str, Any]:
        return {}
