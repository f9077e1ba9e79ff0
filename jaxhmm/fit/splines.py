"""Penalised splines (Eilers and Marx, 1996): many B-splines, and a penalty on their coefficients' roughness."""

import numpy as np

from jaxhmm._utils import checks
from jaxhmm._utils.checks import Numbers

DEGREE = 3


class Spline:
    """The covariates of a smooth function of one variable, and the penalty that keeps it smooth.

    The function is `spline(x) @ coefficients`. It averages 0 over the given `x`, so it goes beside an intercept.
    Beyond their range it is a straight line.

    Args:
        x: The values of the variable in the data, in any shape. NaN is ignored.
        size: How many coefficients. The penalty sets the smoothness, so this only has to be large enough.
        period: Make the function repeat itself, such as every 24 hours.

    Attributes:
        penalty: (size, size) S, such that b S b is the sum of the squared second differences of the B-splines'
            weights. It is 0 for a straight line. `fit_laplace` takes it.

    Example:
        >>> spline = jh.Spline(np.linspace(0, 5, 50), size=8)
        >>> spline([1.0, 2.5]).shape, spline.penalty.shape
        ((2, 8), (8, 8))
    """

    def __init__(self, x: Numbers, size: int = 10, period: float | None = None):
        checks.count("size", size, least=DEGREE)
        values = _values(x)
        values = values[~np.isnan(values)]
        if not values.size or not np.ptp(values):
            raise ValueError("x must take at least two values, for a spline")
        if period is not None and not 0 < period < np.inf:
            raise ValueError(f"period must be positive and finite, got {period!r}")
        self._periodic, self._count = period is not None, size + 1  # centring takes one B-spline's freedom
        self._low, self._width = (float(values.min()), float(np.ptp(values))) if period is None else (0.0, period)
        self._centring = np.linalg.qr(self._b_splines(values).mean(0)[:, None], mode="complete")[0][:, 1:]
        rows = np.concatenate([self._centring, self._centring[:2]]) if self._periodic else self._centring
        differences = np.diff(rows, 2, axis=0)
        self.penalty: np.ndarray = differences.T @ differences

    def __call__(self, x: Numbers) -> np.ndarray:
        """(..., size) the covariates at the values `x` (...)."""
        return self._b_splines(_values(x)) @ self._centring

    def _b_splines(self, x: np.ndarray) -> np.ndarray:
        from scipy.interpolate import BSpline

        intervals = self._count if self._periodic else self._count - DEGREE
        weights = np.eye(self._count)[np.arange(intervals + DEGREE) % self._count]
        splines = BSpline(np.arange(-DEGREE, intervals + DEGREE + 1) / intervals, weights, DEGREE)
        position = (x - self._low) / self._width
        if self._periodic:
            return splines(position % 1)
        inside = np.clip(position, 0, 1)
        return splines(inside) + (position - inside)[..., None] * splines(inside, 1)


def _values(x: Numbers) -> np.ndarray:
    values = np.asarray(checks.numbers("x", x), float)
    checks.require("x", values, ~np.isinf(values), "be finite")
    return values
