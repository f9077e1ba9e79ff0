"""Reading FASTA and FASTQ."""

import contextlib
import itertools
import re
import sqlite3
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple, TextIO

from jaxhmm._utils.files import PathLike
from jaxhmm.polya import bases
from jaxhmm.polya.formats.opening import UNDECODED, reading

CHUNK = 2**20  # characters read at once
_HEADER = re.compile(r"\n[ \t]*>(.*)")
_COMMENT = re.compile(r"\n[ \t]*#.*")


class Record(NamedTuple):
    """A sequence of IUPAC codes. Its name is the first word of its header."""

    name: str
    sequence: str
    header: str = ""


class Piece(NamedTuple):
    """Some consecutive bases of a record. A record has at least one piece, and no two records have the same name."""

    name: str
    header: str
    text: str


def read_records(path: PathLike) -> Generator[Record]:
    """Read whole sequences.

    Args:
        path: FASTA or FASTQ, compressed or not; "-" is standard input.

    Returns:
        The records, one at a time.

    Example:
        >>> (record,) = jh.polya.read_records("examples/arabidopsis_excerpt.fa")
        >>> record.name, len(record.sequence)
        ('NC_003070.9', 48000)
    """
    with contextlib.closing(read_pieces(path)) as pieces:
        for (name, header), own in itertools.groupby(pieces, lambda piece: piece[:2]):
            yield Record(name, "".join([piece.text for piece in own]), header)


def read_pieces(path: PathLike) -> Generator[Piece]:
    """The records of a file in pieces, so that a chromosome need never be in memory whole."""
    # A temporary database spills to disk, so that remembering the names costs no memory.
    with reading(path) as file, contextlib.closing(sqlite3.connect("", check_same_thread=False)) as seen:
        execute = seen.execute("create table seen (name blob primary key) without rowid").execute
        number, name, header, length = 0, "", "", 0
        for opening, text in _entries(file):
            if opening is not None:
                number, length = number + 1, 0
                if not (words := opening.split(None, 1)):
                    raise ValueError(f"record {number} has no name")
                name, header = words[0], opening.strip().encode("utf-8", UNDECODED).decode("utf-8", "replace")
                try:
                    execute("insert into seen values (?)", [name.encode("utf-8", UNDECODED)])
                except sqlite3.IntegrityError:
                    raise ValueError(f"the name {name!r} is used twice, so positions on it are ambiguous") from None
            text = bases.clean(text, f"record {name!r}", length)
            length += len(text)
            yield Piece(name, header, text)


def _entries(file: TextIO) -> Iterator[tuple[str | None, str]]:
    """Headers with their first bases, and None with further bases of the same record."""
    lines = iter(lambda: file.readline(CHUNK), "")
    first = next((line for line in map(str.strip, lines) if line and line[0] != "#"), "")
    if first[:1] == "@":
        return _fastq(itertools.chain([first], file))
    if first[:1] not in ("", ">"):
        raise ValueError("this is neither FASTA nor FASTQ, which start with '>' and '@'")
    return _fasta(first[1:], file) if first else iter(())


def _fasta(header: str, file: TextIO) -> Iterator[tuple[str | None, str]]:
    yield header, ""
    while text := file.read(CHUNK):
        text = f"\n{text}{file.readline(CHUNK)}"  # to the end of the line, so that no header is cut
        text = _COMMENT.sub("", text) if "#" in text else text
        parts = _HEADER.split(text) if ">" in text else [text]
        yield from zip([None, *parts[1::2]], [part.replace("\n", "") for part in parts[::2]], strict=True)


def _fastq(file: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Records may be wrapped, and have blank lines."""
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
