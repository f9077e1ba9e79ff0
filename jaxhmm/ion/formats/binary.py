"""NumPy arrays and raw binary samples."""

import itertools
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from jaxhmm.files import PathLike
from jaxhmm.ion.formats import columns
from jaxhmm.ion.formats.source import BLOCK, Blocks, Options, Source, find_channel


def raw(file: IO[bytes], options: Options) -> Source:
    """Samples of `options.dtype`, from a file or a pipe."""
    try:
        dtype = np.dtype(options.dtype)
    except TypeError:
        dtype = np.dtype(object)
    if dtype.kind not in "iuf":
        raise ValueError(f"dtype must be a type of number, such as int16, float32 or >i2; got {options.dtype!r}")
    index, frame = find_channel([""] * options.interleaved, options.channel or 1), options.interleaved * dtype.itemsize
    file.read(options.header_bytes)

    def blocks() -> Blocks:
        while data := file.read(BLOCK * frame):
            yield 1, np.frombuffer(data, dtype, len(data) // frame * options.interleaved)[index :: options.interleaved]
            if len(data) % frame:
                raise ValueError("it ends within a sample; check --dtype, --interleaved and --header-bytes")

    return Source(blocks())


def array(path: PathLike, options: Options) -> Source:
    """A `.npy` file whose longer axis is time. A wide array's rows are episodes, and a tall one is a table."""

    def load() -> Any:
        """A new map for each block lets go of the pages that were read."""
        return np.lib.format.open_memmap(path, "r")

    shape, dtype = load().shape, load().dtype
    if dtype.kind not in "iuf" or len(shape) not in (1, 2):
        raise ValueError(f"it must hold real numbers with one or two axes, got {dtype} {shape}")
    length = max(shape) if min(shape) else 0
    wide = len(shape) == 2 and shape[1] > shape[0]

    def batches() -> Iterator[columns.Rows]:
        for start in range(0, length, 16 * BLOCK):
            rows = np.array((load().T if wide else load())[start : start + 16 * BLOCK], float)
            yield columns.Rows(start + 1 + np.arange(len(rows)), rows.reshape(len(rows), -1))

    if not length:
        return Source(iter(()))
    rows = batches()
    first = next(rows)
    names = [""] * first.values.shape[1]
    return columns.current(
        names, itertools.chain([first], rows), options, signals=["rows"] * len(names) if wide else None
    )
