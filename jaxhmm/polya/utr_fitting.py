"""Fitting the terms of `utr.Prior`, in which the logarithm of each weight is linear."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxhmm.polya.peaks import NEAR
from jaxhmm.polya.utr import DISTANCES, FARTHEST, RIVALS, Layout, Prior, best_windows, evidence

if TYPE_CHECKING:
    from scipy.sparse import csr_array

SMOOTHNESS, SHRINKAGE = 3.0, 0.01  # penalties on the squared differences of neighbouring knots, and on all squares
UNIT = 10  # the evidence is divided by this while fitting, so that every term has about the same curvature
SINGLE = len(RIVALS) + 4  # terms that are no knots: the trust, the intron's, and two for seen genes
# Knots crowd about 0, where each function changes fastest.
LENGTH_KNOTS, END_KNOTS = (
    np.rint(scale * np.sinh(np.linspace(-1, 1, count) * np.arcsinh(FARTHEST / scale)))
    for scale, count in ((40, 41), (4, 37))
)
# A gene's weight is summed in a bin for each base within 2 NEAR of its site, and one on each side for the rest.
BINS = np.arange(-2 * NEAR - 1, 2 * NEAR + 2)
WINDOWS = 1.0 * (np.abs(BINS[:, None] - np.arange(-NEAR, NEAR + 1)[None]) <= NEAR)  # those that hold the site


class Known(NamedTuple):
    """A gene's stretch, its (T,) scores, the index of its main site, and whether the model was fitted on that."""

    layout: Layout
    scores: np.ndarray
    at: int
    seen: bool


def fit_prior(known: Sequence[Known]) -> Prior:
    """The terms that give the highest mean log-probability to the windows of 2 NEAR + 1 bases that hold each site.

    The likelihood of the exact base would make windows too probable, since the scores of neighbours err together.
    Genes whose sites the model has seen get a trust in the score and a constant of their own, which are then dropped.
    Last, all terms are scaled so that the genes' best windows hold the site as often as their probabilities say.
    """
    from scipy.linalg import block_diag
    from scipy.optimize import minimize, minimize_scalar

    design, offsets, bins = _design(known)
    inside = np.array([[0 <= x.at < len(x.scores) and x.scores[x.at] > -np.inf] for x in known])
    steps = block_diag(np.zeros((0, SINGLE)), *(np.diff(np.eye(len(x)), axis=0) for x in (LENGTH_KNOTS, END_KNOTS)))
    penalty = SMOOTHNESS * steps.T @ steps + SHRINKAGE * np.eye(design.shape[1])

    def loss(terms: np.ndarray) -> tuple[float, np.ndarray]:
        weights = np.exp(design @ terms + offsets)
        sums = np.bincount(bins, weights, len(known) * len(BINS)).reshape(len(known), -1)
        totals, windows = 1 + sums.sum(1, keepdims=True), np.where(inside, sums @ WINDOWS, 1)
        slopes = 1 / totals - (inside / windows) @ WINDOWS.T / WINDOWS.shape[1]
        value = np.log(totals).sum() - np.log(windows).mean(1).sum() + terms @ penalty @ terms
        return value, (weights * slopes.ravel()[bins]) @ design + 2 * penalty @ terms

    start = np.concatenate([[UNIT / 2], np.zeros(SINGLE - 1), np.full(len(LENGTH_KNOTS), -3), np.zeros(len(END_KNOTS))])
    terms = minimize(loss, start, jac=True, method="L-BFGS-B", tol=1e-6, options={"maxcor": len(start)}).x
    (*trust, intron, seen_constant, seen_trust), length, end = np.split(terms, [SINGLE, SINGLE + len(LENGTH_KNOTS)])
    if trust[0] <= 0:
        raise ValueError("the model's scores are no higher at these sites than elsewhere; are they of this assembly?")
    fresh = Prior(np.divide(trust, UNIT), float(intron), np.stack([LENGTH_KNOTS, length]), np.stack([END_KNOTS, end]))
    more_trust = np.eye(len(trust))[0] * seen_trust / UNIT
    seen = Prior(fresh.trust + more_trust, fresh.intron, np.stack([LENGTH_KNOTS, length + seen_constant]), fresh.end)

    def graded(power: float) -> tuple[float, float]:
        priors = fresh.sharpened(power), seen.sharpened(power)
        return best_sites(known, lambda x: priors[x.seen].probabilities(x.layout, x.scores))

    hits, _ = graded(1)
    power = minimize_scalar(lambda x: (graded(x)[1] - hits) ** 2, bounds=(0.5, 2), options={"xatol": 0.005}).x
    return fresh.sharpened(float(power))


def best_sites(known: Sequence[Known], probabilities: Callable[[Known], np.ndarray]) -> tuple[float, float]:
    """How often a gene's best window holds its main site, and that window's mean probability."""
    best = [(abs(at - x.at) <= NEAR, p) for x in known for at, p in best_windows(probabilities(x), 1)[:1]]
    return sum(hit for hit, _ in best) / len(known), sum(p for _, p in best) / len(known)


def _design(known: Sequence[Known]) -> tuple["csr_array", np.ndarray, np.ndarray]:
    """A row for each known base of each isoform: what each term is multiplied by; a constant; and the row's bin."""
    from scipy.sparse import csr_array, hstack

    def columns(number: int, gene: Known) -> list[np.ndarray]:
        (_, _, lengths, introns, ends), scores, at, seen = gene
        bins = number * len(BINS) + np.clip(np.arange(len(scores)) - at, BINS[0], BINS[-1]) - BINS[0]
        parts = [*evidence(scores) / UNIT, introns, seen, lengths, 0 if ends is None else ends, ends is not None]
        parts += [-np.log(len(lengths)), bins]
        return [np.broadcast_to(x, lengths.shape)[:, scores > -np.inf].ravel() for x in parts]

    def hats(knots: np.ndarray, indices: np.ndarray) -> "csr_array":
        table = csr_array(np.stack([np.interp(DISTANCES, knots, unit) for unit in np.eye(len(knots))], 1))
        return table[indices.clip(0, len(DISTANCES) - 1)]

    rows = (columns(number, gene) for number, gene in enumerate(known))
    *single, seen, lengths, ends, has_ends, offsets, bins = map(np.concatenate, zip(*rows, strict=True))
    plain = csr_array(np.stack([*single, seen, seen * single[0]], 1), dtype=float)
    design = hstack([plain, hats(LENGTH_KNOTS, lengths), hats(END_KNOTS, ends) * has_ends[:, None]], "csr")
    return design, offsets, bins
