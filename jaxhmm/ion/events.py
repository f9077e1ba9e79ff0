"""An idealisation as a list of visits to levels, and how brief a visit it can be trusted to show."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

GAP = -1  # the level of a stretch without data
ISOLATED = 3  # rise times without another transition, on both sides of a step whose shape is measured


class Events(NamedTuple):
    """E visits to levels, in order.

    Attributes:
        episode: (E,) from 0.
        start: (E,) the first sample, counted within the episode.
        length: (E,) in samples.
        level: (E,) 0 is the lowest current.
        amplitude: (E,) the mean current less drift and hum.
        complete: (E,) False where a gap or the episode's edge cuts the visit short.
    """

    episode: np.ndarray
    start: np.ndarray
    length: np.ndarray
    level: np.ndarray
    amplitude: np.ndarray
    complete: np.ndarray


def runs(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The starts, lengths and values of the runs of equal values in `x`, (T,)."""
    starts = np.flatnonzero(np.concatenate([np.ones(min(len(x), 1), bool), x[1:] != x[:-1]]))
    return starts, np.diff(starts, append=len(x)), x[starts]


def means(y: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """The mean of `y` from each of `starts` to the next, without missing samples; NaN if all are missing."""
    seen = ~np.isnan(y)
    if seen.all():
        return np.add.reduceat(y, starts, dtype=float) / np.diff(starts, append=len(y))
    sums, counts = (np.add.reduceat(x, starts, dtype=float) for x in (np.where(seen, y, 0), seen))
    return sums / np.where(counts > 0, counts, np.nan)


def level_means(y: np.ndarray, path: np.ndarray, count: int) -> np.ndarray:
    """(L,) the mean of `y` at each level, without missing samples; NaN for a level that has none."""
    seen = ~np.isnan(y)
    sums, counts = (np.bincount(path[seen], x, count) for x in (y[seen], None))
    return sums / np.where(counts > 0, counts, np.nan)


def nearest(y: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """The level, among the rising (L,) `mean`, to which each sample lies nearest."""
    return np.searchsorted((mean[1:] + mean[:-1]) / 2, y)


def with_gaps(path: np.ndarray, missing: np.ndarray, bridged: int) -> np.ndarray:
    """`path`, with `GAP` wherever more than `bridged` samples in a row are missing."""
    _, lengths, absent = runs(missing)
    return np.where(np.repeat(absent & (lengths > bridged), lengths), GAP, path)


def stretches(path: np.ndarray) -> list[np.ndarray]:
    """The parts of `path` between its gaps."""
    return [path[start : start + length] for start, length, gap in zip(*runs(path == GAP), strict=True) if not gap]


def resolve(path: np.ndarray, least: int) -> np.ndarray:
    """`path` with each visit of fewer than `least` samples joined to the visit before it, or at the start, after it."""
    _, lengths, levels = runs(path)
    kept = lengths >= min(least, lengths.max(initial=0))
    source = np.maximum.accumulate(np.where(kept, np.arange(len(kept)), kept.argmax() if len(kept) else 0))
    return np.repeat(levels[source], lengths)


def interior(path: np.ndarray, margin: int) -> np.ndarray:
    """Which samples have `margin` others between them and the nearest transition."""
    starts, lengths, _ = runs(path)
    since = np.arange(len(path)) - np.repeat(starts, lengths)
    return (since >= margin) & (since < np.repeat(lengths, lengths) - margin)


def without_transits(path: np.ndarray, longest: int) -> np.ndarray:
    """`path` without visits of up to `longest` samples that lie on the way from one level to another."""
    _, lengths, levels = runs(path)
    steps = np.sign(np.diff(levels))
    passed = np.flatnonzero((steps[:-1] == steps[1:]) & (lengths[1:-1] <= longest)) + 1
    if not len(passed):
        return path
    kept = np.repeat(~np.isin(np.arange(len(levels)), passed), lengths)
    return path[ndimage.distance_transform_edt(~kept, return_distances=False, return_indices=True)[0]]


def table(paths: list[np.ndarray], currents: list[np.ndarray]) -> Events:
    """The visits of each episode's path, which may have gaps."""
    parts = []
    for episode, (path, current) in enumerate(zip(paths, currents, strict=True)):
        starts, lengths, levels = runs(path)
        known, amplitude = np.pad(levels != GAP, 1), means(current, starts)
        columns = np.full(len(starts), episode), starts, lengths, levels, amplitude, known[:-2] & known[2:]
        parts.append([column[known[1:-1]] for column in columns])
    return Events(*map(np.concatenate, zip(*parts, strict=True)))


def step_time(y: np.ndarray, path: np.ndarray, mean: np.ndarray) -> float:
    """The samples that the average step of `y` takes: 1 / sum(h**2), for its increments h. 1 if it is instant."""
    starts, lengths, levels = runs(path)
    sizes, clearance = np.diff(mean[levels]), np.minimum(lengths[:-1], lengths[1:])
    rise = 1.0
    for _ in range(4):  # the window grows with the estimate
        reach = int(np.ceil(1.5 * rise))
        chosen = np.flatnonzero(clearance > max(ISOLATED * rise, reach))[:5000]
        windows = y[starts[1:][chosen, None] + np.arange(-reach - 1, reach + 1)]
        whole = ~np.isnan(windows).any(1)
        if whole.sum() < 10:
            break
        size = sizes[chosen][whole]
        increments = size @ np.diff(windows[whole]) / (size @ size)
        rise = max(float(increments.sum() ** 2 / (increments @ increments)), 1.0)
    return rise
