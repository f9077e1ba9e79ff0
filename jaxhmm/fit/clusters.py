"""Clustering of (N, F) features, in which NaN is missing."""

from typing import Any

import numpy as np

ITERATIONS = 20


def ranks(values: np.ndarray) -> np.ndarray:
    """Each value's rank in its column, with ties averaged."""
    values = np.where(np.isfinite(values), values, np.nan)
    columns = zip(np.sort(values, 0).T, values.T, strict=True)
    found = [sum(np.searchsorted(order, x, side) for side in ("left", "right")) for order, x in columns]
    return np.where(np.isnan(values), np.nan, np.stack(found, 1))


def standardise(values: np.ndarray) -> np.ndarray:
    """Columns of mean 0 and variance 1, with 0 for what is missing."""
    values = np.ma.masked_invalid(values.astype(float))
    return np.ma.filled((values - values.mean(0)) / np.ma.filled(values.std(0), 0).clip(np.finfo(float).tiny ** 0.5), 0)


def smooth(values: np.ndarray, width: int) -> np.ndarray:
    return np.stack([np.convolve(x, np.ones(width) / width, "same") for x in values.T], 1)


def k_means(features: np.ndarray, count: int, allowed: Any, rng: np.random.Generator) -> np.ndarray:
    """(N,) labels from k-means++. Without a mask (N, count) of `allowed` ones, they follow the first feature."""
    known = (
        np.zeros((len(features), count), bool) if allowed is None else allowed & (allowed.sum(1, keepdims=True) == 1)
    )
    centres = known.T @ features / np.maximum(known.sum(0), 1)[:, None]
    placed = np.array(known.any(0))
    for k in np.flatnonzero(~placed):
        gaps = _distances(features, centres[placed]).min(1) if placed.any() else np.ones(len(features))
        candidates = features[rng.choice(len(features), 4, p=gaps / gaps.sum() if gaps.any() else None)]
        left = np.minimum(gaps[:, None], _distances(features, candidates)).sum(0) if placed.any() else np.zeros(1)
        centres[k], placed[k] = candidates[left.argmin()], True
    barred = 0 if allowed is None else np.where(allowed, 0, np.inf)
    for _ in range(ITERATIONS):
        labels = (_distances(features, centres) + barred).argmin(1)
        members = np.eye(count)[labels].T
        sizes = members.sum(1, keepdims=True)
        centres = np.where(sizes > 0, members @ features / np.maximum(sizes, 1), centres)
    return centres[:, 0].argsort().argsort()[labels] if allowed is None else labels


def _distances(features: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return np.maximum((features**2).sum(1, keepdims=True) - 2 * features @ centres.T + (centres**2).sum(1), 0)
