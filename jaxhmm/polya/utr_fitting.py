"""Fitting the terms of `utr.Prior`, in which the logarithm of each weight is linear."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxhmm.polya.peaks import NEAR
from jaxhmm.polya.utr import DISTANCES, EDGES, EVIDENCE, FARTHEST, Prior, Reading, best_windows

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def _knots(scale: int, count: int) -> np.ndarray:
    """Distances that crowd about 0, where each function changes fastest."""
    return np.rint(scale * np.sinh(np.linspace(-1, 1, count) * np.arcsinh(FARTHEST / scale)))


KNOTS = _knots(40, 41), _knots(4, 37), _knots(20, 25), np.array([-100, -20, -1, *range(0, 130, 15), 150, 200, 400])
SMOOTHNESS, SHRINKAGE = 3.0, 0.01  # penalties on the squared differences of neighbouring knots, and on all squares
# The evidence is divided by these while fitting, so that every term has about the same curvature.
UNITS = np.array([10, *(x for width in np.diff(EDGES) for x in (5, *[3 * np.sqrt(width)] * 3))])
# A gene's weight is summed in a bin for each base within 2 NEAR of its site, and one on each side for the rest.
BINS = np.arange(-2 * NEAR - 1, 2 * NEAR + 2)
WINDOWS = 1.0 * (np.abs(BINS[:, None] - np.arange(-NEAR, NEAR + 1)[None]) <= NEAR)  # those that hold the site


class Known(NamedTuple):
    """A gene's reading, the index of its main site, and whether the model was fitted on that site."""

    reading: Reading
    at: int
    seen: bool


class Design(NamedTuple):
    """What each term is multiplied by, for the N known bases of all genes and the R >= N of all their isoforms.

    Attributes:
        dense: (EVIDENCE + 2, N) the evidence; and for a seen gene, 1 and its score again.
        bins: (N,) where each base's weight is summed.
        sparse: (R, 1 + knots) the flag of an intron, and the share of each knot.
        bases: (R,) indices into the N.
        constants: (R,) -log of the number of isoforms.
    """

    dense: np.ndarray
    bins: np.ndarray
    sparse: csr_array
    bases: np.ndarray
    constants: np.ndarray


def fit_prior(known: Sequence[Known]) -> Prior:
    """The terms that give the highest mean log-probability to the windows of 2 NEAR + 1 bases that hold each site.

    The likelihood of the exact base would make windows too probable, since the scores of neighbours err together.
    Genes whose sites the model has seen get a constant and a trust in the score of their own, which are then dropped.
    Last, all terms are scaled so that the genes' best windows hold the site as often as their probabilities say:
    on all genes, or on the unseen ones if they ask for less, since a network may know the others by heart.
    """
    from scipy.optimize import minimize_scalar

    knots = KNOTS[: 1 + len(known[0].reading.layout.ends)]
    terms = _best_terms(known, knots)
    if terms[0] <= 0:
        raise ValueError("the model's scores are no higher at these sites than elsewhere; are they of this assembly?")

    def scale(genes: Sequence[Known]) -> float:
        def graded(power: float) -> tuple[float, float]:
            priors = [_prior(power * terms, knots, seen) for seen in (False, True)]
            return best_sites(genes, lambda x: priors[x.seen].probabilities(x.reading))

        hits, _ = graded(1)
        return minimize_scalar(lambda x: (graded(x)[1] - hits) ** 2, bounds=(0.5, 2), options={"xatol": 0.005}).x

    return _prior(min(scale(known), scale([x for x in known if not x.seen])) * terms, knots, False)


def best_sites(known: Sequence[Known], probabilities: Callable[[Known], np.ndarray]) -> tuple[float, float]:
    """How often a gene's best window holds its main site, and that window's mean probability."""
    best = [(abs(at - x.at) <= NEAR, p) for x in known for at, p in best_windows(probabilities(x), 1)[:1]]
    return sum(hit for hit, _ in best) / len(known), sum(p for _, p in best) / len(known)


