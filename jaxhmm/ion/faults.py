"""Stretches in which a recording does not show the channel: spikes, a seal that breaks down, a pore that clogs."""

import numpy as np
from scipy import ndimage

from jaxhmm.ion import events, sampling, starts
from jaxhmm.ion.chain import Chain

SLICES = 64  # of a recording, most of which are taken to be sound
FAR = 3.0  # spans of the central 99% of the samples
GATING = 8.0  # deviations of the noise, a span that noise alone does not fill
STRAY = 5.0  # deviations beyond the outer levels
SUSTAINED = 8  # rise times
ERRATIC = 2.5  # times the noise of the channel's main levels
ESTABLISHED = 20  # visits to those levels, without which no other is doubted
BOUTS = 2  # the most in which a level can occur and be taken for a clog


def spikes(y: np.ndarray) -> np.ndarray:
    """Which samples lie far beyond the others, unless they are repeated visits to one level."""
    seen = y[~np.isnan(y)]
    (low, centre, high), noisiest = np.quantile(seen, [0.005, 0.5, 0.995]), np.inf
    if len(seen) >= 16 * SLICES:
        # A long fault widens those quantiles. Where a typical slice shows gating, its range is the better guide.
        slices = seen[: len(seen) // SLICES * SLICES].reshape(SLICES, -1)
        lows, highs = np.quantile(slices, [0.005, 0.995], axis=1)
        span = np.quantile(highs - lows, 0.6)
        calm = slices[highs - lows <= span].ravel()[: sampling.EXAMINED]
        if span > GATING * starts.noise(calm, round(2 * sampling.RISE * sampling.block_size(calm))):
            low, high, noisiest = np.quantile(lows, 0.35), np.quantile(highs, 0.65), span / 2
    far = (y < low - FAR * (high - low)) | (y > high + FAR * (high - low))
    for side in (far & (y > centre), far & (y < centre)):
        _, lengths, outside = events.runs(side)
        if np.sum(outside & (lengths >= 3)) >= 3:
            height = np.median(heights := abs(y[side] - centre))
            if np.median(abs(heights - height)) < min(height / 4, noisiest):
                far &= ~side | (abs(y - centre) > (1 + FAR) * height)
    return far


def stretches(y: np.ndarray, path: np.ndarray, chain: Chain, spiked: np.ndarray, doubting: bool) -> np.ndarray:
    """Which samples lie in a stretch that keeps leaving the channel's levels.

    Args:
        y, path: (T,) the current less its baseline, and its levels in `chain`.
        spiked: (T,) the samples that are already known to be faulty.
        doubting: Whether some levels of `chain` may themselves be faults.
    """
    sound = _sound_levels(path, chain) if doubting else np.ones(len(chain.mean), bool)
    unsound = (~sound[path] | _overstayed(y, path, chain)) & ~np.isnan(y)
    low, high = (chain.mean - STRAY * chain.deviation)[sound].min(), (chain.mean + STRAY * chain.deviation)[sound].max()
    stray = (y < low) | (y > high) | unsound | spiked
    width = int(SUSTAINED * chain.rise) | 1
    dense = ndimage.uniform_filter1d(stray, width, output=np.float32) > 0.6
    if not (dense & ~spiked).any():
        return np.zeros(len(y), bool)
    # Wild noise passes through the levels now and then, so a fault lasts as long as strays keep coming.
    bouts = ndimage.label(_joined(stray & ndimage.maximum_filter1d(dense, 16 * width), 2 * width))[0]
    faulty = np.isin(bouts, np.unique(bouts[dense & stray]))
    faulty = _joined(faulty, 16 * width)
    return ndimage.maximum_filter1d(faulty, 2 * int(np.ceil(2 * chain.rise)) + 1)


def _sound_levels(path: np.ndarray, chain: Chain) -> np.ndarray:
    """(L,) False for a level that is far noisier than the two main ones, or that is held for long and hardly recurs.

    The main levels are those that occur in the most slices of the recording.
    """
    count = len(chain.mean)
    sound = np.ones(count, bool)
    first, lengths, levels = events.runs(path)
    spread = [len(np.unique(first[levels == k] * SLICES // len(path))) for k in range(count)]
    main = np.argsort(spread, kind="stable")[-2:]
    if count < 3 or np.isin(levels, main).sum() < ESTABLISHED:
        return sound
    step, noise = np.ptp(chain.mean[main]), chain.deviation[main].max()
    longest = min(lengths[levels == k].max() for k in main)
    for k in set(levels.tolist()) - set(main.tolist()):
        _, spans, inside = events.runs(_joined(path == k, SUSTAINED * chain.rise))
        another_channel = (abs(abs(chain.mean - chain.mean[k]) / step - 1) < 0.1).any()
        erratic = chain.deviation[k] > max(ERRATIC * noise, step / 4)
        clogged = inside.sum() <= BOUTS and spans[inside].max() > longest and not another_channel
        sound[k] = not (erratic or clogged)
    return sound


def _overstayed(y: np.ndarray, path: np.ndarray, chain: Chain) -> np.ndarray:
    """Which samples lie in a visit that outlasts all the others to its level together, and at another current."""
    first, lengths, levels = events.runs(path)
    settled = np.where(events.interior(path, 2 * chain.edge), y, np.nan)
    currents, found = events.means(settled, first), np.zeros(len(levels), bool)
    for k in np.unique(levels) if len(chain.mean) > 1 else ():
        visits = np.flatnonzero((levels == k) & ~np.isnan(currents))
        if len(visits) > ESTABLISHED and 2 * lengths[visits].max() > lengths[visits].sum():
            longest, (low, high) = visits[lengths[visits].argmax()], np.quantile(currents[visits], [0.1, 0.9])
            margin = np.sort(abs(chain.mean - chain.mean[k]))[1] / 5
            found[longest] = not low - margin < currents[longest] < high + margin
    return np.repeat(found, lengths)


def _joined(marked: np.ndarray, gap: float) -> np.ndarray:
    """`marked`, with every gap of up to `gap` samples filled."""
    _, lengths, values = events.runs(marked)
    values[1:-1] |= lengths[1:-1] <= gap
    return np.repeat(values, lengths)
