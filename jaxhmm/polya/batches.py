"""Random batches of windows for gradient training."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxhmm.polya.bases import OUTSIDE, UNKNOWN
from jaxhmm.polya.examples import ENOUGH, HALF, SITE, Examples, has_flanks
from jaxhmm.polya.peaks import NEAR

SITES, CONTROLS = 48, 16  # windows in a batch
STRESS = 3  # how many other kinds of control a stressed one counts for
CANDIDATES = 192  # positions scored in a window
JITTER = 50  # a borrowed flank is moved by up to this, so that learning it by heart does not locate the site
SHORTENED, MOST_KEPT = 0.3, 250  # the share of windows that are cut short, and the most that a cut side keeps


class Batch(NamedTuple):
    """Windows whose CANDIDATES positions have their context.

    Attributes:
        codes: (B, before + CANDIDATES + after).
        at: (B,) which candidate is labelled.
        kind: (B,) 0 for a site, and from 1 for the kinds of control.
    """

    codes: np.ndarray
    at: np.ndarray
    kind: np.ndarray


class Sampler:
    """Draws batches, in which short windows are completed with flanks borrowed from other windows of their kind.

    Without them, sites that all lie 20 bases from the end of a record would teach a model to find that end.
    A network needs `noise`: that share of bases is drawn anew so that it cannot learn windows by heart, and windows are
    then also cut at random so that it meets the ends of records. The control named by `stress` is drawn more often.
    """

    def __init__(
        self,
        sets: Sequence[Examples],
        context: tuple[int, int],
        noise: float,
        stress: str | None,
        rng: np.random.Generator,
    ):
        kinds = list(dict.fromkeys([SITE, *(x.kind for x in sets)]))
        self.context, self.noise, self.rng = context, noise, rng
        weights = np.array([STRESS if kind == stress else 1 for kind in kinds[1:]])
        self.shares = weights / weights.sum()  # of each kind of control
        self.windows = [np.concatenate([x.codes for x in sets if x.kind == kind]) for kind in kinds]
        self.lenders = [_lenders(windows, rng) for windows in self.windows]
        # A window with its own flanks teaches more, and is drawn twice as often.
        self.cumulative = [np.cumsum(1 + has_flanks(windows)) for windows in self.windows]

    def draw(self) -> Batch:
        rng, kinds = self.rng, len(self.windows) - 1
        counts = [SITES, *(rng.multinomial(CONTROLS, self.shares) if kinds else [])]
        kind = np.repeat(np.arange(kinds + 1), counts)
        at = np.where(kind == 0, rng.integers(NEAR, CANDIDATES - NEAR, len(kind)), CANDIDATES // 2)
        codes = np.concatenate([self._cut(*part) for part in enumerate(np.split(at, np.cumsum(counts[:-1])))])
        mutated = (rng.random(codes.shape) < self.noise) & (codes < UNKNOWN)
        codes = np.where(mutated, rng.integers(0, 4, codes.shape, np.uint8), codes)
        return Batch(self._shortened(codes, at) if self.noise else codes, at, kind)

    def _shortened(self, codes: np.ndarray, at: np.ndarray) -> np.ndarray:
        rng, sides = self.rng, (2, len(at), 1)
        cut = (rng.random(sides[1:]) < SHORTENED) & (rng.random(sides) < 2 / 3)
        before, after = np.where(cut, rng.integers(MOST_KEPT, size=sides), codes.shape[1])
        offset = np.arange(codes.shape[1]) - (at[:, None] + self.context[0])
        return np.where((-before <= offset) & (offset <= after), codes, np.uint8(OUTSIDE))

    def _cut(self, kind: int, at: np.ndarray) -> np.ndarray:
        rng, count, labelled = self.rng, len(at), at + self.context[0]
        length = sum(self.context) + CANDIDATES
        own, lenders = (sliding_window_view(x[kind], length, 1) for x in (self.windows, self.lenders))
        rows = np.searchsorted(self.cumulative[kind], rng.integers(self.cumulative[kind][-1], size=count), "right")
        codes = own[rows, HALF - labelled]
        upstream, downstream = (
            lenders[rng.integers(len(lenders), size=count), HALF - labelled + rng.integers(least, JITTER, count)]
            for least in (-JITTER, 0)
        )
        return np.where(codes == OUTSIDE, np.where(np.arange(length) < labelled[:, None], upstream, downstream), codes)


def _lenders(windows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The windows that have flanks; or, if they are few, windows made of the others joined end to end."""
    flanked = has_flanks(windows)
    if flanked.sum() >= min(ENOUGH, len(windows)):
        return windows[flanked]
    mixed = windows[rng.permutation(len(windows))]
    joined = mixed[mixed != OUTSIDE]
    return sliding_window_view(np.resize(joined, len(joined) + 2 * HALF), 2 * HALF + 1)
