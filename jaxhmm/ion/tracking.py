"""Following a stream of any length with online EM, in constant memory, with a checkpoint to resume from."""

import contextlib
import dataclasses
import io
import itertools
import math
import os
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np

from jaxhmm import store
from jaxhmm.files import PathLike
from jaxhmm.ion.tracker import Baseline, Tracker

FILES = PARAMETERS, LEVELS, CHECKPOINT = "parameters.csv", "levels.npy", "checkpoint.jaxhmm"
BLOCK_SECONDS, SMALLEST_BLOCK = 0.2, 4096
LONGEST_LEAD_IN = 2**19  # samples, by default
CHECKPOINT_SECONDS = 1.0
FINGERPRINTED = 256  # samples
NPY_HEADER = 128  # bytes, whatever the length


def track(
    chunks: Iterable[np.ndarray],
    sample_rate: float,
    folder: PathLike,
    *,
    levels: int | None = None,
    memory: float = 5.0,
    lead_in: float | None = None,
    resume: bool = False,
    live: bool = False,
) -> Tracker:
    """Follow a stream, writing `parameters.csv`, `levels.npy` and `checkpoint.jaxhmm` into `folder`.

    Args:
        chunks: The current, as (T,) arrays of any lengths. NaN is missing.
        sample_rate: In Hz.
        levels: How many there are. By default the lead-in decides.
        memory: The time constant, in seconds, with which old data are forgotten.
        lead_in: The seconds from which `idealize` finds the starting values: 5, but at most 2**19 samples. Until a
            stretch of that length shows more than one level, samples get the level -1.
        resume: Go on from the folder's checkpoint, with its settings. Samples that it has seen are passed over.
        live: On resuming, accept a stream that goes on with new samples instead of starting again.
    """
    for name, value in (
        ("sample_rate", sample_rate),
        ("memory", memory),
        ("lead_in", 1 if lead_in is None else lead_in),
    ):
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be a positive number, got {value}")
    if levels is not None and levels < 2:
        raise ValueError(f"levels must be at least 2, got {levels}")
    checkpoint = Path(folder, CHECKPOINT)
    if checkpoint.exists() and not resume:
        raise FileExistsError(f"{folder} holds an earlier run; go on with --resume, or choose another folder")
    size = max(SMALLEST_BLOCK, 2 ** math.ceil(math.log2(BLOCK_SECONDS * sample_rate)))
    blocks = _blocks(chunks, size)
    if (first := next(blocks, None)) is None and not checkpoint.exists():
        raise ValueError("there are no samples to track")
    fingerprint = None if first is None else zlib.crc32(first[:FINGERPRINTED].tobytes())
    blocks = itertools.chain([] if first is None else [first], blocks)

    # A step size of 1e-6 would be lost to rounding in float32.
    with jax.enable_x64(True), contextlib.ExitStack() as stack:
        if checkpoint.exists():
            tracker, mark = _load(checkpoint, sample_rate)
            if fingerprint == mark.fingerprint:
                blocks = _blocks(_after(blocks, mark.samples), size)
            elif not live:
                raise ValueError(f"the checkpoint in {folder} is of another recording, or was read with other options")
            output = Output(Path(folder), mark, stack)
        else:
            os.makedirs(folder, exist_ok=True)
            output = Output(Path(folder), Mark(0, 0, fingerprint), stack)
            wanted = min(5 * sample_rate, LONGEST_LEAD_IN) if lead_in is None else lead_in * sample_rate
            while True:
                if not (head := list(itertools.islice(blocks, math.ceil(wanted / size)))):
                    raise ValueError("the recording never shows more than one level; --levels sets their number")
                if started := Tracker.start(np.concatenate(head), sample_rate, levels, memory):
                    break
                output.append(np.full(sum(map(len, head)), -1), "")
            tracker, blocks = started, itertools.chain(head, blocks)
            output.append(np.zeros(0), ",".join(["time_s", *tracker.columns()]) + "\n")
        return _follow(tracker, blocks, size, output)


@dataclasses.dataclass(frozen=True)
class Mark:
    """How far the outputs go, and a checksum of the recording's first samples."""

    samples: int
    parameter_bytes: int
    fingerprint: int | None


