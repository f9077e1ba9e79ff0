"""Whether a fitted scheme predicts the dwell times, without which the errors of its rates mean nothing."""

from typing import NamedTuple

import numpy as np
from scipy import special

from jaxhmm.ion import events, likelihoods
from jaxhmm.ion.chain import equilibrium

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


def check(paths: list[np.ndarray], generator: np.ndarray, level: np.ndarray, least: int, step: float) -> list[Dwells]:
    """The dwell times at each level. A visit counts only in bins that it had room to outlast before the data end.

    Args:
        paths: Stretches of an idealisation, in which only visits of `least` steps or more are believed.
        generator, level: The (K, K) rates in 1/s, and each state's level.
        step: In seconds.
    """
    visits = []
    for path in paths:
        starts, lengths, levels = events.runs(events.resolve(path, least))
        visits.append(np.stack([levels, lengths, len(path) - least - starts])[:, 1:])  # the first had begun earlier
    levels, lengths, room = np.concatenate(visits, 1)
    edges = log_bins(least, lengths.max(initial=least)) - 1
    predicted, found = likelihoods.survival(generator * step, level, least, edges), []
    for k, surviving in enumerate(predicted):
        own, space = lengths[levels == k], room[levels == k]
        observed = _ending(own, space, edges)[1]
        expected = np.sum(space >= edges[1:, None], 1) * np.maximum(-np.diff(surviving), 0)
        bins = _wide_bins(surviving * len(own))
        verdict = _verdict(*_ending(own, space, edges[bins]), surviving[bins], FALSE_ALARM / len(predicted))
        found.append(Dwells((edges + 0.5) * step, observed, expected, *verdict))
    return found


def outnumbered(paths: list[np.ndarray], generator: np.ndarray, level: np.ndarray, step: float) -> np.ndarray:
    """(L,) which levels the paths enter far more often than the scheme does, so that it lacks a brief state.

    The arguments are those of `check`, but every visit counts, however brief.
    """
    entries = equilibrium(generator) @ (generator * (level[:, None] != level))
    expected = np.bincount(level, entries) * step * sum(map(len, paths))
    observed = np.bincount(np.concatenate([events.runs(path)[2][1:] for path in paths]), minlength=len(expected))
    return observed > OUTNUMBERED * expected + 4 * np.sqrt(expected + 1)


def log_bins(shortest: int, longest: int) -> np.ndarray:
    """The first whole length in each bin of about equal width in the logarithm, to well beyond the longest."""
    decades = np.arange(np.log10(shortest), np.log10(2.5 * longest), 1 / BINS_PER_DECADE)
    return np.unique(np.round(10**decades)).astype(int)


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
