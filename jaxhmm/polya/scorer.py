"""From bases to the chain's scores, by table look-ups. Everything here can be traced and differentiated."""

import functools
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.engine.chain import Chain, Track
from jaxhmm.polya.bases import OUTSIDE, UNKNOWN
from jaxhmm.polya.network import Network

WORD = 6  # one look-up reads this many bases, and so scores several positions of a signal
MAX_ORDER = WORD - 1

Table = Any  # a NumPy array, or a JAX one while it is differentiated


class Weights(NamedTuple):
    """The log-probabilities of a model of Markov order k. A context is the k bases before, as a number in base 4.

    Attributes:
        background: (4^k, 4) of a base in its context, in the first and last states.
        signals: For each of the M signals (width, 4^k, 4).
        spacers: (M - 1, 4^k, 4) within the gaps.
        gaps: For each gap (D + 1,), of lasting 0, 1, ..., D bases.
        network: What is added to the scores that these give, or None.
        ending: (E,) what is added to the score of a site that only 0, 1, ... known bases follow, or None.
    """

    background: Table
    signals: tuple[Table, ...]
    spacers: Table
    gaps: tuple[Table, ...]
    network: Network | None = None
    ending: Table | None = None

    @property
    def order(self) -> int:
        return (len(self.background).bit_length() - 1) // 2


class Scorer(eqx.Module):
    """Weights as tables of log-odds, indexed by the last WORD bases as a number in base 5."""

    chain: Chain
    signals: tuple[Array, ...]  # for each signal (look-ups, 5^WORD), from its end backwards
    spacers: Array  # (M - 1, 5^WORD)
    network: Network | None
    order: int = eqx.field(static=True)

    @classmethod
    def build(cls, weights: Weights, anchor: int) -> Self:
        """From NumPy weights this compiles nothing."""
        order, stride, xp = weights.order, WORD - weights.order, weights.background.__array_namespace__()

        def table(log_probs: Array, stride: int) -> Array:
            """Rows of `stride` positions each, added up for every word."""
            odds = _with_unknowns(log_probs - weights.background[None], order)[::-1]
            odds = xp.pad(odds, ((0, -len(odds) % stride), (0, 0))).reshape(-1, stride, 1, 5 ** (order + 1), 1)
            shapes = [(len(odds), 5 ** (WORD - order - 1 - i), 5 ** (order + 1), 5**i) for i in range(stride)]
            parts = [xp.broadcast_to(odds[:, i], shape).reshape(-1, 5**WORD) for i, shape in enumerate(shapes)]
            return functools.reduce(xp.add, parts)

        chain = Chain(weights.gaps, tuple(len(signal) for signal in weights.signals), anchor)
        signals = tuple(table(signal, stride) for signal in weights.signals)
        return cls(chain, signals, table(weights.spacers, 1)[::-1], weights.network, order)

    @property
    def context(self) -> tuple[int, int]:
        """How many bases before a position and after it decide its score."""
        before, after = self.chain.reach
        radius = self.network.radius if self.network else 0
        return before + 1 + max(radius, WORD - 1), after + 1 + radius

    def __call__(self, codes: Array, whole: Array | bool = False, best: bool = False) -> Array:
        """The scores (..., T - sum(context)) of the positions of (..., T) codes that have their context.

        With `whole`, only sites that leave a base of the record free on each side count. For `best` see `Chain.sweep`.
        """
        before, after = self.context
        return self.chain.sweep(*self.tracks(codes, whole), before, codes.shape[-1] - after, best)

    def tracks(self, codes: Array, whole: Array | bool = False) -> tuple[Track, Track]:
        """The scores of the signals and within the gaps, for stretches of (..., T) codes."""
        words = _words(codes)
        learned = self.network(codes) if self.network else None
        widths = self.chain.widths

        def look_up(table: Array, start: int, stop: int) -> Array:
            indices = words[..., start - WORD + 1 : stop - WORD + 1]
            return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)

        def correct(scores: Array, row: int, start: int, stop: int) -> Array:
            if learned is None or self.network is None:
                return scores
            return scores + learned[row, ..., start - self.network.radius : stop - self.network.radius]

        def signal(m: int, start: int, stop: int) -> Array:
            shifts = range(0, widths[m], WORD - self.order)
            parts = [look_up(self.signals[m][i], start - shift, stop - shift) for i, shift in enumerate(shifts)]
            scores = correct(functools.reduce(jnp.add, parts), m, start, stop)
            for end, shift in ((0, -widths[0]), (len(widths) - 1, 1)):
                if m == end:
                    cut_off = whole & (codes[..., start + shift : stop + shift] == OUTSIDE)
                    scores = jnp.where(cut_off, -jnp.inf, scores)
            return scores

        def gap(m: int, start: int, stop: int) -> Array:
            return correct(look_up(self.spacers[m], start, stop), len(widths) + m, start, stop)

        return signal, gap


def _words(codes: Array) -> Array:
    """Every WORD bases as a number. The loop keeps XLA from computing them again inside each look-up."""
    letters, count = jnp.minimum(codes, UNKNOWN).astype(jnp.int32), codes.shape[-1] - WORD + 1
    empty = jnp.zeros((*codes.shape[:-1], count), jnp.int32)
    return lax.fori_loop(0, WORD, lambda i, word: 5 * word + lax.dynamic_slice_in_dim(letters, i, count, -1), empty)


def _with_unknowns(odds: Array, order: int) -> Array:
    """(n, 4^k, 4) to (n, 5^(k + 1)). An unknown base scores 0, and in a context it takes the mean over the four."""
    xp = odds.__array_namespace__()
    odds = odds.reshape(len(odds), *(4,) * (order + 1))
    for axis in range(1, order + 1):
        odds = xp.concatenate([odds, odds.mean(axis, keepdims=True)], axis)
    return xp.concatenate([odds, xp.zeros_like(odds[..., :1])], -1).reshape(len(odds), 5 ** (order + 1))
