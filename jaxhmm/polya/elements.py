"""Where the signals of a given site most probably lie."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm.polya.bases import OUTSIDE
from jaxhmm.polya.scorer import Scorer

BATCH = 32


def find_elements(scorer: Scorer, codes: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """The start and stop (N, M, 2) of each signal in the best placement for each of (N,) sites on (T,) codes."""
    (before, after), chain = scorer.context, scorer.chain
    padded = np.pad(codes, (before, after + 1), constant_values=OUTSIDE)
    windows = np.lib.stride_tricks.sliding_window_view(padded, before + 1 + after)
    rows = np.pad(sites, (0, -len(sites) % BATCH)).reshape(-1, BATCH)
    gaps = np.array([_best_gaps(scorer, windows[batch]) for batch in rows], int).reshape(-1, len(chain.log_gaps))
    stops = np.cumsum(np.pad(gaps[: len(sites)], ((0, 0), (1, 0))) + chain.widths, 1)
    stops += sites[:, None] + 1 - stops[:, chain.anchor, None]
    return np.stack([stops - chain.widths, stops], -1)


@jax.jit
def _best_gaps(scorer: Scorer, windows: Array) -> Array:
    def best(log_gaps: tuple[Array, ...], window: Array) -> Array:
        return eqx.tree_at(lambda x: x.chain.log_gaps, scorer, log_gaps)(window, best=True)[0]

    marks = jax.vmap(jax.grad(best), (None, 0))(scorer.chain.log_gaps, windows)
    return jnp.stack([mark.argmax(1) for mark in marks], 1)
