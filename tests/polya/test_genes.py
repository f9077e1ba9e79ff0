"""Sites gene by gene: `annotate` and `calibrate`."""

import dataclasses
import itertools
import re
from pathlib import Path

import numpy as np
import pytest

import jaxhmm as jh
from jaxhmm.polya import bases, calibration, locator, tape, utr
from jaxhmm.polya.formats import bed, extended, gff
from jaxhmm.polya.formats.gff import Gene, Transcript
from jaxhmm.polya.layout import lay_out
from jaxhmm.polya.utr_fitting import Known, fit_prior
from tests.polya.builders import reverse_complement, tabbed

PRIOR = utr.Prior(
    np.array([0.7, *np.random.default_rng(0).normal(0, [0.1, 0.02, 0.02, 0.02], (7, 4)).ravel()]),
    -1.5,
    np.array([[-100, 0, 120, 400], [-7, -5, -1, -7]]),
    (np.array([[-200, 0, 50], [0, 1, -1]]), np.array([[-9, 9], [0, -1]]), np.array([[0, 50, 150], [-1, 0, -1]])),
)


@pytest.fixture(scope="module")
def genes_path(excerpt_path):
    return excerpt_path.with_suffix(".gff3")


def rows(text):
    return [line.split("\t") for line in text.splitlines() if line[0] != "#"]


def weight(t, sequence, scores, gene, use_ends):
    """w(t) of a gene on the plus strand, by counting bases. Only those that have `scores` count."""
    evidence = [scores[t]]
    for first, last in itertools.pairwise(utr.EDGES):
        band = [s for s in range(t + first, t + last) if s in scores]
        evidence += [np.log1p(np.exp([0.65 * scores[s] for s in band]).sum())]
        evidence += [[sequence[s] for s in band].count(base) - len(band) / 4 for base in "ACT"]
    common = PRIOR.trust @ evidence
    if use_ends:
        ends, stop = [x.exons[-1][1] - 1 for x in gene.transcripts], max(x.coding[1] for x in gene.transcripts)
        nearest = min(sorted(ends), key=lambda end: abs(t - end))
        distances = t - nearest, t - min(ends), 100 * (t - stop) // (max(ends) - stop)
        common += sum(np.interp(x, *table) for x, table in zip(distances, PRIOR.ends, strict=True))
    terms = []
    for _, exons, (_, stop) in gene.transcripts:
        introns = [(exons[i][1], exons[i + 1][0]) for i in range(len(exons) - 1)]
        passed = sum(b - a for a, b in introns if min(t, stop) < b <= max(t, stop) and not a <= t < b)
        length = np.interp(np.sign(t - stop) * (abs(t - stop) - passed), *PRIOR.length)
        terms.append(np.exp(common + length + PRIOR.intron * any(a <= t < b for a, b in introns)))
    return np.mean(terms)


@pytest.mark.parametrize("use_ends", [True, False])
def test_probabilities_equal_a_count_base_by_base_on_both_strands(arabidopsis, excerpt, float32, use_ends):
    model, sequence = dataclasses.replace(arabidopsis, utr=utr.UTR(200, PRIOR, PRIOR)), excerpt[5000:6000]
    sequence = sequence[:700] + "N" * 30 + sequence[730:]
    first = Transcript("a", [(50, 420), (470, 560), (640, 660), (690, 801)], (60, 500))
    gene = Gene("g", "+", [first, Transcript("b", [(50, 760)], (60, 530))])
    (all_scores,) = model.site_scores([sequence])
    scores = {t: float(all_scores[t]) for t in range(200, 1000 if use_ends else 890) if sequence[t] != "N"}
    weights = {t: weight(t, sequence, scores, gene, use_ends) for t in scores}
    near = {t: sum(weights.get(t + d, 0) for d in range(-10, 11)) / (1 + sum(weights.values())) for t in weights}
    expected = []
    for t in sorted(near, key=near.get, reverse=True):
        if near[t] >= 0.002 and all(abs(t - other) > 20 for other, *_ in expected):
            summit = max(range(t - 10, t + 11), key=lambda x: weights.get(x, 0))
            expected.append((t, near[t], len(expected) + 1, summit))
    assert len(expected) > 5

    def mirror(start, stop):
        return 1000 - stop, 1000 - start

    mirrored = [Transcript(name, [mirror(*x) for x in exons[::-1]], mirror(*cds)) for name, exons, cds in gene[2]]
    records = jh.polya.Record("p", sequence), jh.polya.Record("m", reverse_complement(sequence))
    genes = {"p": [gene], "m": [Gene("g", "-", mirrored)]}
    sites = jh.polya.annotate(model, records, genes, least=0.002, use_ends=use_ends)
    plus = [(x.position, x.probability, x.rank, x.summit) for x in sites if x.record == "p"]
    minus = [(999 - x.position, x.probability, x.rank, 999 - x.summit) for x in sites if x.record == "m"]
    np.testing.assert_allclose([plus, minus[::-1]], [sorted(expected)] * 2, rtol=1e-5)


