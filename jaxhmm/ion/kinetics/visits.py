"""An idealised record, and what is left of it once the visits under a dead time are taken as missed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxhmm._utils import checks
from jaxhmm.ion import events
from jaxhmm.ion.kinetics.missed import STEPS

ROUNDING = 1e-6  # the relative error that a file may leave in a duration
RANGE = 2.0**29  # the longest visit that the likelihood can take, in dead times


class Intervals(NamedTuple):
    """An idealised record: E visits to levels, in order.

    Attributes:
        level: (E,) 0 is closed. Sublevels and the open level follow in order, or else the numbers of open channels.
        duration: (E,) in seconds.
        segment: (E,) a label that changes wherever the record is broken, or None if it never is. The first and the
            last visit of a segment are taken as cut short.
        name: For the report.

    Example:
        >>> jh.ion.Intervals([0, 1, 0], [0.25, 0.002, 0.1]).segment is None
        True
    """

    level: ArrayLike | Sequence[int]
    duration: ArrayLike | Sequence[float]
    segment: ArrayLike | Sequence[int] | None = None
    name: str = ""


class Visits(NamedTuple):
    """The E apparent visits of a record. Each outlasts the dead time, and takes in the briefer ones that follow it."""

    level: np.ndarray  # (E,)
    duration: np.ndarray  # (E,) in seconds
    first: np.ndarray  # (E,) whether it starts a segment
    dead_time: float
    step: float = 0.0  # the seconds of which durations are multiples, if any
    least: int = 0  # the steps that a visit must last, if they are to be modelled one by one

    @classmethod
    def of_intervals(cls, record: Intervals, dead_time: float | None) -> Visits:
        """In continuous time. Without a `dead_time`, the briefest whole visit sets it."""
        every = _checked(record).resolved(0.0)
        step = _grid(every.duration[every.whole])
        if dead_time is None:
            dead_time = every.duration[every.whole].min() if every.whole.any() else 0.0
        if step:  # a visit that is measured as n steps lasted about n - 1/2 or more
            dead_time = (max(math.ceil(dead_time / step - 0.05), 1) - 0.5) * step
        every, longest = every._replace(step=step), every.resolved(dead_time).duration.max(initial=0)
        return every.resolved(float(max(dead_time, longest / RANGE)))

    @classmethod
    def of_paths(cls, paths: Sequence[np.ndarray], step: float, least: int) -> Visits:
        """From the level at each `step` seconds, in unbroken stretches."""
        starts, lengths, level = map(np.concatenate, zip(*map(events.runs, paths), strict=True))
        return cls(level.astype(int), lengths * step, starts == 0, 0.0, step, least).resolved((least - 0.5) * step)

    def resolved(self, dead_time: float) -> Visits:
        """With each briefer visit joined to the one before. Those at the start of a segment are dropped."""
        segment, seen = np.cumsum(self.first), self.duration > dead_time * (1 - ROUNDING)
        latest = np.maximum.accumulate(np.where(seen, np.arange(len(seen)), -1))
        kept = (latest >= 0) & (segment[latest] == segment)
        level, first = self.level[latest][kept], np.diff(segment[kept], prepend=0) > 0
        starts = np.flatnonzero(first | (level != np.roll(level, 1)))
        duration = np.add.reduceat(self.duration[kept], starts)
        return self._replace(level=level[starts], duration=duration, first=first[starts], dead_time=dead_time)

    def only(self, kept: np.ndarray) -> Visits:
        """The record, broken wherever visits are not `kept`."""
        first = self.first | ~np.roll(kept, 1)
        return self._replace(level=self.level[kept], duration=self.duration[kept], first=first[kept])

    @property
    def last(self) -> np.ndarray:
        """(E,) whether a visit ends its segment."""
        return np.roll(self.first, -1)

    @property
    def whole(self) -> np.ndarray:
        """(E,) whether both ends of a visit were seen."""
        return ~(self.first | self.last)

    @property
    def seconds(self) -> float:
        return float(self.duration.sum())

    @property
    def shortest(self) -> float:
        """The least that a visit can last, in seconds."""
        return self.least * self.step or self.dead_time

    @property
    def unit(self) -> float:
        """The seconds in a step of the likelihood."""
        return self.step if self.least else self.dead_time / STEPS

    def jumps(self, levels: int) -> np.ndarray:
        """(L, L) how often one level is followed by another."""
        pairs = (self.level * levels + np.roll(self.level, -1))[~self.last]
        return np.bincount(pairs, minlength=levels**2).reshape(levels, levels)

    def lengths(self, level: int) -> np.ndarray:
        """The whole steps by which the visits to a level outlast the shortest."""
        return np.rint((self.duration[self.level == level] - self.shortest) / self.unit).astype(int)


def _checked(record: Intervals) -> Visits:
    level, duration = (np.asarray(checks.numbers(name, getattr(record, name)), float) for name in ("level", "duration"))
    segment = np.zeros(level.shape) if record.segment is None else np.asarray(record.segment)
    checks.shape("level", level, ("E",))
    checks.shape("duration", duration, level.shape)
    checks.shape("segment", segment, level.shape)
    checks.require("level", level, (level >= 0) & (level < 2**15) & (level == level.round()), "be 0, 1, 2 and so on")
    checks.require("duration", duration, (duration >= 0) & (duration < np.inf), "be finite and not negative")
    if not duration.any():
        raise ValueError("it holds no visits")
    return Visits(level.astype(int), duration, np.append(True, segment[1:] != segment[:-1]), 0.0)


def _grid(durations: np.ndarray) -> float:
    """The sampling interval of which the durations are multiples, or 0. Rounding disturbs the briefest least."""
    values = np.unique(durations)
    values = values[np.diff(values, prepend=0) > 1e-4 * values][:50]
    if len(values) < 5:
        return 0.0
    counts = np.rint(values / np.diff(values, prepend=0).min())
    step = values @ counts / (counts @ counts)
    return float(step) if abs(values / step - counts).max() < 0.05 else 0.0
