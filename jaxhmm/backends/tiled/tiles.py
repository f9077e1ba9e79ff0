"""Running a recursion over a batch, a tile at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.backends.tiled.layout import Layout, Tile
from jaxhmm.backends.tiled.loops import Loops
from jaxhmm.backends.tiled.problem import Positions, Problem, Tables

Output = tuple[Any, Any, Any]  # values for each sequence; Tables or None; a named tuple of arrays over time, or None
Recursion = Callable[[Loops, Tables, Positions], Output]


class Decoded(NamedTuple):
    """A path."""

    labels: Array  # (T,) each state plus 1, which leaves 0 for padding
    ends: Array | None = None  # (T,) None in a Markov model, whose segments end where the state changes


def over_tiles(recursion: Recursion, loops: Loops, problem: Problem, lengths: Array | None) -> Output:
    """Run `recursion` on a batch."""
    batch = problem.scores.emissions.shape[0]
    layout = Layout.of(loops, problem)
    tiles = -(-batch // layout.lanes)

    def to_tiles(x: Array) -> Array:
        x = jnp.pad(x, [(0, tiles * layout.lanes - batch)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(tiles, layout.lanes, *x.shape[1:])

    def run_tile(own: Any) -> Output:
        weights = Tables(*(w if mine is None else mine for w, mine in zip(problem.weights, own[0], strict=True)))
        return _run_tile(recursion, loops, layout, Problem(weights, own[1]), own[2])

    if tiles * layout.lanes == batch and tiles == 1:
        return _run_tile(recursion, loops, layout, problem, lengths)
    unshared = jax.tree.map(lambda x: x if len(x) > 1 else None, problem.weights)
    output = lax.map(run_tile, jax.tree.map(to_tiles, (unshared, problem.scores, lengths)))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:batch], output)


def _run_tile(recursion: Recursion, loops: Loops, layout: Layout, problem: Problem, lengths: Array | None) -> Output:
    tile = Tile(layout, problem, lengths)
    total, weights, scores = recursion(loops, tile.weights, tile.scores)
    return total, tile.leave(weights), tile.leave(scores)
