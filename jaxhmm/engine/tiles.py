"""Running a recursion over a batch: the layout of its arrays, and its rules for `vmap` and derivatives.

A recursion sees a *tile* of sequences, along the last axis of every array. They are aligned at
their ends, so that the last segment is read off the final carry, and their positions are cut into
(chunks, blocks, positions of a block).
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxhmm.engine.deferred import Deferred
from jaxhmm.engine.fusion import CHUNK_BYTES
from jaxhmm.engine.lattice import Lattice, Scores, Weights
from jaxhmm.engine.loops import FUSED, PLAIN, Loops

Output = tuple[Array, Any, Any]  # a value for each sequence, then Weights and Scores or None
Recursion = Callable[[Loops, Weights, Scores], Output]
Route = Callable[[Lattice, Array | None], Output]  # takes a lattice and lengths

LANES = 64  # LLVM unrolls shorter loops before it can vectorise them
LARGEST_WINDOW = 4096  # rows times states. LANES larger ones would not fit the cache
MARKOV_BLOCK = 8


class Layout(NamedTuple):
    lanes: int  # sequences in a tile
    states: int  # with padding
    time: tuple[int, int, int]


def transformable(route: Route, recursion: Recursion) -> Route:
    """`route`, which is the fastest way to the results of `recursion`, with rules for transformations.

    Under `vmap` the mapped axis joins the batch. Derivatives are taken through `recursion`, in plain loops.
    """

    @custom_vmap
    def run(lattice: Lattice, lengths: Array | None) -> Output:
        return route(lattice, lengths)

    @run.def_vmap
    def run_mapped(size: int, mapped: list[Any], *arguments: Any) -> Any:
        batch = arguments[0].scores.emissions.shape[int(mapped[0].scores.emissions)]

        def merge(x: Array, is_mapped: bool, shared: bool = True) -> Array:
            if not is_mapped and len(x) == 1 and shared:
                return x
            shape = x.shape[1 + is_mapped :]
            return jnp.broadcast_to(x, (size, batch, *shape)).reshape(size * batch, *shape)

        (weights, scores), lengths = arguments
        weights = jax.tree.map(merge, weights, mapped[0].weights)
        scores, lengths = jax.tree.map(
            functools.partial(merge, shared=False), (scores, lengths), (mapped[0].scores, mapped[1])
        )
        output = jax.tree.map(lambda x: x.reshape(size, batch, *x.shape[1:]), run(Lattice(weights, scores), lengths))
        return output, jax.tree.map(lambda _: True, output)

    @jax.custom_jvp
    def function(lattice: Lattice, lengths: Array | None) -> Output:
        return run(lattice, lengths)

    @function.defjvp
    def differentiate(primals: Any, tangents: Any) -> Any:
        return jax.jvp(lambda lattice: over_tiles(recursion, PLAIN, lattice, primals[1]), primals[:1], tangents[:1])

    return function


def lanes_for(batch: int, states: int, semi_markov: bool) -> int:
    """Whether a CPU should vectorise over LANES sequences or over the states of one: the cheaper, as measured."""
    alone = min(1.35 * _padded(states), 24) if semi_markov else 1.2 * _padded(states) + 22
    return LANES if -(-batch // LANES) * LANES * states < batch * alone else 1


def _padded(states: int) -> int:
    return 4 if states <= 4 else -(-states // 8) * 8


def _layout(loops: Loops, lattice: Lattice) -> Layout:
    (batch, length, states), weights = lattice.scores.emissions.shape, lattice.weights
    semi_markov = weights.durations is not None
    rows = weights.closing.shape[1] if semi_markov else MARKOV_BLOCK
    width = weights.durations.shape[1] - rows if semi_markov else MARKOV_BLOCK
    lanes = lanes_for(batch, states, semi_markov) if loops is FUSED else batch
    if loops is FUSED and (lanes == 1 or rows * states > LARGEST_WINDOW):
        lanes, states = 1, _padded(states)
    # A chunk replays a window for each block, stores one window, and prepares the weights anew.
    block_bytes = max(rows, width**2 * semi_markov) * states * lanes * lattice.scores.emissions.dtype.itemsize
    longest = max(CHUNK_BYTES // block_bytes, -(-max(rows, states, 64) // width))
    blocks = -(-length // width)
    even = (n for n in range(longest, longest // 2, -1) if length % (n * width) == 0)  # these need no padded copy
    chunks = -(-blocks // next(even, longest))
    return Layout(lanes, states, (chunks, -(-blocks // chunks), width))


def over_tiles(recursion: Recursion, loops: Loops, lattice: Lattice, lengths: Array | None) -> Output:
    """Run `recursion` on a batch."""
    batch = lattice.scores.emissions.shape[0]
    layout = _layout(loops, lattice)
    tiles = -(-batch // layout.lanes)

    def to_tiles(x: Array) -> Array:
        x = jnp.pad(x, [(0, tiles * layout.lanes - batch)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(tiles, layout.lanes, *x.shape[1:])

    def run_tile(own: Any) -> Output:
        weights = Weights(*(w if mine is None else mine for w, mine in zip(lattice.weights, own[0], strict=True)))
        return _run_tile(recursion, loops, layout, Lattice(weights, own[1]), own[2])

    if tiles * layout.lanes == batch and tiles == 1:
        return _run_tile(recursion, loops, layout, lattice, lengths)
    unshared = jax.tree.map(lambda x: x if len(x) > 1 else None, lattice.weights)
    output = lax.map(run_tile, jax.tree.map(to_tiles, (unshared, lattice.scores, lengths)))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:batch], output)


def _run_tile(recursion: Recursion, loops: Loops, layout: Layout, lattice: Lattice, lengths: Array | None) -> Output:
    _, length, states = lattice.scores.emissions.shape
    span = layout.time[0] * layout.time[1] * layout.time[2]
    first = span - (jnp.full(1, length) if lengths is None else lengths)

    def resize(x: Array, size: int, fill: float, axes: int) -> Array:
        """Pad or crop the last `axes` axes, which run over states."""
        return lax.pad(
            x,
            jnp.asarray(fill, x.dtype),
            [(0, size - n, 0) if i >= x.ndim - axes else (0, 0, 0) for i, n in enumerate(x.shape)],
        )

    def shift(x: Array, by: Array, size: int, fill: float) -> Array:
        """`size` positions of each sequence, delayed `by` some."""
        rest = [(0, 0, 0)] * (x.ndim - 2)
        if lengths is None:
            return lax.pad(x, jnp.asarray(fill, x.dtype), [(0, 0, 0), (size - x.shape[1], 0, 0), *rest])
        x = lax.pad(x, jnp.asarray(fill, x.dtype), [(0, 0, 0), (span, span, 0), *rest])
        return jax.vmap(lambda x, by: lax.dynamic_slice_in_dim(x, span - by, size))(x, by)

    def enter(x: Array, axes: int, timed: bool) -> Array:
        x = shift(x, first, span, -jnp.inf) if timed else x
        x = resize(x, layout.states, -jnp.inf, min(axes, x.ndim - 1 - timed))
        x = jnp.moveaxis(x, 0, -1)
        return x.reshape(*layout.time, *x.shape[1:]) if timed else x

    def leave(x: Array, axes: int, timed: bool) -> Array:
        x = jnp.moveaxis(x.reshape(span, *x.shape[3:]) if timed else x, -1, 0)
        x = resize(x, states, 0, min(axes, x.ndim - 1 - timed))
        return shift(x, -first, length, 0) if timed else x

    def convert(arrays: Any, function: Callable[..., Array]) -> Any:
        def one(path: Any, x: Array) -> Array:
            return function(
                x, 2 if path[0].name in ("transitions", "arrivals", "entries") else 1, isinstance(arrays, Scores)
            )

        return jax.tree.map_with_path(one, arrays)

    def evaluate(chunk: tuple[Array, Array]) -> Array:
        found = emissions.function(chunk[0].reshape(-1, 1)).T  # XLA vectorises this order of axes best
        found = jnp.moveaxis(found.reshape(states, *layout.time[1:], -1), 0, 2)
        padding = [(0, 0), (0, 0), (0, layout.states - states), (0, 0)]
        return jnp.pad(jnp.where(chunk[1], found, -jnp.inf), padding, constant_values=-jnp.inf)

    emissions, since = lattice.scores.emissions, (jnp.arange(span)[:, None] - first).reshape(*layout.time, -1)
    deferred = isinstance(emissions, Deferred)
    scores = convert(lattice.scores._replace(emissions=None if deferred else emissions), enter)._replace(
        first=since == 0
    )
    if deferred:
        observations = jnp.moveaxis(shift(emissions.observations, first, span, 0), 0, -1).reshape(*layout.time, 1, -1)
        scores = scores._replace(emissions=Deferred((observations, since[..., None, :] >= 0), evaluate, states))
    initial = "initial" if lattice.weights.entries is None else "entries"  # the recursions take their shapes from it
    weights = convert(lattice.weights, enter)
    weights = weights._replace(
        **{initial: jnp.broadcast_to(x := getattr(weights, initial), (*x.shape[:-1], layout.lanes))}
    )
    total, weights, scores = recursion(loops, weights, scores)
    return total, convert(weights, leave), convert(scores, leave)
