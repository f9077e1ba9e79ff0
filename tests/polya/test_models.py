"""The built-in models on real sites."""

import csv
import functools

import jax
import numpy as np
import pytest

import jaxhmm as jh
from jaxhmm.polya import bases, store
from jaxhmm.polya.examples import HALF, split

pytestmark = pytest.mark.optimised

TARGETS = {
    "arabidopsis": {"within_10": 0.36, "cds": 0.90, "intron": 0.79, "utr5": 0.83},
    "arabidopsis-neural": {"within_10": 0.42, "cds": 0.92, "intron": 0.83, "utr5": 0.86},
}


@pytest.mark.parametrize("name", store.BUILT_IN)
def test_each_is_small_and_credits_its_data(name):
    provenance = jh.polya.load(name).provenance
    assert (store.FOLDER / f"{name}.jaxhmm").stat().st_size < 10**6
    assert "Gorjifard" in provenance["credit"]
    assert not any("test" in row["source"] for row in provenance["fitted_on"])


@functools.cache
def graded(name, path):
    records = list(jh.polya.read_records(path))
    kinds = np.array([x.name.split("_")[0] for x in records])
    at = np.array([int(x.header.split()[1][3:]) for x in records])
    scores = np.stack(jh.polya.load(name).site_scores([x.sequence for x in records]))
    near = np.take_along_axis(scores, at[:, None] + np.arange(-5, 6), 1).max(1)
    cuts = near[kinds == "site"][:, None]
    found = {"within_10": (np.abs(scores[:, 200:500].argmax(1) + 200 - at) <= 10)[kinds == "site"].mean()}
    for kind in ("cds", "intron", "utr5"):
        found[kind] = np.minimum((cuts <= cuts.T).mean(1), (near[kinds == kind] < cuts).mean(1)).max()
    return found


@pytest.mark.slow
@pytest.mark.parametrize("figure", TARGETS["arabidopsis"])
@pytest.mark.parametrize("name", TARGETS)
def test_accuracy_on_the_test_windows(name, figure, data_folder, float32):
    assert graded(name, data_folder / "polya/arabidopsis_test_600nt.fa.gz")[figure] >= TARGETS[name][figure]


@pytest.fixture(scope="module")
def chromosome(data_folder):
    (record,) = jh.polya.read_records(data_folder / "polya/arabidopsis_chr1.fna.gz")
    return record


@pytest.fixture(scope="module")
def genes(data_folder):
    return jh.polya.read_genes(data_folder / "polya/arabidopsis_chr1.gff3.gz")


@pytest.fixture(scope="module", params=TARGETS)
def graded_genes(request, chromosome, genes, data_folder):
    """A model's name, how often its best site is within 10 bases, and that site's mean probability."""
    table = csv.DictReader((data_folder / "polya/arabidopsis_test_genes.tsv").read_text().splitlines(), delimiter="\t")
    measured = {f"gene-{row['gene']}": int(row["site"]) for row in table}
    own = {chromosome.name: [gene for gene in genes[chromosome.name] if gene.name in measured]}
    with jax.enable_x64(False):
        best = [site for site in jh.polya.annotate(jh.polya.load(request.param), [chromosome], own) if site.rank == 1]
    hits = sum(abs(site.position - measured[site.gene]) <= 10 for site in best)
    return request.param, hits / len(measured), sum(site.probability for site in best) / len(measured)


def test_the_test_genes_are_placed_as_often_as_their_probabilities_say(graded_genes):
    _, hits, probability = graded_genes
    assert hits >= 0.42
    assert probability == pytest.approx(hits, abs=0.05)


@pytest.mark.parametrize("graded_genes", ["arabidopsis-neural"], indirect=True)
def test_the_network_reaches_its_target_on_the_test_genes(graded_genes):
    assert graded_genes[1] >= 0.47


@pytest.mark.parametrize("tail", [0, 30])
@pytest.mark.parametrize("name", TARGETS)
def test_recall_on_test_transcripts_that_end_at_their_site(name, tail, data_folder, float32):
    records = jh.polya.read_records(data_folder / "polya/arabidopsis_test_600nt.fa.gz")
    cut = [x.sequence[: int(x.header.split()[1][3:]) + 1] for x in records if x.name.startswith("site")]
    found = jh.polya.load(name).sites([x + "A" * tail for x in cut])
    assert np.mean([any(abs(sites - len(x) + 1) <= 10) for x, sites in zip(cut, found, strict=True)]) >= 0.40


def test_the_network_finds_held_out_sites_near_the_end_of_a_record(data_folder, float32):
    _, held = split(jh.polya.from_fasta(data_folder / "polya/arabidopsis_chr2to5_170nt.fa.gz", 150), 0.04)
    (row,) = jh.polya.evaluate(jh.polya.load("arabidopsis-neural"), held)
    assert row["within_10"] > 2.5 * row["chance"]


def test_maize_is_as_accurate_on_its_held_out_genes_as_it_says(data_folder, float32):
    files = [data_folder / "polya" / name for name in ("maize_170nt.fa.gz", "maize_cds_170nt.fa.gz")]
    _, held = split([x for path in files for x in jh.polya.from_fasta(path, 150, "CDS")], 0.1)
    maize = jh.polya.load("maize")
    rows = jh.polya.evaluate(maize, held)
    assert rows == [pytest.approx(row, abs=0.003) for row in maize.provenance["held_out"]]
    assert rows[0]["within_10"] > 3 * rows[0]["chance"]


def test_calls_land_on_the_bases_of_the_training_bed_on_both_strands(arabidopsis, chromosome, data_folder, float32):
    genome, bed = (data_folder / "polya" / name for name in ("arabidopsis_chr1.fna.gz", "arabidopsis_train_sites.bed"))
    record, (sites,) = chromosome, jh.polya.read_bed(bed).values()
    regions = {record.name: [x._replace(start=x.start - 10, stop=x.stop + 10) for x in sites]}
    called = {x[1:3] for block in jh.polya.scan(arabidopsis, [record], regions=regions) for x in block.sites}
    windows = jh.polya.from_genome(genome, bed)[0].codes
    for strand in "+-":
        own = np.array([x.strand == strand for x in sites])
        hits = [sum((x.start + d, strand) in called for x in sites if x.strand == strand) for d in range(-10, 11)]
        assert hits[10] > 5 * max(hits[:10] + hits[11:])
        assert np.mean(windows[own, HALF] == bases.LETTERS.index("A")) > 0.8
