"""`jaxhmm polya scan`, as a user runs it."""

import bz2
import csv
import dataclasses
import gzip
import lzma
import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest

import jaxhmm as jh
from jaxhmm._utils import threads
from jaxhmm.cli import main
from jaxhmm.polya import tape
from jaxhmm.polya.formats import tracks
from jaxhmm.polya.scanning import Block, Stretch
from tests.polya.builders import reverse_complement


def fasta(**records):
    return "".join(f">{name} a note\n{sequence}\n" for name, sequence in records.items())


def calls(bed):
    rows = [line.split("\t") for line in bed.splitlines()]
    assert all(int(stop) == int(start) + 1 and 0 <= int(score) <= 1000 for _, start, stop, _, score, _ in rows)
    return [(name, int(start), strand, label.removeprefix("polyA:")) for name, start, _, label, _, strand in rows]


def stranded_scores(model, sequence):
    plus, minus = model.site_scores([sequence, reverse_complement(sequence)])
    return {"+": plus, "-": minus[::-1]}


@pytest.fixture
def records(excerpt):
    masked = excerpt[9500:9900] + "N" * 400 + excerpt[9900:10100]
    return {"z": excerpt[:3000], "empty": "", "masked": masked, "short": "CA", "a": excerpt[17000:19000]}


@pytest.mark.parametrize("threshold", [None, -5])
def test_calls_are_the_peaks_of_the_scores_however_the_work_is_cut(polya, arabidopsis, records, monkeypatch, threshold):
    expected, least = [], threshold or arabidopsis.threshold
    for name, sequence in records.items():
        known = np.array([base != "N" for base in sequence], bool)
        scores = {strand: np.where(known, x, -np.inf) for strand, x in stranded_scores(arabidopsis, sequence).items()}
        expected += [
            (name, t, strand, f"{x[t]:.2f}")
            for t in range(len(sequence))
            for strand, x in scores.items()
            if x[t] >= least and x[t] == x[max(t - 20, 0) : t + 21].max()
        ]
    assert len(expected) > 30
    for length in (tape.LENGTH, 333):
        monkeypatch.setattr(tape, "LENGTH", length)
        options = ["--threshold", threshold] if threshold else []
        assert calls(polya("scan", "-", *options, stdin=fasta(**records))) == expected


def test_a_reverse_complement_gives_mirrored_sites_even_in_ties(polya, excerpt):
    sequence = excerpt[:5000] + "TA" * 400 + "A" * 600 + excerpt[5000:6000]
    forward, backward = (
        calls(polya("scan", "-", "--threshold", "-inf", stdin=fasta(x=x)))
        for x in (sequence, reverse_complement(sequence))
    )
    flip = {"+": "-", "-": "+"}
    assert len(forward) > 100
    assert forward == sorted((name, len(sequence) - 1 - t, flip[strand], score) for name, t, strand, score in backward)


def test_strands_and_regions_select_from_a_whole_scan(polya, records):
    Path("in.fa").write_text(fasta(**records))
    Path("r.bed").write_text(
        "\ufefftrack name=x\r\n# note\r\na\t900\t5000\r\n\r\nz 1000 2500 g 0 -\nz\t200\t1300\tg h\t0\t+\nz\t210\t220\n"
    )
    whole = calls(polya("scan", "in.fa", "--threshold", 0))
    spans = {("a", "+"): range(900, 2000), ("a", "-"): range(900, 2000), ("z", "+"): range(200, 1300)}
    spans["z", "-"] = [*range(210, 220), *range(1000, 2500)]
    inside = [x for x in whole if x[1] in spans.get((x[0], x[2]), ())]
    assert 10 < len(inside) < len(whole)
    assert calls(polya("scan", "in.fa", "--threshold", 0, "--regions", "r.bed")) == inside
    minus = calls(polya("scan", "in.fa", "--threshold", 0, "--regions", "r.bed", "--strand", "minus"))
    assert minus == [x for x in inside if x[2] == "-"]


def test_regions_on_a_record_that_is_absent_are_reported(polya, records):
    Path("in.fa").write_text(fasta(Chr1=records["z"]))
    found = polya("scan", "in.fa", "--regions", "-", stdin="ChrC 0 9\n1 -5 3e+03", note="the genome lacks 'ChrC'")
    assert found == polya("scan", "in.fa") != ""


