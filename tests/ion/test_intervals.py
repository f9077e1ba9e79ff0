"""Reading idealised records."""

import gzip

import numpy as np
import pytest

from jaxhmm import ion

DWT = """\
Segment: 1 Dwells: 3 Sampling(ms): 0.025 Start(ms): 0 ClassCount: 2 0.01 0.2 -4.5 0.3
\t0\t1250.5
\t1\t0.075
\t0\t3
Segment: 2 Dwells: 2 Sampling(ms): 0.025 Start(ms): 2000 ClassCount: 2 0.01 0.2 -4.5 0.3
\t1\t2.25
\t0\t10.1
"""
EVENTS = """\
episode,start_s,duration_s,level,amplitude,complete
1,0,1.2505,1,0.01,0
1,1.2505,7.5e-05,0,-4.1,1
1,1.250575,0.003,1,-0.02,0
1,2,0.00225,0,-4.5,0
1,2.00225,0.0101,1,0.03,0
"""


def read(folder, content, name="record.txt", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return ion.read_intervals(folder / name, **options)


def assert_is_the_record(found):
    assert found.level.tolist() == [0, 1, 0, 1, 0]
    assert found.duration == pytest.approx([1.2505, 7.5e-5, 0.003, 0.00225, 0.0101])
    assert np.diff(found.segment).tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("text", [DWT, EVENTS], ids=["dwt", "events"])
@pytest.mark.parametrize(
    "saved",
    [
        lambda x: x,
        lambda x: x.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda x: x.replace("\n", "\r").rstrip().encode("utf-16"),
        lambda x: ("Cell 3, 10 µM\n\n" + x.replace("\n", "\n\n")).encode("cp1252"),
        lambda x: x.replace(",", ";").replace(".", ","),
        lambda x: x.replace("\t", "   ").replace(",", "\t").upper(),
    ],
    ids=["clean", "windows", "utf-16", "title", "decimal commas", "capitals"],
)
def test_files_as_people_save_them(tmp_path, text, saved):
    assert_is_the_record(read(tmp_path, saved(text)))


def test_a_compressed_file(tmp_path):
    assert_is_the_record(read(tmp_path, gzip.compress(DWT.encode()), "record.dwt.gz"))


def test_the_closed_level_is_never_guessed(tmp_path):
    offset = EVENTS.replace("0.01,", "9.01,").replace("-0.02", "9.02").replace("0.03", "9.03")
    with pytest.raises(ValueError, match="does not tell which level is closed"):
        read(tmp_path, offset)
    assert_is_the_record(read(tmp_path, offset, closed="highest"))
    (tmp_path / "levels.csv").write_text("level,amplitude,closed\n0,-4.3,0\n1,9.02,1\n")
    assert_is_the_record(read(tmp_path, offset, "events.csv"))

    swapped = DWT.replace("0.01 0.2 -4.5", "-4.5 0.2 0.01")
    with pytest.raises(ValueError, match="class 1 is the one near zero current"):
        read(tmp_path, swapped)
    assert_is_the_record(read(tmp_path, swapped, closed=0))
    assert read(tmp_path, swapped, closed="highest").level.tolist() == [1, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (DWT.removesuffix("\t0\t10.1\n"), "line 5 announces 2 dwells, but 1 follow"),
        (DWT.replace("Dwells: 2", ""), "line 5 .* number of dwells"),
        (DWT.replace("\t3\n", "\t-3\n"), "line 4 must have a time"),
        (DWT.replace("\t3\n", "\n"), "line 4 must have a time"),
        (DWT.replace("\t3\n", "\t3ms\n"), "line 4 has '3ms'"),
        (DWT.replace("\t1\t2.25", "\t0.5\t2.25"), "line 6 must start with a class"),
        (DWT.replace("\t1\t2.25", "\t2\t2.25"), "line 6 .* only 2 classes"),
        ("0\t5.5\n" + DWT, "line 1 is a dwell"),
        ("Segment: 1 Dwells: 0\n", "no dwells"),
        ("time,current\n0,1.5\n0.1,1.4\n", "no idealised events"),
        ("", "no idealised events"),
        (bytes(range(256)), "binary"),
        (EVENTS.replace("level", "state"), "no column named level"),
        (EVENTS.replace("0.003", ""), "line 4 must have a positive duration_s"),
        (EVENTS.replace("1,2,", "1,1,"), "line 5 starts before"),
    ],
)
def test_faults_are_named_with_their_file_and_line(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"record.txt: .*{message}"):
        read(tmp_path, content)
