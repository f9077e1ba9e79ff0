"""Bursts: the openings between closures that outlast a critical time."""

from numbers import Real
from typing import NamedTuple

import numpy as np
from scipy import optimize

from jaxhmm.ion.kinetics.components import Components
from jaxhmm.ion.kinetics.visits import Visits

APART = 5.0  # the least ratio of two time constants between which a critical time is chosen
SLIGHT = 1e-3  # the area of a component that plays no part in the choice


class Bursts(NamedTuple):
    """The B bursts of a record, as they appear after its dead time.

    Attributes:
        critical_time: A closure that lasts more than these seconds ends a burst.
        duration: (B,) in seconds, from the first opening to the end of the last.
        open_time: (B,) the seconds spent away from the closed level.
        openings: (B,) how many there are.
        complete: (B,) False where the record's edge or a break may have cut a burst short.
    """

    critical_time: float
    duration: np.ndarray
    open_time: np.ndarray
    openings: np.ndarray
    complete: np.ndarray

    @property
    def open_probability(self) -> float:
        """The share of the time within bursts for which the channel is open."""
        return float(self.open_time.sum() / self.duration.sum()) if len(self.duration) else np.nan


def check(critical: float | None, dead_time: float, channels: int) -> None:
    if critical is not None and channels > 1:
        raise ValueError("bursts are those of one channel, so critical_time cannot go with channels")
    if critical is not None and not (isinstance(critical, Real) and dead_time < critical < np.inf):
        raise ValueError(f"critical_time must be more seconds than the dead time of {dead_time:g}, got {critical!r}")


def find(visits: Visits, closed: int, critical: float) -> Bursts:
    shut, number = visits.level == closed, _numbers(visits, closed, critical)
    inside, gap = number >= 0, shut & (visits.duration > critical)
    bounds = (np.roll(gap, 1) & ~visits.first).astype(int) + (np.roll(gap, -1) & ~visits.last)
    opening = ~shut & (visits.first | np.roll(shut, 1))
    terms = visits.duration, visits.duration * ~shut, opening, bounds
    duration, open_time, openings, ends = (np.bincount(number[inside], x[inside]) for x in terms)
    return Bursts(critical, duration, open_time, openings.astype(int), ends == 2)


def of_one_channel(visits: Visits, critical: float, levels: int) -> Visits:
    """The record without the bursts that go beyond one channel's `levels`, as two channels that open together do."""
    number = _numbers(visits, 0, critical)
    kept = visits.only(~np.isin(number, number[visits.level >= levels]))
    if not kept.level.any():
        raise ValueError("in every burst, more than one channel opens")
    return kept


def critical_time(closures: Components) -> float | None:
    """The time between the two neighbouring components that lie furthest apart, which misplaces equal shares of each.

    That is the criterion of Colquhoun and Sakmann (1985). It is None if no two lie far enough apart.
    """
    times = closures.time_constant[closures.area > SLIGHT]
    if (ratios := times[1:] / times[:-1]).max(initial=0) < APART:
        return None
    brief, long = times[ratios.argmax() :][:2]
    return float(brief * optimize.brentq(lambda x: np.exp(-x) + np.expm1(-x * brief / long), 0, long / brief))


def _numbers(visits: Visits, closed: int, critical: float) -> np.ndarray:
    """(E,) the burst that each visit is part of, from 0, or -1."""
    inside = (visits.level != closed) | ((visits.duration <= critical) & visits.whole)
    return np.where(inside, np.cumsum(inside & (visits.first | ~np.roll(inside, 1))) - 1, -1)
