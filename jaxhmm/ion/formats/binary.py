"""NumPy's and MATLAB's arrays, and raw binary samples."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np

from jaxhmm._utils.files import PathLike
from jaxhmm.ion.formats import columns, foreign
from jaxhmm.ion.formats.source import BLOCK, Blocks, Options, Source, find_channel

SHORTEST = 16  # a variable with fewer values is a setting, and not a signal
RATE = re.compile(r"(.*\.)?(fs|sr|sampl(e|ing)_?(rate|freq(uency)?))(_?hz)?", re.IGNORECASE)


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

    def load() -> np.ndarray:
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


def variables(file: IO[bytes], suffix: str, options: Options) -> Source:
    """A `.npz` or `.mat` file. Its vectors are the columns of a table, and a matrix has an episode along each."""
    found = dict(_numeric(_load(file, suffix)))
    rates = {float(x) for name, x in found.items() if not x.ndim and RATE.fullmatch(name) and x >= columns.SLOWEST}
    found = {name: x if len(x) == max(x.shape) else x.T for name, x in found.items() if x.ndim in (1, 2)}
    found = {name: x.reshape(len(x), -1) for name, x in found.items() if len(x) >= SHORTEST}
    if not found:
        raise ValueError("it holds no vector or matrix of numbers that could be a current")
    lengths = {len(x) for name, x in found.items() if name == options.channel or options.channel not in found}
    if len(lengths) > 1:
        raise ValueError(f"its variables {', '.join(found)} differ in length; choose one by name with --channel")
    found = {name: x for name, x in found.items() if len(x) in lengths}
    values, names = np.hstack(list(found.values()), dtype=float), [name for name, x in found.items() for _ in x.T]
    # A matrix of a few columns may hold different signals, so only a wider one is taken for episodes unasked.
    matrices = len(found) < len(names) and (max(x.shape[1] for x in found.values()) > 3 or options.channel in found)
    rows = columns.Rows(1 + np.arange(len(values)), values)
    source = columns.current(names, iter([rows]), options, names if matrices else None)
    return source._replace(sample_rate=rates.pop()) if len(rates) == 1 and not source.sample_rate else source


def _load(file: IO[bytes], suffix: str) -> Mapping[str, object]:
    from scipy.io import loadmat

    foreign.refuse(file.read(foreign.HEAD), suffix)
    file.seek(0)
    with foreign.explained(suffix):
        return dict(np.load(file)) if suffix == ".npz" else loadmat(file, simplify_cells=True)


def _numeric(values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """The arrays of real numbers by name, with those inside MATLAB's structures and cells."""
    for name, value in values.items():
        if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
            value = {str(i): x for i, x in enumerate(value, 1)}
        if isinstance(value, dict):
            yield from _numeric(value, f"{prefix}{name}.")
        elif (array := np.squeeze(np.asarray(value))).dtype.kind in "iuf":
            yield prefix + name, array
