"""How many levels there are, and where.

BIC keeps adding levels to a filtered record, to trace its correlated noise and its slow edges. Here a
fit is judged by the length of a two-part code instead: the idealisation, then the current given it by
a regression that already accounts for any linear filter and any Gaussian noise.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy import ndimage, special

from jaxhmm.ion import events, starts
from jaxhmm.ion.chain import SLOTS, Chain

MAX_LEVELS = 16
PATIENCE = 2  # further levels that are tried without gain
ROUNDS = 2
MIN_SAMPLES = 5
DISTINCT = 7.0  # the squared signal-to-noise ratio that a typical visit needs against every other level
SUBLEVEL = 5.0  # the same for a third level, in units of log(dwell); a visit is found half the time at 4
MEMORY = 0.1  # the least lag-1 autocorrelation of levels that show no valley between them
LAGS = 4
MEMORIES = (12, 48, 192)  # samples, of running means that predict slow noise


def search(episodes: Sequence[np.ndarray], survey: starts.Survey, rise: float, levels: range) -> Chain:
    """Among fits with a number of levels in `levels`, those that show the most peaks; and of them, the shortest."""
    y, stride = np.concatenate(episodes), _stride(rise)
    mixtures = list(itertools.islice(starts.mixtures(survey.centres, survey.counts), levels.stop - 1))
    # Too few levels may explain less than one does, so go at least as far as the histogram suggests.
    plausible = [m for m in mixtures if len(m.means) <= SLOTS or _is_bell(m.weights)]
    last = len(min(plausible, key=lambda m: m.bic).means)
    # The histogram's choice goes first, since no fit with fewer levels than it has peaks can then win.
    first = dict.fromkeys(np.clip([last], levels.start, levels.stop - 1).tolist())
    lowest, best = (0, np.inf), None
    for count in first | dict.fromkeys(levels):
        if best is not None and (count < -lowest[0] or count > max(min(last, SLOTS), len(best.mean) + PATIENCE)):
            continue
        start = _start(y, mixtures[count - 1].means, survey.scale)
        if (fitted := _settle(start, episodes, rise, levels.start, best)) is None:
            continue
        chain, path = fitted
        peaks = _peaks(y, chain)
        if levels.start == peaks == 1 < len(chain.mean) and np.corrcoef(path[1:], path[:-1])[0, 1] < MEMORY:
            continue  # these levels only trace the shape of the noise
        rank = -peaks, description_length(y[::stride], path[::stride], chain.mean)
        if rank < lowest:
            lowest, best = rank, chain
    assert best is not None
    return best


def _settle(
    chain: Chain, episodes: Sequence[np.ndarray], rise: float, least: int, best: Chain | None
) -> tuple[Chain, np.ndarray] | None:
    """The chain and its path once EM leaves only real levels, or None if those turn out to be the levels of `best`."""
    paths = chain.decode(episodes)
    for turn in itertools.count(1):
        chain = chain.refit(episodes, paths, rise)
        paths = chain.decode(episodes)
        kept = _real_levels(chain, np.concatenate(paths), least)
        if best and len(kept) == len(best.mean):
            near = np.minimum(best.deviation / 2, np.diff(best.mean).min(initial=np.inf) / 4)
            if (abs(chain.mean[kept] - best.mean) < near).all():
                return None
        if len(kept) == len(chain.mean) and (turn >= ROUNDS or len(kept) == 1):
            break
        if len(kept) < len(chain.mean) and turn >= ROUNDS:
            chain = chain.take(kept)
            paths = chain.decode(episodes)
    return chain, np.concatenate(paths)


def _stride(rise: float) -> int:
    """The spacing of samples at which the filter no longer carries one into the next."""
    return int(np.ceil(rise)) if rise > starts.FILTERED else 1


def description_length(y: np.ndarray, path: np.ndarray, mean: np.ndarray) -> float:
    """The nats needed to send `path` as a Markov chain, and then `y` given it, up to a constant."""
    count, ideal = len(mean), mean[path]
    moves = np.bincount(path[:-1] * count + path[1:], minlength=count**2).reshape(count, count)
    length = (special.gammaln(moves.sum(1) + count / 2) - special.gammaln(count / 2)).sum()
    length -= (special.gammaln(moves + 0.5) - special.gammaln(0.5)).sum()

    seen = ~np.isnan(y)
    y = np.where(seen, y, ideal)
    slow = [np.roll(ndimage.uniform_filter1d(x, m, origin=m // 2 - 1), 1) for m in MEMORIES for x in (y, ideal)]
    lagged = [np.roll(y, lag) for lag in range(1, LAGS + 1)] + [np.roll(ideal, lag) for lag in range(-1, LAGS + 1)]
    design = np.stack([np.ones(len(y)), *slow, *lagged])[:, seen]
    left = y[seen] - np.linalg.lstsq(design @ design.T, design @ y[seen], rcond=1e-12)[0] @ design
    # Student's t, with a scale for each level, lets neither flickers nor glitches pay for a level.
    scale = np.ones(count)
    squares, path, freedom = left**2, path[seen], 8
    weights, members = np.ones(len(left)), np.bincount(path, minlength=count)
    for _ in range(6):
        sums = np.bincount(path, weights * squares, count)
        scale = (sums + 5 * sums.sum() / len(left)) / (members + 5) + 1e-12
        weights = (freedom + 1) / (freedom + squares / scale[path])
    length += (members @ np.log(scale) - (freedom + 1) * np.log(weights).sum()) / 2
    return float(length + 2 * count * np.log(len(y)))


def _start(y: np.ndarray, means: np.ndarray, scale: int) -> Chain:
    count, seen = len(means), y[~np.isnan(y)]
    distance = abs(seen - means[events.nearest(seen, means)])
    deviation = max(1.5 * float(np.median(distance)), starts.noise(y) if scale > 1 else 0, starts.QUIETEST)
    # A channel that opens in bursts needs a brief and a long state on a level. With one, a burst passes for a level.
    leave = np.tile([0.005, 0.1] if 2 * count <= SLOTS and count > 1 else [0.05], count) / scale
    level = np.repeat(np.arange(count), len(leave) // count)
    elsewhere = level[:, None] != level
    moves = leave[:, None] * elsewhere / np.maximum(elsewhere.sum(1, keepdims=True), 1)
    transitions = moves + np.diag(1 - moves.sum(1))
    return Chain(means, np.full(count, deviation), np.zeros(count), 0.01, deviation, level, transitions)


def _peaks(y: np.ndarray, chain: Chain) -> int:
    """One more than the number of clear valleys that the histogram of `y` has between neighbouring levels."""
    peaks = 1
    for pair in itertools.pairwise(range(len(chain.mean))):
        low, high = chain.mean[list(pair)]
        first, valley, second = ((abs(y - x) < (high - low) / 6).sum() for x in (low, (low + high) / 2, high))
        correlation, peak = max(chain.correlation[list(pair)].max(), 0), min(first, second)
        peaks += peak - valley > 4 * np.sqrt((peak + valley) / (1 - correlation))
    return int(peaks)


def _real_levels(chain: Chain, path: np.ndarray, least: int) -> list[int]:
    """At least `least` levels, without those that are unused, only passed through, or lost in a neighbour's noise."""
    count = len(chain.mean)
    samples = np.bincount(path, minlength=count)
    dwell = samples / np.maximum(np.bincount(path[np.flatnonzero(np.diff(path, prepend=-1))], minlength=count), 1)
    independent = 1 + (dwell - 1) / np.maximum(chain.memory, 1)
    kept = list(range(count))
    for k in np.argsort(samples / chain.deviation).tolist():  # the lowest peaks of the histogram first
        others = [j for j in kept if j != k]
        if len(others) < least:
            break
        gaps = (chain.mean[others] - chain.mean[k]) / np.maximum(chain.deviation[others], chain.deviation[k])
        smeared = chain.deviation[k] > 2 * chain.deviation[others].max() and abs(gaps).min() < 2
        passed = kept[0] < k < kept[-1] and (smeared or (chain.rise > starts.FILTERED and dwell[k] < chain.rise + 0.5))
        # Slow noise on a level can pass for sublevels, whose visits then barely pay for their transitions.
        needed = max(DISTINCT, SUBLEVEL * np.log(dwell[k] + 1) if len(others) > 1 else 0)
        if samples[k] < MIN_SAMPLES or passed or (gaps**2).min() * independent[k] < needed:
            kept = others
    return kept


def _is_bell(weights: np.ndarray) -> bool:
    """Whether the weights rise and then fall, as those of many independent channels do."""
    return bool((np.diff(np.sign(np.diff(weights))) <= 0).all())
