"""Drawing a segmentation from the posterior.

For a semi-Markov model the forward pass draws, for each position and state, how long a segment that ends there has
lasted. The walk back then draws only states, so memory is O(T K).
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxhmm.engine import causal, likelihood, logspace, rescaled
from jaxhmm.engine.calls import call, settle
from jaxhmm.engine.causal import Position, Process
from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.engine.inference import lattice_of
from jaxhmm.engine.lattice import Lattice, Scores, Weights
from jaxhmm.engine.loops import Loops, fastest, pick, same
from jaxhmm.engine.tiles import Output, over_tiles, transformable


class Path(NamedTuple):
    """A segmentation.

    Attributes:
        path: (..., T) the states; -1 in padding, and for an impossible sequence.
        ends: (..., T) whether a segment ends at t.
    """

    path: Array
    ends: Array


def sample_path(dynamics: Dynamics, key: Array, log_emissions: ArrayLike, lengths: ArrayLike | None = None) -> Path:
    """One draw from the posterior for each sequence. The other arguments are those of `log_prob`."""
    seeds = jax.random.bits(key, (*jnp.shape(log_emissions)[:-2], 2), jnp.uint32)
    sample = _sample_states if dynamics.log_durations is None else _sample_segments
    return call(sample, lax.stop_gradient(dynamics), Scores(lax.stop_gradient(log_emissions)), lengths, seeds)


def _uniforms(seeds: Array, shape: tuple[int, ...], dtype: Any, batch_axis: int) -> Array:
    keys = jax.random.wrap_key_data(seeds, impl="threefry2x32")
    return 1 - jax.vmap(lambda key: jax.random.uniform(key, shape, dtype), out_axes=batch_axis)(keys)


def _sample_states(dynamics: Dynamics, scores: Scores, lengths: Array | None, seeds: Array) -> Path:
    uniforms = _uniforms(seeds, scores.emissions.shape[1:2], scores.emissions.dtype, 0)
    total, _, found = _walks(lattice_of(dynamics, scores._replace(uniforms=uniforms)), lengths)
    path = jnp.where(settle(total, scores, lengths)[:, None] > -jnp.inf, found.emissions - 1, -1)
    return Path(path, (path >= 0) & (path != jnp.pad(path[:, 1:], ((0, 0), (0, 1)), constant_values=-1)))


def _walk(linear: bool, loops: Loops, weights: Weights, scores: Scores) -> Output:
    """A Markov model's walk back. It gives each position's state plus 1, which leaves 0 for padding."""
    scale, last, trace = likelihood.forward(linear, loops, weights, scores, True)
    constant = jnp.exp(weights.transitions) if linear else weights.transitions

    def step(chances: Array, inputs: tuple[Scores, Array]) -> Any:
        position, before = inputs
        state = loops.draw(chances, position.uniforms)
        column = pick((position.arrivals if constant is None else constant).swapaxes(0, 1), state)
        return before * column if linear else loops.relative(before + column), state + 1

    inputs = scores._replace(emissions=None), trace if linear else trace[0]
    _, path = loops.over_positions(step, loops.relative(last), inputs, reverse=True)
    return scale.restore(logspace.total(last, 0)), None, Scores(path)


def _route(linear: bool, lattice: Lattice, lengths: Array | None) -> Output:
    return over_tiles(functools.partial(_walk, linear), fastest(), lattice, lengths)


_walks = transformable(functools.partial(rescaled.or_logs, _route), functools.partial(_walk, False))


def _sample_segments(dynamics: Dynamics, scores: Scores, lengths: Array | None, seeds: Array) -> Path:
    process, positions = causal.prepare(dynamics, scores, lengths)
    (length, states, batch), dtype = positions.emissions.shape, process.start.dtype
    uniforms = _uniforms(seeds, (length, 3), dtype, -1)
    last = positions.active & ~jnp.pad(positions.active[1:], ((0, 1), (0, 0)))
    closing = process.lasting if dynamics.censored else process.ending
    closing += 0 if dynamics.log_final is None else dynamics.log_final[None, :, None]

    start = (
        jnp.broadcast_to(process.start, (len(closing), states, batch)),
        jnp.full((states, batch), length + len(closing), jnp.int32),
    )
    _, (ends, durations) = causal.scan(_forward, (process, closing), start, (positions, last, uniforms))
    inputs = positions._replace(emissions=None), last, uniforms, ends, durations
    _, (path, is_end) = causal.scan(_backward, process, (jnp.zeros(batch, jnp.int32),) * 2, inputs, reverse=True)
    total = settle(jnp.where(last[:, None], ends, -jnp.inf).max((0, 1)), scores, lengths)
    shown = positions.active & (total > -jnp.inf)[None]
    return Path(jnp.where(shown, path, -1).T, (shown & is_end).T)


def _forward(loops: Loops, constants: tuple[Process, Array]) -> Callable[..., Any]:
    process, closing = constants
    moves, rows = process.moves(loops), len(closing)

    def step(carry: tuple[Array, Array], inputs: tuple[Position, Array, Array]) -> Any:
        (window, oldest), (position, last, uniforms) = carry, inputs
        seen = process.observe(loops, window, position)
        weights = seen.window + jnp.where(last, closing, process.ending)
        row = loops.draw(loops.relative(weights), uniforms[0])
        after = process.advance(moves, window, seen, position)
        if process.staying is None:
            return (after, oldest), (loops.log_sum(same, weights), row + 1)
        stayed = uniforms[1] <= jnp.exp(seen.window[-1] + process.staying - logspace.finite(after[-1]))
        drawn = jnp.where(row == rows - 1, oldest, row + 1)
        return (after, jnp.where(stayed, oldest + 1, rows)), (loops.log_sum(same, weights), drawn)

    return step


def _backward(loops: Loops, process: Process) -> Callable[..., Any]:
    def step(carry: tuple[Array, Array], inputs: Any) -> Any:
        (after, left), (position, last, uniforms, ends, durations) = carry, inputs
        matrix = position.departures if process.transitions is None else process.transitions
        onward = jnp.take_along_axis(matrix, after[None, None], 1, mode="clip")[:, 0]
        drawn, ending = loops.draw(loops.relative(ends + jnp.where(last, 0, onward)), uniforms[2]), last | (left == 0)
        state = jnp.where(ending, drawn, after)
        left = jnp.where(ending, jnp.take_along_axis(durations, drawn[None], 0, mode="clip")[0], left) - 1
        return (state, left), (state, ending)

    return step
