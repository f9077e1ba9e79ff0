"""The first state of a gene's chain, its 3' UTR, which decides among the sites that the other states find.

For a gene with isoforms i, the weight of its main site being at t is

    w(t) = mean over i of exp(trust . evidence(t) + length(l_i(t)) + intron * [i splices t out] + sum of ends_k(e_k(t)))

where l and e are the distances of a `Layout`, and the evidence is the chain's score at t with what surrounds it.
A site outside the stretch that is searched has weight 1, so P(t) = w(t) / (1 + sum of w).
"""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import numpy as np

from jaxhmm.polya.bases import INVALID
from jaxhmm.polya.layout import Layout
from jaxhmm.polya.peaks import NEAR

FARTHEST = 2**14  # every function of a distance is constant beyond this
DISTANCES = np.arange(-FARTHEST, FARTHEST + 1)
EDGES = (-300, -100, -39, -10, 0, 11, 61, 191)  # the offsets at which bands about a base begin, and the last one ends
RIVAL_POWER = 0.65
EVIDENCE = 1 + 4 * (len(EDGES) - 1)

# For each code, how far it departs from an even share of A, of C and of T; nothing for an unknown base.
_EXCESS = np.pad(np.eye(4)[[0, 1, 3]] - 1 / 4, ((0, 0), (0, INVALID - 4)))
_WINDOW = np.ones(2 * NEAR + 1)


class Reading(NamedTuple):
    """A gene's stretch with its (T,) codes, and its (T,) scores, which are -inf at unknown bases."""

    layout: Layout
    codes: np.ndarray
    scores: np.ndarray

    def evidence(self) -> np.ndarray:
        """(EVIDENCE, T): the score, or 0; then for each band, the strength of the rival sites and the composition.

        A site loses reads to its rivals, whose strength is log(1 + the sum of their odds to RIVAL_POWER). The
        composition is the summed excess of A, of C and of T, which tells a UTR from what lies before and after it.
        """
        count, before = len(self.scores), 1 - EDGES[0]
        totals = np.zeros((4, before + count + EDGES[-1]))
        totals[0, before : before + count] = np.exp(RIVAL_POWER * self.scores, dtype=float)
        totals[1:, before : before + count] = _EXCESS.take(self.codes, 1)
        totals = totals.cumsum(1)
        rows = np.empty((EVIDENCE, count))
        rows[0] = np.where(self.scores > -np.inf, self.scores, 0)
        for i, (a, b) in enumerate(itertools.pairwise(edge - EDGES[0] for edge in EDGES)):
            np.subtract(totals[:, b : b + count], totals[:, a : a + count], rows[1 + 4 * i : 5 + 4 * i])
        rows[1::4] = np.log(1 + rows[1::4])
        return rows


@dataclasses.dataclass(frozen=True, eq=False)
class Prior:
    """The terms of w(t). Each function is a (2, knots) table of distances and values, joined by straight lines."""

    trust: np.ndarray
    intron: float
    length: np.ndarray
    ends: tuple[np.ndarray, ...]

    @functools.cached_property
    def _tables(self) -> list[np.ndarray]:
        return [np.interp(DISTANCES, *table) for table in (self.length, *self.ends)]

    def probabilities(self, reading: Reading) -> np.ndarray:
        """(T,) P(t)."""
        (length, *ends), layout = self._tables, reading.layout
        logs = np.where(reading.scores > -np.inf, self.trust @ reading.evidence(), -np.inf)
        for table, indices in zip(ends, layout.ends + FARTHEST, strict=False):
            logs += table.take(indices, mode="clip")
        logs = logs[None] + length.take(layout.lengths + FARTHEST, mode="clip") + self.intron * layout.introns
        top = max(logs.max(), 0)
        weights = np.exp(logs - top).sum(0)
        return weights / (len(logs) * np.exp(-top) + weights.sum())


class UTR(NamedTuple):
    """Where genes end.

    Attributes:
        reach: How far past a stop codon a site is sought, at least.
        annotated: For a gene with an annotated 3' UTR.
        bare: For one without, or whose annotated end is not to be used.
    """

    reach: int
    annotated: Prior
    bare: Prior

    def probabilities(self, reading: Reading) -> np.ndarray:
        return (self.annotated if len(reading.layout.ends) else self.bare).probabilities(reading)


def best_windows(probabilities: np.ndarray, least: float) -> list[tuple[int, float]]:
    """The middles and probabilities of windows of 2 NEAR + 1 bases, each the best that overlaps no earlier one."""
    near = np.convolve(probabilities, _WINDOW)[NEAR:-NEAR] * (probabilities > 0)
    found: list[tuple[int, float]] = []
    while (best := float(near[at := int(near.argmax())])) > 0 and (best >= least or not found):
        found.append((at, min(best, 1.0)))
        near[max(at - 2 * NEAR, 0) : at + 2 * NEAR + 1] = 0
    return found
