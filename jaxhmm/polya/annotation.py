"""The poly(A) sites of each gene."""

import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxhmm._utils import progress
from jaxhmm._utils.threads import in_threads
from jaxhmm.polya import bases, store, tails, tape
from jaxhmm.polya.formats.gff import Gene
from jaxhmm.polya.formats.names import Records, check_within, listed, matched
from jaxhmm.polya.layout import Layout, lay_out
from jaxhmm.polya.model import SiteModel
from jaxhmm.polya.peaks import NEAR
from jaxhmm.polya.utr import Reading, best_windows

LEAST_PROBABILITY = 0.1


class GeneSite(NamedTuple):
    """A place where a gene may end.

    Attributes:
        record: The genome's name for its record.
        position: 0-based.
        strand: The gene's.
        gene: The gene's ID.
        probability: That the gene's main site lies within 10 bases of `position`.
        rank: 1 for the gene's most probable site, 2 for the next, and so on.
        summit: The most probable single base within those 10.
    """

    record: str
    position: int
    strand: str
    gene: str
    probability: float
    rank: int
    summit: int


class Place(NamedTuple):
    """A gene on its record, with the stretch in which its site is sought."""

    record: str
    sequence: bases.Text
    gene: Gene
    layout: Layout

    def position(self, index: int) -> int:
        """The place on the record of a base of the stretch."""
        return self.layout.start + index if self.gene.strand == "+" else self.layout.stop - 1 - index


def annotate(
    model: SiteModel,
    records: Records,
    genes: Mapping[str, list[Gene]],
    *,
    least: float = LEAST_PROBABILITY,
    use_ends: bool = True,
) -> list[GeneSite]:
    """The sites of each gene, sorted by record, in the order given, and then by position.

    A gene's sites lie over 20 bases apart, so their probabilities add up to at most 1.

    Args:
        model: From `load`, `fit` or `calibrate`.
        records: From `read_genome` or `read_records`.
        genes: From `read_genes`.
        least: The least probability of any site but a gene's best.
        use_ends: Whether the annotated ends of transcripts count as evidence.

    Returns:
        A gene's best site, and each other that reaches `least`.

    Example:
        >>> genome = jh.polya.read_genome("examples/arabidopsis_excerpt.fa")
        >>> genes = jh.polya.read_genes("examples/arabidopsis_excerpt.gff3")
        >>> sites = jh.polya.annotate(jh.polya.load("arabidopsis"), genome, genes)
        >>> [(x.position, round(x.probability, 1)) for x in sites if x.gene == "gene-AT1G01050"]
        [(31189, 0.2), (31213, 0.6)]
    """
    if not 0 < least <= 1:
        raise ValueError(f"the least probability must be above 0 and at most 1, got {least}")
    if model.utr is None:
        warnings.warn(
            "this model has not been calibrated on genes, so it takes the 3' UTRs of `arabidopsis`, and its "
            "probabilities may be far off; see `jaxhmm polya calibrate`",
            stacklevel=2,
        )
    utr = model.utr or store.load("arabidopsis").utr
    assert utr is not None
    sites: dict[str, list[GeneSite]] = {}
    unknown = []
    for place, reading in read_ends(model, records, genes, utr.reach, use_ends):
        if found := _sites(place, utr.probabilities(reading), least):
            sites.setdefault(place.record, []).extend(found)
        else:
            unknown.append(place.gene.name)
    if unknown:
        warnings.warn(f"genes that end among unknown bases have no site: {listed(unknown)}", stacklevel=2)
    return [site for found in sites.values() for site in sorted(found)]


def read_ends(
    model: SiteModel, records: Records, genes: Mapping[str, list[Gene]], reach: int, use_ends: bool
) -> Iterator[tuple[Place, Reading]]:
    """Each gene with the codes and scores of its stretch, which other threads compute ahead."""

    def places() -> Iterator[Place]:
        for contig, own in matched(records, genes, "genes"):
            check_within(contig, (transcript.exons[0][0] for gene in own for transcript in gene.transcripts), "genes")
            sequence = tails.masked(contig.sequence)
            yield from (Place(contig.name, sequence, gene, lay_out(gene, reach, use_ends)) for gene in own)

    def work(run: list[Place]) -> list[tuple[Place, Reading]]:
        found = model.read_spans([(x.sequence, x.layout.start, x.layout.stop, x.gene.strand) for x in run], locate=True)
        return [(place, Reading(place.layout, *pair)) for place, pair in zip(run, found, strict=True)]

    room = sum(model.scorer.context)
    runs = tape.pack(places(), lambda x: x.layout.stop - x.layout.start + room)
    for results in progress.track(in_threads(work, runs), None, "blocks of genes"):
        yield from results


def _sites(place: Place, probabilities: np.ndarray, least: float) -> list[GeneSite]:
    (record, _, (name, strand, _), _), position, sites = place, place.position, []
    for rank, (at, probability) in enumerate(best_windows(probabilities, least), 1):
        summit = (first := max(at - NEAR, 0)) + int(probabilities[first : at + NEAR + 1].argmax())
        sites.append(GeneSite(record, position(at), strand, name, probability, rank, position(summit)))
    return sites