def test_the_score_column_is_500_at_the_threshold_and_tells_calls_apart(polya, records, arabidopsis):
    jh.polya.save(dataclasses.replace(arabidopsis, threshold=10.0), "strict")
    for model, threshold in (("arabidopsis", arabidopsis.threshold), ("strict", 10)):
        text = polya("scan", "-", "-m", model, "--threshold", 2, stdin=fasta(**records))
        rows = [line.split() for line in text.splitlines()]
        expected = [500 + 50 * (float(row[3].removeprefix("polyA:")) - threshold) for row in rows]
        np.testing.assert_allclose([int(row[4]) for row in rows], expected, atol=0.76)


def test_a_tail_changes_no_call_on_either_strand(polya, arabidopsis, excerpt):
    transcript = excerpt[5600:5947]  # up to a site of AT1G01010
    expected = calls(polya("scan", "-", "--threshold", -5, stdin=fasta(x=transcript + "N" * 40)))
    tailed = transcript + "A" * 20 + "G" + "a" * 19
    assert calls(polya("scan", "-", "--threshold", -5, stdin=fasta(x=tailed))) == expected
    mirrored = calls(polya("scan", "-", "--threshold", -5, stdin=fasta(x=reverse_complement(tailed))))
    assert sorted((len(tailed) - 1 - t, score) for _, t, _, score in mirrored) == sorted(x[1::2] for x in expected)
    for sites in arabidopsis.sites([transcript, tailed], -5):
        assert sites.tolist() == [t for _, t, strand, _ in expected if strand == "+"] != []


def test_peaks_keep_their_columns_and_get_their_best_base(polya, arabidopsis, records, monkeypatch):
    monkeypatch.setattr(tape, "LENGTH", 333)
    Path("in.fa").write_text(fasta(**records))
    peaks = ["a 700 701 x 3 +", "z 0 2000 y 4 -", "absent 1 2 u 5 +", "a 1990 2500 v 6 *", "masked 500 600 w 7 +"]
    text = "".join(f"{x} 0.50\n" for x in ["chrom start end name score strand", *peaks]).replace(" ", "\t")
    header, *rows = map(str.split, polya("score", "in.fa", "-", stdin=text, note="lacks 'absent'").splitlines())
    assert header[::7] == ["#chrom", "polya_score"]
    assert [" ".join(row[:7]) for row in rows] == [f"{x} 0.50" for x in peaks]
    assert rows[2][7:] == rows[4][7:] == [".", ".", "."]
    for name, start, stop, _, _, strand, _, *found in (rows[0], rows[1], rows[3]):
        tracks = stranded_scores(arabidopsis, records[name])
        places = range(max(int(start) - 5, 0), min(int(stop) + 5, len(records[name])))
        score, at, side = max((tracks[side][t], t, side) for side in strand.replace("*", "+-") for t in places)
        assert found == [f"{score:.2f}", str(at), side]
    kept = polya("score", "in.fa", "-", "--threshold", 4, stdin=text, note="absent").splitlines()[1:]
    assert [x.split() for x in kept] == [row for row in rows if row[7] != "." and float(row[7]) >= 4] != []


def test_files_as_people_save_them(polya, records):
    clean = fasta(**records)
    wrapped = fasta(**{name: textwrap.fill(x, 60) for name, x in records.items()})
    fastq = "".join(f"@{name} a note\n{x}\n+\n{'@' * len(x)}\n" for name, x in records.items())
    texts = [
        fasta(**{name: x.lower().replace("t", "u") for name, x in records.items()}),
        fasta(**{name: x.replace("NNNN", "RyKm") for name, x in records.items()}),
        "\ufeff\r\n" + wrapped.replace("\n", " \r\n\r\n"),
        wrapped.replace("\n", "\r").rstrip(),
        fastq,
        "\ufeff" + "\r\n\r\n".join(textwrap.fill(line, 70) for line in fastq.splitlines()) + "\r\n\r\n",
    ]
    halves = gzip.compress(clean[:999].encode()) + gzip.compress(clean[999:].encode())
    expected = polya("scan", "-", stdin=clean)
    assert expected
    for data in [*map(str.encode, texts), halves, bz2.compress(clean.encode()), lzma.compress(fastq.encode())]:
        Path("in").write_bytes(data)
        assert polya("scan", "in") == polya("scan", "-", stdin=data) == expected
    assert polya("scan", "-", stdin="") == ""
    polya("scan", "in", "-o", "out.bed.gz")
    assert gzip.decompress(Path("out.bed.gz").read_bytes()).decode() == expected


