"""Deciding when a fit has converged."""

import math
from typing import Any

import numpy as np

from jaxhmm import checks

NO_WEIGHT = 1e-3  # observations
WINDOW = 5  # iterations over which a gradient fit must have stopped gaining
SLOWEST_RATE = 0.999


def check(max_iterations: int, tolerance: float | None) -> None:
    checks.count("max_iterations", max_iterations, least=1)
    if tolerance is not None and not (isinstance(tolerance, int | float | np.floating) and tolerance >= 0):
        raise ValueError(f"tolerance must be a number of nats that is not negative, or None, got {tolerance!r}")


class Watch:
    """Follows the log-likelihood of a fit to `count` observations."""

    def __init__(self, count: int, dtype: Any, tolerance: float | None):
        self.count, self.epsilon, self.tolerance = count, float(np.finfo(dtype).eps), tolerance
        self.log_probs: list[float] = []
        self.steps: list[float] = []
        self.converged = self.decreased = False

    def em_is_done(self, log_prob: float, step: float) -> bool:
        """Note an iteration of EM, whose next step has the size `step`.

        EM converges linearly, so what is left to gain is the last gain over 1 less the rate. Once
        gains sink into rounding, as they soon do in float32, count * step**2 stands in for them.
        """
        self.log_probs.append(log_prob)
        self.steps.append(step)
        if len(self.log_probs) < 2:
            return False
        gain = log_prob - self.log_probs[-2]
        self.decreased |= bool(gain < -4 * self._rounding())
        if self.tolerance is None or self.decreased:
            return self.tolerance is not None
        if abs(gain) <= self._rounding():
            gain = min(self._rounding(), self.count * step**2)
        rate = min(step / self.steps[-2], SLOWEST_RATE) if step > 32 * self.epsilon and self.steps[-2] else 0
        self.converged = bool(abs(gain) / (1 - rate**2) <= self.tolerance or step <= 4 * self.epsilon)
        return self.converged

    def ascent_is_done(self, log_prob: float, slope: float) -> bool:
        """Note an iteration of gradient ascent. `slope` is the gradient's norm per observation."""
        self.log_probs.append(log_prob)
        if self.tolerance is None or len(self.log_probs) <= WINDOW:
            return False
        slack = max(self.tolerance, self._rounding())
        # A flat likelihood alone could be a learning rate that is too small.
        self.converged = bool(np.ptp(self.log_probs[-WINDOW - 1 :]) <= slack and self.count * slope**2 / 2 <= slack)
        return self.converged

    def reason(self) -> str:
        iterations = len(self.log_probs)
        if self.decreased:
            fall = -np.diff(self.log_probs).min()
            return f"the likelihood fell by {fall:.3g} nats within {iterations} iterations"
        if self.converged:
            return f"converged after {iterations} iterations"
        return f"stopped at max_iterations={iterations}" + ("" if self.tolerance is None else " without converging")

    def _rounding(self) -> float:
        return 4 * self.epsilon * (math.fabs(self.log_probs[-1]) + self.count)
