"""The poly(A) sites of each gene."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from jaxhmm.polya import bases, store, tails, tape
from jaxhmm.polya.formats.gff import Gene
from jaxhmm.polya.formats.names import Records, check_within, listed, matched
from jaxhmm.polya.model import SiteModel
from jaxhmm.polya.peaks import NEAR
from jaxhmm.polya.utr import UTR, Layout, best_windows, lay_out
from jaxhmm.threads import in_threads

Result = TypeVar("Result")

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


class Searched(NamedTuple):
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
        records: From `read_genome` or `read_records`.
        genes: From `read_genes`.
        least: The least probability of any site but a gene's best.
        use_ends: Whether the annotated ends of transcripts count as evidence.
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
    for name, found in over_genes(functools.partial(_sites, utr, least), model, records, genes, utr.reach, use_ends):
        if found:
            sites.setdefault(found[0].record, []).extend(found)
        else:
            unknown.append(name)
    if unknown:
        warnings.warn(f"genes that end among unknown bases have no site: {listed(unknown)}", stacklevel=2)
    return [site for found in sites.values() for site in sorted(found)]


def over_genes(
    function: Callable[[Searched, np.ndarray], Result],
    model: SiteModel,
    records: Records,
    genes: Mapping[str, list[Gene]],
    reach: int,
    use_ends: bool,
) -> Iterator[Result]:
    """`function` of each gene and the (T,) scores of its stretch, on every core."""

    def searched() -> Iterator[Searched]:
        for contig, own in matched(records, genes, "genes"):
            check_within(contig, (transcript.exons[0][0] for gene in own for transcript in gene.transcripts), "genes")
            sequence = tails.masked(contig.sequence)
            yield from (Searched(contig.name, sequence, gene, lay_out(gene, reach, use_ends)) for gene in own)

    def work(run: list[Searched]) -> list[Result]:
        scores = model.score_spans([(x.sequence, x.layout.start, x.layout.stop, x.gene.strand) for x in run])
        return list(map(function, run, scores))

    room = sum(model.scorer.context)
    for results in in_threads(work, tape.pack(searched(), lambda x: x.layout.stop - x.layout.start + room)):
        yield from results


def _sites(utr: UTR, least: float, searched: Searched, scores: np.ndarray) -> tuple[str, list[GeneSite]]:
    (record, _, (name, strand, _), layout), position = searched, searched.position
    probabilities, sites = utr.probabilities(layout, scores), []
    for rank, (at, probability) in enumerate(best_windows(probabilities, least), 1):
        summit = (first := max(at - NEAR, 0)) + int(probabilities[first : at + NEAR + 1].argmax())
        sites.append(GeneSite(record, position(at), strand, name, probability, rank, position(summit)))
    return name, sites
