"""Whether a fitted scheme predicts the dwell times, without which the errors of its rates mean nothing."""

import numpy as np
from scipy import special

from jaxhmm.ion import events, likelihoods

FALSE_ALARM = 1e-3  # the chance that a scheme which is right fails
SLIGHT = 0.03  # the share of a level's visits that idealisation alone can put on the wrong side of a dwell time
EXPECTED = 5.0  # the fewest visits that are expected to end within a bin, and to outlast it


def check(
    paths: list[np.ndarray], generator: np.ndarray, level: np.ndarray, least: int
) -> tuple[tuple[int, ...], float]:
    """The levels whose dwell times the scheme misses, and the factor by which slighter misses widen its errors.

    Of the visits that reach a bin of dwell times, the number that end in it is binomial. The test sums their
    deviances. A visit counts only in bins that it had room to outlast, so the end of an episode biases nothing.

    Args:
        paths: Stretches of an idealisation, in which only visits of `least` steps or more are believed.
        generator, level: The (K, K) rates per step, and each state's level.
    """
    visits = []
    for path in paths:
        starts, lengths, levels = events.runs(events.resolve(path, least))
        visits.append(np.stack([levels, lengths, len(path) - least - starts])[:, 1:])  # the first had begun earlier
    levels, lengths, room = np.concatenate(visits, 1)
    edges = np.unique(np.geomspace(least - 1, 2 * lengths.max(initial=least), 40).astype(int))
    misfit, widening = [], 1.0
    predicted = likelihoods.survival(generator, level, least, edges)
    for k, surviving in enumerate(predicted):
        bins = _bins(surviving * np.sum(levels == k))
        low, high = edges[bins[:-1], None], edges[bins[1:], None]
        reached = (lengths[levels == k] > low) & (room[levels == k] >= high)
        entered, ended = reached.sum(1), (reached & (lengths[levels == k] <= high)).sum(1)
        chance = 1 - surviving[bins[1:]] / surviving[bins[:-1]]
        deviance = 2 * special.rel_entr([ended, entered - ended], entered * np.array([chance, 1 - chance])).sum()
        freedom = np.count_nonzero(entered)
        if freedom and special.chdtrc(freedom, deviance) < FALSE_ALARM / len(predicted):
            observed = np.cumprod(1 - np.where(entered > 0, ended / np.maximum(entered, 1), chance))
            if abs(observed - np.cumprod(1 - chance)).max() > SLIGHT:
                misfit.append(k)
            widening = max(widening, float(np.sqrt(deviance / freedom)))
    return tuple(misfit), widening


def _bins(surviving: np.ndarray) -> np.ndarray:
    """Indices into the expected numbers of `surviving` visits that leave enough in each bin, and beyond the last."""
    kept = [0]
    for i, left in enumerate(surviving):
        if left >= EXPECTED and surviving[kept[-1]] - left >= max(EXPECTED, left / 4):
            kept.append(i)
    return np.array(kept)
