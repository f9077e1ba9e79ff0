"""Running a recursion over a batch, a tile at a time, and its rules for `vmap` and derivatives."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxhmm.engine.lattice import Lattice, Scores, Weights
from jaxhmm.engine.layout import Layout, Tile
from jaxhmm.engine.loops import PLAIN, Loops

Output = tuple[Array, Any, Any]  # a value for each sequence, then Weights and Scores or None
Recursion = Callable[[Loops, Weights, Scores], Output]
Route = Callable[[Lattice, Array | None], Output]  # takes a lattice and lengths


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


def over_tiles(recursion: Recursion, loops: Loops, lattice: Lattice, lengths: Array | None) -> Output:
    """Run `recursion` on a batch."""
    batch = lattice.scores.emissions.shape[0]
    layout = Layout.of(loops, lattice)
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
    tile = Tile(layout, lattice, lengths)
    total, weights, scores = recursion(loops, tile.weights, tile.scores)
    return total, tile.leave(weights), tile.leave(scores)
