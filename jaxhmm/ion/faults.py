"""Stretches in which a recording does not show the channel: spikes, a seal that breaks down, a pore that clogs."""

import numpy as np
from scipy import ndimage

from jaxhmm.ion import events, starts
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
    low, centre, high = np.quantile(seen, [0.005, 0.5, 0.995])
    if len(seen) >= 16 * SLICES:
        # A long fault widens those quantiles. Where a typical slice shows gating, its range is the better guide.
        lows, highs = np.quantile(seen[: len(seen) // SLICES * SLICES].reshape(SLICES, -1), [0.005, 0.995], axis=1)
        if np.quantile(highs - lows, 0.6) > GATING * starts.noise(seen, 64):
            low, high = np.quantile(lows, 0.35), np.quantile(highs, 0.65)
    far = (y < low - FAR * (high - low)) | (y > high + FAR * (high - low))
    for side in (far & (y > centre), far & (y < centre)):
        _, lengths, outside = events.runs(side)
        if np.sum(outside & (lengths >= 3)) >= 3:
            heights = abs(y[side] - centre)
            if np.mean(abs(heights / np.median(heights) - 1) < 0.25) > 0.5:
                far &= ~side | (abs(y - centre) > (1 + FAR) * np.median(heights))
    return far


def stretches(y: np.ndarray, path: np.ndarray, chain: Chain, spiked: np.ndarray, doubting: bool) -> np.ndarray:
    """Which samples lie in a stretch that keeps leaving the channel's levels.

    Args:
        y, path: (T,) the current less its baseline, and its levels in `chain`.
        spiked: (T,) the samples that are already known to be faulty.
        doubting: Whether some levels of `chain` may themselves be faults.
    """
    sound = _sound_levels(path, chain) if doubting else np.ones(len(chain.mean), bool)
    low, high = (chain.mean - STRAY * chain.deviation)[sound].min(), (chain.mean + STRAY * chain.deviation)[sound].max()
    stray = (y < low) | (y > high) | (~sound[path] & ~np.isnan(y)) | spiked
    width = int(SUSTAINED * chain.rise) | 1
    dense = ndimage.uniform_filter1d(stray, width, output=np.float32) > 0.6
    if not (dense & ~spiked).any():
        return np.zeros(len(y), bool)
    # Wild noise passes through the levels now and then, so a fault lasts as long as strays keep coming.
    bouts = ndimage.label(_joined(stray & ndimage.maximum_filter1d(dense, 16 * width), 2 * width))[0]
    faulty = _joined(np.isin(bouts, np.unique(bouts[dense & stray])), 0)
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
        _, spans, inside = events.runs(_joined(path == k, 0))
        another_channel = (abs(abs(chain.mean - chain.mean[k]) / step - 1) < 0.1).any()
        erratic = chain.deviation[k] > max(ERRATIC * noise, step / 4)
        clogged = inside.sum() <= BOUTS and spans[inside].max() > longest and not another_channel
        sound[k] = not (erratic or clogged)
    return sound


def _joined(marked: np.ndarray, gap: int) -> np.ndarray:
    """`marked`, with the gaps filled that are at most `gap` long, or short beside the runs on both sides."""
    _, lengths, values = events.runs(marked)
    values = values.copy()
    values[1:-1] |= lengths[1:-1] <= np.maximum(gap, np.minimum(lengths[:-2], lengths[2:]) // 2)
    return np.repeat(values, lengths)
