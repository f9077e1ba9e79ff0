"""Following a stream of any length with online EM, in constant memory, with a checkpoint to resume from."""

import contextlib
import csv
import dataclasses
import io
import itertools
import math
import os
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import jax
import numpy as np

from jaxhmm import store
from jaxhmm._utils.files import PathLike, atomic
from jaxhmm.ion.lookout import Lookout
from jaxhmm.ion.tracker import UNKNOWN, Baseline, Tracker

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
        folder: It is made if need be.
        levels: How many there are. By default the lead-in decides, and those that appear later are added.
        memory: The time constant, in seconds, with which old data are forgotten.
        lead_in: The seconds from which `idealize` finds the starting values: 5, but at most 2**19 samples. Until a
            stretch of that length shows more than one level, samples get the level -1.
        resume: Go on from the folder's checkpoint, with its settings. Samples that it has seen are passed over.
        live: On resuming, accept a stream that goes on with new samples instead of starting again.

    Returns:
        The `Tracker` at the end of the stream.

    Example:
        >>> made = jh.ion.simulate(2**14, 1e4, [[0, 200], [400, 0]])
        >>> tracker = jh.ion.track(np.split(made.current, 4), 1e4, "tracked")
        >>> round(float(dict(zip(tracker.columns(), tracker.values()))["amplitude_1"]), 1)
        1.0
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
            tracker, mark = _load(checkpoint, sample_rate, memory, levels)
            if fingerprint == mark.fingerprint:
                blocks = _blocks(_after(blocks, mark.samples), size)
            elif not live:
                raise ValueError(f"the checkpoint in {folder} is of another recording, or was read with other options")
            output = Output(Path(folder), mark, stack)
            output.set_columns(tracker)
        else:
            os.makedirs(folder, exist_ok=True)
            output = Output(Path(folder), Mark(0, 0, fingerprint), stack)
            wanted = min(5 * sample_rate, LONGEST_LEAD_IN) if lead_in is None else lead_in * sample_rate
            while True:
                if not (head := list(itertools.islice(blocks, math.ceil(wanted / size)))):
                    raise ValueError("the recording never shows more than one level; --levels sets their number")
                if started := Tracker.start(np.concatenate(head), sample_rate, levels, memory):
                    break
                output.append(np.full(sum(map(len, head)), UNKNOWN), "")
            tracker, blocks = started, itertools.chain(head, blocks)
            output.set_columns(tracker)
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
        self.folder, self.mark, self.stack, self.columns = folder, mark, stack, list[str]()
        self.levels = self._open(LEVELS, NPY_HEADER + mark.samples)
        self.levels.truncate(NPY_HEADER + mark.samples)
        self.parameters = self._open(PARAMETERS, mark.parameter_bytes)
        self.append(np.zeros(0), "")

    def set_columns(self, tracker: Tracker) -> None:
        """Rewrite the table as far as the mark with the tracker's columns, if it has others.

        A new level has NaN in the earlier rows. A run that was killed may have added a level beyond the checkpoint.
        """
        if (columns := ["time_s", *tracker.columns()]) == self.columns:
            return
        path, end = self.folder / PARAMETERS, (self.mark.samples + 0.5) / tracker.sample_rate
        self.parameters.close()
        with atomic(path) as draft, path.open(newline="") as old, draft.open("w", newline="") as new:
            writer = csv.DictWriter(new, columns, "nan", "ignore", lineterminator="\n")
            writer.writeheader()
            rows = csv.DictReader(line for line in old if line.endswith("\n"))
            writer.writerows(itertools.takewhile(lambda row: float(row["time_s"]) < end, rows))
        self.columns, self.parameters = columns, self.stack.enter_context(path.open("ab"))
        self.mark = dataclasses.replace(self.mark, parameter_bytes=self.parameters.tell())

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
        self.mark = dataclasses.replace(
            self.mark, samples=samples, parameter_bytes=self.mark.parameter_bytes + len(row)
        )

    def save(self, tracker: Tracker, mark: Mark) -> None:
        """The outputs reach the disk first, so a checkpoint never refers to more than they hold."""
        os.fsync(self.levels.fileno())
        os.fsync(self.parameters.fileno())
        extra = {**tracker._asdict(), "mark": dataclasses.asdict(mark)}
        store.save(self.folder / CHECKPOINT, extra.pop("state"), extra=extra)

    def _open(self, name: str, size: int) -> IO[bytes]:
        path, fresh = self.folder / name, not self.mark.parameter_bytes
        if not fresh and not (path.exists() and path.stat().st_size >= size):
            raise ValueError(
                f"{path} is missing or shorter than when the checkpoint was made, so it cannot be continued"
            )
        return self.stack.enter_context(path.open("wb" if fresh else "rb+"))


def _follow(tracker: Tracker, blocks: Iterator[np.ndarray], size: int, output: Output) -> Tracker:
    done, saved = (tracker, output.mark), -math.inf
    try:
        for block in blocks:
            if time.monotonic() - saved > CHECKPOINT_SECONDS:
                output.save(*done)
                saved = time.monotonic()
            tracker, levels = tracker.advance(block, size)
            output.set_columns(tracker)
            end = (output.mark.samples + len(block)) / tracker.sample_rate
            output.append(levels, ",".join([f"{end:.12g}", *(f"{x:.7g}" for x in tracker.values())]) + "\n")
            done = tracker, output.mark
    finally:
        output.save(*done)
    return tracker


def _load(path: Path, sample_rate: float, memory: float, levels: int | None) -> tuple[Tracker, Mark]:
    """A checkpoint that does not state its memory and number of levels takes those given."""
    state, extra = store.load(path), store.extra(path)
    if not {"mark", "sample_rate", "baseline"} <= set(extra or ()):
        raise ValueError(f"{path} is not a checkpoint of `track`")
    if not math.isclose(extra["sample_rate"], sample_rate, rel_tol=1e-3):
        raise ValueError(f"{path} was made at {extra['sample_rate']:g} Hz, not {sample_rate:g} Hz")
    settings = extra.get("memory", memory), extra.get("levels", levels), Lookout(*extra.get("lookout", ()))
    return Tracker(state, extra["sample_rate"], Baseline(*extra["baseline"]), *settings), Mark(**extra["mark"])


def _blocks(chunks: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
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
