"""The readers and writers, which need no model."""

import gzip
import os
import struct
import textwrap
import tracemalloc

import pytest

import jaxhmm as jh
from jaxhmm.polya import bases
from jaxhmm.polya.formats import bed, genome, names, opening, sequences
from jaxhmm.polya.formats.gff import Gene, Transcript
from tests.polya.builders import dna, tabbed


@pytest.fixture
def saved(tmp_path):
    def save(data, name="in"):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("chrom\tstart\tend\tname\tscore\tstrand\nc\t5\t9\tg\t0\t-", (5, 9, "-", "g")),
        ('"seqnames"\t"start"\t"end"\t"id"\t"strand"\n"c"\t5\t9\t"g"\t"-"', (5, 9, "-", "g")),
        ("c\t5\t9\tg\t0\t*", (5, 9, ".", "g")),
        ("c\t1e+03\t1.2e+07", (1000, 12_000_000, ".", "")),
        ("c 5.0 5.630000000000000000e+03", (5, 5630, ".", "")),
        ("# of these two\nc\t-24\t9\t\t\t+\n\t\t\t", (0, 9, "+", "")),
    ],
)
def test_bed_as_programs_write_it(saved, text, expected):
    assert jh.polya.read_bed(saved(text)) == {"c": [expected]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("c\t5\t1.23457e+07", "may have been rounded"),
        ("c\t5\t1.23E+07", "may have been rounded"),
        ("c\t5\t1.000", "line 1 is not BED"),
        ("c\tNA\tNA\nc\t5\t9", "line 1 is not BED"),
        ("c\t5\t9\nchrom\tstart\tend", "line 2 is not BED"),
        ("c\t-9\t-5", "an end on the record"),
        ("c\t9\t5", "start <= end"),
        ("chrom\tstart\tend", "no intervals"),
    ],
)
def test_bed_that_cannot_be_trusted_is_refused(saved, text, cause):
    with pytest.raises(ValueError, match=cause):
        jh.polya.read_bed(saved(text))


def test_an_empty_interval_is_its_base(saved):
    with pytest.warns(UserWarning, match="start equals end on 1 line.*line 2"):
        assert [x[:2] for x in jh.polya.read_bed(saved("c\t5\t9\nc\t7\t7"))["c"]] == [(5, 9), (7, 8)]


def test_a_cluster_is_narrowed_to_its_main_base(saved):
    rows = "c 10 30 c:13:+ 1 +", "c 10 30 p 1 - 5 -1 -1 17", "c 10 11 p 1 -", "c 10 15 p 1 +", "c 10 15 c:99:- 1 -"
    with pytest.warns(UserWarning, match="2 cluster"):
        found = bed.read_sites(saved("\n".join(rows)))["c"]
    assert [row.interval[:2] for row in found] == [(at, at + 1) for at in (12, 27, 10, 12, 12)]


def pairs(records, asked):
    found = names.matched([jh.polya.Record(x, "") for x in records], {x: [x] for x in asked}, "peaks")
    return [(contig.name, *items) for contig, items in found]


def test_names_are_matched_where_that_is_unambiguous():
    assert pairs(["1", "2", "10", "MT"], ["chrM", "2", "Chr01"]) == [("1", "Chr01"), ("2", "2"), ("MT", "chrM")]
    assert pairs(["1", "chr1"], ["chr1"]) == [("chr1", "chr1")]
    assert pairs(["chr1"], ["chr1", "1"]) == [("chr1", "chr1", "1")]
    with pytest.raises(ValueError, match="'Chr1', which could be any of the records '1', 'chr1'"):
        pairs(["1", "chr1"], ["Chr1"])
    with pytest.warns(UserWarning, match="lacks 'ChrC', so 1 of the peaks"):
        assert pairs(["1"], ["ChrC", "1"]) == [("1", "1")]


@pytest.mark.parametrize("width", [7, 10**6])
def test_records_are_the_same_however_they_are_cut_or_kept(saved, rng, monkeypatch, width):
    expected = {f"r{i}": dna(rng, length) for i, length in enumerate([300, 0, 1, 64, 500, 31, 400])}
    text = "".join(f">{name} 5 \xb5m > x\n#note\n{textwrap.fill(x, width)}\n" for name, x in expected.items())
    path = saved(text.encode("latin-1"))
    monkeypatch.setattr(genome, "LONGEST_IN_MEMORY", 50)
    monkeypatch.setattr(genome, "SPOOL", 350)
    for chunk in range(16, 40):
        monkeypatch.setattr(sequences, "CHUNK", chunk)
        assert list(jh.polya.read_records(path)) == [(*x, f"{x[0]} 5 \ufffdm > x") for x in expected.items()]
        contigs = list(jh.polya.read_genome(path))
        assert [(name, x[:], x[20:-9]) for name, x in contigs] == [(name, x, x[20:-9]) for name, x in expected.items()]
    with pytest.raises(ValueError, match="'E' at base 301"):
        list(jh.polya.read_genome(saved(f">a\n{expected['r0']}E")))


