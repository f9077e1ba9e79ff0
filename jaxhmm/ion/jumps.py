"""Sudden moves of the baseline. A large one shows as a shifted copy of the levels, and a small one in the residual."""

import numpy as np
from scipy import ndimage, special

from jaxhmm.ion import baseline, events
from jaxhmm.ion.chain import Chain

RECURRENT = 4  # moves of one size, beyond which they are the gating of another channel
FEWEST, FEWEST_IF_ALIKE = (
    4,
    20,
)  # visits on either side of a jump; and if it is one step high, so that it looks like one
OUTLASTS = 2.0  # times the longest visit, which either side of such a jump must last
STRAGGLERS = 0.05  # the share of the visits that may be given to a wrong level
APART = 3.0  # deviations between levels that are counted separately
BETTER = 4.0  # times fewer visits that a shifted copy must leave unmatched
SIDE = 3  # blocks of the drift that are compared on either side of a small jump
SIGNIFICANT = 7.0  # deviations of that comparison


def in_levels(y: np.ndarray, path: np.ndarray, chain: Chain) -> dict[int, float]:
    """The size of the jump at each sample where the channel goes on gating as before, between other currents."""
    # A level on one side may lie so near to one on the other that the path confuses them.
    deviation, distinct = chain.deviation, np.diff(chain.mean, prepend=-np.inf) > APART * chain.deviation
    path = events.without_transits((np.cumsum(distinct) - 1)[path], int(np.ceil(2 * chain.rise)))
    starts, lengths, levels = events.runs(path)
    counts = np.eye(len(deviation))[levels]
    edges = [0, *_changes(counts, 0, len(levels)), len(levels)]
    # Each part has its own current for each level, since two that are close may have been fitted as one.
    parts = map(slice, np.append(starts, len(y))[edges[:-1]], np.append(starts, len(y))[edges[1:]], strict=True)
    currents = [events.level_means(y[part], path[part], len(deviation)) for part in parts if len(edges) > 2]
    found, tolerance = {}, float(np.median(deviation))
    for i, (first, middle, last) in enumerate(zip(edges, edges[1:], edges[2:], strict=False)):
        before, after = (x.mean(0) for x in (counts[first:middle], counts[middle:last]))
        gaps = currents[i + 1] - currents[i][:, None]
        shift = min(gaps[before.argmax(), after > 0], key=lambda x: max(_unmatched(before, after, gaps - x, tolerance)))
        left, at_rest = (_unmatched(before, after, gaps - x, tolerance) for x in (shift, 0))
        if min(at_rest) < max(STRAGGLERS, BETTER * max(left)):
            continue
        if min(at_rest) < 1 - STRAGGLERS:
            # A second channel that opens for a while looks the same, but is not expected to outlast all else.
            shorter = min(lengths[first:middle].sum(), lengths[middle:last].sum())
            if min(middle - first, last - middle) < FEWEST_IF_ALIKE or shorter < OUTLASTS * lengths.max():
                continue
        span = slice(first, last)
        found[int(starts[first + _moment(levels[span], lengths[span], middle - first, len(deviation))])] = float(shift)
    sizes = abs(np.array(list(found.values())))
    return {at: size for at, size in found.items() if np.sum(abs(sizes - abs(size)) < tolerance) <= RECURRENT}


def in_residual(residual: np.ndarray, weights: np.ndarray, sample_rate: float, least: float) -> list[int]:
    """The samples at which the (T,) `residual` of one episode moves suddenly by more than `least`, and stays there."""
    size = baseline.drift_block(len(residual), sample_rate)
    means, totals = baseline.block_means(residual, weights, size)
    seen = np.flatnonzero(totals > 0.1 * np.median(totals))
    if len(seen) < 4 * SIDE:
        return []
    sides = np.median(np.lib.stride_tricks.sliding_window_view(means[seen], SIDE), 1)
    moves = sides[SIDE:] - sides[:-SIDE]
    moves = abs(moves - ndimage.median_filter(moves, 6 * SIDE + 1, mode="mirror"))  # less what the drift explains
    found = []
    groups = ndimage.label(moves > max(least, SIGNIFICANT * np.median(moves) / special.ndtri(0.75)))[0]
    for (group,) in ndimage.find_objects(groups):
        first, last = seen[group.start] * size, (seen[group.stop + 2 * SIDE - 2] + 1) * size
        known = first + np.flatnonzero(~np.isnan(residual[first:last]))
        x, count = residual[known], np.arange(1, len(known))
        at = 1 + int((np.cumsum(x - x.mean())[:-1] ** 2 / (count * count[::-1])).argmax())
        near = size // 4 + 1
        if abs(x[at : at + near].mean() - x[max(at - near, 0) : at].mean()) > 0.6 * moves[group].max():
            found.append(int(known[at]))
    return found


def _changes(counts: np.ndarray, first: int, last: int) -> list[int]:
    """The visits, marked by level in (E, L) `counts`, at which some level comes into use or goes out of it."""
    if last - first < 2 * FEWEST:
        return []
    before = np.cumsum(counts[first:last], 0)
    whole, before = before[-1], before[FEWEST - 1 : -FEWEST]

    def nats(n: np.ndarray) -> np.ndarray:
        return special.entr(n).sum(-1) - special.entr(n.sum(-1))

    gains = nats(whole) - nats(before) - nats(whole - before)
    best = int(gains.argmax())
    one_sided = (whole > 0) & (np.minimum(before[best], whole - before[best]) <= STRAGGLERS * whole)
    if gains[best] < 2 + np.log(last - first) or not one_sided.any():
        return []
    middle = first + FEWEST + best
    return [*_changes(counts, first, middle), middle, *_changes(counts, middle, last)]


def _unmatched(before: np.ndarray, after: np.ndarray, gaps: np.ndarray, tolerance: float) -> tuple[float, float]:
    """Given each level's share of the visits on two sides, the shares with no level near them on the other side."""
    pairs = (abs(gaps) < tolerance) & np.outer(before > STRAGGLERS / 5, after > STRAGGLERS / 5)
    return before @ ~pairs.any(1), after @ ~pairs.any(0)


def _moment(levels: np.ndarray, lengths: np.ndarray, guess: int, count: int) -> int:
    """The first visit after a jump. A level that both sides use is told apart by its dwell times."""
    scores = []
    for side in (slice(guess), slice(guess, None)):
        visits = np.bincount(levels[side], minlength=count)
        dwell = (np.bincount(levels[side], lengths[side], count) + lengths.mean() * (visits == 0)) / np.maximum(
            visits, 1
        )
        scores.append(np.log((visits / visits.sum() + 1e-6) / dwell)[levels] - lengths / dwell[levels])
    return int(np.cumsum(scores[0] - scores[1])[:-1].argmax()) + 1
