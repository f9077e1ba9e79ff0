"""Writing the score of every base of one strand, for a genome browser."""

import contextlib
import itertools
import pickle
import tempfile
from collections.abc import Iterator

import numpy as np

from jaxhmm._utils.files import PathLike, atomic
from jaxhmm.polya.formats.opening import UNDECODED
from jaxhmm.polya.formats.writers import Writer
from jaxhmm.polya.scanning import Block

MOST_RECORDS = 2**16 - 1  # pybigtools lists the records in one node of a tree, whose count has 16 bits
GROUP = 10_000  # numbers are spelled four digits at a time
_PADDED = np.strings.zfill(np.arange(GROUP).astype("S4"), 4)
_SPELLINGS = np.concatenate([_PADDED, np.arange(GROUP).astype("S4"), [b""]]).astype("S4")


@contextlib.contextmanager
def bedgraph(path: PathLike, strand: str) -> Iterator[Writer]:
    """bedGraph, with two decimals. Unknown bases have no line."""
    with atomic(path) as draft, open(draft, "wb") as file:
        file.write(f'track type=bedGraph name="poly(A) log-odds ({strand})"\n'.encode())

        def write(block: Block) -> None:
            positions, scores, ends = _known(block, strand)
            rows = _rows(positions, scores)
            for stretch, (start, stop) in zip(block.stretches, itertools.pairwise([0, *ends]), strict=True):
                if lines := rows[start:stop].tobytes().translate(None, b"\0"):
                    name = stretch.name.encode("utf-8", UNDECODED)
                    file.write(name + lines.replace(b"\n", b"\n" + name, stop - start - 1))

        yield write


@contextlib.contextmanager
def bigwig(path: PathLike, strand: str) -> Iterator[Writer]:
    """bigWig. Its header lists the records, so the scores wait in a temporary file until all are known."""
    try:
        import pybigtools
    except ImportError:
        raise ValueError("bigWig output needs pybigtools: pip install pybigtools") from None
    lengths: dict[str, int] = {}
    counts: list[int] = []
    with atomic(path) as draft, tempfile.TemporaryFile(dir=draft.parent) as spool:

        def write(block: Block) -> None:
            positions, scores, ends = _known(block, strand)
            lengths.update((stretch.name, stretch.length) for stretch in block.stretches)
            if len(lengths) > MOST_RECORDS:
                raise ValueError(
                    f"cannot write {path}: pybigtools can index only {MOST_RECORDS:,} records, and there are more; "
                    "use --bedgraph, or choose records with --regions"
                )
            counts.append(len(positions))
            pickle.dump(([stretch.name for stretch in block.stretches], positions, scores, ends), spool)

        def values() -> Iterator[zip]:
            for _ in counts:
                names, positions, scores, ends = pickle.load(spool)
                repeated = itertools.chain.from_iterable(
                    map(itertools.repeat, names, np.diff([0, *ends]).tolist(), strict=True)
                )
                yield zip(repeated, positions.tolist(), (positions + 1).tolist(), scores.tolist(), strict=True)

        yield write
        if not sum(counts):
            raise ValueError(f"cannot write {path}: no base was scored on strand {strand}, and a bigWig needs one")
        spool.seek(0)
        pybigtools.open(str(draft), "w").write(lengths, itertools.chain.from_iterable(values()))
        # pybigtools prints an error in writing rather than raising it.
        try:
            complete = pybigtools.open(str(draft)).info()["summary"]["basesCovered"] == sum(counts)
        except pybigtools.BBIReadError:
            complete = False
        if not complete:
            raise OSError(f"cannot write {path}: pybigtools left it incomplete; is the disk full?")


def _known(block: Block, strand: str) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """The (N,) positions that have a score, their scores, and where each stretch's share of them ends."""
    starts, stops = np.array([(stretch.start, stretch.stop) for stretch in block.stretches]).T
    ends, known = np.cumsum(stops - starts), np.flatnonzero(~np.isnan(block.scores[strand]))
    positions = known + np.repeat(stops - ends, stops - starts)[known]
    return positions, block.scores[strand][known], np.searchsorted(known, ends).tolist()


def _rows(positions: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """(N,) lines without the record's name, of one width, with NUL for padding. Python's formatting is 10x slower."""
    hundredths = np.rint(scores * np.float64(100)).astype(int)
    least = hundredths.min(initial=0)
    values = np.array([b"\t%.2f\n" % (x / 100) for x in range(least, hundredths.max(initial=0) + 1)])
    tab = np.array(b"\t")
    columns = [tab, *_digits(positions), tab, *_digits(positions + 1), values[hundredths - least]]
    rows = np.empty(len(positions), [("", column.dtype) for column in columns])
    for name, column in zip(rows.dtype.names or (), columns, strict=True):
        rows[name] = column
    return rows


def _digits(numbers: np.ndarray) -> list[np.ndarray]:
    """The groups of digits of (N,) numbers, from the left, without leading zeros."""
    groups: list[np.ndarray] = []
    while not groups or numbers.any():
        higher = numbers // GROUP
        spelling = numbers - higher * GROUP + GROUP * (higher == 0)
        groups.append(_SPELLINGS[np.where(numbers == 0, -1, spelling) if groups else spelling])
        numbers = higher
    return groups[::-1]
