"""What every reader takes and gives."""

import contextlib
import dataclasses
import gzip
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

Blocks = Iterator[tuple[int, np.ndarray]]  # an episode's number, from 1, and its next samples

BLOCK = 8192  # samples or rows read at once, which is also how long a pipe is waited for
PICOAMPERES = {"fA": 1e-3, "pA": 1.0, "nA": 1e3, "uA": 1e6, "\u00b5A": 1e6, "\u03bcA": 1e6, "mA": 1e9, "A": 1e12}


class Source(NamedTuple):
    """One channel of a file that is being read."""

    blocks: Blocks
    sample_rate: float | None = None
    unit: str = ""
    channel: str = ""


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of `read`."""

    sample_rate: float | None = None
    channel: str | int | None = None
    episodes: Iterable[int] | None = None
    decimal: str | None = None
    empty_rows: str | None = None
    ignore_time: bool = False
    dtype: str | None = None
    interleaved: int = 1
    header_bytes: int = 0
    scale: float = 1.0

    def __post_init__(self) -> None:
        for name, good, must in (
            ("decimal", self.decimal in (None, ".", ","), '"." or ","'),
            ("empty_rows", self.empty_rows in (None, "missing", "skip"), "missing or skip"),
            ("interleaved", self.interleaved >= 1, "at least 1"),
            ("header_bytes", self.header_bytes >= 0, "at least 0"),
            ("scale", self.scale != 0 and math.isfinite(self.scale), "finite and not 0"),
        ):
            if not good:
                raise ValueError(f"{name} must be {must}, got {getattr(self, name)!r}")


def find_channel(names: Sequence[str], wanted: str | int) -> int:
    """The index of the channel with this name, this first word, or this number from 1."""
    key, lowered = str(wanted).strip().casefold(), [name.strip().casefold() for name in names]
    if key.isdecimal() and 1 <= int(key) <= len(names):
        return int(key) - 1
    for matches in ([name == key for name in lowered], [name.startswith(f"{key} ") for name in lowered]):
        if sum(matches) == 1:
            return matches.index(True)
    raise ValueError(f"{wanted!r} does not name one channel; there are {listing(names, range(len(names)))}")


def listing(names: Sequence[str], indices: Iterable[int]) -> str:
    items = [f"{i + 1} ({names[i]})" if names[i] else str(i + 1) for i in indices]
    return ", ".join(items if len(items) <= 8 else [*items[:6], "...", items[-1]])


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Put the file's name before the message of any fault in it."""
    try:
        yield
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{name}: {error}") from None
