"""Reading the protein-coding genes of a GFF3 or GTF file."""

import collections
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxhmm._utils.files import PathLike
from jaxhmm.polya.formats.names import listed
from jaxhmm.polya.formats.opening import reading

Span = tuple[int, int]  # 0-based, with the stop excluded

CODING = {"cds", "stop_codon"}  # GTF leaves the stop codon out of the CDS
THREE_PRIME = {"three_prime_utr", "3utr", "3'utr", "3'-utr"}
EXONIC = {"exon", "utr", "five_prime_utr", "5utr", *THREE_PRIME, *CODING}
_ID, _PARENT = (re.compile(rf"{key}=(?<![^;\s]{key}=)([^;\t]+)") for key in ("ID", "Parent"))
_GENE_ID, _TRANSCRIPT_ID = (re.compile(rf'\b{key} +"?([^";\t]+)') for key in ("gene_id", "transcript_id"))
_PSEUDO = re.compile(r'gene_(bio)?type[= ]"?\w*pseudogene|\bpseudo[= ]"?true')


class Feature(NamedTuple):
    """A line of an annotation.

    Attributes:
        columns: Its nine columns as they were written.
        kind: Its type, in lower case.
        start, stop: 0-based, with `stop` excluded.
        name: Its ID. It is "" for an exon, CDS or UTR.
        parents: The IDs of what it is a part of.
        gene: Its gene_id in GTF, and "" in GFF3.
    """

    columns: list[str]
    kind: str
    start: int
    stop: int
    name: str
    parents: list[str]
    gene: str


class Transcript(NamedTuple):
    """A transcript's ID, its exons in the genome's order, and the span of its CDS and stop codon, if it has one."""

    name: str
    exons: list[Span]
    coding: Span | None


class Gene(NamedTuple):
    """A gene's ID, its strand ("+" or "-") and its transcripts, of which at least one codes for a protein."""

    name: str
    strand: str
    transcripts: list[Transcript]


def read_genes(path: PathLike) -> dict[str, list[Gene]]:
    """Read the protein-coding genes of an annotation.

    Args:
        path: GFF3 or GTF, compressed or not, with its lines in any order; "-" is standard input.

    Returns:
        The genes on each record that it names.

    Example:
        >>> gene = jh.polya.read_genes("examples/arabidopsis_excerpt.gff3")["NC_003070.9"][0]
        >>> gene.name, gene.strand, gene.transcripts[0].coding
        ('gene-AT1G01010', '+', (3759, 5630))
    """
    return genes_of(read_features(path), path)


def read_features(path: PathLike, comments: list[str] | None = None) -> Iterator[Feature]:
    """The features of a file, up to any sequences at its end. Its comments are added to `comments`."""
    with reading(path) as file:
        for number, line in enumerate(file, 1):
            columns = line.strip().split("\t", 8)
            if len(columns) > 7 and line[0] != "#" and columns[3].isdecimal() and columns[4].isdecimal():
                kind, start, stop = columns[2].lower(), int(columns[3]) - 1, int(columns[4])
                name, parents, gene = _links(kind, columns[-1])
                if not 0 <= start < stop and kind in EXONIC:
                    raise ValueError(f"line {number} needs 1 <= start <= end: {line.strip()[:60]!r}")
                if not parents and kind == "cds":
                    raise ValueError(f"line {number} is a CDS with no Parent or transcript_id: {line.strip()[:60]!r}")
                yield Feature._make((columns, kind, start, stop, name, parents, gene))
            elif (line := line.strip()).startswith(("##FASTA", ">")):
                return
            elif line.startswith("#") and comments is not None:
                comments.append(line)
            elif line and not line.startswith(("#", "track ", "browser ")):
                raise ValueError(f"line {number} is not GFF3 or GTF, which have nine columns with tabs: {line[:60]!r}")


def genes_of(features: Iterable[Feature], path: PathLike) -> dict[str, list[Gene]]:
    """The genes on each record that have a CDS and are not pseudogenes."""
    owners: dict[tuple[str, str], str] = {}
    ignored = set()
    parts = collections.defaultdict[tuple[str, str, str], list[tuple[int, int, str, str]]](list)
    for columns, kind, start, stop, name, parents, gene in features:
        if kind in EXONIC:
            for parent in parents:
                parts[columns[0], parent, gene].append((start, stop, kind, columns[6]))
        elif kind in ("protein", "polypeptide") or kind.startswith("pseudogen") or (name and _is_pseudo(columns[8])):
            ignored.add((columns[0], name))
        elif parents:
            owners[columns[0], name] = parents[0]

    members = collections.defaultdict[tuple[str, str], list[tuple[Transcript, set[str]]]](list)
    for (record, name, gene), own in parts.items():
        gene = gene or owners.get((record, name), name)
        if (record, name) not in ignored and (record, gene) not in ignored:
            members[record, gene].append((_transcript(name, own), {part[3] for part in own}))

    genes: dict[str, list[Gene]] = {}
    unstranded = []
    for (record, name), found in members.items():
        strands = set().union(*(strands for transcript, strands in found if transcript.coding))
        if strands in ({"+"}, {"-"}):
            genes.setdefault(record, []).append(Gene(name, min(strands), [x for x, own in found if own == strands]))
        elif strands:
            unstranded.append(name)
    if unstranded:
        warnings.warn(f"{path}: genes that lie on no single strand are left out: {listed(unstranded)}", stacklevel=2)
    if not genes:
        raise ValueError(f"{path} has no protein-coding gene: one needs CDS lines with a strand")
    return genes


def _links(kind: str, attributes: str) -> tuple[str, list[str], str]:
    """A feature's name, parents and GTF gene. Only these are parsed, since whole attributes take ten times as long."""
    parent = _PARENT.search(attributes)
    parents = parent[1].strip().split(",") if parent else []
    if parents and kind in EXONIC:
        return "", parents, ""
    name = own[1].strip() if (own := _ID.search(attributes)) else ""
    if name or parents:
        return ("", [name], "") if kind in EXONIC else (name, parents, "")
    gene, transcript = (found[1] if (found := key.search(attributes)) else "" for key in (_GENE_ID, _TRANSCRIPT_ID))
    if not gene and not transcript:
        return "", [], ""
    if transcript == gene:  # as UCSC writes it; GFF3 cannot give the two one ID
        transcript += ".transcript"
    if kind == "gene":
        return gene, [], gene
    if kind in ("transcript", "mrna") or kind.endswith("rna"):
        return transcript, [gene] if gene else [], gene
    return "", [transcript or gene], gene


def _is_pseudo(attributes: str) -> bool:
    return "pseudo" in attributes and _PSEUDO.search(attributes) is not None


def _transcript(name: str, parts: list[tuple[int, int, str, str]]) -> Transcript:
    """Exons are the union of all the parts, since a file may give only the CDS and the UTRs."""
    parts.sort()
    exons = [parts[0][:2]]
    for start, stop, _, _ in parts:
        if start > exons[-1][1]:
            exons.append((start, stop))
        elif stop > exons[-1][1]:
            exons[-1] = exons[-1][0], stop
    coding = [part for part in parts if part[2] in CODING]
    return Transcript(name, exons, (coding[0][0], max(part[1] for part in coding)) if coding else None)