def test_an_index_is_used_only_while_it_describes_the_file(saved, rng):
    first, second = dna(rng, 30), dna(rng, 25)
    path = saved(f">a x\n{textwrap.fill(first, 10)}\n>b\n{textwrap.fill(second, 10)}\n".replace("\n", "\r\n"))
    index = saved("a\t30\t6\t10\t12\nb\t25\t46\t10\t12\n", "in.fai")
    for (_, found), expected in zip(jh.polya.read_genome(path), (first, second), strict=True):
        assert isinstance(found, bases.Lazy)
        assert all(found[i:j] == expected[i:j] for i in range(32) for j in range(32))
    for text, age in ((f">c\n{first}\n", -9), (f">c\n{first}{'A' * 42}\n", 9)):  # another size; an older index
        os.utime(saved(text), (0, index.stat().st_mtime + age))
        assert list(jh.polya.read_genome(path)) == [("c", text.split()[1])]


def test_memory_does_not_grow_with_a_record(saved, monkeypatch):
    monkeypatch.setattr(sequences, "CHUNK", 2**14)
    monkeypatch.setattr(genome, "LONGEST_IN_MEMORY", 2**14)
    path = saved(b">a\n" + b"ACGT" * 2**20 + b"GATTACA")
    list(jh.polya.read_genome(saved(">a\nA", "warm")))
    tracemalloc.start()
    ((_, sequence),) = jh.polya.read_genome(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sequence[-7:] == "GATTACA"
    assert peak < len(sequence) / 4


def test_gz_is_written_in_the_blocks_that_tabix_needs(tmp_path):
    lines = [f"c\t{i}\t{i + 1}\té\n" for i in range(20_000)]
    with opening.writing(tmp_path / "x.bed.gz") as write:
        write(lines)
    data, blocks = (tmp_path / "x.bed.gz").read_bytes(), []
    while data:  # the SAM specification, section 4.1: each member gives its size less 1 in a field named BC
        assert data[12:16] == b"BC\x02\x00"
        size = struct.unpack("<H", data[16:18])[0] + 1
        blocks, data = [*blocks, gzip.decompress(data[:size])], data[size:]
    assert b"".join(blocks).decode() == "".join(lines)
    assert blocks[-1] == b""


GENE = Gene("g", "-", [Transcript("t", [(100, 200), (300, 400)], (150, 350))])
SPELLINGS = {
    "gff3": """
        c . gene 101 400 . - . ID=g;Note=a gene_id "x"
        c . mRNA 101 400 . - . geneID=x;ID=t;Parent=g
        c . protein 151 350 . - . ID=t-Protein;Derives_from=t
        c . exon 101 200 . - . Parent=t
        c . exon 301 400 . - . Parent=t
        c . CDS 151 200 . - 1 ID=p;Parent=t,t-Protein;
        c . CDS 301 350 . - 0 ID=p;Parent=t,t-Protein;
        c . pseudogene 501 600 . + . ID=dead
        c . CDS 501 600 . + 0 Parent=dead
        c . lnc_RNA 701 800 . + . ID=long
        c . exon 701 800 . + . Parent=long
        ##FASTA
        >c""",
    "gff3 with no exons, children first": """
        c . CDS 301 350 . - 0 Parent=t
        c . three_prime_UTR 101 150 . - . Parent=t
        c . five_prime_UTR 351 400 . - . Parent=t
        c . CDS 151 200 . - 1 Parent=t
        c . mRNA 101 400 . - . ID=t; Parent=g""",
    "gtf": """
        c . exon 101 200 . - . gene_id "g"; transcript_id "t"; note "a=b";
        c . exon 301 400 . - . transcript_id "t"; ref_gene_id "x"; gene_id "g";
        c . CDS 154 200 . - 1 gene_id g; transcript_id t;
        c . CDS 301 350 . - 0 gene_id "g"; transcript_id "t";
        c . stop_codon 151 153 . - 0 gene_id "g"; transcript_id "t";
        c . gene 501 600 . + . gene_id "dead"; transcript_id ""; gene_biotype "processed_pseudogene";
        c . CDS 501 600 . + 0 gene_id "dead"; transcript_id "d";""",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_a_gene_is_the_same_gene(saved, spelling):
    assert jh.polya.read_genes(saved(tabbed(SPELLINGS[spelling]))) == {"c": [GENE]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("c 5 9 g 0 +", "line 1 is not GFF3 or GTF"),
        ("c . CDS 9 5 . + 0 Parent=t", "start <= end"),
        ("c . CDS 5 9 . + 0 .", "no Parent"),
        ("c . exon 5 9 . + . Parent=t", "no protein-coding gene"),
    ],
)
def test_a_bad_annotation_is_named(saved, text, cause):
    with pytest.raises(ValueError, match=cause):
        jh.polya.read_genes(saved(tabbed(text)))


def test_a_gene_on_both_strands_is_reported(saved):
    text = SPELLINGS["gtf"] + '\nc . CDS 1 9 . + 0 gene_id "x";\nc . CDS 21 29 . - 0 gene_id "x";'
    with pytest.warns(UserWarning, match="no single strand.*'x'"):
        assert jh.polya.read_genes(saved(tabbed(text))) == {"c": [GENE]}
