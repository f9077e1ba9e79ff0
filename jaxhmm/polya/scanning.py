"""Calling sites along a stream of records, in memory that does not grow with their number."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxhmm._utils.threads import in_threads
from jaxhmm.polya import bases, peaks, tails, tape
from jaxhmm.polya.elements import find_elements
from jaxhmm.polya.formats.bed import Interval
from jaxhmm.polya.formats.genome import Contig
from jaxhmm.polya.formats.names import Records, check_within, matched
from jaxhmm.polya.formats.sequences import Record
from jaxhmm.polya.model import SiteModel

STRANDS = {"both": "+-", "plus": "+", "minus": "-"}

Part = tuple[Record | Contig, list[tuple[int, int, str]]]  # a record, and the start, stop and strands of what to scan


class Site(NamedTuple):
    """A called site.

    Attributes:
        record: The name of its record.
        position: 0-based, of the A of its YA.
        strand: "+" or "-".
        score: Its log-odds.
        elements: If asked for, each signal's start and stop on the record, and its bases on the site's strand.
    """

    record: str
    position: int
    strand: str
    score: float
    elements: tuple[tuple[int, int, str], ...] = ()


class Stretch(NamedTuple):
    """The part of a record from `start` to `stop`. Its `text` has flanks, and begins at `origin` of the record."""

    name: str
    length: int  # of the whole record
    start: int
    stop: int
    strands: str
    origin: int
    text: str


class Block(NamedTuple):
    """The results for consecutive stretches.

    Attributes:
        stretches: What was scanned.
        sites: Sorted by record, in the order given, and then by position.
        scores: For each strand (T,), the stretches end to end; NaN at unknown bases and where it was not scanned.
    """

    stretches: list[Stretch]
    sites: list[Site]
    scores: dict[str, np.ndarray]


def scan(
    model: SiteModel,
    records: Records,
    *,
    strand: str = "both",
    regions: dict[str, list[Interval]] | None = None,
    threshold: float | None = None,
    elements: bool = False,
) -> Iterator[Block]:
    """Score records and call their sites, a block at a time.

    Args:
        model: From `load`, `fit` or `calibrate`.
        records: From `read_records` or `read_genome`.
        strand: "both", "plus" or "minus".
        regions: From `read_bed`. The results are those of a whole scan that lie in a region, on its strand if any.
        threshold: The least score of a site; by default the model's own.
        elements: Whether to find each site's most probable signals.

    Returns:
        Blocks of about 0.5 Mb, each with its `.sites` and the `.scores` of all its bases.

    Example:
        >>> genome = jh.polya.read_genome("examples/arabidopsis_excerpt.fa")
        >>> (block,) = jh.polya.scan(jh.polya.load("arabidopsis"), genome)
        >>> max(block.sites, key=lambda site: site.score)[:3]
        ('NC_003070.9', 9961, '-')
    """
    if strand not in STRANDS:
        raise ValueError(f"strand must be one of {', '.join(STRANDS)}, got {strand!r}")
    strands, room = STRANDS[strand], max(model.scorer.context)
    stretches = _stretches(_parts(records, regions, strands), room + peaks.RADIUS)
    runs = tape.pack(stretches, lambda stretch: len(stretch.text) + room)
    work = functools.partial(_block, model, strands, model.checked_threshold(threshold), elements)
    return in_threads(work, runs)


def _parts(records: Records, regions: dict[str, list[Interval]] | None, strands: str) -> Iterator[Part]:
    if regions is None:
        yield from ((record, [(0, len(record.sequence), strands)]) for record in records)
        return
    for contig, intervals in matched(records, regions, "regions"):
        check_within(contig, (interval.start for interval in intervals), "regions")
        yield contig, _disjoint(intervals, strands)


def _disjoint(intervals: list[Interval], strands: str) -> list[tuple[int, int, str]]:
    """Sorted spans that do not overlap, each with those of `strands` that an interval covers there."""
    changes: dict[int, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for start, stop, strand, _ in intervals:
        changes[start].update(strand.replace(".", "+-"))
        changes[stop].subtract(strand.replace(".", "+-"))
    spans, depth = [], collections.Counter[str]()
    for start, stop in itertools.pairwise(sorted(changes)):
        depth.update(changes[start])
        if covered := "".join(strand for strand in strands if depth[strand]):
            spans.append((start, stop, covered))
    return spans


def _stretches(parts: Iterable[Part], flank: int) -> Iterator[Stretch]:
    for record, spans in parts:
        name, sequence = record.name, tails.masked(record.sequence)
        for first, last, strands in spans:
            for start in range(first, last := min(last, len(sequence)), tape.LENGTH):
                stop, origin = min(start + tape.LENGTH, last), max(start - flank, 0)
                yield Stretch(name, len(sequence), start, stop, strands, origin, sequence[origin : stop + flank])


def _block(model: SiteModel, strands: str, threshold: float, elements: bool, stretches: list[Stretch]) -> Block:
    scorer = model.scorer
    forward, offsets = tape.join([stretch.text for stretch in stretches], max(scorer.context))
    _, _, starts, stops, asked, origins, _ = zip(*stretches, strict=True)
    shifts = offsets - origins  # from a position on the record to its place on the tape
    runs = np.diff(np.stack([shifts + starts, shifts + stops], 1).ravel(), prepend=0, append=len(forward))

    def spread(chosen: list[bool]) -> np.ndarray:
        """The places on the tape of the chosen stretches."""
        return np.repeat(np.append(np.stack([np.zeros_like(chosen), chosen], 1), False), runs)

    inside, found, tracks = spread([True] * len(stretches)), [], {}
    for strand in strands:
        step, wanted = 1 if strand == "+" else -1, spread([strand in x for x in asked]) & (forward < bases.UNKNOWN)
        codes = forward if step == 1 else bases.reverse_complement(forward)
        scores = model.score_codes(codes)
        tracks[strand] = np.where(wanted, scores[::step], np.nan)[inside]
        sites = peaks.find_peaks(scores, codes, threshold)
        sites = sites[wanted[::step][sites]]
        spans = find_elements(scorer, codes, sites) if elements else np.zeros((len(sites), 0, 2), int)
        places, spans = (sites, spans) if step == 1 else (len(codes) - 1 - sites, len(codes) - spans[..., ::-1])
        owners = np.searchsorted(offsets, places, "right") - 1
        columns = owners, places - shifts[owners], scores[sites], spans - shifts[owners, None, None]
        for owner, position, score, signals in zip(*(x.tolist() for x in columns), strict=True):
            stretch = stretches[owner]
            described = tuple(_element(stretch, start, stop, strand) for start, stop in signals)
            found.append((owner, Site(stretch.name, position, strand, score, described)))
    return Block(stretches, [site for _, site in sorted(found)], tracks)


def _element(stretch: Stretch, start: int, stop: int, strand: str) -> tuple[int, int, str]:
    """The part of a signal that lies on the record."""
    start, stop = (min(max(x, 0), stretch.length) for x in (start, stop))
    codes = bases.to_codes(stretch.text[start - stretch.origin : stop - stretch.origin])
    return start, stop, bases.to_text(codes if strand == "+" else bases.reverse_complement(codes))
