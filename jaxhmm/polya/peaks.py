"""From scores to called sites."""

import numpy as np

from jaxhmm.polya.bases import UNKNOWN

NEAR = 10  # a position this near a site counts as finding it
RADIUS = 20  # cleavage is scattered over a cluster of about this size, which gets one call


def find_peaks(scores: np.ndarray, codes: np.ndarray, threshold: float) -> np.ndarray:
    """The known bases of (T,) that reach `threshold` and lead all within RADIUS. A tie goes to the 5' one."""
    scores = np.pad(np.where(codes < UNKNOWN, scores, -np.inf), RADIUS, constant_values=-np.inf)
    peaks = np.flatnonzero(scores >= np.float64(threshold))
    peaks = peaks[scores[peaks] > -np.inf]
    for distance in range(1, RADIUS + 1):
        heights = scores[peaks]
        peaks = peaks[(heights > scores[peaks - distance]) & (heights >= scores[peaks + distance])]
    return peaks - RADIUS
