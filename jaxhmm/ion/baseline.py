"""Drift and mains hum, estimated from what the levels leave unexplained.

Both are slow series: the mean of each block of samples, and each harmonic's complex amplitude in each
block. Each keeps as many cosine terms as pay for themselves by BIC.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import fft, special

MAINS = (50.0, 60.0)
MAINS_TOLERANCE = 0.015  # the mains and the digitiser's clock may both be off
MAX_HARMONICS = 100
CYCLES = 4  # of the mains in a block
SEGMENT = 4.0  # seconds over which the mains are taken to hold their frequency
FALSE_ALARM = 1e-5  # for each spectral line
MAX_DRIFT = 3.0  # Hz
SWEEPS = 3  # each fills the gaps with the last one's estimate


class Mains(NamedTuple):
    """The hum found in a recording."""

    frequency: float  # Hz
    harmonics: np.ndarray  # (H,) multiples of it
    floor: np.ndarray  # (H,) the noise beside each, as the variance of white noise of that density


def find_mains(residuals: Sequence[np.ndarray], sample_rate: float) -> Mains | None:
    """The family of spectral lines near multiples of 50 or 60 Hz that stands highest above its surroundings."""
    length = min(int(np.median([len(x) for x in residuals])), int(SEGMENT * sample_rate))
    if length < 2 * CYCLES * sample_rate / MAINS[0] or sample_rate < 2.5 * MAINS[0]:
        return None
    segments = [x[i : i + length] for x in residuals for i in range(0, len(x) - length + 1, length)]
    segments = segments[:: -(-len(segments) * length // 2**21)]
    size, window = fft.next_fast_len(4 * length), np.hanning(length)
    power = sum(abs(fft.rfft(window * _centred(x), size)) ** 2 for x in segments) / (len(segments) * window @ window)
    spacing, count = sample_rate / size, len(segments)
    # A mean of `count` periodograms is Gamma distributed. The floor's own error adds to the threshold.
    median = special.gammainccinv(count, 0.5) / count
    threshold = special.gammainccinv(count, FALSE_ALARM) / count * (1 + 2 / np.sqrt(count * 25 * length / sample_rate))

    best, found = 0.0, None
    for nominal in MAINS:
        orders = np.arange(1, min(MAX_HARMONICS, int(0.49 * sample_rate / nominal / (1 + MAINS_TOLERANCE))) + 1)
        if not len(orders):
            continue
        trials = nominal * (1 + np.linspace(-MAINS_TOLERANCE, MAINS_TOLERANCE, 3001))
        bins = np.rint(trials[:, None] * orders / spacing).astype(int)
        side = int(nominal / 2 / spacing)
        floor = np.array([_floor(power, i, side) for i in bins[len(bins) // 2]]) / median
        ratio = power[bins] / np.maximum(floor, 1e-30)
        score = np.log(np.maximum(ratio / threshold, 1)).sum(1)
        i = score.argmax()
        # A lone high line is found by chance among so many trials, or is not from the mains.
        if score[i] > best and (ratio[i, :3] > threshold).any() + (ratio[i] > 2 * threshold).sum() / 3 >= 1:
            kept = ratio[i] > (threshold + 1) / 2
            best, found = score[i], Mains(float(trials[i]), orders[kept], floor[kept])
    return found


def hum(residual: np.ndarray, sample_rate: float, mains: Mains | None) -> np.ndarray:
    """The hum in one episode's (T,) `residual`. Each harmonic's amplitude and phase may wander."""
    if mains is None or len(residual) < CYCLES * sample_rate / mains.frequency:
        return np.zeros(len(residual))
    size = round(CYCLES * sample_rate / mains.frequency)
    # The last block overlaps the one before, since a part of one would be fitted badly.
    starts = np.minimum(np.arange(0, len(residual), size), len(residual) - size)
    blocks = np.lib.stride_tricks.sliding_window_view(_centred(residual, np.nan), size)[starts]
    angles = 2 * np.pi * mains.frequency / sample_rate * mains.harmonics
    waves = np.exp(1j * np.outer(np.arange(size), angles))
    phases = np.exp(1j * np.outer(starts, angles))
    envelope, fitted = np.zeros(phases.shape, complex), np.zeros(blocks.shape)
    for _ in range(SWEEPS):
        left = np.nan_to_num(blocks - fitted)
        envelope += 2 / size * (left @ waves.real - 1j * (left @ waves.imag)) / phases
        terms = fft.dct(envelope, axis=0, norm="ortho")
        envelope = _truncate(terms, abs(terms) ** 2 / (2 * mains.floor / size + 1e-30), np.log(len(residual)))
        fitted = (envelope * phases).real @ waves.real.T - (envelope * phases).imag @ waves.imag.T
    return np.append(fitted[:-1], fitted[-1, size * len(starts) - len(residual) :])


def drift(residual: np.ndarray, sample_rate: float) -> np.ndarray:
    """The slow part, up to `MAX_DRIFT`, of one episode's (T,) `residual`."""
    size = max(1, min(int(sample_rate / (8 * MAX_DRIFT)), len(residual) // 8))
    blocks = _blocks(residual, size)
    counts, sums = (~np.isnan(blocks)).sum(1), np.nansum(blocks, 1)
    seen = counts > counts.max() / 2
    if seen.sum() < 4:
        return np.full(len(residual), sums.sum() / max(counts.sum(), 1))
    centres = size * np.arange(len(blocks)) + (size - 1) / 2
    means = np.interp(centres, centres[seen], sums[seen] / counts[seen])
    most = 1 + int(2 * MAX_DRIFT * len(residual) / sample_rate)
    # Cosines are flat at both ends, so a line and a parabola carry the slopes there.
    times = np.arange(len(residual)) / len(residual)
    trend = np.polyfit(centres / len(residual), means, min(2, (most - 1) // 2))
    terms = fft.dct(means - np.polyval(trend, centres / len(residual)), norm="ortho")[:, None]
    noise = np.median(terms[len(terms) // 2 :] ** 2) / special.chdtri(1, 0.5) * len(seen) / seen.sum()
    gains = np.where(np.arange(len(terms))[:, None] < most, terms**2 / (noise + 1e-30), 0)
    smooth = _truncate(terms, gains, np.log(len(terms)))[:, 0]
    return np.polyval(trend, times) + np.interp(np.arange(len(residual)), centres, smooth)


def _truncate(terms: np.ndarray, gains: np.ndarray, price: float) -> np.ndarray:
    """Each column's series from its first cosine terms: as many as gain the most, at `price` apiece."""
    last = np.cumsum(gains - price, 0).argmax(0)
    return fft.idct(np.where(np.arange(len(terms))[:, None] <= last, terms, 0), axis=0, norm="ortho")


def _floor(power: np.ndarray, centre: int, side: int) -> float:
    """The spectrum around a line. The two sides count apart, so that a slope is not taken for a line."""
    return float(np.mean([np.median(power[centre - side : centre]), np.median(power[centre : centre + side])]))


def _centred(x: np.ndarray, fill: float = 0.0) -> np.ndarray:
    return np.nan_to_num(x - np.nansum(x) / max((~np.isnan(x)).sum(), 1), nan=fill)


def _blocks(x: np.ndarray, size: int) -> np.ndarray:
    return np.pad(x, (0, -len(x) % size), constant_values=np.nan).reshape(-1, size)
