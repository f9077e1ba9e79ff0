"""First guesses, from histograms alone: the filter's rise time, the drift, and where the levels lie."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage, special

from jaxhmm.ion.sampling import spread

SCALES = (1, 4, 16, 64)  # samples averaged, to bring levels out of the noise
CLEAR = 0.1  # nats of negentropy, at which a histogram shows its levels well enough
WINDOW = 0.05  # seconds in which the baseline moves by less than the noise
ADRIFT = 0.8  # nats a sample by which a window fits worse than usual if it shows a new level or a jump, and not drift
AGILITY = 4  # how much shorter the windows are that follow a quick drift
BINS_PER_DEVIATION = 5
QUIETEST = 1e-3  # noise, in deviations of the whole recording
MAX_BINS = 4096
FILTERED = 1.15  # the rise time, in samples, above which steps are not taken to be instant


class Survey(NamedTuple):
    """A first look at a recording."""

    drift: np.ndarray  # (T,)
    centres: np.ndarray  # the histogram of the current, averaged and less the drift
    counts: np.ndarray
    scale: int  # samples in each average


class Mixture(NamedTuple):
    """Normal distributions of one variance, fitted to a histogram."""

    means: np.ndarray  # rising
    weights: np.ndarray
    bic: float  # in nats


def rise_time(y: np.ndarray) -> float:
    """The samples that a step takes, 1 / sum(h**2) for the filter's impulse response h, from the increments of `y`."""
    steps = np.nan_to_num(np.diff(y))
    total = 1.0
    for lag in range(1, min(200, len(steps))):
        if (correlation := steps[lag:] @ steps[:-lag] / max(steps @ steps, 1e-30)) <= 0.02:
            break
        total += 2 * correlation
    return total


def noise(y: np.ndarray, lag: int = 1) -> float:
    """The noise's deviation, from the smaller differences, which no transition spans."""
    differences = abs(y[lag:] - y[:-lag])
    differences = differences[differences > 0]
    return float(np.quantile(differences, 0.3)) / (np.sqrt(2) * special.ndtri(0.65)) if len(differences) else 0.0


def without_steps(y: np.ndarray, size: int) -> np.ndarray:
    """`y` rebuilt from the small differences between its means over `size` samples."""
    slopes = np.diff(_means(y, size))
    kept = np.flatnonzero(abs(slopes) <= 4 * np.median(np.nan_to_num(abs(slopes))))
    if not len(kept):
        return y
    slopes = np.interp(np.arange(len(slopes)), kept, slopes[kept])
    return spread(np.cumsum(np.append(0, slopes - slopes.mean())), size, len(y))


def is_sharper(y: np.ndarray, other: np.ndarray, size: int) -> bool:
    """Whether the means of `y` over `size` samples have a clearly sharper histogram than those of `other`."""
    y, other = _means(y, size), _means(other, size)
    deviation = max(noise(y), QUIETEST)
    return bool(np.isfinite(y).sum() > 100 and _entropy(y, deviation) < _entropy(other, deviation) - CLEAR / 2)


