"""The first state of a gene's chain, its 3' UTR, which says where a site may be before any signal is read.

For a gene with isoforms i, the weight of its main site being at t is

    w(t) = mean over i of exp(trust . evidence(t) + length(l_i(t)) + intron * [i splices t out] + end(t - e))

where l_i(t) is the spliced distance from i's stop codon, negative before it, and e is the nearest annotated end.
The evidence is the chain's score at t, and the strength of its rivals: a site loses reads to those around it.
A site outside the stretch that is searched has weight 1, so P(t) = w(t) / (1 + sum of w).
"""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import numpy as np

from jaxhmm.polya.formats.gff import Gene, Span
from jaxhmm.polya.peaks import NEAR

FARTHEST = 2**14  # both functions are constant beyond this distance
DISTANCES = np.arange(-FARTHEST, FARTHEST + 1)
MARGIN = 300  # bases searched before the first stop codon, and after the last annotated end
CODON = 3
RIVALS = ((-300, -11), (-10, 10), (11, 100))  # the first and last offsets of each band of rivals
RIVAL_POWER = 0.65  # of their odds, which are summed


class Layout(NamedTuple):
    """The stretch of a gene that is searched, from 5' to 3'.

    Attributes:
        start, stop: Its place on the record.
        lengths: (I, T) for each distinct isoform, l_i(t) as an index into DISTANCES.
        introns: (I, T) whether t lies in one of its introns.
        ends: (T,) t - e likewise, or None if the annotation shows no 3' UTR.
    """

    start: int
    stop: int
    lengths: np.ndarray
    introns: np.ndarray
    ends: np.ndarray | None


@dataclasses.dataclass(frozen=True, eq=False)
class Prior:
    """The terms of w(t). Each function is a (2, knots) table of distances and values, joined by straight lines."""

    trust: np.ndarray
    intron: float
    length: np.ndarray
    end: np.ndarray

    @functools.cached_property
    def _tables(self) -> list[np.ndarray]:
        return [np.interp(DISTANCES, *table) for table in (self.length, self.end)]

    def sharpened(self, power: float) -> "Prior":
        """The prior with every term multiplied by `power`."""
        values = np.array([[1], [power]])
        return Prior(power * self.trust, power * self.intron, values * self.length, values * self.end)

    def probabilities(self, layout: Layout, scores: np.ndarray) -> np.ndarray:
        """(T,) P(t), from (T,) scores that are -inf where there can be no site."""
        length, end = self._tables
        logs = self.trust @ evidence(scores) + (0 if layout.ends is None else end.take(layout.ends, mode="clip"))
        logs = logs[None] + length.take(layout.lengths, mode="clip") + self.intron * layout.introns
        top = max(logs.max(), 0)
        weights = np.exp(logs - top).sum(0) / len(logs)
        return weights / (np.exp(-top) + weights.sum())


class UTR(NamedTuple):
    """Where genes end.

    Attributes:
        reach: How far past the last stop codon a site is sought, at least.
        annotated: For a gene with an annotated 3' UTR.
        bare: For one without, or whose annotated end is not to be used.
    """

    reach: int
    annotated: Prior
    bare: Prior

    def probabilities(self, layout: Layout, scores: np.ndarray) -> np.ndarray:
        return (self.bare if layout.ends is None else self.annotated).probabilities(layout, scores)


def evidence(scores: np.ndarray) -> np.ndarray:
    """(1 + len(RIVALS), T): the (T,) scores, and for each band log(1 + the summed odds in it)."""
    count, before, after = len(scores), -RIVALS[0][0], RIVALS[-1][1]
    totals = np.zeros(1 + before + count + after)
    np.exp(RIVAL_POWER * scores, totals[1 + before : -after], dtype=float)
    totals = totals.cumsum()
    rows = np.empty((1 + len(RIVALS), count))
    for row, (first, last) in zip(rows[1:], RIVALS, strict=True):
        np.subtract(totals[before + last + 1 :][:count], totals[before + first :][:count], row)
    rows[0], rows[1:] = scores, np.log(1 + rows[1:])
    return rows


def best_windows(probabilities: np.ndarray, least: float) -> list[tuple[int, float]]:
    """The middles and probabilities of windows of 2 NEAR + 1 bases, each the best that overlaps no earlier one."""
    near = np.convolve(probabilities, np.ones(2 * NEAR + 1))[NEAR:-NEAR] * (probabilities > 0)
    found: list[tuple[int, float]] = []
    while (best := float(near[at := int(near.argmax())])) > 0 and (best >= least or not found):
        found.append((at, min(best, 1.0)))
        near[max(at - 2 * NEAR, 0) : at + 2 * NEAR + 1] = 0
    return found


def along(strand: str, span: Span) -> Span:
    """A span in coordinates that grow from 5' to 3': base p of the minus strand is -1 - p. It is its own inverse."""
    return span if strand == "+" else (-span[1], -span[0])


def isoforms(gene: Gene) -> list[tuple[int, list[Span]]]:
    """For each coding transcript, the base after its stop codon and its exons, `along` its strand."""
    strand = gene.strand
    return [
        (along(strand, coding)[1], exons if strand == "+" else [(-stop, -start) for start, stop in reversed(exons)])
        for _, exons, coding in gene.transcripts
        if coding
    ]


def lay_out(gene: Gene, reach: int, use_ends: bool) -> Layout:
    """A gene's stretch, which may overhang its record."""
    found = isoforms(gene)
    ends = sorted({exons[-1][1] - 1 for stop, exons in found if use_ends and exons[-1][1] > stop + CODON})
    first = max(min(stop for stop, _ in found) - MARGIN, min(exons[0][0] for _, exons in found))
    # Past the last splice junction, so that an intron does not use up the reach.
    last = max(max(stop, exons[-1][0]) for stop, exons in found) + reach
    last = max(last, ends[-1] + MARGIN) if ends else last
    distinct = {(stop, tuple(_introns(exons, first))) for stop, exons in found}

    places = np.arange(first + FARTHEST, last + FARTHEST)
    lengths, introns = np.empty((len(distinct), len(places)), int), np.zeros((len(distinct), len(places)), bool)
    for i, (stop, gaps) in enumerate(sorted(distinct)):
        np.subtract(places, stop, lengths[i])
        for a, b in gaps:
            introns[i, max(a - first, 0) : b - first] = True
            if a >= stop:
                lengths[i, b - first :] -= b - a
            else:
                lengths[i, : max(a - first, 0)] += b - a
    offsets = _from_nearest(places, ends, first) if ends else None
    return Layout(*along(gene.strand, (first, last)), lengths, introns, offsets)


def _introns(exons: list[Span], first: int) -> list[Span]:
    return [(a[1], b[0]) for a, b in itertools.pairwise(exons) if b[0] > first]


def _from_nearest(places: np.ndarray, ends: list[int], first: int) -> np.ndarray:
    offsets = places - ends[0]
    for before, end in itertools.pairwise(ends):
        offsets[(before + end) // 2 + 1 - first :] -= end - before
    return offsets
