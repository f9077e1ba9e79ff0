import gzip

import numpy as np
import pytest

from jaxhmm import ion
from jaxhmm.ion.formats.source import BLOCK

CURRENT = np.round(np.random.default_rng(0).normal(size=BLOCK + 500) * 2, 3)
ROWS = [(f"{i / 2e4:.5f}", f"{y:.3f}") for i, y in enumerate(CURRENT)]
HEADER = "Time (s),Current (pA)\n"


def body(pattern="{t},{y}\n", rows=ROWS):
    return "".join(
        pattern.format(t=t, y=y, i=i, ms=f"{float(t) * 1e3:.2f}", n=i // 90 % 2) for i, (t, y) in enumerate(rows)
    )


CLEAN = HEADER + body()
TIMED = {
    "clean": CLEAN,
    "no header": body(),
    "title": "Patch 3, 12 May 2021\nGain,2.5\n\n" + CLEAN,
    "title of a spreadsheet": "Cell 7;\n;\n" + CLEAN.replace(",", ";"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": HEADER + body('"{t}"|"{y}"\n').replace(".", ",").replace("|", ","),
    "tabs and decimal commas": body("{t}\t{y}\n").replace(".", ","),
    "aligned with spaces": "Time (ms)  I (pA)\n" + body("{ms:>10} {y:>9}\n"),
    "empty rows": HEADER + "\n" + body(rows=ROWS[:40]) + "\n,\n  \n" + body(rows=ROWS[40:]) + "\n\n",
    "CR": CLEAN.replace("\n", "\r"),
    "CRLF with a byte-order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "time last": body("{y},{t}\n"),
    "row numbers": ",time_ms,current\n" + body("{i},{ms},{y}\n"),
    "row names from R": '"t","i"\n' + body('"{i}",{t},{y}\n'),
    "labels": body("{t},{y},{n}\n"),
    "voltage and notes": "t,V (mV),I (pA),note\n" + body("{t},{y}1,{y},fine\n"),
    "row of units": "Time,Im\nms,pA\n" + body("{ms},{y}\n"),
    "trailing delimiter and footer": HEADER + body("{t},{y},\n") + "Exported by hand\n",
    "comments": "# cell 7\n# time current\n" + body("{t} {y}\n"),
}
UNTIMED = {
    "bare": body("{y}\n"),
    "title": "Time course of cell 7\ncurrent\n" + body("{y}\r\n") + "\r\n",
    "decimal commas": body("{y}\n").replace(".", ","),
    "decimal commas under a header": "Strom, pA\n" + body("{y}\r").replace(".", ","),
    "row numbers": body("{i},{y}\n"),
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="trace.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return ion.read(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("form", TIMED)
def test_tables_as_people_save_them(read, form):
    recording = read(TIMED[form])
    assert recording.sample_rate == 2e4
    np.testing.assert_array_equal(recording.episodes, [CURRENT])


@pytest.mark.parametrize("form", UNTIMED)
def test_tables_without_a_time_need_a_sample_rate(read, form):
    np.testing.assert_array_equal(read(UNTIMED[form], sample_rate=5e3).episodes, [CURRENT])
    with pytest.raises(ValueError, match="--sample-rate"):
        read(UNTIMED[form])


def test_unit_override_scale_and_compression(read):
    assert read(CLEAN)[1:] == (2e4, "pA", "Current (pA)", [1])
    recording = read(gzip.compress(CLEAN.encode()), "trace.csv.gz", sample_rate=123, scale=-2)
    assert recording.sample_rate == 123
    np.testing.assert_array_equal(recording.episodes, [-2 * CURRENT])


def test_gaps_are_missing_samples(read):
    expected, rows = CURRENT.copy(), list(ROWS)
    for i, cell in {0: "", 5: "NaN", 9: "#N/A", 200: ""}.items():
        rows[i], expected[i] = (rows[i][0], cell), np.nan
    del rows[BLOCK + 20 : BLOCK + 90], rows[300:2000]
    expected[BLOCK + 20 : BLOCK + 90] = expected[300:2000] = np.nan
    np.testing.assert_array_equal(read(HEADER + body(rows=rows)).episodes, [expected])


def test_empty_rows_of_a_lone_column(read):
    text = body("{y}\n", ROWS[: BLOCK - 1]) + "\n\n" + body("{y}\n", ROWS[BLOCK - 1 :])
    with pytest.raises(ValueError, match=f"line {BLOCK} is empty"):
        read(text, sample_rate=1)
    np.testing.assert_array_equal(read(text, sample_rate=1, empty_rows="skip").episodes, [CURRENT])
    expected = [np.insert(CURRENT, BLOCK - 1, [np.nan] * 2)]
    np.testing.assert_array_equal(read(text, sample_rate=1, empty_rows="missing").episodes, expected)
    np.testing.assert_array_equal(read(text.replace("\n\n\n", '\n""\nnan\n'), sample_rate=1).episodes, expected)


def test_rounded_times_are_not_gaps(read):
    recording = read(body(rows=[(f"{i / 3e4:.5f}", y) for i, (_, y) in enumerate(ROWS)]))
    assert recording.sample_rate == pytest.approx(3e4, rel=1e-4)
    np.testing.assert_array_equal(recording.episodes, [CURRENT])


def test_episodes_in_columns_and_in_stacks(read):
    atf = 'ATF\t1.0\n2\t5\n"Comment=1,5"\n"Signals="\t"Vm"\t"IN 0"\t"Vm"\t"IN 0"\n"Time (s)"\t'
    atf += '"Trace #1 (mV)"\t"Trace #1 (pA)"\t"Trace #2 (mV)"\t"Trace #2 (pA)"\n' + body(
        "{t}\t{y}1\t{y}\t{y}2\t{y}e1\n"
    )
    np.testing.assert_allclose(read(atf, "trace.atf").episodes, [CURRENT, 10 * CURRENT])
    second = read(atf, "trace.atf", channel="Vm", episodes=[2])
    assert (second.unit, second.numbers, second.episodes[0][0]) == ("mV", [2], float(ROWS[0][1] + "2"))
    np.testing.assert_array_equal(read(body("{t},{y},{y}\n"), channel="all").episodes, [CURRENT, CURRENT])
    assert [len(y) for y in read(HEADER + body(rows=ROWS[:100] + ROWS + ROWS[:70])).episodes] == [100, len(ROWS), 70]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "no rows of numbers"),
        (body("{t}\n"), {"sample_rate": 1}, "times, but none of current"),
        (CLEAN, {"channel": 1}, "holds the time"),
        (CLEAN, {"channel": "Vm"}, r"there are 1 \(Time \(s\)\), 2"),
        (CLEAN, {"episodes": [2]}, "no episode 2"),
        (body("{t},{y},{y}\n"), {}, "columns 2, 3 could each be the current"),
        (body("{ms},{y}\n"), {}, "20 Hz in seconds, and 20000 Hz in milliseconds"),
        (body().replace(".", ","), {}, "both delimiters and decimal marks"),
        ("3,51\n4,22\n3,70\n" * 20, {}, "one number or two"),
        ("3,512;1,250\n4,220;2,500\n" * 20, {}, "group thousands"),
        (CLEAN + "0.5,oops\n", {}, f"line {len(ROWS) + 2} has 'oops'"),
        (CLEAN + CLEAN, {}, f"line {len(ROWS) + 2} has 'Time"),
        (CLEAN + "0.1,1\n", {}, "the time goes from 0.43455 to 0.1,"),
        (body(rows=[(t[:5], y) for t, y in ROWS]), {}, "--ignore-time"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        (b"\1\2\3", {"dtype": "int16", "sample_rate": 1}, "ends within a sample"),
        (b"\1\2", {"dtype": "text", "sample_rate": 1}, "dtype must be"),
    ],
    ids=lambda x: x if isinstance(x, str) and len(x) < 50 else "",
)
def test_what_is_ambiguous_or_wrong_is_named(read, text, options, message):
    with pytest.raises(ValueError, match=rf"trace\.csv: .*{message}"):
        read(text, **options)


@pytest.mark.parametrize("name", ["trace.abf", "trace.axgd", "trace.EDR", "trace.npy", "trace.csv.gz"])
def test_damaged_files(read, name):
    with pytest.raises(ValueError, match=name):
        read(b"not what its name says" * 50, name)


def test_arrays_and_raw_binary(read, tmp_path):
    for array, options, expected in [
        (CURRENT, {"sample_rate": 2e4}, [CURRENT]),
        (np.stack([CURRENT, -CURRENT]), {"sample_rate": 2e4}, [CURRENT, -CURRENT]),
        (np.array(ROWS, float), {}, [CURRENT]),
        (np.array(ROWS, float).T, {}, [CURRENT]),
    ]:
        np.save(tmp_path / "trace.npy", array)
        recording = ion.read(tmp_path / "trace.npy", **options)
        assert recording.sample_rate == 2e4
        np.testing.assert_array_equal(recording.episodes, expected)
    counts = np.rint(np.stack([0 * CURRENT, 1000 * CURRENT], 1)).astype(">i2")
    options = {"dtype": ">i2", "interleaved": 2, "channel": 2, "header_bytes": 3, "scale": 1e-3, "sample_rate": 1}
    np.testing.assert_allclose(read(b"abc" + counts.tobytes(), "trace.dat", **options).episodes, [CURRENT])


@pytest.mark.parametrize("name", ["deepchannel_78.EDR", "deepchannel_985sined.abf"])
def test_instrument_files_match_their_tables(data_folder, name):
    recording, table = ion.read(data_folder / "ion" / name), ion.read(data_folder / "ion" / f"{name[:-4]}.csv.gz")
    assert (recording.sample_rate, table.sample_rate) == pytest.approx((9986.4, 1e4), abs=0.1)
    np.testing.assert_allclose(recording.episodes, table.episodes, atol=1e-3)


def test_channels_and_episodes_of_an_axograph_file(data_folder):
    path = data_folder / "ion/ascam_episodes.axgd"
    whole, part = ion.read(path), ion.read(path, episodes=[57, 3])
    assert (np.shape(whole.episodes), whole.sample_rate, whole.unit) == ((57, 8000), pytest.approx(4e4), "A")
    np.testing.assert_array_equal(part.episodes, [whole.episodes[2], whole.episodes[56]])
    assert ion.read(path, channel="piezo", episodes=[1]).unit == "V"
