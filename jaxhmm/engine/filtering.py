"""The distribution of the state given the past, or given a little of the future too."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.engine import backward, forward, logspace
from jaxhmm.engine.forward import Kernel, Scan
from jaxhmm.engine.lattice import Scores, Weights
from jaxhmm.engine.results import Filter

SMOOTHED_AT_ONCE = 256  # positions


class Seen(NamedTuple):
    """What is known just after an observation."""

    log_prob: Array  # of that observation, given the earlier ones
    predicted: Array  # (D, K) the distribution of the window's cells before it
    filtered: Array  # (D, K) and after it
    kernel: Kernel


def step(weights: Weights, window: Array, inputs: tuple[Scores, Array]) -> tuple[Array, Seen]:
    """The forward step, with the window normalised. It stays as it is unless the second input is True."""
    scores, moves_on = inputs
    emissions, shift = forward.observe(weights, window, scores.emissions)
    before = forward.open_segments(weights, window)
    after = before + emissions[None]
    evidence = logspace.total(after, (0, 1))
    following, kernel = forward.advance(
        weights, window, scores._replace(emissions=emissions - logspace.finite(evidence))
    )
    seen = Seen(shift + evidence, logspace.shares(before, (0, 1)), logspace.shares(after, (0, 1)), kernel)
    return jnp.where(moves_on, following, window), seen


def filter(weights: Weights, scores: Scores, length: Array, scan: Scan = lax.scan) -> Filter[Array]:
    """From `weights.window` on. The result's `state` is the window that meets the next observation."""

    def filter_step(window: Array, inputs: tuple[Scores, Array]) -> Any:
        window, seen = step(weights, window, inputs)
        found = seen.log_prob, seen.filtered.sum(0), seen.predicted.sum(0)
        return window, [jnp.where(inputs[1], x, 0) for x in found]

    inside = jnp.arange(len(scores.emissions), dtype=length.dtype) < length
    window, (log_probs, states, predicted) = scan(filter_step, weights.window, (scores, inside))
    return Filter(log_probs, states, predicted, window)


def smooth(
    weights: Weights, scores: Scores, length: Array, lag: int, scan: Scan = lax.scan, at_once: int = SMOOTHED_AT_ONCE
) -> Array:
    """(T, K) the filter at t + `lag`, or at the last position, taken back to t by the backward step."""
    assert weights.window is not None
    count = len(scores.emissions)
    size = min(max(at_once, lag), count)
    scores = jax.tree.map(lambda x: jnp.pad(x, [(0, size + lag)] + [(0, 0)] * (x.ndim - 1)), scores)

    def smooth_chunk(window: Array, start: Array) -> tuple[Array, Array]:
        def keeping(window: Array, inputs: tuple[Scores, Array]) -> Any:
            following, seen = step(weights, window, inputs)
            return following, (following, seen.filtered, seen.kernel)

        times = start + jnp.arange(size + lag, dtype=start.dtype)
        ahead, continues = _rows(start, size + lag, scores), times < length - 1
        _, (windows, filtered, kernels) = scan(keeping, window, (ahead, continues))

        def retreat(later: Array, distance: Array) -> tuple[Array, None]:
            kernel, moved = _rows(distance, size, (kernels, continues))
            return jnp.where(moved[:, None, None], jax.vmap(backward.retreat)(kernel, later)[0], later), None

        filters = filtered[jnp.clip(jnp.minimum(times[lag:], length - 1) - start, 0)]
        smoothed, _ = lax.scan(retreat, filters, jnp.arange(lag), reverse=True)
        return windows[size - 1], jnp.where(times[:size, None] < length, smoothed.sum(1), 0)

    if size == count:
        return smooth_chunk(weights.window, jnp.zeros_like(length))[1]
    _, states = lax.scan(smooth_chunk, weights.window, jnp.arange(0, count, size, dtype=length.dtype))
    return states.reshape(-1, states.shape[-1])[:count]


def _rows(start: Array, count: int, tree: Any) -> Any:
    return jax.tree.map(functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=count), tree)
