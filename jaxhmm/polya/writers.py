"""Writing called sites. Each writer is a context that gives a function to call with each block of a scan."""

import contextlib
import csv
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

from jaxhmm.files import PathLike, atomic
from jaxhmm.polya.scanning import Block

Writer = Callable[[Block], None]


@contextlib.contextmanager
def bed(path: PathLike) -> Iterator[Writer]:
    """BED6. Its score must be a whole number up to 1000, so it is 100 times the log-odds, which the name holds too."""
    with _text_file(path) as file:

        def write(block: Block) -> None:
            lines = (
                f"{name}\t{at}\t{at + 1}\tpolyA:{score:.2f}\t{min(max(round(100 * score), 0), 1000)}\t{strand}\n"
                for name, at, strand, score, _ in block.sites
            )
            file.write("".join(lines))

        yield write


@contextlib.contextmanager
def element_table(path: PathLike, signals: Sequence[str]) -> Iterator[Writer]:
    """A tab-separated table with a row for each site, and the start, end and bases of each signal."""
    with _text_file(path) as file:
        table = csv.writer(file, delimiter="\t", lineterminator="\n")
        columns = (f"{_as_text(signal)}_{part}" for signal in signals for part in ("start", "end", "bases"))
        table.writerow(["record", "position", "strand", "score", *columns])
        yield lambda block: table.writerows(
            [_as_text(name), at, strand, f"{score:.2f}", *(part for element in elements for part in element)]
            for name, at, strand, score, elements in block.sites
        )


def _as_text(name: str) -> str:
    """`name`, such that a spreadsheet does not run it as a formula."""
    return f"'{name}" if name[0] in "=+-@" else name


@contextlib.contextmanager
def _text_file(path: PathLike) -> Iterator[TextIO]:
    """Standard output for "-", or a file that appears only once it is complete, compressed as its suffix says."""
    from xopen import xopen

    if path == "-":
        yield sys.stdout
        sys.stdout.flush()
        return
    with atomic(path) as draft, xopen(draft, "wt", threads=0, encoding="utf-8", newline="") as file:
        yield file
