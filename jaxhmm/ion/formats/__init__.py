"""Reading recordings: all at once, or as a stream of blocks in constant memory."""

import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxhmm._utils.files import PathLike
from jaxhmm.ion.formats import binary, instruments, text
from jaxhmm.ion.formats.source import Blocks, Options, Source, naming


class Recording(NamedTuple):
    """One channel of a file.

    Attributes:
        episodes: A (T,) array for each, with NaN where samples are missing.
        sample_rate: In Hz.
        unit: As the file gives it, or "".
        channel: Its name, or "".
        numbers: Each episode's number in the file, from 1.
    """

    episodes: list[np.ndarray]
    sample_rate: float
    unit: str
    channel: str
    numbers: list[int]


def read(path: PathLike, **options: Any) -> Recording:
    """Read an ABF, Axograph or WinEDR file, a table, a `.npy`, `.npz` or `.mat` file, or raw binary; "-" is stdin.

    Args:
        path: The file. The other arguments are given by name.
        sample_rate: In Hz. It overrides the file's, or that of its time column.
        channel: A channel's, column's or variable's name, or its number from 1. "all" takes each as an episode.
        episodes: The numbers, from 1, of those to read.
        decimal: "." or ",", for a table in which that is ambiguous.
        empty_rows: "missing" or "skip", for a table that has such rows but no time column.
        ignore_time: Take a table's rows as consecutive samples, whatever its time column says.
        dtype: The type of raw binary samples, such as "int16" or ">f4".
        interleaved: How many channels alternate in raw binary.
        header_bytes: How many bytes come before them.
        scale: A factor for the current, such as pA per count.

    Returns:
        The `.episodes`, with their `.sample_rate` and `.unit`.

    Example:
        >>> rows = [[0, 0.1], [1e-4, 4.9], [2e-4, -0.2]]
        >>> np.savetxt("trace.csv", rows, delimiter=",", header="t (s),I (pA)", comments="")
        >>> recording = jh.ion.read("trace.csv")
        >>> recording.episodes[0].tolist(), round(recording.sample_rate), recording.unit
        ([0.1, 4.9, -0.2], 10000, 'pA')
    """
    with stream(path, **options) as source:
        parts: dict[int, list[np.ndarray]] = {}
        for number, block in source.blocks:
            parts.setdefault(number, []).append(block)
    assert source.sample_rate
    numbers = sorted(parts)
    return Recording(
        [np.concatenate(parts[n]) for n in numbers], source.sample_rate, source.unit, source.channel, numbers
    )


@contextlib.contextmanager
def stream(path: PathLike, **options: Any) -> Iterator[Source]:
    """Open a recording, to read it in constant memory.

    Args:
        path, options: As for `read`.

    Returns:
        A context manager. Its value has the `.sample_rate` and the `.unit`, and `.blocks` that are read on demand: each
        is an episode's number and its next samples.

    Example:
        >>> np.save("trace.npy", np.zeros(20_000))
        >>> with jh.ion.stream("trace.npy", sample_rate=1e4) as source:
        ...     sum(len(block) for _, block in source.blocks)
        20000
    """
    chosen, suffix = Options(**options), Path(path).suffix.lower()
    name = "standard input" if str(path) == "-" else str(path)
    with contextlib.ExitStack() as stack:
        file = sys.stdin.buffer if str(path) == "-" else stack.enter_context(open(path, "rb"))
        with naming(name):
            if chosen.dtype:
                source = binary.raw(file, chosen)
            elif suffix in instruments.READERS:
                source = instruments.recording(path, chosen)
            elif suffix == ".npy":
                source = binary.array(path, chosen)
            elif suffix in (".npz", ".mat"):
                source = binary.variables(file, suffix, chosen)
            else:
                source = text.table(stack.enter_context(text.decoded(file, suffix)), chosen)
            rate = source.sample_rate if chosen.sample_rate is None else chosen.sample_rate
            if rate is None:
                raise ValueError("it does not state its sample rate and has no time column; give --sample-rate")
            if not 0 < rate < math.inf:
                raise ValueError(f"the sample rate must be a positive number of Hz, got {rate}")
        unit = source.unit if chosen.scale == 1 else ""
        yield Source(_selected(source.blocks, chosen, name), float(rate), unit, source.channel)


def _selected(blocks: Blocks, options: Options, name: str) -> Blocks:
    last, wanted = 0, None if options.episodes is None else set(options.episodes)
    with naming(name):
        for number, block in blocks:
            last = max(last, number)
            if len(block) and (wanted is None or number in wanted):
                if np.isinf(block).any():
                    raise ValueError("it holds an infinite sample; use NaN for one that is missing")
                yield number, np.asarray(block, float) * options.scale
        if not last:
            raise ValueError("it holds no samples")
        if absent := [n for n in sorted(wanted or ()) if not 1 <= n <= last]:
            raise ValueError(f"there is no episode {absent[0]}; they are numbered from 1 to {last}")
