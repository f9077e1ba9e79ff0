"""Watching a stream for current that lies on none of the known levels: a new level, a jump, or a fault."""

from typing import NamedTuple

import numpy as np

from jaxhmm.ion import events

AWAY = 3.0  # deviations from every level
STEADY = 1.5  # deviations, the most by which the samples of a visit to one level spread
SHORTEST = 3  # means in a visit
VISITS, REMEMBERED = 3, 12  # the visits to one current that make it a level, among the last so many
MOST, FEW = 0.75, 0.03  # shares of a block


class Lookout(NamedTuple):
    """What is remembered from block to block."""

    size: int = 4  # samples in each of the means that are watched, enough for a step to pass
    sightings: tuple[float, ...] = ()  # the currents of the latest visits that were to no known level
    astray: bool = False  # whether the last block ended away from the levels

    def scan(self, y: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> tuple[Lookout, np.ndarray]:
        """The lookout after a block (T,), and which of its samples belong to none of the (L,) levels."""
        means = events.means(y, np.arange(0, len(y), self.size))
        distance = _distances(means, mean, deviation).min(0)
        away, home = distance > AWAY, distance < AWAY - 1
        lost, sightings = np.zeros(len(means), bool), list(self.sightings)
        starts, lengths, outside = events.runs(away)
        long = outside & ((lengths >= SHORTEST) | (self.astray & (starts == 0)))
        for start, stop in zip(starts[long], (starts + lengths)[long], strict=True):
            # A current that creeps away is drift.
            sudden = np.ptp(means[max(start - 2, 0) : start + 2]) > AWAY * deviation.min() / 2
            inner = y[(start + 1) * self.size : (stop - 1) * self.size]
            beyond = means[start:stop].max() > mean.max() or means[start:stop].min() < mean.min()
            # Between two levels, unresolved flicker can pass for a brief and noisy visit.
            shortest, noise = (SHORTEST, deviation.max()) if beyond else (SHORTEST + 2, deviation.min())
            steady = stop - start >= shortest and np.nanstd(inner) < STEADY * noise
            if (sudden or (start == 0 and self.astray)) and (steady or beyond):
                lost[max(start - 1, 0) : stop + 1] = True
                if steady and home[stop : stop + 3 * SHORTEST].sum() >= 2:  # it came back
                    sightings.append(float(np.nanmean(inner)))
        lookout = self._replace(sightings=tuple(sightings[-REMEMBERED:]), astray=bool(lost[-1] and away[-1]))
        return lookout, np.repeat(lost, self.size)[: len(y)]

    def newcomer(self, deviation: float) -> float | None:
        """The current that has been visited often enough to be a level, if there is one."""
        seen = np.array(self.sightings)
        alike = abs(seen[:, None] - seen) < STEADY * deviation
        return float(seen[alike[alike.sum(1).argmax()]].mean()) if (alike.sum(1) >= VISITS).any() else None

    def jump(self, y: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> float | None:
        """The shift of the baseline, if most of a block lies away from the levels but gates between shifted ones."""
        means = events.means(y, np.arange(0, len(y), self.size))
        means = np.sort(means[~np.isnan(means)])
        distance = _distances(means, mean, deviation).min(0)
        if np.mean(distance > AWAY) < MOST:
            return None
        # The densest third of the samples lies on one level, which may be any of them.
        third = len(means) // 3
        peak = means[(means[third:] - means[: len(means) - third]).argmin() + third // 2]
        for shift in sorted(peak - mean, key=abs):
            near = _distances(means - shift, mean, deviation) < AWAY
            # While the old levels are still in use, the new currents are those of more channels.
            deserted = np.mean((distance < AWAY - 1) & ~near.any(0)) < FEW
            if deserted and near.any(0).mean() > MOST and np.sum(near.sum(1) >= 2 * SHORTEST) > 1:
                return float(shift)
        return None


def _distances(y: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """(L, T) in deviations."""
    return abs(y - mean[:, None]) / deviation[:, None]
