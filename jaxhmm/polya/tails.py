"""Recognising poly(A) tails.

A tail is added after cleavage, so it says nothing of the DNA beyond the site, where a model expects T-rich bases.
Its bases are therefore made unknown. Its first A stays, since a site's position is that of an A.
"""

import numpy as np

from jaxhmm.polya import bases

SHORTEST, LONGEST = 6, 2000
SEED_WITHIN = 30  # a tail has SHORTEST As in a row this near the end, which most records are quickly seen to lack
MISMATCH = 4  # how many As make up for one other base, such as an error of sequencing


def masked(sequence: bases.Text) -> bases.Text:
    """`sequence` with N for a tail of As at its end, and for one of Ts at its start, which is the other strand's."""
    first = _added(sequence[:LONGEST], "T") if _seeded(sequence[:SEED_WITHIN], "T") else 0
    last = max(end(sequence), first)
    if (first, last) == (0, len(sequence)):
        return sequence

    def read(start: int, stop: int) -> str:
        kept = sequence[max(start, first) : min(stop, last)]
        return ("N" * (min(first, stop) - start) + kept).ljust(stop - start, "N")

    return bases.Lazy(len(sequence), read)


def end(sequence: bases.Text) -> int:
    """The length of `sequence` up to and with the first A of its tail, if it has one."""
    return len(sequence) - (_added(sequence[-LONGEST:][::-1], "A") if _seeded(sequence[-SEED_WITHIN:], "A") else 0)


def _seeded(text: str, letter: str) -> bool:
    return letter * SHORTEST in text.upper().replace("U", "T")


def _added(text: str, letter: str) -> int:
    """The length, less one, of the best-scoring run of `letter` with which `text` begins; 0 if it is too poor."""
    totals = np.where(bases.to_codes(text) == bases.LETTERS.index(letter), 1, -MISMATCH).cumsum()
    return int(totals.argmax()) if totals.max() >= SHORTEST else 0
