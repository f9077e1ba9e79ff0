"""What the dwell times alone suggest: a scheme, and rates from which to start a fit."""

import string

import numpy as np

from jaxhmm.ion.kinetics.scheme import Scheme
from jaxhmm.ion.kinetics.visits import Visits

MAX_COMPONENTS = 5  # of a level's dwell times, without a scheme
MAX_MOVES = 24  # between those states. More cannot be told apart, and take long to fit


def suggest(visits: Visits, count: int, closed: int | None) -> Scheme:
    """A scheme with `count` levels, for a user who gave none.

    Each level gets a state for each exponential in its dwell times. Those are joined to all the states of the
    neighbouring levels, and of levels that are reached directly more often than quick successive steps would
    explain. For two levels, any scheme with those states is equivalent to this one.
    """
    jumps, sizes = visits.jumps(count), [_components(visits.lengths(k)) for k in range(count)]
    leaving = jumps / (np.bincount(visits.level, visits.duration, count)[:, None] + visits.unit)
    direct = jumps > 2 * visits.shortest * jumps @ leaving + 2
    np.fill_diagonal(direct, False)
    joined = direct | (abs(np.arange(count)[:, None] - np.arange(count)) == 1)
    while np.array(sizes) @ joined @ sizes > MAX_MOVES and max(sizes) > 1:
        # Several busy channels need far more, and a few would fit no better than none.
        sizes = [min(n, max(sizes) - 1 if count <= 3 else 1) for n in sizes]
    if count == 2 and closed is not None:
        names = ["OC"[k == closed] + str(i + 1) * (n > 1) for k, n in enumerate(sizes) for i in range(n)]
    else:
        names = [f"L{k}" + string.ascii_lowercase[i] * (n > 1) for k, n in enumerate(sizes) for i in range(n)]
    level = np.repeat(np.arange(count), sizes)
    return Scheme(tuple(names), level, np.argwhere(joined[np.ix_(level, level)]))


def orders(scheme: Scheme, most: int, disorder: float, rng: np.random.Generator) -> np.ndarray:
    """(N, S) different ways to list the states, level by level, from the briefest to the longest lived.

    A state that lies more moves from the other levels is taken to last longer. A `disorder` of 1 shuffles only states
    of equal depth, and a greater one shuffles more. The first order is the one in which the scheme names them.
    """
    depths = scheme.depth() + disorder * np.pad(rng.random((20 * most, len(scheme.level))), ((1, 0), (0, 0)))
    return np.array(list(dict.fromkeys(tuple(np.lexsort((x, scheme.level))) for x in depths))[:most])


def guess(scheme: Scheme, channels: int, visits: Visits, orders: np.ndarray) -> np.ndarray:
    """(N, P) rates per second. In each of the (N, S) `orders`, the states take their level's exponentials in turn."""
    (source, target), count = scheme.moves.T, scheme.level.max() * channels + 1
    jumps, means, shares = visits.jumps(count), [], []
    for k, size in enumerate(np.bincount(scheme.level)):
        if channels == 1:
            mean, share, _ = _mixture(visits.lengths(k), int(size))
        else:
            time = sum((visits.lengths(n) + 1).sum() * (n if k else channels - n) for n in range(count))
            mean, share = (2 * time + 1) / (jumps.sum() + 1) * 4.0 ** (np.arange(size) - (size - 1) / 2), np.ones(size)
        means.append(mean)
        shares.append(share)
    places = orders.argsort(1)
    leaving = 1 / (np.concatenate(means)[places] + 0.5) / visits.unit
    weights = np.concatenate(shares)[places][:, target] + 0.01
    if channels == 1:
        weights *= (jumps + 1 + np.diag(jumps.sum(1)))[scheme.level[source], scheme.level[target]]
    return leaving[:, source] * weights / (weights @ (source[:, None] == source))


def _mixture(lengths: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, float]:
    """The rising means, the weights and the log-likelihood of a mixture of geometric distributions on 0, 1, ..."""
    fractions, exponents = np.frexp(lengths if len(lengths) else [0])  # 6 bits of each length are plenty
    values, counts = np.unique(np.ldexp(np.round(64 * fractions) / 64, exponents), return_counts=True)
    ends = np.quantile(np.repeat(values, counts), [0.2, 0.995]) + 0.5
    means, weights = np.geomspace(ends[0], ends[1] + 0.5, size), np.full(size, 1 / size)
    for _ in range(200 if size > 1 else 2):
        logs = np.log(weights / (1 + means))[:, None] - np.outer(np.log1p(1 / means), values)
        total = np.logaddexp.reduce(logs)
        parts = np.exp(logs - total) * counts
        weights, means = (parts.sum(1) + 1e-9) / counts.sum(), parts @ values / (parts.sum(1) + 1e-9) + 1e-3
    return np.sort(means), weights[means.argsort()], float(total @ counts)


def _components(lengths: np.ndarray) -> int:
    """How many exponentials the dwell times of a level need."""
    price, best = 2 + np.log(len(lengths) + 1), _mixture(lengths, 1)[2]
    for size in range(1, MAX_COMPONENTS):
        if (found := _mixture(lengths, size + 1)[2]) < best + price:
            return size
        best = found
    return MAX_COMPONENTS
