"""Learning where genes end from genes whose main site is known."""

import bisect
import dataclasses
import re
from collections.abc import Mapping, Sequence

import numpy as np

from jaxhmm._utils.files import PathLike
from jaxhmm.polya import bases
from jaxhmm.polya.annotation import read_ends
from jaxhmm.polya.examples import HALF, fingerprint
from jaxhmm.polya.formats.bed import Row, read_sites
from jaxhmm.polya.formats.genome import Contig, read_genome
from jaxhmm.polya.formats.gff import Gene, read_genes
from jaxhmm.polya.formats.names import check_within, matched
from jaxhmm.polya.layout import along, isoforms
from jaxhmm.polya.model import SiteModel
from jaxhmm.polya.utr import FARTHEST, UTR
from jaxhmm.polya.utr_fitting import Known, best_sites, fit_prior

FEWEST_GENES = 50  # of those that the model was not fitted on
MOST_BASES = 5_000_000  # in the genes that are fitted, each of which takes some 500 bytes
BEYOND = 1000  # a site may lie this far past the annotated end of the gene that it is given to
_PREFIX = re.compile(r"^gene[-:]")


def calibrate(model: SiteModel, genome: PathLike, genes: PathLike, sites: PathLike) -> SiteModel:
    r"""`model` with a 3' UTR state learned from measured sites, so that `annotate` gives true probabilities.

    A model scores the sites that it was fitted on too well. All genes therefore teach where sites lie, but only the
    others teach how far to trust a score.

    Args:
        model: From `load` or `fit`.
        genome: FASTA.
        genes: GFF3 or GTF.
        sites: BED6. If any is named by a gene's ID, the names give each gene its sites; otherwise their places do.
            A gene's main site is the one with the highest score column, or the first of equals.

    Returns:
        A model whose `provenance["genes"]` holds its accuracy on those genes.

    Example:
        Made-up genes, each of which stops 150 bases before a called site:

        >>> model, genome = jh.polya.load("arabidopsis"), "examples/arabidopsis_excerpt.fa"
        >>> (sites,) = model.sites([next(jh.polya.read_records(genome)).sequence])
        >>> with open("genes.gff3", "w") as genes, open("sites.bed", "w") as bed:
        ...     for at in sites[sites > 200]:
        ...         print("NC_003070.9", ".", "CDS", at - 199, at - 150, 0, "+", 0, f"ID=g{at}", sep="\t", file=genes)
        ...         print("NC_003070.9", at, at + 1, f"g{at}", 0, "+", file=bed)
        >>> jh.polya.calibrate(model, genome, "genes.gff3", "sites.bed").utr.reach
        300
    """
    contigs = list(read_genome(genome))
    own, mains = _measured(contigs, read_genes(genes), read_sites(sites))
    if len(mains) < FEWEST_GENES:
        raise ValueError(f"calibration needs at least {FEWEST_GENES} genes with a site, got {len(mains)}")

    reach = _reach([(gene, mains[record, gene.name]) for record, found in own.items() for gene in found])
    annotated, bare = (_known(model, contigs, own, mains, reach, use_ends) for use_ends in (True, False))
    if (fresh := sum(not x.seen for x in bare)) < FEWEST_GENES:
        raise ValueError(
            f"calibration needs at least {FEWEST_GENES} genes whose sites the model was not fitted on, got {fresh}; "
            "fit it with a larger holdout"
        )
    without, with_ends = fit_prior(_affordable(bare)), [x for x in annotated if len(x.reading.layout.ends)]
    enough = sum(not x.seen for x in with_ends) >= FEWEST_GENES
    utr = UTR(reach, fit_prior(_affordable(with_ends)) if enough else without, without)
    grades = [
        _graded(utr, [x for x in known if not x.seen]) | {"annotated_ends": word}
        for word, known in (("used", annotated), ("ignored", bare))
    ]
    return dataclasses.replace(model, utr=utr, provenance={**model.provenance, "genes": grades})


