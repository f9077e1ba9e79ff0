"""Clustering of (N, F) features."""

import numpy as np

ITERATIONS = 12
SAMPLE = 1024  # rows to which the centres are fitted


def ranks(values: np.ndarray) -> np.ndarray:
    """Each value's rank among a sample of its column, with ties averaged. NaN stays."""
    values = np.where(np.isfinite(values), values, np.nan)
    columns = zip(np.sort(values[:: max(len(values) // SAMPLE, 1)], 0).T, values.T, strict=True)
    found = [np.searchsorted(order, x, "left") + np.searchsorted(order, x, "right") for order, x in columns]
    return np.where(np.isnan(values), np.nan, np.stack(found, 1))


def standardise(values: np.ndarray) -> np.ndarray:
    """Columns of mean 0 and variance 1, with 0 for what is missing."""
    present = np.isfinite(values)
    count = np.maximum(present.sum(0), 1)
    centred = np.where(present, values - np.where(present, values, 0).sum(0, float) / count, 0)
    return centred / np.sqrt((centred**2).sum(0) / count).clip(np.finfo(float).tiny ** 0.5)


def smooth(values: np.ndarray, width: int) -> np.ndarray:
    """The sums over a centred window, which is cut short at the ends."""
    if width == 1:
        return values
    sums = np.pad(values, ((width // 2 + 1, width - width // 2 - 1), (0, 0))).cumsum(0)
    return sums[width:] - sums[:-width]


def k_means(
    features: np.ndarray, count: int, allowed: np.ndarray | None, rng: np.random.Generator, far: bool = False
) -> np.ndarray:
    """(N,) labels. Without a mask (N, count) of `allowed` ones, they follow the order of the first feature.

    The centres are seeded by k-means++, or with `far` each at the point farthest from the others, which finds rare
    clusters.
    """
    sample = rng.choice(len(features), SAMPLE) if len(features) > SAMPLE else np.arange(len(features))
    centres, placed = np.zeros((count, features.shape[1])), np.zeros(count, bool)
    if allowed is not None:
        known = allowed & (allowed.sum(1, keepdims=True) == 1)
        centres, placed = known.T @ features / np.maximum(known.sum(0), 1)[:, None], np.array(known.any(0))
    pool = features if far else features[sample]
    if not placed.any():
        centres[0], placed[0] = pool[rng.integers(len(pool))], True
    gaps = _distances(pool, centres[placed]).min(0)
    for k in np.flatnonzero(~placed):
        tried = (
            [gaps.argmax()] if far else gaps.cumsum().searchsorted(gaps.sum() * rng.random(4)).clip(0, len(pool) - 1)
        )
        left = np.minimum(gaps, _distances(pool, pool[tried]))
        best = left.sum(1).argmin()
        centres[k], gaps = pool[tried[best]], left[best]

    barred = None if allowed is None else np.where(allowed.T, 0, np.inf)
    points, labels = features[sample], None
    for _ in range(2 if far else ITERATIONS):
        labels, before = _nearest(points, centres, None if barred is None else barred[:, sample]), labels
        if np.array_equal(labels, before):
            break
        members = labels == np.arange(count)[:, None]
        sizes = members.sum(1, keepdims=True)
        centres = np.where(sizes > 0, members @ points / np.maximum(sizes, 1), centres)
    return _nearest(features, centres[centres[:, 0].argsort()] if allowed is None else centres, barred)


def _nearest(features: np.ndarray, centres: np.ndarray, barred: np.ndarray | None) -> np.ndarray:
    distances = (centres**2).sum(1, keepdims=True) - _products(2 * centres, features)
    return (distances if barred is None else distances + barred).argmin(0)


def _distances(features: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """(centres, N) squared."""
    return np.maximum((centres**2).sum(1, keepdims=True) - _products(2 * centres, features) + (features**2).sum(1), 0)


def _products(centres: np.ndarray, features: np.ndarray) -> np.ndarray:
    return centres * features.T if features.shape[1] == 1 else centres @ features.T