def as_gtf(text):
    """The exons and CDS of a GFF3 text, in reverse order, on a record that is spelled otherwise."""
    genes = dict(re.findall(r"ID=(rna-[^;\n]+);Parent=([^;\n]+)", text))
    parts = [(row, row[8].partition("Parent=")[2]) for row in rows(text)[::-1] if row[2] in ("exon", "CDS")]
    lines = ("\t".join(["chr1", *x[1:8], f'gene_id "{genes.get(t, t)}"; transcript_id "{t}";']) for x, t in parts)
    return "\n".join(lines)


def test_the_command_gives_each_coding_gene_its_sites(polya, excerpt_path, excerpt, genes_path, monkeypatch):
    text = polya("annotate", excerpt_path, genes_path)
    found, coding = rows(text), re.findall(r"ID=([^;]+);.*=protein_coding", genes_path.read_text())
    assert sorted(row[3] for row in found if row[7] == "1") == sorted(coding)
    assert [int(row[1]) for row in found] == sorted(int(row[2]) - 1 for row in found)
    assert all(float(row[6]) >= 0.1 or row[7] == "1" for row in found)
    assert all(abs(int(row[4]) - 1000 * float(row[6])) < 0.6 for row in found)
    (best,) = (row for row in found if row[3] == "gene-AT1G01050" and row[7] == "1")
    assert abs(int(best[1]) - 31218) <= 10  # measured by Thomas et al. 2012, with 1,287 reads

    monkeypatch.setattr(tape, "LENGTH", 3000)
    Path("in.fa").write_text(f">1\n{excerpt}")
    gtf = as_gtf(genes_path.read_text()) + '\nChrC\t.\tCDS\t1\t9\t.\t+\t0\tgene_id "c";'
    again = polya("annotate", "in.fa", "-", "--gff3", "out.gff3", stdin=gtf, note="lacks 'ChrC', so 1 of the genes")
    assert again == text.replace("NC_003070.9", "1")
    assert {x.name for x in jh.polya.read_genes("out.gff3")["chr1"]} == set(coding)
    assert polya("annotate", excerpt_path, genes_path, "--ignore-ends") != text