class Output:
    """The two growing files. Whatever lies beyond `mark` in them is from a run that was killed."""

    def __init__(self, folder: Path, mark: Mark, stack: contextlib.ExitStack):
        self.folder, self.mark = folder, mark
        self.levels = self._open(LEVELS, NPY_HEADER + mark.samples, stack)
        self.parameters = self._open(PARAMETERS, mark.parameter_bytes, stack)
        self.append(np.zeros(0), "")

    def append(self, levels: np.ndarray, row: str) -> None:
        samples = self.mark.samples + len(levels)
        self.levels.seek(NPY_HEADER + self.mark.samples)
        self.levels.write(levels.astype(np.int8).tobytes())
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, {"descr": "|i1", "fortran_order": False, "shape": (samples,)})
        self.levels.seek(0)
        self.levels.write(header.getvalue())
        self.parameters.write(row.encode())
        self.levels.flush()
        self.parameters.flush()
        self.mark = dataclasses.replace(self.mark, samples=samples, parameter_bytes=self.parameters.tell())

    def save(self, tracker: Tracker, mark: Mark) -> None:
        """The outputs reach the disk first, so a checkpoint never refers to more than they hold."""
        os.fsync(self.levels.fileno())
        os.fsync(self.parameters.fileno())
        extra = {"mark": dataclasses.asdict(mark), "sample_rate": tracker.sample_rate, "baseline": tracker.baseline}
        store.save(self.folder / CHECKPOINT, tracker.state, extra=extra)

    def _open(self, name: str, size: int, stack: contextlib.ExitStack) -> IO[bytes]:
        path, fresh = self.folder / name, not self.mark.parameter_bytes
        if not fresh and not (path.exists() and path.stat().st_size >= size):
            raise ValueError(
                f"{path} is missing or shorter than when the checkpoint was made, so it cannot be continued"
            )
        file = stack.enter_context(path.open("wb" if fresh else "rb+"))
        file.truncate(size)
        file.seek(size)
        return file


def _follow(tracker: Tracker, blocks: Iterator[np.ndarray], size: int, output: Output) -> Tracker:
    done, saved = (tracker, output.mark), -math.inf
    try:
        for block in blocks:
            if time.monotonic() - saved > CHECKPOINT_SECONDS:
                output.save(*done)
                saved = time.monotonic()
            tracker, levels = tracker.advance(block, size)
            end = (output.mark.samples + len(block)) / tracker.sample_rate
            output.append(levels, ",".join([f"{end:.12g}", *(f"{x:.7g}" for x in tracker.values())]) + "\n")
            done = tracker, output.mark
    finally:
        output.save(*done)
    return tracker


def _load(path: Path, sample_rate: float) -> tuple[Tracker, Mark]:
    state, extra = store.load(path), store.extra(path)
    if not {"mark", "sample_rate", "baseline"} <= set(extra or ()):
        raise ValueError(f"{path} is not a checkpoint of `track`")
    if not math.isclose(extra["sample_rate"], sample_rate, rel_tol=1e-3):
        raise ValueError(f"{path} was made at {extra['sample_rate']:g} Hz, not {sample_rate:g} Hz")
    return Tracker(state, extra["sample_rate"], Baseline(*extra["baseline"])), Mark(**extra["mark"])


def _blocks(chunks: Iterable[Any], size: int) -> Iterator[np.ndarray]:
    """Blocks of one size, and a shorter one at the end, so that results do not depend on how samples arrive."""
    waiting, count = [], 0
    for chunk in chunks:
        waiting.append(np.asarray(chunk, float))
        if waiting[-1].ndim != 1:
            raise ValueError(f"each chunk must have shape (T,), got {waiting[-1].shape}; a whole trace is [trace]")
        if (count := count + len(chunk)) >= size:
            joined, count = np.concatenate(waiting), count % size
            yield from joined[: len(joined) - count].reshape(-1, size)
            waiting = [joined[len(joined) - count :]]
    if count:
        yield np.concatenate(waiting)


def _after(blocks: Iterator[np.ndarray], samples: int) -> Iterator[np.ndarray]:
    for block in blocks:
        yield block[samples:]
        samples = max(samples - len(block), 0)
