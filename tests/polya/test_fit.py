"""Fitting and grading, on sites with planted signals."""

import os
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxhmm as jh
from jaxhmm.polya import bases, fitting, locator
from jaxhmm.polya.batches import Sampler
from jaxhmm.polya.examples import HALF, split
from jaxhmm.polya.generative import fit_generative
from tests.polya.builders import dna, reverse_complement

TOPOLOGY = jh.polya.Topology("PAS=AATAAA,YA=2", "3-12", order=1)
EVEN = (0.25,) * 4


def planted(rng, before, after):
    """AGTAAA, then 6 to 9 bases, then a CA whose A has `before` bases before it."""
    core = "AGTAAA" + dna(rng, rng.integers(6, 10), EVEN) + "CA"
    return dna(rng, before + 1 - len(core), EVEN) + core + dna(rng, after, EVEN)


@pytest.fixture(scope="module")
def genome(tmp_path_factory):
    """A FASTA file and a BED file of 300 sites on alternate strands, two to a gene."""
    rng, folder = np.random.default_rng(1), tmp_path_factory.mktemp("genome")
    genes = [planted(rng, 700, 700) for _ in range(300)]
    sequence = "".join(reverse_complement(x) if i % 2 else x for i, x in enumerate(genes))
    (folder / "genome.fa").write_text(f">chr\n{sequence}\n")
    lines = (f"chr\t{1401 * i + 700}\t{1401 * i + 701}\tG{i // 2:05}.{i % 2}\t0\t{'+-'[i % 2]}\n" for i in range(300))
    (folder / "sites.bed").write_text("".join(lines))
    return folder / "genome.fa", folder / "sites.bed"


def table(text):
    header, *rows = (line.split() for line in text.splitlines() if not line.startswith("Held out"))
    return {row[1]: dict(zip(header, row, strict=True)) for row in rows}


@pytest.mark.slow
def test_fit_then_scan_puts_sites_on_the_right_base_of_both_strands(polya, genome):
    fasta, bed = genome
    options = "--signals", TOPOLOGY.signals, "--gaps", TOPOLOGY.gaps, "--order", 1, "--holdout", 0.3, "--credit", "us"
    held = table(polya("fit", fasta, "--sites", bed, "-o", "model", *options))
    assert 50 < int(held["site"]["windows"]) < 130
    assert float(held["site"]["exact"]) > 0.8
    model = jh.polya.load("model")
    assert model.provenance["credit"] == "us"
    assert len(model.seen) == 300 - int(held["site"]["windows"])
    assert np.all(model.weights.gaps[0][:3] == -np.inf)

    truth, called = (
        {(x[1], x[5]) for x in map(str.split, text.splitlines())}
        for text in (bed.read_text(), polya("scan", fasta, "-m", "model"))
    )
    assert all(0.3 < sum(strand == s for _, s in truth & called) / 150 < 0.7 for strand in "+-")
    graded = table(polya("evaluate", fasta, "--sites", bed, "-m", "model"))
    near = [any((str(int(at) + d), strand) in called for d in range(-10, 11)) for at, strand in truth]
    assert float(graded["site"]["sensitivity"]) == pytest.approx(np.mean(near), abs=6e-4)
    assert float(graded["nearby"]["balanced"]) > 0.9
    assert float(graded["nearby"]["false_per_kb"]) == pytest.approx(len(called - truth) / 840, abs=0.1)


def test_em_recovers_the_motif_and_the_gap_lengths(genome, float32):
    sites, controls = jh.polya.from_genome(*genome)
    assert {bases.to_text(x[HALF - 1 : HALF + 1]) for x in sites.codes} == {"CA"}
    weights = fit_generative(TOPOLOGY, sites.codes, [controls.codes], 6)
    profile = jh.polya.plot.signal_profiles(jh.polya.SiteModel(weights, ("PAS", "YA"), 1))[0]
    assert bases.to_text(profile.argmax(1).astype("u1")) == "AGTAAA"
    np.testing.assert_allclose(np.exp(weights.gaps[0]), [0] * 6 + [0.25] * 4 + [0] * 3, atol=0.06)