def test_what_stands_in_the_way_is_named(polya, excerpt_path, genes_path, arabidopsis):
    jh.polya.save(dataclasses.replace(arabidopsis, utr=None), "bare")
    borrowed = polya("annotate", excerpt_path, genes_path, "-m", "bare", note="has not been calibrated")
    assert borrowed == polya("annotate", excerpt_path, genes_path)
    assert "same assembly" in polya("annotate", "-", genes_path, stdin=">NC_003070.9\nACGT", fails=True)
    assert polya("annotate", "-", genes_path, stdin=">NC_003070.9\n" + "N" * 48_000, note="unknown bases") == ""
    assert "above 0" in polya("annotate", excerpt_path, genes_path, "--min-probability", 0, fails=True)
    sites = "NC_003070.9 5945 5946 AT1G01010 0 +"
    assert "got 1" in polya("calibrate", excerpt_path, genes_path, "-", "-o", "model", stdin=sites, fails=True)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            """c . gene 101 900 . - . ID=g;Note=a%3Bb
            c . mRNA 101 900 . - . ID=long;Parent=g
            c . exon 101 500 . - . Parent=long
            c . three_prime_UTR 101 200 . - . Parent=long
            c . CDS 201 500 . - 0 Parent=long
            c . mRNA 601 900 . - . ID=short;Parent=g
            c . CDS 601 800 . - 0 Parent=short
            c . gene 71 90 . + . ID=other""",
            """c . gene 51 900 . - . ID=g;Note=a%3Bb
            c . mRNA 51 900 . - . ID=long;Parent=g
            c . exon 51 500 . - . Parent=long
            c . three_prime_UTR 51 200 . - . Parent=long
            c jaxhmm polyA_site 51 51 0.5000 - . Parent=g;rank=1
            c . gene 71 90 . + . ID=other
            c . CDS 201 500 . - 0 Parent=long
            c . mRNA 601 900 . - . ID=short;Parent=g
            c . CDS 601 800 . - 0 Parent=short""",
        ),
        (
            """c . exon 101 150 . - . gene_id "g"; transcript_id "t,1"; tag "a"; tag "b;c";
            c . exon 181 300 . - . gene_id "g"; transcript_id "t,1";
            c . CDS 201 300 . - 0 gene_id "g"; transcript_id "t,1";""",
            """c jaxhmm gene 51 300 . - . ID=g
            c jaxhmm transcript 51 300 . - . ID=t%2C1;Parent=g
            c . exon 51 150 . - . Parent=t%2C1;gene_id=g;transcript_id=t%2C1;tag=a,b%3Bc
            c jaxhmm polyA_site 51 51 0.5000 - . Parent=g;rank=1
            c jaxhmm three_prime_UTR 51 150 . - . Parent=t%2C1
            c . exon 181 300 . - . Parent=t%2C1;gene_id=g;transcript_id=t%2C1
            c jaxhmm three_prime_UTR 181 200 . - . Parent=t%2C1
            c . CDS 201 300 . - 0 Parent=t%2C1;gene_id=g;transcript_id=t%2C1""",
        ),
    ],
    ids=["gff3", "gtf"],
)
def test_an_annotation_is_extended_and_never_shortened(tmp_path, before, after):
    (tmp_path / "in").write_text(tabbed(before))
    features, genes = list(gff.read_features(tmp_path / "in")), jh.polya.read_genes(tmp_path / "in")
    sites = ([jh.polya.GeneSite("C", t, "-", "g", 0.5, 1, t)] for t in (50, 120))
    far, near = ("".join(extended.extended_lines(features, ["# x", "###"], genes, x)) for x in sites)
    assert far == "##gff-version 3\n# x\n" + tabbed(after)
    assert {row[3] for row in rows(near) if row[2] in ("gene", "exon")} & {"51", "101", "121"} == {"101"}


def test_a_prior_is_recovered_from_its_own_sites_and_not_misled_by_seen_ones(rng):
    layout = lay_out(Gene("g", "+", [Transcript("t", [(0, 60), (90, 200)], (0, 40))]), 80, False)
    known, truths, count = [], [], layout.stop - layout.start
    for i in range(900):
        reading = utr.Reading(layout, rng.integers(4, size=count), rng.normal(0, 3, count))
        truths.append(PRIOR.probabilities(reading))
        at = rng.choice(count + 1, p=[*truths[-1], 1 - truths[-1].sum()])
        reading.scores[at : at + 1] += 4 * (i >= 600)  # as a model scores the sites that it was fitted on
        known.append(Known(reading, at + 99 * (at == count), i >= 600))
    fitted = fit_prior(known)
    best = [utr.best_windows(fitted.probabilities(x.reading), 1)[0] for x in known[:600]]
    true = np.mean([x[max(at - 10, 0) : at + 11].sum() for x, (at, _) in zip(truths, best, strict=False)])
    assert np.mean([p for _, p in best]) == pytest.approx(true, abs=0.04)
    assert true > 0.95 * np.mean([utr.best_windows(x, 1)[0][1] for x in truths[:600]])