@pytest.mark.parametrize("option", ["--bedgraph", "--bigwig"])
def test_tracks_hold_the_score_of_every_known_base(option, polya, arabidopsis, records, monkeypatch):
    pybigtools = pytest.importorskip("pybigtools") if option == "--bigwig" else None
    monkeypatch.setattr(tape, "LENGTH", 1500)
    polya("scan", "-", "--bedgraph", "x", option, "x", stdin=fasta(**records))
    for word, strand in (("plus", "+"), ("minus", "-")):
        expected = [
            (name, t, t + 1, score)
            for name, sequence in records.items()
            for t, score in enumerate(stranded_scores(arabidopsis, sequence)[strand].tolist())
            if sequence[t] != "N"
        ]
        (track,), *lines = (line.split("\t") for line in Path(f"x.{word}.bedgraph").read_text().splitlines())
        assert track.startswith("track type=bedGraph ")
        assert [line[:3] for line in lines] == [list(map(str, row[:3])) for row in expected]
        np.testing.assert_allclose([float(line[3]) for line in lines], [row[3] for row in expected], atol=0.00501)
        if pybigtools:
            bigwig = pybigtools.open(f"x.{word}.bw")
            assert [(name, *row) for name in records if records[name] for row in bigwig.records(name)] == expected
            assert bigwig.chroms() == {name: len(x) for name, x in records.items() if x}


def test_a_bigwig_is_refused_as_soon_as_it_has_more_records_than_it_can_index(tmp_path):
    pytest.importorskip("pybigtools")
    (tmp_path / "x.bw").write_text("earlier")
    stretches, taken = [Stretch(f"r{i}", 1, 0, 1, "+", 0, "") for i in range(2**16 + 1)], []

    def scan():
        with tracks.bigwig(tmp_path / "x.bw", "+") as write:
            for part in (stretches[:-2], stretches[-2:-1], stretches[-1:]):
                write(Block(part, [], {"+": np.ones(len(part))}))
                taken.extend(part)

    with pytest.raises(ValueError, match="only 65,535 records"):
        scan()
    assert len(taken) == 65_535
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("x.bw", "earlier")]


def test_bedgraph_spells_positions_of_any_size(tmp_path):
    starts = [0, 9998, 100_000 - 2, 10**8 - 2, 2**32 + 5]
    stretches = [Stretch("é%s", 2**33, start, start + 3, "+", 0, "") for start in starts]
    with tracks.bedgraph(tmp_path / "x", "+") as write:
        write(Block(stretches, [], {"+": np.tile(np.float32([-120.5, 0.004, 7]), 5)}))
    values = "-120.50", "0.00", "7.00"
    expected = [f"é%s\t{start + i}\t{start + i + 1}\t{values[i]}" for start in starts for i in range(3)]
    assert (tmp_path / "x").read_text("utf-8").splitlines()[1:] == expected


def test_the_element_table_matches_the_model_on_both_strands(polya, arabidopsis, excerpt):
    sequence = excerpt[9640:10030]
    found = calls(polya("scan", "-", "--elements", "e.tsv", "--threshold", -5, stdin=f">=1+1\n{sequence}"))
    rows = list(csv.DictReader(Path("e.tsv").read_text().splitlines(), delimiter="\t"))
    assert [(row["record"], int(row["position"]), row["strand"], row["score"]) for row in rows] == [
        ("'=1+1", *call[1:]) for call in found
    ]
    assert {row["strand"] for row in rows} == {"+", "-"}
    for row in rows:
        minus, last = row["strand"] == "-", len(sequence)
        sense = reverse_complement(sequence) if minus else sequence
        (elements,) = arabidopsis.elements(sense, [last - 1 - int(row["position"]) if minus else int(row["position"])])
        for name, *span in elements:
            start, stop = np.clip(span, 0, last)
            assert row[f"{name}_bases"] == sense[start:stop]
            expected = (last - stop, last - start) if minus else (start, stop)
            assert (int(row[f"{name}_start"]), int(row[f"{name}_end"])) == expected


