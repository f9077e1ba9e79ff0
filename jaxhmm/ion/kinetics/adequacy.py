"""Whether a fitted scheme predicts the dwell times, without which the errors of its rates mean nothing."""

from typing import NamedTuple

import numpy as np
from scipy import special

from jaxhmm.ion import events
from jaxhmm.ion.kinetics import missed
from jaxhmm.ion.kinetics.missed import Partition
from jaxhmm.ion.kinetics.visits import Visits
from jaxhmm.ion.markov import equilibrium

FALSE_ALARM = 1e-3  # the chance that a scheme which is right fails
SLIGHT = 0.03  # the share of a level's visits that idealisation alone can put on the wrong side of a dwell time
EXPECTED = 5.0  # the fewest visits that are expected to end within a bin, and to outlast it
OUTNUMBERED = 1.5  # times the predicted visits, which errors in the rates and noise in the path do not reach
BINS_PER_DECADE = 6


class Dwells(NamedTuple):
    """The resolved visits to one level against a scheme's prediction, in B bins of dwell time.

    Attributes:
        edges: (B + 1,) in seconds.
        observed, expected: (B,) the visits that end in each bin.
        fits: False if the two differ by more than chance and idealisation explain, or if far more briefer
            visits are seen than the scheme makes.
        excess: The deviance for each degree of freedom if it is beyond chance, and otherwise 1.
    """

    edges: np.ndarray
    observed: np.ndarray
    expected: np.ndarray
    fits: bool
    excess: float


def check(
    visits: Visits, generator: np.ndarray, level: np.ndarray, records: int = 1, critical: float = np.inf
) -> list[Dwells]:
    """The dwell times at each level. A visit counts only in bins that it had room to outlast before the data end.

    Args:
        generator, level: The (K, K) rates in 1/s, and each state's level.
        records: How many share the chance of a false alarm.
        critical: The seconds beyond which the lengths of visits to level 0 do not count.
    """
    ends = visits.duration.cumsum()
    room = ends[visits.last][visits.first.cumsum() - 1] - ends + visits.duration - visits.shortest + visits.step
    room = np.minimum(room, np.where(visits.level == 0, critical, np.inf))
    edges, found = edges_for(visits.duration, visits.dead_time, visits.step), []
    times = (edges - visits.shortest + visits.dead_time) / visits.unit
    predicted = missed.survival(generator * visits.unit, Partition.of(level, visits.least), times)
    for k, surviving in enumerate(predicted):
        counted = (visits.level == k) & ~visits.first  # the first had begun earlier
        own, space = visits.duration[counted], room[counted]
        observed = _ending(own, space, edges)[1]
        expected = np.sum(space >= edges[1:, None], 1) * np.maximum(-np.diff(surviving), 0)
        bins, false_alarm = _wide_bins(surviving * len(own)), FALSE_ALARM / len(predicted) / records
        verdict = _verdict(*_ending(own, space, edges[bins]), surviving[bins], false_alarm)
        found.append(Dwells(edges, observed, expected, *verdict))
    return found


def outnumbered(paths: list[np.ndarray], generator: np.ndarray, level: np.ndarray, step: float) -> np.ndarray:
    """(L,) which levels the paths enter far more often than the scheme does, so that it lacks a brief state.

    Every visit counts, however brief. The paths give the level at each `step` seconds.
    """
    entries = equilibrium(generator) @ (generator * (level[:, None] != level))
    expected = np.bincount(level, entries) * step * sum(map(len, paths))
    observed = np.bincount(np.concatenate([events.runs(path)[2][1:] for path in paths]), minlength=len(expected))
    return observed > OUTNUMBERED * expected + 4 * np.sqrt(expected + 1)


def log_bins(shortest: int, longest: int) -> np.ndarray:
    """The first whole length in each bin of about equal width in the logarithm, to well beyond the longest."""
    decades = np.arange(np.log10(shortest), np.log10(2.5 * longest), 1 / BINS_PER_DECADE)
    return np.unique(np.round(10**decades)).astype(int)


def edges_for(durations: np.ndarray, dead_time: float, step: float) -> np.ndarray:
    """Of such bins, in seconds. If the durations are multiples of a `step`, the edges fall between them."""
    longest = durations.max(initial=dead_time)
    if step:
        return (log_bins(int(dead_time / step) + 1, int(longest / step + 0.75)) - 0.5) * step
    shortest = max(dead_time, durations.min() / 2)
    return shortest * 10 ** np.arange(0, np.log10(2.5 * longest / shortest), 1 / BINS_PER_DECADE)


def _ending(lengths: np.ndarray, room: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many visits enter each bin, which holds its upper edge, and how many of those end in it."""
    entered = (lengths > edges[:-1, None]) & (room >= edges[1:, None])
    return entered.sum(1), (entered & (lengths <= edges[1:, None])).sum(1)


def _verdict(entered: np.ndarray, ended: np.ndarray, surviving: np.ndarray, false_alarm: float) -> tuple[bool, float]:
    """Of the visits that enter a bin, the number that end in it is binomial. The test sums their deviances."""
    chance, freedom = 1 - surviving[1:] / surviving[:-1], np.count_nonzero(entered)
    deviance = 2 * special.rel_entr([ended, entered - ended], entered * np.array([chance, 1 - chance])).sum()
    if not freedom or special.chdtrc(freedom, deviance) > false_alarm:
        return True, 1.0
    observed = np.cumprod(1 - np.where(entered > 0, ended / np.maximum(entered, 1), chance))
    return bool(abs(observed - np.cumprod(1 - chance)).max() < SLIGHT), float(deviance / freedom)


def _wide_bins(surviving: np.ndarray) -> np.ndarray:
    """Indices into the expected numbers of `surviving` visits that leave enough in each bin, and beyond the last."""
    kept = [0]
    for i, left in enumerate(surviving):
        if left >= EXPECTED and surviving[kept[-1]] - left >= max(EXPECTED, left / 4):
            kept.append(i)
    return np.array(kept)