@pytest.mark.slow
def test_a_network_trained_through_the_chain_learns_what_the_chain_cannot(rng, tmp_path, monkeypatch, float32):
    """Every record has a decoy with the same signals; only GGGGGG, beyond the chain's reach, marks the site."""
    monkeypatch.setattr(fitting, "CHANNELS", 8)
    monkeypatch.setattr(fitting, "DILATIONS", (3, 2))
    for name in ("MOTIFS", "POOLED", "HIDDEN"):
        monkeypatch.setattr(locator, name, 8)
    parts = ([planted(rng, 60, 2) + "GGGGGG" + dna(rng, 30), planted(rng, 60, 38)] for _ in range(400))
    lines = (f">r{i} at={60 + 99 * (i % 2)}\n{''.join(x[:: -1 if i % 2 else 1])}\n" for i, x in enumerate(parts))
    (tmp_path / "in.fa").write_text("".join(lines))
    model = jh.polya.fit(jh.polya.from_fasta(tmp_path / "in.fa"), TOPOLOGY, neural=True, epochs=20, holdout=0.2)
    assert model.provenance["held_out"][0]["within_10"] > 0.9
    jh.polya.save(model, tmp_path / "model")
    again = jh.polya.load(tmp_path / "model")
    jax.tree.map(np.testing.assert_array_equal, (again.weights, again.locator), (model.weights, model.locator))

    decoy, site = planted(rng, 60, 38), planted(rng, 60, 2) + "GGGGGG" + dna(rng, 30)
    assert again.locator.blend(bases.to_codes(decoy + site), np.zeros(198)).argmax() == 99 + 60


def test_a_tail_is_no_part_of_a_training_record(rng, tmp_path):
    sequence = planted(rng, 40, 0)
    (tmp_path / "in.fa").write_text(f">a\n{sequence}\n>b\n{sequence}{'A' * 25}\n")
    np.testing.assert_array_equal(*jh.polya.from_fasta(tmp_path / "in.fa", at=40)[0].codes)


def test_genes_and_neighbours_are_held_out_together(genome):
    training, held = split(jh.polya.from_genome(*genome), 0.3)
    genes, positions = ([np.concatenate([x[i] for x in part]) for part in (training, held)] for i in (3, 5))
    assert len(set(genes[0])) + len(set(genes[1])) == 150
    assert np.abs(positions[0][:, None] - positions[1]).min() > 1000


def test_the_end_of_a_short_record_does_not_show_in_training(rng, tmp_path):
    (tmp_path / "in.fa").write_text("".join(f">r{i}\n{planted(rng, 40, 5)}\n" for i in range(60)))
    batch = Sampler(jh.polya.from_fasta(tmp_path / "in.fa", at=40), (30, 10), 0, None, rng).draw()
    assert batch.codes.max() < bases.UNKNOWN
    assert {bases.to_text(x[29 + at : 31 + at]) for x, at in zip(batch.codes, batch.at, strict=True)} == {"CA"}


@pytest.mark.parametrize(
    ("options", "bed", "cause"),
    [
        ("", None, "no at=POSITION"),
        ("--at 8", None, "has no position 8"),
        ("--at 3", None, "at least 50 sites, got 1"),
        ("--at 3 --holdout 1", None, "holdout must be"),
        ("--at 3 --controls (", None, "regular expression"),
        ("--at 3 --gaps 10,10", None, "one gap fewer"),
        ("--at 3 --gaps 900,1,1,1", None, "may reach 350"),
        ("--at 3 --signals A=1,B=2 --gaps 4", None, "anchor must be"),
        ("--at 3 --order 6", None, "order must be"),
        ("--sites -", "a\t1\t5", "needs a strand"),
        ("--sites -", "b\t1\t2\tg\t0\t+", "not among the records"),
    ],
)
def test_bad_training_input_is_named(polya, options, bed, cause):
    Path("in.fa").write_text(">a\nACGTACGT\n")
    assert cause in polya("fit", "in.fa", "-o", "model", *options.split(), stdin=bed, fails=True)
    assert os.listdir() == ["in.fa"]


def test_a_stressed_kind_of_control_is_drawn_three_times_as_often(rng, tmp_path):
    kinds = ["site", "cds", "intron"] * 60
    (tmp_path / "in.fa").write_text("".join(f">{x}{i}\n{dna(rng, 50)}\n" for i, x in enumerate(kinds)))
    sets = jh.polya.from_fasta(tmp_path / "in.fa", 40, "cds|intron")
    sampler = Sampler(sets, (30, 10), 0, "intron", rng)
    drawn = np.bincount(np.concatenate([sampler.draw().kind for _ in range(200)]))
    assert drawn[2] / drawn[1] == pytest.approx(3, rel=0.15)
    with pytest.raises(ValueError, match=r"kind of control \(cds, intron\), got 'utr'"):
        jh.polya.fit(sets, stress="utr")