@pytest.mark.parametrize(
    ("data", "regions", "cause"),
    [
        (b">p\nMKVLAEEF\n", None, "record 'p' has 'L' at base 4, which is not a nucleotide; this looks like protein"),
        (b">a\nAC--GT\n", None, "alignment gaps"),
        (b">a 1\nACGT\n>a 2\nACGT\n", None, "'a' is used twice"),
        (b">a\nACGT\n>\nACGT\n", None, "record 2 has no name"),
        (b"ACGT\n", None, "neither FASTA nor FASTQ"),
        (b"@a\nACGT\n+\nII", None, "record 'a' is truncated"),
        (gzip.compress(b">a\n" + b"ACGT" * 9999, mtime=0)[:-12], None, "in.fa is truncated or damaged"),
        (b">1\nACGT\n", "chr2\t0\t4\n", "'chr2', not among the records; the first record is '1'"),
        (b">1\nACGT\n", "1\t50\t60\n", "same assembly"),
        (b">1\nACGT\n", "1,0,4\n", "line 1 is not BED"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_failure_names_its_cause_and_leaves_files_as_they_were(polya, data, regions, cause):
    Path("in.fa").write_bytes(data)
    Path("out.bed").write_text("earlier")
    options = ["-o", "out.bed", "--bedgraph", "x", "--elements", "e.tsv", *(["--regions", "-"] if regions else [])]
    assert cause in polya("scan", "in.fa", *options, stdin=regions, fails=True)
    assert sorted(os.listdir()) == ["in.fa", "out.bed"]
    assert Path("out.bed").read_text() == "earlier"


def test_an_output_never_replaces_an_input(polya):
    Path("in.fa").write_text(">a\nACGT\n")
    assert "also an input" in polya("scan", "in.fa", "-o", "./in.fa", fails=True)
    assert "another output" in polya("scan", "in.fa", "--elements", "-", fails=True)
    assert Path("in.fa").read_text() == ">a\nACGT\n"


def test_files_from_other_projects(polya, data_folder):
    refused = {
        "biopython_aster.pro": "protein",
        "biopython_aster_pearson.pro": "neither FASTA nor FASTQ",
        "biopython_dups.fasta": "used twice",
        "biopython_muscle.fa": "alignment gaps",
        "seqkit_empty_id_and_seq.fa": "no name",
    }
    for path in sorted((data_folder / "fasta").glob("[bs]*")):
        result = polya("scan", path, "--threshold", "-inf", fails=path.name in refused)
        if path.name in refused:
            assert refused[path.name] in result
        else:
            names = [line[1:].split()[0] for line in path.read_text().splitlines() if line.startswith(">")]
            assert list(dict.fromkeys(call[0] for call in calls(result))) == names


def test_the_progress_bar_stays_out_of_the_results(polya, excerpt_path):
    result = polya.runner.invoke(main, ["polya", "scan", str(excerpt_path), "--progress"])
    assert "blocks of 0.5 Mb" in result.stderr
    assert result.stdout == polya("scan", excerpt_path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")
def test_a_scan_needs_no_standard_error_and_no_size_of_its_input(polya, records, monkeypatch):
    expected = polya("scan", "-", stdin=fasta(**records))
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_text, args=[fasta(**records)], daemon=True).start()
    monkeypatch.setattr(os.path, "getsize", lambda path: 512)  # as macOS says of a pipe
    monkeypatch.setattr(sys, "stderr", None)
    main.commands["polya"].main(["scan", "pipe", "-o", "out.bed", "--progress"], standalone_mode=False)
    assert Path("out.bed").read_text() == expected


def test_a_scan_reads_only_a_little_ahead(arabidopsis, float32, monkeypatch):
    monkeypatch.setattr(tape, "LENGTH", 1000)
    numbers = iter(range(10_000))
    next(jh.polya.scan(arabidopsis, (jh.polya.Record(str(i), "ACGT" * 250) for i in numbers)))
    assert next(numbers) <= 2 * threads.cores() + 1


def test_a_closed_pipe_ends_quietly(excerpt_path, tmp_path):
    command = [sys.executable, "-m", "jaxhmm", "polya", "scan", excerpt_path, "--bedgraph", tmp_path / "x"]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert not list(tmp_path.glob("*bedgraph"))
