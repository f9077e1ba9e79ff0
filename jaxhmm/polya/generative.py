"""EM for windows whose site is known and whose other elements are hidden."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxhmm._utils import progress
from jaxhmm._utils.threads import in_threads
from jaxhmm.polya import bases
from jaxhmm.polya.examples import HALF
from jaxhmm.polya.scorer import Scorer, Weights
from jaxhmm.polya.topology import Topology

BATCH = 128
PRIOR = 40.0  # how many observations the next lower order counts for in each context
SEED = 0.6  # the starting probability of a motif's base


def fit_generative(topology: Topology, codes: np.ndarray, flanks: list[np.ndarray], iterations: int) -> Weights:
    """Fit the chain to (N, 2 HALF + 1) windows about sites, and the background to `flanks`, which are any codes."""
    order = topology.order
    background = _smoothed(np.sum([_word_counts(x, order) for x in flanks], 0))
    near = np.exp(_smoothed(_word_counts(codes[:, HALF - 100 : HALF + 20], order)))
    signals = []
    for motif in topology.motifs.values():
        seeds = np.eye(5, 4)[bases.to_codes(motif)][:, None]
        signals.append(np.log(near * (1 - SEED * seeds.sum(-1, keepdims=True)) + SEED * seeds))
    allowed = [np.arange(longest + 1) >= shortest for shortest, longest in topology.ranges]
    spacers = np.log(np.stack([near] * len(allowed)))
    weights = _single(Weights(background, tuple(signals), spacers, tuple(map(_log_shares, allowed))))
    for _ in progress.track(range(iterations), iterations, "EM"):
        counts = expected_counts(weights, topology.anchor_index, codes)
        gaps = tuple(_log_shares((gap + 1) * mask) for gap, mask in zip(counts.gaps, allowed, strict=True))
        weights = _single(Weights(background, tuple(map(_smoothed, counts.signals)), _smoothed(counts.spacers), gaps))
    return weights


def expected_counts(weights: Weights, anchor: int, codes: np.ndarray) -> Weights:
    """How often each weight is used by the sites in the middle of (N, 2 HALF + 1) windows: the E-step."""
    before, after = Scorer.build(weights, anchor).context
    windows = codes[:, HALF - before : HALF + after + 1]
    real = np.arange(len(codes) + -len(codes) % BATCH) < len(codes)
    batches = zip(
        np.resize(windows, (len(real) // BATCH, BATCH, windows.shape[1])), real.reshape(-1, BATCH), strict=True
    )
    counts = in_threads(lambda batch: jax.device_get(_counts(anchor, weights, *batch)), batches)
    return jax.tree.map(lambda *x: np.sum(x, 0, float), *counts)


@jax.jit(static_argnums=0)
def _counts(anchor: int, weights: Weights, windows: Array, real: Array) -> Weights:
    return jax.grad(lambda weights: Scorer.build(weights, anchor)(windows)[:, 0].sum(where=real))(weights)


def _word_counts(codes: np.ndarray, order: int) -> np.ndarray:
    """(4^order, 4) counts of the words without an unknown base."""
    counts = np.zeros(6 ** (order + 1))
    for i in range(0, len(codes), BATCH):
        words = np.lib.stride_tricks.sliding_window_view(codes[i : i + BATCH], order + 1, -1)
        numbers = np.ravel_multi_index(tuple(np.moveaxis(words, -1, 0)), (6,) * (order + 1))
        counts += np.bincount(numbers.ravel(), minlength=len(counts))
    return counts.reshape((6,) * (order + 1))[(slice(4),) * (order + 1)].reshape(-1, 4)


def _smoothed(counts: np.ndarray) -> np.ndarray:
    """Log-probabilities from (..., 4^k, 4) counts, drawn towards those of order k - 1."""
    if counts.shape[-2] == 1:
        return _log_shares(counts + 1)
    shorter = _smoothed(counts.reshape(*counts.shape[:-2], 4, -1, 4).sum(-3))
    return _log_shares(counts + PRIOR * np.exp(np.concatenate([shorter] * 4, -2)))


def _log_shares(counts: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(counts / counts.sum(-1, keepdims=True))


def _single(tree: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x, np.float32), tree)
