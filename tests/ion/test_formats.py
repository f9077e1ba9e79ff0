import gzip
import os
import struct

import numpy as np
import pytest
from scipy.io import savemat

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
    "title like a signature": "ABF file, exported\n" + CLEAN,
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "latin-1"])
def test_encodings(read, encoding):
    text = "Time (\u00b5s)\tStrom\u00e4nderung (\u00b5A)\r\n" + "".join(
        f"{50 * i}\t{y}\r\n" for i, y in enumerate(CURRENT)
    )
    recording = read(text.encode(encoding))
    assert recording[1:4] == (2e4, "\u00b5A", "Strom\u00e4nderung (\u00b5A)")
    np.testing.assert_array_equal(recording.episodes, [CURRENT])


@pytest.mark.parametrize(("later", "options"), [(0, {}), (3, {}), (3, {"ignore_time": True, "sample_rate": 2e4})])
def test_hekas_sweeps_whether_or_not_the_time_starts_again(read, later, options):
    text = "Series_1_1\n"
    for sweep in range(3):
        text += f'Sweep_1_1_{sweep + 1}\n"Index","Time[s]","I-mon[A]","Time[s]","V-mon[V]"\n'
        rows = [(f"{float(t) + later * sweep:.9E}", f"{y}E-12") for t, y in ROWS[: 3000 + sweep]]
        text += body("{i:8d}, {t}, {y}, {t}, -6.0E-02\n", rows) + "\n"
    recording = read(text, "cell.asc", **options)
    assert (recording.sample_rate, recording.unit, recording.numbers) == (2e4, "A", [1, 2, 3])
    for sweep, y in enumerate(recording.episodes):
        np.testing.assert_allclose(y, 1e-12 * CURRENT[: 3000 + sweep])


@pytest.mark.parametrize("name", ["trace.mat", "trace.npz"])
def test_named_arrays(tmp_path, name):
    def read(arrays, **options):
        savemat(tmp_path / name, arrays) if name.endswith("mat") else np.savez(tmp_path / name, **arrays)
        return ion.read(tmp_path / name, **options)

    time, sweeps = np.arange(len(CURRENT)) / 2e4, np.outer([1, 2, 3, 4], CURRENT)
    for arrays, options, expected in [
        ({"t": time, "I": CURRENT, "gain": 5, "cell": "seven"}, {}, [CURRENT]),
        ({"data": sweeps, "fs": 2e4}, {}, sweeps),
        ({"time": time, "data": sweeps.T}, {}, sweeps),
        ({"data": np.c_[time, CURRENT]}, {}, [CURRENT]),
        ({"a": CURRENT, "b": CURRENT[:99]}, {"channel": "b", "sample_rate": 2e4}, [CURRENT[:99]]),
    ]:
        recording = read(arrays, **options)
        assert recording.sample_rate == 2e4
        np.testing.assert_array_equal(recording.episodes, expected)
    for arrays, message in [
        ({"I": CURRENT}, "--sample-rate"),
        ({"a": CURRENT, "b": -CURRENT}, "could each be the current"),
        ({"a": CURRENT, "b": CURRENT[:99]}, "a, b differ in length"),
        ({"gain": 5}, "no vector"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(arrays)


def test_matlabs_structures_and_its_later_format(read, tmp_path):
    savemat(tmp_path / "cell.mat", {"patch": {"current": CURRENT, "sample_rate": 2e4}})
    assert ion.read(tmp_path / "cell.mat")[1:4] == (2e4, "", "patch.current")
    with pytest.raises(ValueError, match=r"version 7\.3"):
        read(b"MATLAB 7.3 MAT-file" + bytes(200), "cell.mat")


def abf(counts, synch):
    """An ABF1 file of sweeps (N, T) at 20 kHz, in which a count is 1 / 1024 pA."""
    header, (sweeps, length) = bytearray(6144), counts.shape
    data = counts.astype("<i2").tobytes().ljust(-(-2 * counts.size // 512) * 512, b"\0")
    for offset, layout, *values in [
        (0, "4sfhihi", b"ABF ", 1.83, 5, counts.size, 0, sweeps),
        (40, "i", 12),
        (92, "ii", 12 + len(data) // 512, sweeps * synch),
        (120, "hf", 1, 50.0),
        (138, "i", length),
        (244, "f4xi", 32.0, 32768),
        (410, "16h", 0, *[-1] * 15),
        (602, "8s", b"pA      "),
        *[(gain, "f", 1.0) for gain in (730, 922, 1050)],
    ]:
        struct.pack_into("<" + layout, header, offset, *values)
    return bytes(header) + data + np.array([[i * length, length] for i in range(sweeps)], "<i4").tobytes() * synch


@pytest.mark.parametrize("synch", [False, True])
def test_abf_sweeps_stay_apart_and_share_one_open_file(read, tmp_path, synch):
    counts = np.rint(1000 * CURRENT[:6000]).reshape(100, 60)
    recording = read(abf(counts, synch), "cell.abf")
    assert (recording.sample_rate, recording.unit) == (pytest.approx(2e4), "pA")
    np.testing.assert_array_equal(recording.episodes, counts / 1024)
    if os.path.isdir("/dev/fd"):
        with ion.stream(tmp_path / "cell.abf") as source:
            assert np.ptp([len(os.listdir("/dev/fd")) for _ in source.blocks]) < 5


def test_unit_override_scale_and_compression(read):
    assert read(CLEAN.upper()).unit == read(HEADER + "s,-\n" + body()).unit == "pA"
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
        ("Segment: 1 Dwells: 4 Sampling(ms): 0.1\n" + "0\t1.5\n1\t0.2\n" * 2, {}, "dwell-time .* no current"),
        (b"\x89HDF\r\n\x1a\n" + bytes(100), {}, "an HDF5 file"),
        (b"DAT2\0\0\0\0v2x90" + bytes(100), {}, "HEKA Patchmaster"),
        (b"PK\3\4" + bytes(26) + b"[Content_Types].xml", {}, "Excel"),
        (b"ABF2" + bytes(100), {}, "must end with .abf"),
        (np.rint(100 * CURRENT).astype("int16").tobytes(), {}, "binary.*--dtype"),
        (b"\1\2\3", {"dtype": "int16", "sample_rate": 1}, "ends within a sample"),
        (b"\1\2", {"dtype": "text", "sample_rate": 1}, "dtype must be"),
    ],
    ids=lambda x: x if isinstance(x, str) and len(x) < 50 else "",
)
def test_what_is_ambiguous_or_wrong_is_named(read, text, options, message):
    with pytest.raises(ValueError, match=rf"trace\.csv: .*{message}"):
        read(text, **options)


@pytest.mark.parametrize("name", ["trace.abf", "trace.axgd", "trace.EDR", "trace.npy", "x.npz", "x.mat", "x.csv.gz"])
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
