"""DNA as small integers: A, C, G, T are 0 to 3."""

import dataclasses
from collections.abc import Callable

import numpy as np

LETTERS = "ACGT"
UNKNOWN = 4  # N, X or an ambiguity code
OUTSIDE = 5  # beyond the record; scored like an unknown base
INVALID = 6
SPACER = "\n"  # stands for OUTSIDE where records are joined

_CODES = bytearray([INVALID]) * 256
for _code, _letters in enumerate(["A", "C", "G", "TU", "NXRYSWKMBDHV", SPACER]):
    for _letter in _letters + _letters.lower():
        _CODES[ord(_letter)] = _code
_COMPLEMENTS = bytes([3, 2, 1, 0, *range(4, 256)])
_TEXT = LETTERS.encode().ljust(256, b"N")


@dataclasses.dataclass(frozen=True)
class Lazy:
    """A sequence that is read only where it is sliced. `read(start, stop)` is asked for a stretch within it."""

    length: int
    read: Callable[[int, int], str]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, part: slice) -> str:
        start, stop, _ = part.indices(self.length)
        return self.read(start, stop) if start < stop else ""


Text = str | Lazy


def to_codes(text: str) -> np.ndarray:
    """(T,) uint8, with INVALID for a character that is no base."""
    return np.frombuffer(text.encode("ascii", "replace").translate(_CODES), np.uint8)


def to_text(codes: np.ndarray) -> str:
    """(T,) codes as capitals, with N for an unknown base."""
    return codes.tobytes().translate(_TEXT).decode()


def clean(sequence: str, name: str, origin: int = 0) -> str:
    """`sequence` without white space, or an error that names it and its first character that is no base.

    `origin` is how many bases of its record lie before it.
    """
    if not isinstance(sequence, str):
        raise TypeError(f"{name} must be a string, got {type(sequence).__name__}")
    if _is_valid(sequence):
        return sequence
    sequence = "".join(sequence.split())
    if _is_valid(sequence):
        return sequence
    at = int(np.argmax(to_codes(sequence) == INVALID))
    hint = "this looks like protein" if sequence[at] in "EFIJLOPQZefijlopqz*" else "only IUPAC codes are allowed"
    if sequence[at] in "-.~":
        hint = "remove the alignment gaps first"
    raise ValueError(f"{name} has {sequence[at]!r} at base {origin + at + 1}, which is not a nucleotide; {hint}")


def reverse_complement(codes: np.ndarray) -> np.ndarray:
    """The other strand of (T,) codes."""
    return np.frombuffer(codes.tobytes().translate(_COMPLEMENTS), np.uint8)[::-1]


def window(sequence: Text, start: int, stop: int, strand: str = "+") -> np.ndarray:
    """The (stop - start,) codes of a stretch that may overhang the sequence, read along `strand`."""
    inside = sequence[max(start, 0) : max(stop, 0)]
    codes = to_codes((SPACER * min(max(-start, 0), stop - start) + inside).ljust(stop - start, SPACER))
    return reverse_complement(codes) if strand == "-" else codes


def _is_valid(sequence: str) -> bool:
    codes = sequence.encode("ascii", "replace").translate(_CODES)
    return INVALID not in codes and OUTSIDE not in codes
