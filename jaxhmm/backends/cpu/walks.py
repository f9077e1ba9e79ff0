"""Drawing a segmentation from the posterior.

For a semi-Markov model the forward pass draws, for each position and state, how long a segment that ends there has
lasted. The walk back then draws only states, so memory is O(T K).
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxhmm.backends.cpu import causal, likelihood
from jaxhmm.backends.cpu.causal import Position, Process
from jaxhmm.backends.cpu.fused import FUSED, FusedLoops, pick, stepwise
from jaxhmm.backends.cpu.problem import Positions, Problem, Tables
from jaxhmm.backends.cpu.tiles import Decoded, Output, Tiles
from jaxhmm.backends.loops import same
from jaxhmm.engine import logspace
from jaxhmm.engine.lattice import Lattice


def sample(linear: bool, tiles: Tiles, lattice: Lattice) -> tuple[tuple[Array, Array], Decoded]:
    """Each sequence's likelihood, or a bound that is finite if that is, with whether it is exact; and a path."""
    if lattice.weights.ending is not None:
        return _sample_segments(FUSED, lattice)
    totals, _, found = tiles(functools.partial(_walk, linear), Problem.of(lattice))
    return totals, found


def _walk(linear: bool, loops: FusedLoops, weights: Tables, scores: Positions) -> Output:
    """A Markov model's walk back."""
    scale, last, trace, exact = likelihood.forward(linear, loops, weights, scores, True)
    constant = jnp.exp(weights.transitions) if linear else weights.transitions

    def step(chances: Array, inputs: tuple[Positions, Array]) -> Any:
        position, before = inputs
        state = loops.draw(chances, position.uniforms)
        column = pick((position.arrivals if constant is None else constant).swapaxes(0, 1), state)
        return before * column if linear else loops.relative(before + column), state + 1

    inputs = scores._replace(emissions=None), trace if linear else trace[0]
    _, path = loops.sweep(stepwise(step, reverse=True), loops.relative(last), inputs, reverse=True)
    return (scale.plus(logspace.total(last, 0)), exact), None, Decoded(path)


def _sample_segments(loops: FusedLoops, lattice: Lattice) -> tuple[tuple[Array, Array], Decoded]:
    process, window, positions = causal.prepare(lattice)
    assert lattice.scores.uniforms is not None
    closing, uniforms = (jnp.moveaxis(x, 0, -1) for x in (lattice.weights.closing, lattice.scores.uniforms))
    last = positions.active & ~jnp.pad(positions.active[1:], ((0, 1), (0, 0)))

    start = window, jnp.full(window.shape[1:], len(window), jnp.int32)
    _, (ends, durations) = causal.scan(loops, _forward, (process, closing), start, (positions, last, uniforms))
    inputs, nothing = (positions._replace(emissions=None), last, uniforms, ends, durations), start[1][0] * 0
    _, (path, is_end) = causal.scan(loops, _backward, process, (nothing, nothing), inputs, reverse=True)
    total = jnp.where(last[:, None], ends, -jnp.inf).max((0, 1))
    found = Decoded(jnp.where(positions.active, path + 1, 0).T, (positions.active & is_end).T)
    return (total, jnp.ones(total.shape, bool)), found


def _forward(loops: FusedLoops, constants: tuple[Process, Array]) -> Callable[..., Any]:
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


def _backward(loops: FusedLoops, process: Process) -> Callable[..., Any]:
    def step(carry: tuple[Array, Array], inputs: Any) -> Any:
        (after, left), (position, last, uniforms, ends, durations) = carry, inputs
        matrix = position.departures if process.transitions is None else process.transitions
        onward = jnp.take_along_axis(matrix, after[None, None], 1, mode="clip")[:, 0]
        drawn, ending = loops.draw(loops.relative(ends + jnp.where(last, 0, onward)), uniforms[2]), last | (left == 0)
        state = jnp.where(ending, drawn, after)
        left = jnp.where(ending, jnp.take_along_axis(durations, drawn[None], 0, mode="clip")[0], left) - 1
        return (state, left), (state, ending)

    return step
