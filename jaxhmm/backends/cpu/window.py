"""The padded window of open segments, newest first, which a semi-Markov scan carries.

It advances by a block of W positions at a time. Segments that were open when a block began are
*old*: their share of all W positions is one Toeplitz product. Those that start inside the block are
*recent*, and are summed one by one. The window's last row, the *tail*, gathers the segments
that have outgrown it. Emission scores are only ever added to a segment's weight, never taken from a
prefix sum, so an impossible observation removes just the segments that cover it.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.backends.cpu.domains import Domain
from jaxhmm.backends.cpu.problem import Tables
from jaxhmm.backends.cpu.product import share
from jaxhmm.backends.loops import Sliding, Term, same


class Recent(NamedTuple):
    """The block so far. Its `rows` fill from the last, so that they end up newest first."""

    rows: Array
    elapsed: Array  # the emissions, which the old segments have yet to receive
    slot: Array  # the row of the newest segment

    def begin(self, starts: Array) -> Recent:
        slot = self.slot - 1
        rows = lax.dynamic_update_index_in_dim(self.rows, starts, slot, 0, allow_negative_indices=False)
        return Recent(rows, self.elapsed, slot)

    def emit(self, domain: Domain, emissions: Array) -> Recent:
        return Recent(domain.times(self.rows, emissions), domain.times(self.elapsed, emissions), self.slot)


class Window:
    """The duration weights, and what is done to a window with them."""

    def __init__(self, domain: Domain, weights: Tables):
        loops = domain.loops
        self.domain, self.loops, self.lingering = domain, loops, weights.lingering
        self.rows = len(weights.closing)
        self.width = len(weights.durations) - self.rows
        head, later = weights.durations[: self.width], weights.durations[1:]
        self._recent = jnp.concatenate([jnp.full_like(head, domain.zero), head])
        self._old = domain.factor(later, loops.max(same, later))  # old row r ends at position j with later[r + j]
        self._possible = loops.max(same, Sliding(later, self.width)) > domain.zero
        self._alive = weights.alive > domain.zero

    def empty(self, like: Array) -> Recent:
        rows = jnp.full((self.width, *like.shape), self.domain.zero, like.dtype)
        return Recent(rows, jnp.full_like(like, self.domain.one), jnp.int32(self.width))

    def recent_durations(self, slot: Array) -> Array:
        """The weight with which each recent row ends now."""
        return lax.dynamic_slice_in_dim(self._recent, self.width - slot, self.width, allow_negative_indices=False)

    def alive(self, window: Array) -> Array:
        """Without the rows that lead nowhere, which must not set the scale for the others."""
        return jnp.where(self._alive, window, self.domain.zero)

    def old_ends(self, window: Array) -> Array:
        """The old segments that end at each position of the block."""
        return self.domain.product(window, self._old, lambda table: Sliding(table, self.width), self._possible)

    def advance(self, window: Array, recent: Recent) -> Array:
        """The window at the end of a block."""
        kept, tail = (self.domain.times(x, recent.elapsed) for x in (window[: -self.width - 1], self._tail(window)))
        return jnp.concatenate([recent.rows, kept, tail[None]])

    def retreat(self, window: Array, pending: Array) -> Array:
        """The posterior mass of `window`'s segments that outlast the block, from that of the window after it."""
        oldest = window[-self.width - 1 :]
        if self.lingering is None:
            lingered = jnp.zeros_like(oldest)
        else:
            lingered = self.domain.sharing(self._tail(window), pending[-1])(oldest, self.lingering)
        return jnp.concatenate([pending[self.width : -1], lingered])

    def old_flow(self, window: Array, ends: Array, mass: Array) -> Any:
        """The posterior `mass` of `old_ends`, on its way back to the window."""
        return self.domain.flow(window, self._old, ends, mass)

    def by_row(self, flow: Any) -> Array:
        return flow.to_source(self.loops, self._old, lambda table: Sliding(table, self.rows))

    def by_duration(self, flow: Any) -> Array:
        """The flow's counts of the durations 2, 3, ..."""

        def add_up(term: Term, window: Array, weights: Array, *targets: Array) -> Array:
            nothing = jnp.full_like(window[: self.width - 1], -jnp.inf if term is share else 0)
            shifted = Sliding(jnp.concatenate([nothing, window, nothing]), len(weights))
            return self.loops.sum(lambda row, *rest: term(row, weights, *rest), shifted, *(x[::-1] for x in targets))

        return flow.to_weights(self.loops, self._old, add_up)

    def _tail(self, window: Array) -> Array:
        nothing = jnp.full_like(window[0], self.domain.zero)
        if self.lingering is None:
            return nothing
        return self.domain.dot(window[-self.width - 1 :], self.lingering, nothing)
