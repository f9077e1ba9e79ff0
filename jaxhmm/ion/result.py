"""What `idealize` finds."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import jaxhmm as jh
from jaxhmm.ion import record
from jaxhmm.ion.events import Events
from jaxhmm.ion.kinetics.result import Rates
from jaxhmm.ion.record import Samples


class Jump(NamedTuple):
    """A sudden move of the baseline by `size`, at `time` seconds into an episode. Episodes count from 0."""

    episode: int
    time: float
    size: float


class Stretch(NamedTuple):
    """Part of an episode, from `start` to `stop` in seconds, that was left out: at the user's wish if `asked`."""

    episode: int
    start: float
    stop: float
    asked: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Idealization:
    """A recording as L levels, in its own units. Levels count from 0, the lowest current.

    Attributes:
        path: The level of each sample, in the shape of the current: (T,), (episodes, T) or a list.
        current: The recording within the window, and in the same shape:
        drift: The slow baseline and what all the episodes share, around their mean; and any jumps.
        hum: The mains and its harmonics.
        sample_rate: In Hz.
        start: The seconds of each episode that lie before the window.
        amplitudes: (L,) the current at each level.
        noise: (L,) its standard deviation.
        correlation: (L,) its lag-1 autocorrelation.
        closed: The closed level, or None if the recording does not tell.
        closed_reason: Why.
        channels: How many identical channels were asked for, or None.
        mains: The hum's frequency in Hz, or None if there is none.
        rise_time: How long a step takes, in seconds; one sample's time if the record is not filtered.
        detection_limit: The length of a visit that is found half the time, in seconds.
        dead_time: No event is shorter, in seconds.
        transient: The span of the leak and transient that all the episodes share, or 0.
        jumps: Those of the baseline.
        set_aside: The stretches that were left out of the events, the occupancies and the rates.
        artefacts: How many samples were set aside because they kept to none of the channel's levels.
        events: The visits to levels.
        model: The HMM or HSMM that gave the path, for the current less drift and hum. Its emissions are `Levels`.
    """

    path: Samples
    current: Samples = dataclasses.field(repr=False)
    drift: Samples = dataclasses.field(repr=False)
    hum: Samples = dataclasses.field(repr=False)
    sample_rate: float
    start: float
    amplitudes: np.ndarray
    noise: np.ndarray
    correlation: np.ndarray
    closed: int | None
    closed_reason: str
    channels: int | None
    mains: float | None
    rise_time: float
    detection_limit: float
    dead_time: float
    transient: float
    jumps: tuple[Jump, ...]
    set_aside: tuple[Stretch, ...]
    artefacts: int
    events: Events = dataclasses.field(repr=False)
    model: jh.HMM | jh.HSMM = dataclasses.field(repr=False)
    _fit_rates: Callable[[], Rates] = dataclasses.field(repr=False)

    @functools.cached_property
    def rates(self) -> Rates:
        """The rate constants with their errors, fitted on first use."""
        return self._fit_rates()

    @property
    def semi_markov(self) -> bool:
        """Whether the model has distributions of its own for the dwell times."""
        return isinstance(self.model, jh.HSMM)

    @staticmethod
    def episodes(samples: Samples) -> list[np.ndarray]:
        """`path`, `current`, `drift` or `hum` as a list with one (T,) array for each episode."""
        return record.episodes(samples)

    @property
    def occupancy(self) -> np.ndarray:
        """(L,) the share of the time spent at each level, leaving out gaps."""
        return np.bincount(self.events.level, self.events.length, len(self.amplitudes)) / self.events.length.sum()

    @property
    def open_probability(self) -> float | None:
        """The share of the time away from the closed level, if that is known; with `channels`, one channel's."""
        if self.closed is None:
            return None
        if self.channels:
            return float(self.occupancy @ abs(np.arange(self.channels + 1) - self.closed) / self.channels)
        return float(1 - self.occupancy[self.closed])
