"""Drift and mains hum, estimated from what the levels leave unexplained.

Both are slow series: the mean of each block of samples, and each harmonic's complex amplitude in each block.
Each is as smooth as the data allow.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import fft, linalg, special

MAINS = (50.0, 60.0)
MAINS_TOLERANCE = 0.015  # the mains and the digitiser's clock may both be off
MAX_HARMONICS = 100
CYCLES = 4  # of the mains in a block
SEGMENT = 4.0  # seconds over which the mains are taken to hold their frequency
FALSE_ALARM = 1e-5  # for each spectral line
MAX_DRIFT = 3.0  # Hz
STIFFEST = 1e10  # the largest penalty on the drift's curvature that float64 can solve for
PRICE = 2.0  # nats by which a rougher drift must be likelier
PASSES = 3  # each fills the gaps with the last one's estimate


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
    power: Any = sum(abs(fft.rfft(window * _centred(x), size)) ** 2 for x in segments) / (
        len(segments) * window @ window
    )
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
        floors: list[float] = [_floor(power, i, side) for i in bins[len(bins) // 2].tolist()]
        floor = np.array(floors) / median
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
    for _ in range(PASSES):
        left = np.nan_to_num(blocks - fitted)
        envelope += 2 / size * (left @ waves.real - 1j * (left @ waves.imag)) / phases
        terms = fft.dct(envelope, axis=0, norm="ortho")
        envelope = _truncate(terms, abs(terms) ** 2 / (2 * mains.floor / size + 1e-30), np.log(len(residual)))
        fitted = (envelope * phases).real @ waves.real.T - (envelope * phases).imag @ waves.imag.T
    return np.append(fitted[:-1], fitted[-1, size * len(starts) - len(residual) :])


def drift(residual: np.ndarray, sample_rate: float, weights: np.ndarray | float = 1.0) -> np.ndarray:
    """The slow part, up to about `MAX_DRIFT`, of one episode's (T,) `residual`, whose samples have these `weights`."""
    size = drift_block(len(residual), sample_rate)
    means, totals = block_means(residual, weights, size)
    seen = np.flatnonzero(totals > 0)
    if not len(seen):
        return np.zeros(len(residual))
    level, inner = np.average(means, weights=totals), slice(seen[0], seen[-1] + 1)
    if len(seen) < 4:
        return np.full(len(residual), level)
    limpest = (sample_rate / size / (4 * np.pi * MAX_DRIFT)) ** 4
    curve = _smoothest(means[inner] - level, totals[inner] / totals[seen].mean(), limpest)
    # The slopes at both ends go on for a block.
    curve = np.pad(curve, 1, "reflect", reflect_type="odd")
    return level + np.interp(np.arange(len(residual)), size * (np.arange(seen[0] - 1, seen[-1] + 2) + 0.5) - 0.5, curve)


def level_errors(
    residual: np.ndarray, weights: np.ndarray, path: np.ndarray, pieces: Sequence[slice], sample_rate: float
) -> np.ndarray:
    """What each level adds to the (T,) `residual`, from comparing levels within blocks too short to drift."""
    starts = np.concatenate([np.arange(x.start, x.stop, drift_block(x.stop - x.start, sample_rate)) for x in pieces])
    count = path.max() + 1
    cells = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(path))) * count + path
    terms = weights, weights * np.nan_to_num(residual)
    totals, sums = (np.bincount(cells, x, len(starts) * count).reshape(-1, count) for x in terms)
    shares = totals / np.maximum(totals.sum(1, keepdims=True), 1e-300)
    # The least-squares equations for a constant in each block and one for each level, with the former eliminated.
    contrasts = np.diag(totals.sum(0) + 10 * weights.max()) - shares.T @ totals
    return np.linalg.lstsq(contrasts, sums.sum(0) - sums.sum(1) @ shares)[0]


def drift_block(length: int, sample_rate: float) -> int:
    """The samples over which the drift of an episode is averaged."""
    return max(1, min(int(sample_rate / (8 * MAX_DRIFT)), length // 8))


def block_means(x: np.ndarray, weights: np.ndarray | float, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean of each `size` samples of `x`, and their total weight. Missing samples have none."""
    seen, starts = ~np.isnan(x), np.arange(0, len(x), size)
    sums, totals = (np.add.reduceat(np.where(seen, terms, 0), starts) for terms in (x * weights, weights))
    return sums / np.where(totals > 0, totals, 1), totals


def _smoothest(x: np.ndarray, weights: np.ndarray, limpest: float) -> np.ndarray:
    """Whittaker's smoother of `x`, whose weighted mean is 0; or zeros if it explains too little.

    It minimises sum(weights * (x - curve)**2) + penalty * sum(diff(curve, 2)**2). The penalty is the largest, down
    to `limpest`, whose restricted likelihood is within `PRICE` of the best.
    """
    ones, count = np.ones(len(x) - 2), np.count_nonzero(weights)
    bands = np.array([np.convolve(ones, band) for band in ([0, 0, 1], [0, -2, -2], [1, 4, 1])])
    stiffest, total = min(max(float(len(x)) ** 4, limpest), STIFFEST), weights @ x**2
    fits = []
    for penalty in stiffest / 8.0 ** np.arange(1 + max(np.log(stiffest / limpest) / np.log(8), 0)):
        factor = linalg.cholesky_banded(penalty * bands + np.outer([0, 0, 1], weights), check_finite=False)
        curve = linalg.cho_solve_banded((factor, False), weights * x, check_finite=False)
        left = max(weights @ (x * (x - curve)), 1e-12 * total, 1e-300)
        cost = ((count - 2) * np.log(left) - len(ones) * np.log(penalty)) / 2 + np.log(factor[2]).sum()
        fits.append((cost, left, curve))
    lowest = min(cost for cost, _, _ in fits)
    _, left, curve = next(fit for fit in fits if fit[0] < lowest + PRICE)
    return curve if total > left * np.exp(4 * PRICE / count) else np.zeros(len(x))


def _truncate(terms: np.ndarray, gains: np.ndarray, price: float) -> np.ndarray:
    """Each column's series from its first cosine terms: as many as gain the most, at `price` apiece."""
    last = np.cumsum(gains - price, 0).argmax(0)
    return fft.idct(np.where(np.arange(len(terms))[:, None] <= last, terms, 0), axis=0, norm="ortho")


def _floor(power: np.ndarray, centre: int, side: int) -> float:
    """The spectrum around a line. The two sides count apart, so that a slope is not taken for a line."""
    return float(np.mean([np.median(power[centre - side : centre]), np.median(power[centre : centre + side])]))


def _centred(x: np.ndarray, fill: float = 0.0) -> np.ndarray:
    return np.nan_to_num(x - np.nansum(x) / max((~np.isnan(x)).sum(), 1), nan=fill)
