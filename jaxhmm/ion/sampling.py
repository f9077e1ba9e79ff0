"""Working at a recording's own bandwidth, however fast it was sampled.

Far above the filter's corner, each sample all but repeats the last. A model then learns more from the noise's
smoothness than from the current. So levels are fitted to means over blocks of about half a rise time, and only the
final path is drawn on the samples themselves.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage, special

from jaxhmm.ion import events

RISE = 2.3  # the blocks that a step should take, as in a recording sampled at five times the corner
FEWEST_BLOCKS = 200
EXAMINED = 2**18  # samples from which the bandwidth is judged
PHANTOMS = 5e-3  # the share of the visits that noise may add by crossing half amplitude
SEPARATE = 4.0  # deviations between two levels, at which a single sample tells them apart


class Blocks(NamedTuple):
    """Episodes that lie end to end, each cut into blocks of `size` samples."""

    lengths: np.ndarray  # of the episodes, in samples
    size: int

    @property
    def counts(self) -> np.ndarray:
        """The blocks in each episode. Its last may be short."""
        return -(-self.lengths // self.size)

    @property
    def cuts(self) -> np.ndarray:
        """The blocks at which the later episodes start."""
        return np.cumsum(self.counts[:-1])

    @property
    def starts(self) -> np.ndarray:
        """The first sample of each block."""
        ends = np.cumsum(self.lengths)
        return np.concatenate([np.arange(*span, self.size) for span in zip(ends - self.lengths, ends, strict=True)])

    def means(self, y: np.ndarray) -> np.ndarray:
        """The mean of each block's samples, or NaN if all are missing."""
        return y if self.size == 1 else events.means(y, self.starts)

    def repeat(self, values: np.ndarray) -> np.ndarray:
        """Each block's value at each of its samples."""
        return values if self.size == 1 else np.repeat(values, np.diff(self.starts, append=self.lengths.sum()))

    def interpolate(self, values: np.ndarray) -> np.ndarray:
        """A line through the blocks' values at each sample, within each episode."""
        if self.size == 1:
            return values
        parts = zip(np.split(values, self.cuts), self.lengths, strict=True)
        return np.concatenate([spread(part, self.size, length) for part, length in parts])


def spread(values: np.ndarray, size: int, length: int) -> np.ndarray:
    """The values of successive windows of `size` samples, at each sample."""
    return np.interp(np.arange(length), (np.arange(len(values)) + 0.5) * size - 0.5, values)


def block_size(y: np.ndarray) -> int:
    """The longest lag over which the noise of `y` tends to go on the way it was going, or 1.

    Only a filter gives noise such momentum, and for one of Gaussian shape it lasts 1 / `RISE` of the rise time.
    """
    y, size, lag = y[~np.isnan(y)][:EXAMINED], 1, 1.0
    # White noise from the digitiser can hide the momentum at the shortest lags.
    while lag < min(max(2 * size, 6), len(y) / FEWEST_BLOCKS):
        steps = np.sign(y[round(lag) :] - y[: -round(lag)])  # signs, so that the channel's steps count for little
        if steps[round(lag) :] @ steps[: -round(lag)] > 0.02 * (steps @ steps):
            size = round(lag)
        lag = max(lag + 1, 1.1 * lag)
    return size


def at_half_amplitude(
    path: np.ndarray, y: np.ndarray, mean: np.ndarray, deviation: np.ndarray, rise: float
) -> np.ndarray:
    """`path`, corrected wherever the filtered current `y` plainly says otherwise.

    A run of samples that lie nearest to one level is given to it if the path agrees anywhere in the run, or if it
    gets farther from the path's level than noise could take it. So visits start and end where the current crosses
    half amplitude, and there are none in which it does not.
    """
    nearest = np.where(np.isnan(y), path, events.nearest(y, mean))
    # Noise has a new chance in each rise time of a visit.
    chances = (np.bincount(path, minlength=len(mean)) / rise + 1) / (
        np.bincount(events.runs(path)[2], minlength=len(mean)) + 1
    )
    reach = -special.ndtri(PHANTOMS / np.maximum(chances, 1)) * deviation
    starts, lengths, _ = events.runs(nearest)
    believed = (nearest == path) | (abs(y - mean[path]) > reach[path])
    apart = abs(mean[:, None] - mean) > SEPARATE * np.maximum(deviation[:, None], deviation)
    return np.where(np.repeat(np.logical_or.reduceat(believed, starts), lengths) & apart[path, nearest], nearest, path)


def running_mean(y: np.ndarray, size: int) -> np.ndarray:
    """The mean of the `size` samples around each one, without those that are missing. A missing one stays so."""
    if size <= 1:
        return y
    seen = ~np.isnan(y)
    sums, counts = (ndimage.uniform_filter1d(x, size, output=float) for x in (np.where(seen, y, 0), seen))
    return sums / np.where(seen, counts, np.nan)
