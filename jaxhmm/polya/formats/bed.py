"""Reading BED, as programs and people write it."""

import decimal
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxhmm._utils.files import PathLike
from jaxhmm.polya.formats.opening import reading

STRANDS = {"+": "+", "-": "-", ".": ".", "*": ".", "": "."}
_NUMBER = re.compile(r"[-+]?\d+(\.0|(\.\d+)?[eE]\+?\d{1,2})?", re.ASCII)
_CLUSTER = re.compile(r".+:(\d+):[-+]")


class Interval(NamedTuple):
    """A line of a BED file: 0-based, `stop` excluded, with strand "+", "-" or "."."""

    start: int
    stop: int
    strand: str = "."
    label: str = ""


class Row(NamedTuple):
    """An interval with its record, and the columns as they were written."""

    record: str
    interval: Interval
    columns: Sequence[str]


def read_bed(path: PathLike) -> dict[str, list[Interval]]:
    """Read the intervals of a BED file.

    Args:
        path: The file, compressed or not; "-" is standard input.

    Returns:
        The intervals on each record that it names, in the file's order.

    Example:
        >>> with open("peaks.bed", "w") as bed:
        ...     print("Chr1 5940 5950 peak1 0 +", file=bed)
        >>> jh.polya.read_bed("peaks.bed")
        {'Chr1': [Interval(start=5940, stop=5950, strand='+', label='peak1')]}
    """
    return by_record(read_rows(path)[1])


def by_record(rows: Iterable[Row]) -> dict[str, list[Interval]]:
    intervals: dict[str, list[Interval]] = {}
    for row in rows:
        intervals.setdefault(row.record, []).append(row.interval)
    return intervals


def read_rows(path: PathLike) -> tuple[list[str], list[Row]]:
    """The names of a BED file's columns, if it has a header row, and its other rows."""
    header: list[str] = []
    rows, empty = list[Row](), list[int]()
    with reading(path) as file:
        for number, line in enumerate(file, 1):
            columns = [x.strip() for x in line.split("\t")] if "\t" in line.strip() else line.split()
            columns = [x[1:-1] if len(x) > 1 and x[0] == x[-1] == '"' else x for x in columns]  # as R quotes text
            if not any(columns) or columns[0].partition(" ")[0] in ("track", "browser"):
                continue
            if not rows and len(columns) > 2 and _is_header(columns):
                header = columns
            elif not columns[0].startswith("#"):
                try:
                    interval = _interval(columns, header)
                except ValueError as error:
                    raise ValueError(f"line {number} {error}: {line.strip()[:60]!r}") from None
                if interval.start == interval.stop:
                    empty.append(number)
                    interval = interval._replace(stop=interval.start + 1)
                rows.append(Row(columns[0], interval, columns))
        if not rows:
            raise ValueError("there are no intervals in it")
    if empty:
        warnings.warn(
            f"{path}: start equals end on {len(empty)} line(s), first on line {empty[0]}; each is taken as the one "
            "base at that 0-based position",
            stacklevel=2,
        )
    return header, rows


def read_sites(path: PathLike) -> dict[str, list[Row]]:
    """The stranded sites on each record. A cluster is narrowed to the base that stands for it."""
    sites: dict[str, list[Row]] = {}
    unmarked = 0
    for row in read_rows(path)[1]:
        start, stop, strand, _ = row.interval
        if strand == ".":
            raise ValueError(f"{path}: each site needs a strand, but {row.record}:{start}-{stop} has none")
        at = _summit(row)
        unmarked += at is None
        at = (start + stop - (strand == "+")) // 2 if at is None else at
        sites.setdefault(row.record, []).append(row._replace(interval=row.interval._replace(start=at, stop=at + 1)))
    if unmarked:
        warnings.warn(f"{path}: {unmarked} cluster(s) name no main base, so their middles are used", stacklevel=2)
    return sites


def _is_header(columns: list[str]) -> bool:
    """Whether the second and third columns are words. In a comment they must also speak of a start and an end."""
    if columns[0].startswith("#"):
        return "start" in columns[1].lower() and re.search("end|stop", columns[2].lower()) is not None
    return all(re.fullmatch(r"[^\W\d][\w .()-]*", x) and x.upper() not in ("NA", "NAN") for x in columns[1:3])


def _interval(columns: list[str], header: list[str]) -> Interval:
    if len(columns) < 3 or not columns[0] or not all(map(_NUMBER.fullmatch, columns[1:3])):
        raise ValueError("is not BED (name, start, end, ...)")
    start, stop = _position(columns[1]), _position(columns[2])
    place = next((i for i, name in enumerate(header) if name.lower() == "strand"), 5)
    strand = STRANDS.get(columns[place] if len(columns) > place else ".")
    if start > stop or start < 0 >= stop or strand is None:
        raise ValueError("needs start <= end, an end on the record, and a strand of +, -, . or *")
    return Interval(max(start, 0), stop, strand, "".join(columns[3:4]))


def _position(text: str) -> int:
    """R writes 100000 as 1e+05, which is exact. awk writes 12345678 as 1.23457e+07, which is not."""
    if text.isdecimal():
        return int(text)
    number = decimal.Decimal(text)
    digits, whole = len(number.as_tuple().digits), str(int(number))
    if number != int(number) or (2 < digits < len(whole) <= len(text)):
        raise ValueError(f"has {text}, which may have been rounded; write positions in full")
    return int(number)


def _summit(row: Row) -> int | None:
    """A cluster's main base: from a name such as PolyASite's, which counts from 1, or narrowPeak's tenth column."""
    start, stop, _, label = row.interval
    marks = [start] if stop == start + 1 else []
    if named := _CLUSTER.fullmatch(label):
        marks.append(int(named[1]) - 1)
    if len(row.columns) == 10 and row.columns[9].isdecimal():
        marks.append(start + int(row.columns[9]))
    return next((at for at in marks if start <= at < stop), None)
