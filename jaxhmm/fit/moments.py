"""The moments and ranges of data, piece by piece."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxhmm._utils import checks
from jaxhmm.frames import Frame
from jaxhmm.models import sharding


class Moments(NamedTuple):
    """Of each coordinate of some values."""

    count: Any
    mean: Any
    squares: Any
    low: Any
    high: Any

    @classmethod
    def of(cls, values: Any, present: Any) -> Moments:
        """`values` are (B, T, ...)."""
        arrays, axes = checks.namespace(values), (0, 1)
        wide = np.float64 if arrays is np else values.dtype
        where = {} if present.all() else {"where": present}
        count = arrays.broadcast_to(present, values.shape).sum(axes) if where else np.int64(math.prod(values.shape[:2]))
        mean = values.sum(axes, wide, **where) / arrays.maximum(count, 1).astype(wide)
        with np.errstate(invalid="ignore", over="ignore"):
            squares = arrays.square(values - mean[None, None]).sum(axes, **where)
        low, high = values.min(axes, initial=np.inf, **where), values.max(axes, initial=-np.inf, **where)
        return cls(*(np.asarray(x, float) for x in sharding.to_host((count, mean, squares, low, high))))

    def merge(self, other: Moments) -> Moments:
        count = self.count + other.count
        step, share = other.mean - self.mean, other.count / np.maximum(count, 1)
        squares = self.squares + other.squares + step**2 * self.count * share
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Moments(count, self.mean + step * share, squares, low, high)

    def frame(self, dtype: Any) -> Frame:
        radius = np.maximum(self.high - self.mean, self.mean - self.low)
        radius = np.where(self.high > self.low, radius, np.where(self.mean == 0, 1, abs(self.mean)))
        return Frame(np.asarray(self.mean, dtype), np.asarray(radius, dtype))

    def spread(self, dtype: Any) -> np.ndarray:
        """The variance. A constant has none, so its square stands in, or else 1: a floor must not follow a fit."""
        variance = self.squares / np.maximum(self.count, 1)
        return np.asarray(np.where(self.high > self.low, variance, np.where(self.mean == 0, 1, self.mean**2)), dtype)
