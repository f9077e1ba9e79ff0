"""Deciding when a fit has converged."""

import math
from typing import Any

import numpy as np

from jaxhmm._utils import checks
from jaxhmm.constraints import ROUNDING

NO_WEIGHT = 1e-3  # observations
WINDOW = 5  # iterations over which a gradient fit must have stopped gaining
SLOWEST_RATE = 0.999
FORESIGHT = 4  # times the iterations so far. An early plateau would promise thousands more


def check(max_iterations: int, tolerance: float | None) -> None:
    checks.count("max_iterations", max_iterations, least=1)
    if tolerance is not None and not (isinstance(tolerance, int | float | np.floating) and tolerance >= 0):
        raise ValueError(f"tolerance must be a number of nats that is not negative, or None, got {tolerance!r}")


class Watch:
    """Follows the log-likelihood of a fit to `count` observations."""

    def __init__(self, count: float, dtype: Any, tolerance: float | None):
        self.count, self.epsilon, self.tolerance = count, float(np.finfo(dtype).eps), tolerance
        self.log_probs: list[float] = []
        self.steps: list[float] = []
        self.left = math.inf  # nats, as estimated at the last iteration
        self.converged = self.decreased = False

    def em_is_done(self, log_prob: float, step: float, at_floor: bool = False) -> bool:
        """Note an iteration of EM, whose next step has the size `step`.

        EM converges linearly, so what is left to gain is the last gain over 1 less the rate. Once gains sink into
        rounding, as they soon do in float32, count * step**2 stands in for them. `at_floor`, a variance is so small
        that even float64 rounds the likelihood as float32 would.
        """
        self.log_probs.append(log_prob)
        self.steps.append(step)
        if len(self.log_probs) < 2:
            return False
        gain, rounding = log_prob - self.log_probs[-2], self._rounding(at_floor)
        self.decreased |= bool(gain < -4 * rounding)
        if self.tolerance is None or self.decreased:
            return self.tolerance is not None
        if abs(gain) <= rounding:
            gain = min(rounding, self.count * step**2)
        left = abs(gain) / (1 - self._rate() ** 2)
        # A slow direction shows in the rate only once the fast ones have died down, so one low estimate is not enough.
        self.converged = bool(max(left, self.left) <= self.tolerance or step <= 4 * self.epsilon)
        self.left = left
        return self.converged

    def would_fall(self, log_prob: float) -> bool:
        """Whether this is below the last log-likelihood by more than rounding, or is NaN."""
        return bool(self.log_probs) and not log_prob >= self.log_probs[-1] - 2 * self._rounding()

    def is_adrift(self) -> bool:
        """Whether rounding drives EM's steps: they keep their size, yet bring none of the gain that they should."""
        recent = 4 * WINDOW
        if self.converged or self.tolerance is None or len(self.steps) < recent:
            return False
        promising = math.sqrt(self._rounding() / self.count)
        flat = np.ptp(self.log_probs[-recent:]) <= self._rounding()
        return bool(flat and np.mean(self.steps[-WINDOW:]) >= np.mean(self.steps[-recent:-WINDOW]) / 2 > promising)

    def foreseen(self) -> float:
        """About how many more iterations EM will take."""
        if self.tolerance is None:
            return math.inf
        if len(self.steps) <= WINDOW or not self._rate() or not self.left > self.tolerance > 0:
            return 0
        needed = math.log(self.tolerance / self.left) / math.log(self._rate() ** 2)
        return min(needed, FORESIGHT * len(self.steps))

    def has_stalled(self, log_prob: float, slope: float) -> bool:
        """Note an iteration of gradient ascent. `slope` is the gradient's norm per observation."""
        self.log_probs.append(log_prob)
        if self.tolerance is None or len(self.log_probs) <= WINDOW:
            return False
        slack = max(self.tolerance, self._rounding())
        # A flat likelihood alone could be a learning rate that is too small.
        return bool(np.ptp(self.log_probs[-WINDOW - 1 :]) <= slack and self.count * slope**2 / 2 <= slack)

    def reason(self) -> str:
        iterations = len(self.log_probs)
        if self.decreased:
            fall = -np.diff(self.log_probs).min()
            return f"the likelihood fell by {fall:.3g} nats within {iterations} iterations"
        if self.converged:
            return f"converged after {iterations} iterations"
        return f"stopped at max_iterations={iterations}" + ("" if self.tolerance is None else " without converging")

    def _rate(self) -> float:
        """By how much EM's steps shrink: the slower of the last ratio and, since rounding shakes that, a longer one."""
        if self.steps[-1] <= 32 * self.epsilon or not min(self.steps[-WINDOW - 1 :]):
            return 0
        spans = 1, min(WINDOW, len(self.steps) - 1)
        return min(max((self.steps[-1] / self.steps[-1 - n]) ** (1 / n) for n in spans), SLOWEST_RATE)

    def _rounding(self, at_floor: bool = False) -> float:
        return 4 * (ROUNDING if at_floor else self.epsilon) * (math.fabs(self.log_probs[-1]) + self.count)
