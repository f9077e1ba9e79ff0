"""A user's current as one array of samples, cut to the times that are to be analysed."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxhmm._utils import checks

MIN_SAMPLES = 50

Samples = np.ndarray | list[np.ndarray]  # one trace (T,), or episodes as (episodes, T) or a list
Span = tuple[float | None, float | None]  # seconds from an episode's start; None is its edge


class Record(NamedTuple):
    """T samples, with the episodes end to end."""

    y: np.ndarray  # (T,)
    excluded: np.ndarray  # (T,) at the user's wish
    cuts: np.ndarray  # where the later episodes start
    first: int  # the samples of each episode that lie before the window
    shape: tuple[int, ...] | None  # of the user's array, with -1 for time; None for a list

    @classmethod
    def of(
        cls, current: ArrayLike | Sequence[ArrayLike], sample_rate: float, window: Span | None, exclude: Iterable[Span]
    ) -> Record:
        whole, shape = _checked(current)
        longest = max(map(len, whole))
        kept = _samples("window", window or (None, None), sample_rate, longest)
        excluded = np.zeros(longest, bool)
        for span in exclude:
            excluded[_samples("each range of exclude", span, sample_rate, longest)] = True
        for number, x in enumerate(whole, 1):
            if len(x) <= kept.start:
                raise ValueError(f"episode {number} ends at {len(x) / sample_rate:g} s, before the window starts")
        y = np.concatenate([x[kept] for x in whole], dtype=float)
        excluded = np.concatenate([excluded[: len(x)][kept] for x in whole])
        checks.require("current", y, ~np.isinf(y), "be finite, or NaN where it is missing")
        if (seen := np.count_nonzero(~np.isnan(y) & ~excluded)) < MIN_SAMPLES:
            raise ValueError(
                f"current must have at least {MIN_SAMPLES} samples that are not missing or left out, got {seen}"
            )
        return cls(y, excluded, np.cumsum([len(x[kept]) for x in whole[:-1]], dtype=int), kept.start, shape)

    def shaped(self, x: np.ndarray) -> Samples:
        """A value for each sample, (T,), in the form in which the current was given."""
        return np.split(x, self.cuts) if self.shape is None else x.reshape(self.shape)

    def locate(self, sample: int) -> tuple[int, int]:
        """The episode of a sample, and its place there, counting what lies before the window."""
        episode = int(np.searchsorted(self.cuts, sample, "right"))
        return episode, int(sample - np.append(0, self.cuts)[episode]) + self.first


def episodes(samples: Samples) -> list[np.ndarray]:
    """A list with one (T,) array for each episode."""
    if isinstance(samples, list) or (samples.ndim == 2 and samples.shape[1] > 1):
        return list(samples)
    return [samples.ravel()]


def _checked(current: ArrayLike | Sequence[ArrayLike]) -> tuple[list[np.ndarray], tuple[int, ...] | None]:
    if isinstance(current, list | tuple) and len(current) > 0 and np.ndim(current[0]) > 0:
        listed = [checks.numbers(f"current[{i}]", x) for i, x in enumerate(current)]
        for i, x in enumerate(listed):
            checks.shape(f"current[{i}]", x, ("T",))
        return listed, None
    array = checks.numbers("current", current)
    checks.shape("current", array, ("T",), ("episodes", "T"))
    if array.ndim == 2 and 1 < array.shape[1] < min(MIN_SAMPLES, len(array)):
        raise ValueError(f"current has shape {array.shape}, but a row is an episode: pick a column, or transpose it")
    return episodes(array), (-1,) if array.ndim == 1 else (-1, 1) if array.shape[1] == 1 else (len(array), -1)


def _samples(name: str, span: Span, sample_rate: float, longest: int) -> slice:
    try:
        start, stop = span
        start, stop = float(start or 0), math.inf if stop is None else float(stop)
    except TypeError, ValueError:
        raise ValueError(f"{name} must be a pair of times in seconds, (start, stop); got {span!r}") from None
    if not 0 <= start < stop:
        raise ValueError(f"{name} must have 0 <= start < stop, got {start:g} to {stop:g} s")
    if start * sample_rate >= longest:
        raise ValueError(
            f"{name} is in seconds, and {start:g} s is after an episode's end, {longest / sample_rate:g} s"
        )
    return slice(*(math.ceil(min(time * sample_rate, longest) - 1e-6) for time in (start, stop)))
