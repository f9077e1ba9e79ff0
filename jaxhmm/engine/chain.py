"""Left-to-right chains, which need no scan over positions.

A chain is M signals of fixed lengths with a gap of variable length between each two. Its scores are log-odds
against the background that lies on both sides, so everything outside the chain weighs 1.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxhmm._utils import checks
from jaxhmm.engine.chain_gaps import cross, cross_best
from jaxhmm.engine.dynamics import Dynamics

Track = Callable[[int, int, int], Array]  # (m, start, stop) -> (..., stop - start) scores of signal or gap m


class Chain(eqx.Module):
    """The lengths of a chain's segments. Weights are logarithms, and need not be normalised.

    Attributes:
        log_gaps: M - 1 arrays (D + 1,), each with its own D, for a gap lasting 0, 1, ..., D positions.
        widths: The M signals' lengths.
        anchor: The signal whose last position stands for the position of the chain.

    Example:
        >>> chain = jh.engine.Chain((np.log([0.5, 0.5]),), widths=(2, 1), anchor=1)
        >>> chain.scores(np.zeros((2, 8)), np.zeros((1, 8))).shape
        (8,)
    """

    log_gaps: tuple[Array, ...]
    widths: tuple[int, ...] = eqx.field(static=True)
    anchor: int = eqx.field(static=True)

    def __check_init__(self) -> None:
        if len(self.log_gaps) != len(self.widths) - 1:
            raise ValueError(f"log_gaps must hold one array fewer than widths, got {len(self.log_gaps)}")
        for width in self.widths:
            checks.count("each of widths", width, 1)
        for gap in self.log_gaps:
            checks.shape("each of log_gaps", gap, ("D + 1",))
            if checks.is_concrete(gap):
                checks.require("log_gaps", gap, np.asarray(gap) < np.inf, "be finite or -inf")
        if self.anchor not in range(len(self.widths)):
            raise ValueError(f"anchor must be from 0 to {len(self.widths) - 1}, got {self.anchor!r}")

    @property
    def reach(self) -> tuple[int, int]:
        """How many positions the chain can cover before its own position, and after it."""
        gaps, split = [len(gap) - 1 for gap in self.log_gaps], self.anchor + 1
        return sum(self.widths[:split]) + sum(gaps[: split - 1]) - 1, sum(self.widths[split:]) + sum(gaps[split - 1 :])

    def scores(self, log_signals: ArrayLike, log_gap_emissions: ArrayLike) -> Array:
        """The log of the summed weight of the placements, within the sequence, whose anchor ends at each t.

        The softmax over t is the posterior of the anchor's end, and derivatives are expected counts.

        Args:
            log_signals: (..., M, T) the score of each signal if it ends at t.
            log_gap_emissions: (..., M - 1, T) the score of each position within each gap.

        Returns:
            (..., T), which is -inf where the chain does not fit.
        """
        shape, count = jnp.shape(log_signals), len(self.widths)
        if len(shape) < 2 or shape[-2] != count:
            raise ValueError(f"log_signals must have shape (..., {count}, T), got {shape}")
        checks.shape("log_gap_emissions", log_gap_emissions, (*shape[:-2], count - 1, shape[-1]))
        for name, x in (("log_signals", log_signals), ("log_gap_emissions", log_gap_emissions)):
            if checks.is_concrete(x):
                checks.require(name, x, np.asarray(x) < np.inf, "be finite or -inf")
        return _scores(self, log_signals, log_gap_emissions)

    def sweep(self, signal: Track, gap: Track, start: int, stop: int, best: bool = False) -> Array:
        """`scores` from `start` to `stop`, asking only for the stretch of each track that it needs.

        With `best` it is the weight of the best placement, whose derivative by `log_gaps` marks its gaps' lengths.
        """
        carry = cross_best if best else cross

        def ending(m: int, start: int, stop: int) -> Array:
            """Signals 0 to m, with m ending at t."""
            if m == 0:
                return signal(m, start, stop)
            lengths = self.log_gaps[m - 1]
            span = start - self.widths[m] - len(lengths) + 1, stop - self.widths[m]
            return signal(m, start, stop) + carry(ending(m - 1, *span), gap(m - 1, *span), lengths)

        def following(m: int, start: int, stop: int) -> Array | float:
            """All that comes after signal m, if it ends at t."""
            if m == len(self.log_gaps):
                return 0.0
            lengths, width = self.log_gaps[m], self.widths[m + 1]
            last = stop + len(lengths) - 1
            rest = signal(m + 1, start + width, last + width) + following(m + 1, start + width, last + width)
            return carry(rest[..., ::-1], gap(m, start + 1, last + 1)[..., ::-1], lengths)[..., ::-1]

        return ending(self.anchor, start, stop) + following(self.anchor, start, stop)

    def general(self, log_signals: ArrayLike, log_gap_emissions: ArrayLike) -> tuple[Dynamics, Array, Array]:
        """The same model for the general scan: its dynamics, `log_emissions` and `log_segment_ends`.

        Of the 2M + 1 states the first and last are the background, which lasts at least one position, and signal
        m is state 2m + 1. So its likelihood sums `scores` over the placements that touch neither end.
        """
        signals, gaps = jnp.swapaxes(log_signals, -1, -2), jnp.swapaxes(log_gap_emissions, -1, -2)
        states, longest = 2 * len(self.widths) + 1, max([*self.widths, *(len(gap) for gap in self.log_gaps)])
        durations = jnp.full((states, longest + 1), -jnp.inf, signals.dtype)
        durations = durations.at[np.arange(1, states, 2), np.array(self.widths)].set(0).at[:: states - 1, 1:].set(0)
        for m, gap in enumerate(self.log_gaps):
            durations = durations.at[2 * m + 2, : len(gap)].set(gap)
        identity = jnp.log(jnp.eye(states, dtype=signals.dtype))
        tail = jnp.zeros((states, 2), signals.dtype).at[1:-1, 1].set(-jnp.inf)
        onward = jnp.log(jnp.eye(states, k=1, dtype=signals.dtype))
        zeros = jnp.zeros((*signals.shape[:-1], states), signals.dtype)
        dynamics = Dynamics(identity[0], onward, durations, tail, identity[-1], censored=False)
        return dynamics, zeros.at[..., 2:-1:2].set(gaps), zeros.at[..., 1::2].set(signals)


@jax.jit
def _scores(chain: Chain, signals: Array, gaps: Array) -> Array:
    dtype = checks.float_type(signals, gaps, *chain.log_gaps)
    chain, signals, gaps = jax.tree.map(lambda x: x.astype(dtype), (chain, signals, gaps))
    length, margin = signals.shape[-1], max(chain.reach) + 1
    if not length:
        return signals[..., 0, :]
    fits = np.arange(length) + 1 >= np.array(chain.widths)[:, None]

    def track(x: Array, outside: float) -> Track:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(margin, margin)], constant_values=outside)
        return lambda m, start, stop: x[..., m, start + margin : stop + margin]

    signals = jnp.where(jnp.broadcast_to(fits, signals.shape), signals, -jnp.inf)
    return chain.sweep(track(signals, -jnp.inf), track(gaps, 0), 0, length)
