"""The leak and the capacitive transient that a voltage protocol leaves in every sweep.

The mean of the sweeps will not do, since channels respond to the protocol too. But they step at different moments
in different sweeps, whereas the leak moves in all at once.
"""

import warnings

import numpy as np
from scipy import ndimage

from jaxhmm.ion import sampling, starts

FEWEST = 3  # sweeps
STEP = 3.5  # deviations of an increment from the other sweeps', beyond which the channel has moved
VISIBLE = 2.0  # deviations of the noise that a first estimate must span
CONFIDENCE = 4.0  # standard errors within which a smoother estimate must stay


def first_estimate(y: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """The (T,) waveform that all the episodes share, before any levels are known. It is 0 if none stands out."""
    if (rows := _stacked(y, cuts)) is None:
        return np.zeros(len(y))
    contrasts = np.diff(rows, axis=0).ravel()  # free of what the sweeps share
    size = sampling.block_size(contrasts)
    lag = int(np.ceil(sampling.RISE * size))
    noise = starts.noise(contrasts, 2 * lag) / np.sqrt(2)
    if not noise or rows.shape[1] < 8 * lag:
        return np.zeros(len(y))

    changes = rows[:, lag:] - rows[:, :-lag]
    stepping = abs(changes - _median(changes, 0)) > STEP * np.sqrt(2) * noise
    stepping = ndimage.maximum_filter1d(np.pad(stepping, ((0, 0), (lag // 2, (lag - 1) // 2))), lag + 2, axis=1)
    increments = np.diff(rows)
    quiet = ~stepping & ~np.isnan(increments)
    # On a steep transient the sweeps may differ too much for any to count as quiet.
    mean = np.where(quiet, increments, 0).sum(0) / np.maximum(quiet.sum(0), 1)
    waveform = np.append(0, np.where(quiet.any(0), mean, np.nan_to_num(_median(increments, 0))).cumsum())

    # Summed increments wander, so they are tied to the histogram of all the sweeps.
    window = max(256 * size // len(rows), 2 * lag)
    wander = starts.align((rows - waveform).T.ravel(), window * len(rows), noise)
    waveform = _smoothed(waveform + sampling.spread(wander, window, len(waveform)), noise / np.sqrt(len(rows)), lag)
    waveform -= np.median(waveform)
    peak = waveform[abs(waveform).argmax()]
    far = waveform * np.sign(peak) > abs(peak) / 2
    if abs(peak) < VISIBLE * noise:
        return np.zeros(len(y))
    # Sweeps in which the channel did not respond show that the waveform is a response.
    shares = (_median(rows[:, far], 1) - _median(rows[:, ~far], 1)) / (
        np.median(waveform[far]) - np.median(waveform[~far])
    )
    if np.sum(abs(shares - 1) < 1 / 3) <= 3 * np.sum(abs(shares) < 1 / 3):
        return np.zeros(len(y))
    return _unstacked(waveform, y, cuts)


def shared(residual: np.ndarray, cuts: np.ndarray, rise: float) -> np.ndarray:
    """The (T,) waveform that the episodes of `residual`, the current less its levels, have in common."""
    rows = _stacked(residual, cuts)
    assert rows is not None
    seen = ~np.isnan(rows)
    mean = np.nansum(rows, 0) / np.maximum(seen.sum(0), 1)
    known = np.flatnonzero(seen.any(0))
    mean = np.interp(np.arange(len(mean)), known, mean[known])
    error = np.nanstd(rows - mean) / np.sqrt(len(rows) - 1)
    return _unstacked(_smoothed(mean, error, rise), residual, cuts)


def _smoothed(x: np.ndarray, error: float, memory: float) -> np.ndarray:
    """At each sample, the widest running mean that agrees with every narrower one (Lepski's method).

    That keeps sharp edges and removes the noise between them. `memory` samples hold one independent error.
    """
    best, low, high, width = x, x - CONFIDENCE * error, x + CONFIDENCE * error, 3
    while width < len(x):
        mean, margin = ndimage.uniform_filter1d(x, width), CONFIDENCE * error * np.sqrt(min(memory / width, 1))
        agrees = (low <= mean) & (mean <= high)
        best = np.where(agrees, mean, best)
        low, high = np.where(agrees, np.maximum(low, mean - margin), np.inf), np.minimum(high, mean + margin)
        width = 2 * width + 1
    return best


def _stacked(y: np.ndarray, cuts: np.ndarray) -> np.ndarray | None:
    """The episodes as rows, as far as `FEWEST` of them reach; or None if there are not so many."""
    episodes = np.split(y, cuts)
    if len(episodes) < FEWEST:
        return None
    length = sorted(map(len, episodes))[-FEWEST]
    return np.array([np.pad(x[:length], (0, max(length - len(x), 0)), constant_values=np.nan) for x in episodes])


def _unstacked(waveform: np.ndarray, y: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    return np.concatenate([waveform.take(np.arange(len(x)), mode="clip") for x in np.split(y, cuts)])


def _median(x: np.ndarray, axis: int) -> np.ndarray:
    """Of the entries that are not missing, or NaN if all are."""
    if not np.isnan(x).any():
        return np.median(x, axis)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanmedian(x, axis)