def test_a_locator_reads_its_context_and_no_more_wherever_the_tiles_fall(excerpt):
    network, codes = jh.polya.load("arabidopsis-neural").locator, bases.to_codes(excerpt[: tape.NETWORK_TILE + 300])
    (before, after), at, zeros = locator.CONTEXT, tape.NETWORK_TILE + 50, np.zeros(len(codes))
    scores = network.blend(codes, zeros)
    np.testing.assert_allclose(network.blend(codes[200:], zeros[200:])[before:], scores[200 + before :], atol=1e-4)
    changed = network.blend(np.where(np.arange(len(codes)) == at, 3 - codes, codes), zeros)
    assert np.flatnonzero(changed != scores)[[0, -1]].tolist() == [at - after, at + before]


def test_a_locator_changes_the_sites_of_genes_but_no_score(excerpt_path, genes_path, float32):
    model, records = jh.polya.load("arabidopsis-neural"), list(jh.polya.read_records(excerpt_path))
    models, peaks = (model, dataclasses.replace(model, locator=None)), {records[0].name: [bed.Interval(5900, 6000)]}
    assert len({tuple(jh.polya.annotate(x, records, jh.polya.read_genes(genes_path))) for x in models}) == 2
    assert len({jh.polya.score_peaks(x, records, peaks)[records[0].name][0] for x in models}) == 1


def test_sites_go_to_genes_by_name_or_else_by_place():
    genes = [Gene(f"gene-{x}", strand, [Transcript("t", [span], span)]) for x, strand, span in
             (("a", "+", (100, 500)), ("b", "+", (900, 1500)), ("c", "-", (400, 800)))]  # fmt: skip

    def mains(*sites):
        found = [bed.Row("c", bed.Interval(at, at + 1, strand, name), [*"....", n]) for at, strand, name, n in sites]
        return calibration.main_sites(genes, found)

    assert mains((950, "+", "a", "1"), (600, "+", "a", "1"), (700, "+", "a_2", "5")) == {"gene-a": 950}
    placed = (50, "+", "", "9"), (600, "+", "", "1"), (700, "+", "", "2"), (2600, "+", "", "9"), (50, "-", "", ".")
    assert mains(*placed) == {"gene-a": 700, "gene-c": 50}


def test_calibration_learns_where_the_genes_of_a_genome_end(polya, arabidopsis, excerpt_path, excerpt):
    """Each of 80 genes has its site at the best score from 250 to 350 bases on, later than those of Arabidopsis."""
    (scores,), stops = arabidopsis.site_scores([excerpt]), range(500, 40_500, 500)
    sites = [stop + 250 + scores[stop + 250 : stop + 350].argmax() for stop in stops]
    Path("g.gff3").write_text(tabbed("".join(f"NC_003070.9 . CDS {x - 59} {x} . + 0 ID=g{x}\n" for x in stops)))
    lines = (f"NC_003070.9 {at} {at + 1} g{x} 0 +\n" for x, at in zip(stops, sites, strict=True))
    table = polya("calibrate", excerpt_path, "g.gff3", "-", "-o", "model", stdin="".join(lines))

    def accuracy(model):
        found = rows(polya("annotate", excerpt_path, "g.gff3", "-m", model, "--min-probability", 1))
        best = {row[3]: int(row[1]) for row in found}
        return np.mean([abs(best[f"g{x}"] - at) <= 10 for x, at in zip(stops, sites, strict=True)])

    assert accuracy("model") > 0.6 > 0.3 > accuracy("arabidopsis")
    assert f"{accuracy('model'):.3f}" in table
