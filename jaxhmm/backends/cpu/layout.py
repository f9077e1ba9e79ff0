"""How a tile of sequences is laid out for a recursion, and the way there and back.

The sequences lie along the last axis of every array. They are aligned at their ends, so that the last segment is read
off the final carry, and their positions are cut into (chunks, blocks, positions of a block).
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.backends.cpu.problem import Problem, Tables
from jaxhmm.backends.deferred import Deferred, Pending
from jaxhmm.backends.tuning import CHUNK_BYTES, LARGEST_WINDOW, MARKOV_BLOCK, lanes_for, padded_states


class Layout(NamedTuple):
    lanes: int
    states: int  # with padding
    time: tuple[int, int, int]
    spans: int  # the lanes that one sequence takes: 1, or all

    @classmethod
    def of(cls, problem: Problem, spans: int) -> Layout:
        (batch, length, states), weights = problem.scores.emissions.shape, problem.weights
        semi_markov = weights.durations is not None
        rows = weights.closing.shape[1] if semi_markov else MARKOV_BLOCK
        width = weights.durations.shape[1] - rows if semi_markov else MARKOV_BLOCK
        lanes, length = spans if spans > 1 else lanes_for(batch, states, semi_markov), -(-length // spans)
        if spans == 1 and (lanes == 1 or rows * states > LARGEST_WINDOW):
            lanes, states = 1, padded_states(states)
        # A chunk replays a window for each block, stores one window, and prepares the weights anew.
        block_bytes = max(rows, width**2 * semi_markov) * states * lanes * problem.scores.emissions.dtype.itemsize
        longest = max(CHUNK_BYTES // block_bytes, -(-max(rows, states, 64) // width))
        blocks = -(-length // width)
        even = (n for n in range(longest, longest // 2, -1) if length % (n * width) == 0)  # these need no padded copy
        chunks = -(-blocks // next(even, longest))
        return cls(lanes, states, (chunks, -(-blocks // chunks), width), spans)


class Tile:
    """The sequences of one tile. Its `weights` and `scores` are in the layout, and `leave` takes results out of it."""

    def __init__(self, layout: Layout, problem: Problem, lengths: Array | None):
        emissions, self.span = problem.scores.emissions, layout.spans * math.prod(layout.time)
        self.layout, self.ragged, (_, self.length, self.states) = layout, lengths is not None, emissions.shape
        self.first = self.span - (jnp.full(1, self.length) if lengths is None else lengths)
        since = (jnp.arange(self.span).reshape(layout.spans, -1).T - self.first).reshape(*layout.time, -1)
        self.scores = _each(self._enter, problem.scores._replace(emissions=None))._replace(
            emissions=self._defer(emissions, since >= 0) if isinstance(emissions, Deferred) else self._enter(emissions),
            first=since == 0,
        )
        weights = _each(self._enter, problem.weights)
        # The recursions take the shape of their carry from this.
        self.weights = weights._replace(initial=jnp.broadcast_to(weights.initial, (layout.states, layout.lanes)))

    def leave(self, results: Any) -> Any:
        """Results with the batch axis first and without what was added to them."""

        def one(x: Array, state_axes: int, timed: bool) -> Array:
            x = jnp.moveaxis(x, -1, 0)
            x = x.reshape(-1, self.span, *x.shape[4:]) if timed else x[self.layout.spans - 1 :]
            x = _resize(x, min(state_axes, x.ndim - 1 - timed), self.states, 0)
            return self._delay(x, -self.first, self.length, 0) if timed else x

        return _each(one, results)

    def _enter(self, x: Array, state_axes: int = 1, timed: bool = True) -> Array:
        x = self._delay(x, self.first, self.span, -jnp.inf) if timed else x
        x = _resize(x, min(state_axes, x.ndim - 1 - timed), self.layout.states, -jnp.inf)
        return jnp.moveaxis(x.reshape(-1, *self.layout.time, *x.shape[2:]) if timed else x, 0, -1)

    def _defer(self, emissions: Deferred, started: Array) -> Pending:
        def scores(observations: Array, started: Array) -> Array:
            found = emissions.function(None, observations.ravel()).T  # XLA vectorises this order of axes best
            found = jnp.moveaxis(found.reshape(self.states, *observations.shape), 0, 2)
            padding = (0, 0), (0, 0), (0, self.layout.states - self.states), (0, 0)
            return jnp.pad(jnp.where(started[:, :, None], found, -jnp.inf), padding, constant_values=-jnp.inf)

        return Pending(scores, (self._enter(emissions.observations), started))

    def _delay(self, x: Array, by: Array, size: int, fill: float) -> Array:
        """`size` positions of each sequence, delayed `by` some."""
        rest = [(0, 0, 0)] * (x.ndim - 2)
        if not self.ragged:
            return lax.pad(x, jnp.asarray(fill, x.dtype), [(0, 0, 0), (size - x.shape[1], 0, 0), *rest])
        x = lax.pad(x, jnp.asarray(fill, x.dtype), [(0, 0, 0), (self.span, self.span, 0), *rest])
        return jax.vmap(lambda x, by: lax.dynamic_slice_in_dim(x, self.span - by, size))(x, by)


def _each(function: Callable[[Array, int, bool], Array], arrays: Any) -> Any:
    """Map over a named tuple. `function` is also told how many axes run over states, and if one runs over time."""

    def one(path: Any, x: Array) -> Array:
        state_axes = 2 if path[0].name in ("transitions", "arrivals") else 1
        return function(x, state_axes, not isinstance(arrays, Tables))

    return jax.tree.map_with_path(one, arrays)


def _resize(x: Array, axes: int, size: int, fill: float) -> Array:
    """Pad or crop the last `axes` axes."""
    edges = [(0, size - n if i >= x.ndim - axes else 0, 0) for i, n in enumerate(x.shape)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), edges)
