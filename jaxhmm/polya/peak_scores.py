"""Scoring given peaks, such as those of 3'-end sequencing."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxhmm._utils.threads import in_threads
from jaxhmm.polya import bases, tails, tape
from jaxhmm.polya.evaluation import SLACK
from jaxhmm.polya.formats.bed import Interval
from jaxhmm.polya.formats.names import Records, check_within, matched
from jaxhmm.polya.model import SiteModel
from jaxhmm.polya.scanning import Site


class _Part(NamedTuple):
    """One strand of a peak, or as much of that as a tape holds."""

    key: tuple[str, int]
    record: str
    span: tuple[bases.Text, int, int, str]


def score_peaks(
    model: SiteModel, records: Records, peaks: Mapping[str, list[Interval]], *, slack: int = SLACK
) -> dict[str, list[Site | None]]:
    """For each peak, its base with the highest score: on its strand, or on either if it has none.

    Args:
        model: From `load`, `fit` or `calibrate`.
        records: From `read_genome` or `read_records`.
        peaks: From `read_bed`.
        slack: How many bases on each side of a peak count as part of it.

    Returns:
        Lists like those of `peaks`, with None where a peak has no known base or the genome lacks its record.

    Example:
        >>> with open("peaks.bed", "w") as bed:
        ...     print("NC_003070.9 5940 5950 peak1 0 +", file=bed)
        >>> genome = jh.polya.read_genome("examples/arabidopsis_excerpt.fa")
        >>> best = jh.polya.score_peaks(jh.polya.load("arabidopsis"), genome, jh.polya.read_bed("peaks.bed"))
        >>> [(site.position, site.strand) for site in best["NC_003070.9"]]
        [(5946, '+')]
    """
    if slack < 0:
        raise ValueError(f"slack must be at least 0, got {slack}")
    keyed = {name: [((name, i), peak) for i, peak in enumerate(found)] for name, found in peaks.items()}

    def parts() -> Iterator[_Part]:
        for contig, own in matched(records, keyed, "peaks"):
            check_within(contig, (peak.start for _, peak in own), "peaks")
            sequence = tails.masked(contig.sequence)
            for key, peak in own:
                last = min(peak.stop + slack, len(sequence))
                for strand in peak.strand.replace(".", "+-"):
                    for start in range(max(peak.start - slack, 0), last, tape.LENGTH):
                        yield _Part(key, contig.name, (sequence, start, min(start + tape.LENGTH, last), strand))

    def work(run: list[_Part]) -> list[tuple[tuple[str, int], Site]]:
        found = []
        for (key, record, span), (_, scores) in zip(run, model.read_spans([x.span for x in run]), strict=True):
            (_, start, stop, strand), at = span, int(scores.argmax())
            found.append((key, Site(record, start + at if strand == "+" else stop - 1 - at, strand, float(scores[at]))))
        return found

    best: dict[str, list[Site | None]] = {name: [None] * len(found) for name, found in peaks.items()}
    room = sum(model.scorer.context)
    for results in in_threads(work, tape.pack(parts(), lambda part: part.span[2] - part.span[1] + room)):
        for (name, i), site in results:
            if site.score > (rival.score if (rival := best[name][i]) else -np.inf):
                best[name][i] = site
    return best