def survey(y: np.ndarray, cuts: np.ndarray, sample_rate: float, rise: float, drifting: bool) -> Survey:
    """The finest scale at which the histogram is clearly not Gaussian; or failing that, the least Gaussian."""
    best, found = -np.inf, None
    for scale in SCALES:
        means = _means(y, scale)
        if found is not None and np.isfinite(means).sum() < 200:
            break
        deviation = max(noise(means, int(np.ceil(2 * rise / scale)) if rise > FILTERED else 1), QUIETEST)
        size = max(int(WINDOW * sample_rate), 256, 16 * scale) // scale
        drift = _baseline(np.split(means, cuts // scale), size, deviation) if drifting else np.zeros(len(means))
        centres, counts = _histogram(means - drift, deviation)
        if (score := _negentropy(counts)) > best:
            best, found = score, Survey(spread(drift, scale, len(y)), centres, counts, scale)
        if best > CLEAR:
            break
    assert found is not None
    return found


def mixtures(centres: np.ndarray, counts: np.ndarray) -> Iterator[Mixture]:
    """The best mixtures of 1, 2, ... normal distributions that are found for a histogram."""
    centres, counts = centres[counts > 0], counts[counts > 0]
    low, high = centres[np.searchsorted(np.cumsum(counts), counts.sum() * np.array([5e-4, 1 - 5e-4]))]
    means = np.zeros(0)
    for size in itertools.count(1):
        starts = [np.append(means, x) for x in np.linspace(low, high, 9)]
        starts += [np.linspace(low + a, high - b, size) for a in (0, (high - low) / 10) for b in (0, (high - low) / 10)]
        mixture = _fit_mixtures(centres, counts, np.array(starts), (high - low) / (3 * size))
        means = mixture.means
        yield mixture


def _fit_mixtures(centres: np.ndarray, counts: np.ndarray, means: np.ndarray, deviation: float) -> Mixture:
    """The best result of EM from each row of `means`."""
    least = np.diff(centres).min(initial=1) ** 2 / 4
    variance, weights = np.full(len(means), deviation**2 + least), np.full(means.shape, 1 / means.shape[1])
    for _ in range(50):
        squares = (centres - means[..., None]) ** 2
        parts = np.exp(-np.minimum(squares / (2 * variance[:, None, None]), 30))
        parts *= (weights / np.sqrt(variance)[:, None])[..., None]
        density = parts.sum(1)
        parts *= (counts / density)[:, None]
        totals = parts.sum(2) + 1e-12
        means, weights = parts @ centres / totals, totals / counts.sum()
        variance = (parts * squares).sum((1, 2)) / counts.sum() + least
    bics = means.shape[1] * np.log(counts.sum()) - np.log(density) @ counts
    order = bics.argmin(), means[bics.argmin()].argsort()
    return Mixture(means[order], weights[order], bics.min())


def _baseline(episodes: list[np.ndarray], size: int, deviation: float) -> np.ndarray:
    """Each episode's drift, and its offset: near the last one's if its levels then fit, or else wherever they do."""
    drifts = [_drift(y, size, deviation) if np.isfinite(y).sum() > 2 * size else np.zeros(len(y)) for y in episodes]
    if len(episodes) == 1:
        return drifts[0]
    flat = [(y - drift)[np.isfinite(y)] for y, drift in zip(episodes, drifts, strict=True)]
    low, high = np.quantile(np.concatenate(flat), [1e-4, 1 - 1e-4], method="nearest")
    step = max(deviation / BINS_PER_DEVIATION, (high - low) / MAX_BINS)
    span = int((high - low) / step) + 1
    counts = [np.bincount(((y[(y >= low) & (y <= high)] - low) / step).astype(int), minlength=span) for y in flat]
    # The episode with the most varied histogram is the likeliest to show every level.
    template = np.pad(max(counts, key=lambda x: special.entr(x / np.maximum(x.sum(), 1)).sum()), span).astype(float)
    place, near = span, np.arange(-BINS_PER_DEVIATION, BINS_PER_DEVIATION + 1)
    for drift, found in zip(drifts, counts, strict=True):
        if found.any():
            density = ndimage.gaussian_filter1d(template, BINS_PER_DEVIATION / 3)
            fits, tolerated = (
                np.correlate(np.log(np.minimum(density / density.max(), cap) / cap + 0.02), found / found.sum())
                for cap in (1, 0.05)
            )
            close = np.clip(place + near, 0, 2 * span)
            place = int(close[fits[close].argmax()] if tolerated[place] > tolerated.max() - CLEAR else fits.argmax())
            template[place : place + span] += found
        drift += (span - place) * step
    return np.concatenate(drifts) - np.concatenate(drifts).mean()


def _drift(y: np.ndarray, size: int, deviation: float) -> np.ndarray:
    """The baseline from windows of `size` samples; or from shorter ones, if they sharpen the histogram.

    Short windows can also follow the gating, but then move in bursts.
    """
    slow = spread(align(y, size, deviation), size, len(y))
    if size < 16 * AGILITY:
        return slow
    offsets = ndimage.uniform_filter1d(align(y, size // AGILITY, deviation), AGILITY, mode="nearest")
    quick, speeds = spread(offsets, size // AGILITY, len(y)), abs(np.diff(offsets, append=offsets[-1]))
    gain = _entropy(y - slow, deviation) - _entropy(y - quick, deviation)
    return quick if gain > CLEAR and np.median(speeds) > 0.6 * speeds.mean() else slow


def _means(y: np.ndarray, size: int) -> np.ndarray:
    return y[: len(y) // size * size].reshape(-1, size).mean(1)


def _entropy(y: np.ndarray, deviation: float) -> float:
    centres, counts = _histogram(y, deviation)
    return special.entr(counts / counts.sum()).sum() + np.log(centres[1] - centres[0])


def align(y: np.ndarray, size: int, deviation: float) -> np.ndarray:
    """Each window's offset: the small shift from the last that best lays its histogram on those before it."""
    low, high = np.nanquantile(y, [1e-4, 1 - 1e-4])
    step = max(deviation / BINS_PER_DEVIATION, (high - low) / MAX_BINS)
    span = int((high - low) / step) + 4 * BINS_PER_DEVIATION
    template, scores, total = np.zeros(3 * span), np.zeros(0), 0.0
    shifts = np.arange(-BINS_PER_DEVIATION, BINS_PER_DEVIATION + 1)
    offsets, offset, usual = np.zeros(-(-len(y) // size)), 0, -np.inf
    for i in range(len(offsets)):
        window = y[i * size : (i + 1) * size]
        bins = ((window[(window >= low) & (window <= high)] - low) / step).astype(int) + span
        if len(bins) and template.any():
            if template.sum() > 1.05 * total:  # a template that has hardly grown has hardly changed
                total, density = template.sum(), ndimage.gaussian_filter1d(template, BINS_PER_DEVIATION / 3)
                scores = np.log(density / density.max() + 0.02)  # the floor lets a new level appear without a pull
            used, counts = np.unique(bins - offset, return_counts=True)
            fits = scores.take(used - shifts[:, None], mode="clip") @ counts / len(bins)
            usual = fits.max() if np.isinf(usual) else usual
            if fits.max() > usual - ADRIFT:
                usual += (fits.max() - usual) / 16
                offset += shifts[(fits - 0.1 * (shifts / BINS_PER_DEVIATION) ** 2).argmax()]
            else:  # the past fades, or it would draw the new peaks onto the old
                template, total = template * min(3 * len(bins) / template.sum(), 1), 0.0
        template += np.bincount(np.clip(bins - offset, 0, len(template) - 1), minlength=len(template))
        offsets[i] = offset * step
    return ndimage.uniform_filter1d(offsets - offsets.mean(), 3, mode="nearest")


def _histogram(y: np.ndarray, deviation: float) -> tuple[np.ndarray, np.ndarray]:
    y = y[np.isfinite(y)]
    low, high = np.quantile(y, [1e-4, 1 - 1e-4], method="nearest")
    bins = int(np.clip(3 * (high - low) / deviation, 30, 200))
    counts, edges = np.histogram(y, bins, (low - deviation, high + deviation))
    return (edges[1:] + edges[:-1]) / 2, counts


def _negentropy(counts: np.ndarray) -> float:
    """How far a histogram's entropy is below that of a Gaussian of its variance, less twice what chance gives."""
    shares, bins = counts / counts.sum(), np.arange(len(counts))
    variance = shares @ (bins - shares @ bins) ** 2 + 1 / 12
    return np.log(2 * np.pi * np.e * variance) / 2 - special.entr(shares).sum() - (counts > 0).sum() / counts.sum()
