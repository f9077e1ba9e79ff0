"""The padded window of open segments, newest first, which a semi-Markov scan carries.

It advances by a block of W positions at a time. Segments that were open when a block began are
*old*: their share of all W positions is one Toeplitz product. Those that start inside the block are
*recent*, and are summed in the log domain. The window's last row, the *tail*, gathers the segments
that have outgrown it. Emission scores are only ever added to a segment's weight, never taken from a
prefix sum, so an impossible observation removes just the segments that cover it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.engine import logspace
from jaxhmm.engine.lattice import Weights
from jaxhmm.engine.loops import Loops, Sliding, Term, larger, same
from jaxhmm.engine.product import Factor, Flow, product, share


class Recent(NamedTuple):
    """The block so far. Its `rows` fill from the last, so that they end up newest first."""

    rows: Array
    elapsed: Array  # the emissions, which the old segments have yet to receive
    slot: Array  # the row of the newest segment

    def begin(self, starts: Array) -> "Recent":
        slot = self.slot - 1
        rows = lax.dynamic_update_index_in_dim(self.rows, starts, slot, 0, allow_negative_indices=False)
        return Recent(rows, self.elapsed, slot)

    def emit(self, emissions: Array) -> "Recent":
        return Recent(self.rows + emissions, self.elapsed + emissions, self.slot)


class Window:
    """The duration weights, and what is done to a window with them."""

    def __init__(self, loops: Loops, weights: Weights):
        self.loops, self.lingering = loops, weights.lingering
        self.rows = len(weights.closing)
        self.width = len(weights.durations) - self.rows
        head, later = weights.durations[: self.width], weights.durations[1:]
        self._recent = jnp.concatenate([jnp.full_like(head, -jnp.inf), head])
        self._old = Factor.of(later, loops.max(same, later))  # old row r ends at position j with later[r + j]
        self._possible = loops.max(same, Sliding(later, self.width)) > -jnp.inf
        # A row that can no longer end must not set the scale for the others.
        longer = loops.scan(lambda best, row: (larger(best, row),) * 2, later[-1], later, reverse=True)[1][: self.rows]
        self._alive = jnp.where(longer > -jnp.inf, 0, longer)

    def empty(self, like: Array) -> Recent:
        rows = jnp.full((self.width, *like.shape), -jnp.inf, like.dtype)
        return Recent(rows, jnp.zeros_like(like), jnp.int32(self.width))

    def recent_durations(self, slot: Array) -> Array:
        """The weight with which each recent row ends now."""
        return lax.dynamic_slice_in_dim(self._recent, self.width - slot, self.width, allow_negative_indices=False)

    def old_ends(self, window: Array) -> tuple[Array, Array]:
        """The old segments that end at each position of the block, and the best that are still open."""
        alive = window + self._alive
        ends = product(self.loops, alive, self._old, lambda table: Sliding(table, self.width), self._possible)
        return ends, self.loops.max(same, alive)

    def advance(self, window: Array, recent: Recent) -> Array:
        """The window at the end of a block."""
        kept = window[: -self.width - 1] + recent.elapsed
        return jnp.concatenate([recent.rows, kept, (self._tail(window) + recent.elapsed)[None]])

    def retreat(self, window: Array, pending: Array) -> Array:
        """The posterior mass of `window`'s segments that outlast the block, from that of the window after it."""
        oldest = window[-self.width - 1 :]
        if self.lingering is None:
            lingered = jnp.zeros_like(oldest)
        else:
            lingered = share(oldest, self.lingering, logspace.finite(self._tail(window)), pending[-1])
        return jnp.concatenate([pending[self.width : -1], lingered])

    def old_flow(self, window: Array, ends: Array, mass: Array) -> Flow:
        """The posterior `mass` of `old_ends`, on its way back to the window."""
        return Flow.of(self.loops, window + self._alive, self._old, ends, mass)

    def by_row(self, flow: Flow) -> Array:
        return flow.to_source(self.loops, self._old, lambda table: Sliding(table, self.rows))

    def by_duration(self, flow: Flow) -> Array:
        """The flow's counts of the durations 2, 3, ..."""

        def add_up(term: Term, window: Array, weights: Array, *targets: Array) -> Array:
            nothing = jnp.full_like(window[: self.width - 1], -jnp.inf if term is share else 0)
            shifted = Sliding(jnp.concatenate([nothing, window, nothing]), len(weights))
            return self.loops.sum(lambda row, *rest: term(row, weights, *rest), shifted, *(x[::-1] for x in targets))

        return flow.total(self.loops, self._old, add_up)

    def _tail(self, window: Array) -> Array:
        if self.lingering is None:
            return jnp.full_like(window[0], -jnp.inf)
        return self.loops.log_sum(jnp.add, window[-self.width - 1 :], self.lingering)
