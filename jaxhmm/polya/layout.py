"""The stretch in which a gene's site is sought, and where each of its bases lies in the gene's transcripts."""

import itertools
from typing import NamedTuple

import numpy as np

from jaxhmm.polya.formats.gff import Gene, Span

MARGIN = 300  # bases searched before the first stop codon, and after the last annotated end
CODON = 3
SHORTEST_UTR = 50  # shares of an annotated UTR are shares of at least this


class Layout(NamedTuple):
    """A stretch of T bases. Its arrays run from 5' to 3'.

    Attributes:
        start, stop: Its place on the record, which it may overhang.
        lengths: (I, T) for each distinct isoform, the spliced distance from its stop codon, negative before that.
        introns: (I, T) whether the isoform splices the base out.
        ends: (3, T) the distance from the nearest annotated end; that from the first; and the percentage of the way
            from the last stop codon to the last end. It is (0, T) if the annotation shows no 3' UTR.
    """

    start: int
    stop: int
    lengths: np.ndarray
    introns: np.ndarray
    ends: np.ndarray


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
    """A gene's stretch, which goes at least `reach` bases past each stop codon and splice junction."""
    found = isoforms(gene)
    stops = [stop for stop, _ in found]
    ends = sorted({exons[-1][1] - 1 for stop, exons in found if use_ends and exons[-1][1] > stop + CODON})
    first = max(min(stops) - MARGIN, min(exons[0][0] for _, exons in found))
    last = max(*stops, *(exons[-1][0] for _, exons in found)) + reach
    places = np.arange(first, max(last, ends[-1] + MARGIN) if ends else last)

    distinct = sorted({(stop, _introns(exons, first)) for stop, exons in found})
    lengths, introns = np.empty((len(distinct), len(places)), int), np.zeros((len(distinct), len(places)), bool)
    for i, (stop, gaps) in enumerate(distinct):
        np.subtract(places, stop, lengths[i])
        for a, b in gaps:
            introns[i, max(a - first, 0) : b - first] = True
            if a >= stop:
                lengths[i, b - first :] -= b - a
            else:
                lengths[i, : max(a - first, 0)] += b - a

    offsets = np.empty((3 if ends else 0, len(places)), int)
    if ends:
        offsets[:2] = places - ends[0]
        for before, end in itertools.pairwise(ends):
            offsets[0, (before + end) // 2 + 1 - first :] -= end - before
        offsets[2] = (places - max(stops)) * 100 // max(ends[-1] - max(stops), SHORTEST_UTR)
    return Layout(*along(gene.strand, (first, first + len(places))), lengths, introns, offsets)


def _introns(exons: list[Span], first: int) -> tuple[Span, ...]:
    return tuple([(a[1], b[0]) for a, b in itertools.pairwise(exons) if b[0] > first])
