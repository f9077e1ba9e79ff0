"""Running a recursion over a batch, a tile at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.backends.cpu.fused import FUSED, FusedLoops
from jaxhmm.backends.cpu.layout import Layout, Tile
from jaxhmm.backends.cpu.problem import Positions, Problem, Tables
from jaxhmm.backends.cpu.spans import Spans
from jaxhmm.backends.tuning import LANES

# Each sequence's log-weight and whether it is exact; Tables or None; and a named tuple of arrays over time, or None.
Output = tuple[tuple[Array, Array], Any, Any]
Recursion = Callable[[FusedLoops, Tables, Positions], Output]
Tiles = Callable[[Recursion, Problem], Output]  # `over_tiles`, for one batch


class Decoded(NamedTuple):
    """A path."""

    labels: Array  # (T,) each state plus 1, which leaves 0 for padding
    ends: Array | None = None  # (T,) None in a Markov model, whose segments end where the state changes


class Filtered(NamedTuple):
    """A `Filter`'s arrays over time."""

    log_probs: Any
    states: Any
    predicted: Any


def over_tiles(recursion: Recursion, problem: Problem, lengths: Array | None, spans: Spans | None) -> Output:
    """Run `recursion` on a batch. With `spans`, each sequence is a tile of its own."""
    batch, layout = problem.scores.emissions.shape[0], Layout.of(problem, LANES if spans else 1)
    rows = layout.lanes // layout.spans
    tiles = -(-batch // rows)

    def to_tiles(x: Array) -> Array:
        x = jnp.pad(x, [(0, tiles * rows - batch)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(tiles, rows, *x.shape[1:])

    def run_tile(own: Any) -> Output:
        weights = Tables(*(w if mine is None else mine for w, mine in zip(problem.weights, own[0], strict=True)))
        tile, loops = Tile(layout, Problem(weights, own[1]), own[2]), spans and dataclasses.replace(spans)
        (total, exact), counts, found = recursion(loops or FUSED, tile.weights, tile.scores)
        if loops:
            assert loops.last is None or tile.span == tile.length
            total, exact = total[-1:], exact[-1:] & loops.joined & jnp.isfinite(total[-1:])
            found = jax.tree.map(lambda x: jnp.where(loops.counted, x, jnp.zeros_like(x)), found)
        return (total, exact), tile.leave(counts), tile.leave(found)

    own = jax.tree.map(lambda x: x if len(x) > 1 else None, problem.weights), problem.scores, lengths
    if rows == batch:
        return run_tile(own)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:batch], lax.map(run_tile, jax.tree.map(to_tiles, own)))