def main_sites(genes: Sequence[Gene], rows: Sequence[Row]) -> dict[str, int]:
    """The position of the main site of each gene that has one."""
    names = {(_PREFIX.sub("", gene.name), gene.strand): gene.name for gene in genes}
    owners = [names.get((_PREFIX.sub("", row.interval.label), row.interval.strand)) for row in rows]
    strongest: dict[str, Row] = {}
    for owner, row in zip(owners if any(owners) else _nearest(genes, rows), rows, strict=True):
        if owner and (owner not in strongest or _strength(row) > _strength(strongest[owner])):
            strongest[owner] = row
    return {name: row.interval.start for name, row in strongest.items()}


def _measured(
    contigs: list[Contig], genes: Mapping[str, list[Gene]], sites: Mapping[str, list[Row]]
) -> tuple[dict[str, list[Gene]], dict[tuple[str, str], int]]:
    """The genes that have a site, under the genome's names for their records; and each (record, gene)'s main site."""
    annotated = {contig.name: found for contig, found in matched(contigs, genes, "genes")}
    own, mains = dict[str, list[Gene]](), dict[tuple[str, str], int]()
    for contig, rows in matched(contigs, sites, "sites"):
        check_within(contig, (row.interval.start for row in rows), "sites")
        if found := main_sites(annotated.get(contig.name, []), rows):
            own[contig.name] = [gene for gene in annotated[contig.name] if gene.name in found]
            mains |= {(contig.name, name): at for name, at in found.items()}
    return own, mains


def _known(
    model: SiteModel,
    contigs: list[Contig],
    genes: Mapping[str, list[Gene]],
    mains: Mapping[tuple[str, str], int],
    reach: int,
    use_ends: bool,
) -> list[Known]:
    seen, known = set(model.seen.tolist()), []
    for (record, sequence, (name, strand, _), layout), reading in read_ends(model, contigs, genes, reach, use_ends):
        at = mains[record, name]
        mark = fingerprint(bases.window(sequence, at - HALF, at + HALF + 1, strand))
        known.append(Known(reading, at - layout.start if strand == "+" else layout.stop - 1 - at, mark in seen))
    return known


def _affordable(known: Sequence[Known]) -> list[Known]:
    """As many genes as MOST_BASES allows, from all over the genome, with those that the model has not seen first."""
    mixed = sorted((known[i] for i in np.random.default_rng(0).permutation(len(known)).tolist()), key=lambda x: x.seen)
    return mixed[: np.searchsorted(np.cumsum([len(x.reading.scores) for x in mixed]), MOST_BASES) + 1]


def _nearest(genes: Sequence[Gene], rows: Sequence[Row]) -> list[str | None]:
    """For each site, the last gene to start before it on its strand, unless that ended more than BEYOND earlier."""
    spans: dict[str, list[tuple[int, int, str]]] = {"+": [], "-": []}
    for gene in genes:
        found = [exons for _, exons in isoforms(gene)]
        spans[gene.strand].append((min(x[0][0] for x in found), max(x[-1][1] for x in found), gene.name))
    spans = {strand: sorted(found) for strand, found in spans.items()}
    owners: list[str | None] = []
    for _, (start, stop, strand, _), _ in rows:
        at = along(strand, (start, stop))[0]
        i = bisect.bisect_right(spans[strand], at, key=lambda span: span[0]) - 1
        owners.append(spans[strand][i][2] if i >= 0 and at < spans[strand][i][1] + BEYOND else None)
    return owners


def _strength(row: Row) -> float:
    score = "".join(row.columns[4:5])
    try:
        return 0.0 if score in ("", ".") else float(score)
    except ValueError:
        raise ValueError(f"the site at {row.record}:{row.interval.start} has {score!r} for its score") from None


def _reach(sites: Sequence[tuple[Gene, int]]) -> int:
    """Twice the distance from the last stop codon within which nine tenths of the sites lie."""
    lengths = [along(gene.strand, (at, at + 1))[0] - max(stop for stop, _ in isoforms(gene)) for gene, at in sites]
    return int(np.clip(2 * np.quantile(lengths, 0.9), 100, FARTHEST))


def _graded(utr: UTR, known: Sequence[Known]) -> dict[str, object]:
    hits, probability = best_sites(known, lambda x: utr.probabilities(x.reading))
    return {"held_out_genes": len(known), "within_10": round(hits, 3), "mean_probability": round(probability, 3)}
