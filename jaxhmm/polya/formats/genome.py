"""Records whose bases stay on disk until a part of them is asked for."""

import contextlib
import functools
import itertools
import operator
import os
import tempfile
import threading
import weakref
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, NamedTuple

from jaxhmm._utils.files import PathLike
from jaxhmm.polya import bases
from jaxhmm.polya.formats.sequences import read_pieces

if TYPE_CHECKING:
    from pyfaidx import Faidx

LONGEST_IN_MEMORY = 2**20  # bases of a record
SPOOL = 2**28  # bytes after which a temporary file takes no further record


class Contig(NamedTuple):
    """A record of a genome. Its sequence has a length, and gives a string for each slice."""

    name: str
    sequence: bases.Text


def read_genome(path: PathLike) -> Generator[Contig]:
    """The records of any file that `read_records` takes, in memory that does not grow with their length.

    A FASTA file with a current `.fai` index beside it is read in place. Otherwise long records pass through temporary
    files, which are removed once nothing refers to them. No index is written.

    Args:
        path: FASTA or FASTQ, compressed or not; "-" is standard input.

    Returns:
        The records, one at a time. Each has a `.name`, and a `.sequence` that gives a string for each slice.

    Example:
        >>> (contig,) = jh.polya.read_genome("examples/arabidopsis_excerpt.fa")
        >>> len(contig.sequence), contig.sequence[5940:5950]
        (48000, 'TGGCTCAAAG')
    """
    if (index := _index(path)) is not None:
        for name, entry in index.index.items():
            yield Contig(name, bases.Lazy(entry.rlen, functools.partial(_fetch, index, name)))
        return
    spool: _Spool | None = None
    with contextlib.closing(read_pieces(path)) as pieces:
        for name, own in itertools.groupby(pieces, operator.itemgetter(0)):
            head = ""
            for piece in own:
                head += piece.text
                if len(head) > LONGEST_IN_MEMORY:
                    spool = spool if spool and spool.size < SPOOL else _Spool()
                    yield Contig(name, spool.keep(itertools.chain([head], (x.text for x in own))))
                    break
            else:
                yield Contig(name, head)


class _Spool:
    """A temporary file of sequences, end to end."""

    def __init__(self) -> None:
        self.file, self.lock, self.size = tempfile.TemporaryFile(), threading.Lock(), 0  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def keep(self, texts: Iterable[str]) -> bases.Lazy:
        origin = self.size
        for text in texts:
            with self.lock:
                self.file.seek(self.size)
                self.size += self.file.write(text.encode())
        return bases.Lazy(self.size - origin, functools.partial(self._read, origin))

    def _read(self, origin: int, start: int, stop: int) -> str:
        with self.lock:
            self.file.seek(origin + start)
            return self.file.read(stop - start).decode()


def _index(path: PathLike) -> Faidx | None:
    """The index of an uncompressed file, unless it is older than the file or describes one of another size."""
    fai = f"{os.fspath(path)}.fai"
    if not os.path.isfile(path) or not os.path.isfile(fai) or os.path.getmtime(fai) < os.path.getmtime(path):
        return None
    with open(path, "rb") as file:
        if file.read(1) != b">":
            return None
    from pyfaidx import Faidx, FastaIndexingError

    try:
        index = Faidx(os.fspath(path), as_raw=True, build_index=False)
    except FastaIndexingError, ValueError:  # reading the file from its start needs no index
        return None
    weakref.finalize(index, index.file.close)
    ends = (x.offset + x.rlen + (x.rlen - 1) // x.lenc * (x.lenb - x.lenc) for x in index.index.values() if x.rlen)
    return index if 0 <= os.path.getsize(path) - max(ends, default=0) <= len("\r\n\r\n") else None


def _fetch(index: Faidx, name: str, start: int, stop: int) -> str:
    text = bases.clean(index.fetch(name, start + 1, stop), f"{index.filename}: record {name!r}", start)
    if len(text) != stop - start:
        raise ValueError(f"{index.indexname} does not describe {index.filename}; remove it, or make it again")
    return text
