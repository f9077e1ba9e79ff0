"""The start that transitions imply."""

import equinox as eqx

from jaxhmm._utils import checks
from jaxhmm.parameters import Parameters


class Stationary(Parameters):
    """A start as if the process had run for ever. `initial="stationary"` is short for `Stationary()`.

    Where transitions depend on covariates, each sequence's past is taken to repeat its first `period` rows of them.

    Attributes:
        period: 1 to hold the covariates at their first values; or the steps in a cycle, such as 24 for hourly data.

    Example:
        >>> moves = jh.transitions.Logistic([[0, -2], [-1, 0]], [[[0], [1.5]], [[0], [0]]])
        >>> model = jh.HMM(jh.transitions.Stationary(period=24), moves, jh.emissions.Poisson([1.0, 9.0]))
        >>> model.sample(jax.random.key(0), 48, inputs=np.sin(np.arange(48) * np.pi / 12)).states.shape
        (48,)
    """

    period: int = eqx.field(default=1, static=True)

    def check_shapes(self) -> None:
        checks.count("period", self.period, least=1)

    def __repr__(self) -> str:
        return "'stationary'" if self.period == 1 else f"Stationary(period={self.period})"
