"""Reading sequences and BED intervals."""

import codecs
import contextlib
import io
import os
import sqlite3
import sys
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple, cast

from jaxhmm.files import PathLike
from jaxhmm.polya import bases


class Record(NamedTuple):
    """A sequence of IUPAC codes. Its name is the first word of its header."""

    name: str
    sequence: str
    header: str = ""


class Interval(NamedTuple):
    """A line of a BED file: 0-based, `stop` excluded, with strand "+", "-" or "."."""

    start: int
    stop: int
    strand: str = "."
    label: str = ""


def read_records(path: PathLike) -> Generator[Record]:
    """The records of a FASTA or FASTQ file, compressed or not, one at a time; "-" is standard input."""
    import dnaio

    # A temporary database spills to disk, so that remembering the names costs no memory.
    with _opened(path) as file, contextlib.closing(sqlite3.connect("", check_same_thread=False)) as names:
        execute = names.execute("create table seen (name text primary key) without rowid").execute
        while (head := file.peek(1)) and (lead := len(head) - len(head.lstrip(codecs.BOM_UTF8 + b" \t\r\n"))):
            file.read(lead)
        if head[:1] not in (b"", b">", b"#", b"@"):
            raise ValueError("this is neither FASTA nor FASTQ, which start with '>' and '@'")
        if head[:1] == b"@":
            entries: Any = _fastq(io.TextIOWrapper(file, "utf-8"))
        else:
            entries = dnaio.FastaReader(file, sequence_class=lambda header, sequence, _: (header, sequence))
        try:
            for number, (header, sequence) in enumerate(entries, 1):
                if not (words := header.split(None, 1)):
                    raise ValueError(f"record {number} has no name")
                execute("insert into seen values (?)", words[:1])
                yield Record(words[0], bases.clean(sequence, f"record {words[0]!r}"), header)
        except sqlite3.IntegrityError:
            raise ValueError(f"the name {words[0]!r} is used twice, so positions on it would be ambiguous") from None
        except dnaio.FileFormatError as error:
            raise ValueError(" ".join(str(error).split())) from None


def read_bed(path: PathLike) -> dict[str, list[Interval]]:
    """The intervals on each record that a BED file names, in the file's order."""
    intervals: dict[str, list[Interval]] = {}
    with _opened(path) as file:
        for number, line in enumerate(io.TextIOWrapper(file, "utf-8-sig"), 1):
            fields = [field.strip() for field in line.strip().split("\t")] if "\t" in line.strip() else line.split()
            if not fields or fields[0].startswith("#") or fields[0].split()[0] in ("track", "browser"):
                continue
            if len(fields) < 3 or not (fields[1].isdecimal() and fields[2].isdecimal()):
                raise ValueError(f"line {number} is not BED (name, start, end, ...): {line.strip()[:60]!r}")
            start, stop, strand = int(fields[1]), int(fields[2]), fields[5] if len(fields) > 5 else "."
            if start > stop or strand not in ("+", "-", "."):
                raise ValueError(f"line {number} needs start <= end and a strand of +, - or .: {line.strip()[:60]!r}")
            intervals.setdefault(fields[0], []).append(Interval(start, stop, strand, "".join(fields[3:4])))
        if not intervals:
            raise ValueError("there are no intervals in it")
    return intervals


def with_intervals(
    records: Iterable[Record], intervals: dict[str, list[Interval]]
) -> Iterator[tuple[Record, list[Interval]]]:
    """The records that have intervals, each with its own. Intervals that fit no record are an error."""
    missing, first = dict.fromkeys(intervals), None
    for record in records:
        first = first or record.name
        if record.name in intervals:
            del missing[record.name]
            if (start := max(interval.start for interval in intervals[record.name])) >= max(len(record.sequence), 1):
                raise ValueError(
                    f"the BED file has position {start} on {record.name!r}, which is {len(record.sequence)} bases "
                    "long; are they of the same assembly?"
                )
            yield record, intervals[record.name]
    if missing:
        raise ValueError(
            f"the BED file names {len(missing)} sequence(s) that are not among the records, such as "
            f"{next(iter(missing))!r}; the first record is {first!r}"
        )


def _fastq(file: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Headers and sequences. Unlike dnaio's reader, this takes wrapped records and blank lines."""
    lines = filter(None, map(str.strip, file))
    for header in lines:
        if header[0] != "@":
            raise ValueError(f"a FASTQ record starts with '@', not with {header[:40]!r}")
        parts, qualities = [], 0
        while (line := next(lines, "")) and line[0] != "+":
            parts.append(line)
        sequence = "".join(parts)
        while qualities < len(sequence) and (line := next(lines, "")):
            qualities += len(line)
        if not line or qualities != len(sequence):
            raise ValueError(f"record {header[1:41]!r} is truncated: it needs one quality for each base")
        yield header[1:], sequence


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[io.BufferedReader]:
    """A file's decompressed bytes. Its name is added to any error."""
    from xopen import xopen

    standard = os.fspath(path) == "-"
    with contextlib.nullcontext(sys.stdin.buffer) if standard else open(path, "rb") as raw:
        name = "standard input" if standard else path
        try:
            with xopen(raw, "rb", threads=0) as file:
                yield io.BufferedReader(cast(io.RawIOBase, file), 2**17)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        except Exception as error:  # each decompressor has its own error classes, with no common base
            raise ValueError(f"{name} is truncated or damaged: {error}") from None
