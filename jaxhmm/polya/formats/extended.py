"""Writing an annotation again as GFF3, with its 3' UTRs extended to the sites found."""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jaxhmm.polya.annotation import GeneSite
from jaxhmm.polya.formats.gff import CODING, EXONIC, THREE_PRIME, Feature, Gene, Span, Transcript
from jaxhmm.polya.formats.names import plain_name
from jaxhmm.polya.layout import along

Line = list[str]  # nine columns
Key = tuple[str, str]  # a record, and an ID on it

SOURCE = "jaxhmm"
_GTF_PAIR = re.compile(r'([^\s;]+) +(?:"([^"]*)"|([^\s;]+))')
_RESERVED = re.compile(r"[\x00-\x1f%;=&,]")


def extended_lines(
    features: Sequence[Feature], comments: Iterable[str], genes: Mapping[str, list[Gene]], sites: Iterable[GeneSite]
) -> Iterator[str]:
    """Every feature, sorted by position, and a polyA_site for each of `sites`.

    Where a gene's best site lies beyond its annotated end, the transcripts that share its last exon are extended to
    that site, with that exon, their 3' UTRs and the gene. Nothing is shortened.
    """
    from_gtf = any(feature.gene for feature in features)
    spell = _escaped if from_gtf else str
    by_gene = {(plain_name(record), gene.name): (record, gene) for record, own in genes.items() for gene in own}
    utrs = {(x.columns[0], name, _end(x)) for x in features if x.kind in THREE_PRIME | {"utr"} for name in x.parents}

    old_ends: dict[Key, int] = {}  # of the transcripts that are extended, along their strand
    new_ends: dict[Key, int] = {}  # of those and their genes
    added: list[Line] = []
    for site in sites:
        record, gene = by_gene[plain_name(site.record), site.gene]  # the genome may spell the record's name otherwise
        strand, place = site.strand, (site.position, site.position + 1)
        parent, end = f"Parent={spell(site.gene)}", along(strand, place)[1]
        added.append(_line(record, "polyA_site", place, strand, f"{parent};rank={site.rank}", site.probability))
        for transcript in _to_extend(gene, end) if site.rank == 1 else ():
            exons, key = sorted(along(strand, exon) for exon in transcript.exons), (record, transcript.name)
            old_ends[key], new_ends[key], new_ends[record, site.gene] = exons[-1][1], end, end
            if transcript.coding and (*key, exons[-1][1]) not in utrs:
                stop, parent = along(strand, transcript.coding)[1], f"Parent={spell(transcript.name)}"
                spans = [(max(a, stop), b) for a, b in [*exons[:-1], (exons[-1][0], end)] if b > stop]
                added += [_line(record, "three_prime_UTR", along(strand, x), strand, parent) for x in spans]

    def rewritten(x: Feature) -> Line:
        line, record, strand = [*x.columns, "."][:9], x.columns[0], x.columns[6]
        line[8] = _from_gtf(x) if x.gene else line[8]
        if x.kind in EXONIC:
            keys = [(record, name) for name in x.parents if old_ends.get((record, name)) == _end(x)]
        else:
            keys = [(record, x.name)] if (record, x.name) in new_ends else []
        if keys and x.kind not in CODING:
            start, stop = along(strand, (x.start, x.stop))
            start, stop = along(strand, (start, max(stop, new_ends[keys[0]])))
            line[3:5] = str(start + 1), str(stop)
        return line

    lines = [*map(rewritten, [*_implied(features), *features]), *added]
    order = {record: i for i, record in enumerate(dict.fromkeys(x.columns[0] for x in features))}
    lines.sort(key=lambda line: (order[line[0]], int(line[3])))  # stable, so that a parent stays before its parts
    yield "##gff-version 3\n"
    yield from (f"{line}\n" for line in comments if line != "###" and not line.startswith("##gff-version"))
    yield from ("\t".join(line) + "\n" for line in lines)


def _end(feature: Feature) -> int:
    return along(feature.columns[6], (feature.start, feature.stop))[1]


def _to_extend(gene: Gene, end: int) -> list[Transcript]:
    """The transcripts whose last exon overlaps the gene's last, if `end` lies beyond that."""
    lasts = [max(along(gene.strand, exon) for exon in transcript.exons) for transcript in gene.transcripts]
    start, stop = max(lasts, key=lambda span: span[1])
    return [x for x, last in zip(gene.transcripts, lasts, strict=True) if last[1] > start and end > stop]


def _line(record: str, kind: str, span: Span, strand: str, attributes: str, score: float | None = None) -> Line:
    rounded = "." if score is None else f"{score:.4f}"
    return [record, SOURCE, kind, str(span[0] + 1), str(span[1]), rounded, strand, ".", attributes]


def _implied(features: Sequence[Feature]) -> list[Feature]:
    """The genes and transcripts that a GTF file names but has no line for, since GFF3 needs one for each parent."""
    stated = {(x.columns[0], x.name) for x in features}
    parts = collections.defaultdict[tuple[str, str, str], list[Feature]](list)
    for x in features:
        for name in dict.fromkeys([x.gene, *x.parents]) if x.gene else ():
            if (x.columns[0], name) not in stated:
                parts[x.columns[0], name, x.gene].append(x)
    implied = []
    for (record, name, gene), own in parts.items():
        kind, parents = ("gene", []) if name == gene else ("transcript", [gene])
        span = min(x.start for x in own), max(x.stop for x in own)
        implied.append(Feature(_line(record, kind, span, own[0].columns[6], ""), kind, *span, name, parents, gene))
    return implied


def _from_gtf(feature: Feature) -> str:
    """A GTF line's attributes as GFF3 has them."""
    values = {"ID": [feature.name] if feature.name else [], "Parent": feature.parents}
    for key, quoted, bare in _GTF_PAIR.findall(feature.columns[8]):
        if key not in ("ID", "Parent") and (quoted or bare):
            values.setdefault(key, []).append(quoted or bare)
    return ";".join(f"{_escaped(key)}={','.join(map(_escaped, own))}" for key, own in values.items() if own)


def _escaped(text: str) -> str:
    return _RESERVED.sub(lambda found: f"%{ord(found[0]):02X}", text)
