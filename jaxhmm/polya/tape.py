"""Scoring any number of records, of any lengths, with one compiled program.

Records are joined into a tape, with enough room between them that none sees another, and the tape is cut into
overlapping tiles of one size.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxhmm import backends
from jaxhmm._utils.compiling import WIDE_VECTORS
from jaxhmm.polya import bases
from jaxhmm.polya.scorer import Scorer

TILE, NETWORK_TILE = 2**14, 2**12  # a tile's intermediate arrays stay in a core's cache. A GPU takes a whole run
RUN = 2**18  # bases in one call, so that threads seldom wait for the interpreter
LENGTH = 2**19  # of a tape, which is one thread's share of the work at a time


def join(texts: Sequence[str], room: int) -> tuple[np.ndarray, np.ndarray]:
    """The codes of clean `texts` with `room` around each, and (len(texts),) where each begins."""
    sizes = np.array([len(text) + room for text in texts], np.int64)
    return bases.to_codes((bases.SPACER * room).join(["", *texts, ""])), np.cumsum(sizes) - sizes + room


def score(scorer: Scorer, codes: np.ndarray, whole: bool = False) -> np.ndarray:
    """The (T,) scores of (T,) codes. For `whole` see `Scorer`."""
    before, after = scorer.context
    padded = np.pad(codes, (before, after + -len(codes) % RUN), constant_values=bases.OUTSIDE)
    on_cpu = backends.request("auto", *jax.tree.leaves(scorer)).on_cpu
    tile = RUN if not on_cpu else NETWORK_TILE if scorer.network else TILE
    runs = [
        _score(scorer, padded[i : i + before + RUN + after], min(len(codes) - i, RUN), whole, tile)
        for i in range(0, len(codes), RUN)
    ]
    return np.concatenate(runs)[: len(codes)]


def add_ending(scores: np.ndarray, codes: np.ndarray, ending: np.ndarray, after: int) -> None:
    """Add `ending[d]` to each of (T,) scores whose last known base, of the `after` that follow it, is d bases on."""
    unknown = np.concatenate([[False], codes >= bases.UNKNOWN, np.ones(after, bool), [False]])
    starts, stops = np.flatnonzero(unknown[1:] != unknown[:-1]).reshape(-1, 2, 1).swapaxes(0, 1)
    places = starts - 1 - np.arange(len(ending))[None]
    reached = (places < stops - after) & (places >= 0)
    scores[places[reached]] += np.broadcast_to(ending, places.shape)[reached]


def pack[Item](items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Runs of consecutive items that each fill about one tape."""
    run, filled = [], 0
    for item in items:
        run.append(item)
        filled += size(item)
        if filled >= LENGTH:
            yield run
            run, filled = [], 0
    if run:
        yield run


# Horner's rule waits on its last product, so twice the vector width is nearly twice the speed where a CPU has it.
@jax.jit(static_argnums=4, compiler_options=WIDE_VECTORS)
def _score(scorer: Scorer, codes: Array, length: Array, whole: Array, tile: int) -> Array:
    """(RUN,), of which only the tiles that cover the first `length` are scored."""
    if tile == RUN:
        return scorer(codes, whole)

    def one(i: Array, scores: Array) -> Array:
        own = lax.dynamic_slice_in_dim(codes, i * tile, tile + sum(scorer.context))
        return lax.dynamic_update_slice_in_dim(scores, scorer(own, whole), i * tile, 0)

    return lax.fori_loop(0, -(-length // tile), one, jnp.zeros(RUN, scorer.spacers.dtype))