def _prior(terms: np.ndarray, knots: Sequence[np.ndarray], seen: bool) -> Prior:
    trust, (constant, more, intron), *values = np.split(terms.copy(), np.cumsum([EVIDENCE, 3, *map(len, knots[:-1])]))
    trust[0] += seen * more
    values[0] += seen * constant
    length, *ends = (np.stack(pair) for pair in zip(knots, values, strict=True))
    return Prior(trust / UNITS, float(intron), length, tuple(ends))


def _best_terms(known: Sequence[Known], knots: Sequence[np.ndarray]) -> np.ndarray:
    from scipy.linalg import block_diag
    from scipy.optimize import minimize

    dense, bins, sparse, bases, constants = _design(known, knots)
    inside = np.array([[0 <= at < len(x.scores) and x.scores[at] > -np.inf] for x, at, _ in known])
    steps = block_diag(np.zeros((0, EVIDENCE + 3)), *(np.diff(np.eye(len(x)), axis=0) for x in knots))
    penalty = SMOOTHNESS * steps.T @ steps + SHRINKAGE * np.eye(steps.shape[1])

    def loss(terms: np.ndarray) -> tuple[float, np.ndarray]:
        weights = np.exp((np.float32(terms[: len(dense)]) @ dense)[bases] + sparse @ terms[len(dense) :] + constants)
        each_base = np.bincount(bases, weights)
        sums = np.bincount(bins, each_base, len(known) * len(BINS)).reshape(len(known), -1)
        totals, windows = 1 + sums.sum(1, keepdims=True), np.where(inside, sums @ WINDOWS, 1)
        slopes = (1 / totals - (inside / windows) @ WINDOWS.T / WINDOWS.shape[1]).ravel()[bins]
        gradient = np.concatenate([dense @ np.float32(each_base * slopes), (weights * slopes[bases]) @ sparse])
        value = np.log(totals).sum() - np.log(windows).mean(1).sum()
        return value + terms @ penalty @ terms, gradient + 2 * penalty @ terms

    start = np.zeros(len(penalty))
    start[0], start[EVIDENCE + 3 :][: len(knots[0])] = UNITS[0] / 2, -3
    return minimize(loss, start, jac=True, method="L-BFGS-B", tol=1e-6, options={"maxcor": len(start)}).x


def _design(known: Sequence[Known], knots: Sequence[np.ndarray]) -> Design:
    from scipy.sparse import csr_array, hstack

    dense, bins, rows, count = [], [], [], 0
    for number, (reading, at, seen) in enumerate(known):
        (_, _, lengths, introns, ends), kept = reading.layout, np.flatnonzero(reading.scores > -np.inf)
        evidence = reading.evidence()[:, kept] / UNITS[:, None]
        dense.append(np.vstack([evidence, np.full(len(kept), seen), seen * evidence[0]], dtype=np.float32))
        bins.append(number * len(BINS) + np.clip(kept - at, BINS[0], BINS[-1]) - BINS[0])
        places, constant = count + np.arange(len(kept)), -np.log(len(lengths))
        columns = places, constant, introns[:, kept], lengths[:, kept], *ends[:, kept]
        rows.append([np.broadcast_to(np.asarray(x), (len(lengths), len(kept))).ravel() for x in columns])
        count += len(kept)

    def shares(knots: np.ndarray, distances: np.ndarray) -> csr_array:
        table = csr_array(np.stack([np.interp(DISTANCES, knots, unit) for unit in np.eye(len(knots))], 1))
        return table[distances.clip(-FARTHEST, FARTHEST) + FARTHEST]

    bases, constants, introns, *distances = map(np.concatenate, zip(*rows, strict=True))
    sparse = hstack([csr_array(introns[:, None], dtype=float), *map(shares, knots, distances, strict=True)], "csr")
    return Design(np.hstack(dense), np.concatenate(bins), sparse, bases, constants)
