"""What the recursions read and return. Shapes are those of one sequence.

There are K states and T positions. A *segment* is one visit to a state. The scans carry a *window* (D, K), whose row d
holds the open segments that have lasted d + 1 steps; with a geometric tail, the last row holds all longer ones too.
In an HMM every segment lasts one step, so the window is the single row of Rabiner's alpha.
"""

from typing import NamedTuple

from jax import Array


class Weights(NamedTuple):
    """Log-weights that hold at every position, or the expected counts that are the derivatives by them."""

    initial: Array  # (K,) log pi
    closing: Array  # (D, K) of being the last segment
    transitions: Array | None = None  # (K, K) log A, unless it varies
    ending: Array | None = None  # (D, K) log P(duration = d + 1); None in an HMM
    lasting: Array | None = None  # (D, K) log P(duration >= d + 1); None in an HMM
    staying: Array | None = None  # (K,) of one more step in the last row; None without a tail
    window: Array | None = None  # (D, K) where a filter starts, which may be in the middle of a segment


class Scores(NamedTuple):
    """What each position brings. The scores are 0 in padding."""

    emissions: Array  # (T, K) log b(y[t])
    segment_ends: Array | None = None  # (T, K) added to a segment that ends at t
    transitions: Array | None = None  # (T, K, K) log A for the move after t, if it varies
    uniforms: Array | None = None  # (T, 3) in (0, 1], to draw a duration, a tail's step and a state; (T, 1) in an HMM


class Lattice(NamedTuple):
    """A batch of B sequences. Every array has a first axis for them, which in `weights` may have size 1."""

    weights: Weights
    scores: Scores
    lengths: Array | None  # (B,), or None if there is no padding


class Expected(NamedTuple):
    """The likelihood and the posterior's expectations. Those that were not asked for may be None."""

    log_prob: Array
    states: Array | None = None  # (T, K) that position t is in state k
    ends: Array | None = None  # (T, K) that a segment ends at t; in an HMM, that the state changes
    counts: Weights | None = None
    moves: Array | None = None  # (T, K, K) the counts of transitions that vary
