"""The law of the state given the past, or given a little of the future too."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxhmm import checks
from jaxhmm.engine import causal, logspace, markov_linear, rescaled
from jaxhmm.engine.calls import Untimed, call, settle
from jaxhmm.engine.causal import Position, Process
from jaxhmm.engine.deferred import computed
from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.engine.lattice import Lattice, Scores, Weights
from jaxhmm.engine.loops import PLAIN, Loops, fastest
from jaxhmm.engine.tiles import over_tiles, transformable

SMOOTHING_CELLS = 2**21  # what a block of fixed-lag smoothing stores


class Filter(NamedTuple):
    """What is known at each position, without the later ones. It is 0 in padding, and from an impossible position on.

    Attributes:
        log_probs: (..., T) each observation's log-probability given the earlier ones; -inf from an impossible one on.
        states: (..., T, K) the law of the state given the observations up to and including t.
        predicted: (..., T, K) the same given those before t.
        state: What the next call needs, to go on from here.
    """

    log_probs: Array
    states: Array
    predicted: Array
    state: Any


def filter(
    dynamics: Dynamics, log_emissions: ArrayLike, lengths: ArrayLike | None = None, *, state: ArrayLike | None = None
) -> Filter:
    """The causal filter. The data are taken to go on, so `log_final` and `censored` play no part.

    The arguments are those of `log_prob`, but varying transitions need T matrices: one after each position.
    `state` is that of an earlier `Filter`, (..., R, K).
    """
    if state is not None:
        checks.shape("state", state, (*jnp.shape(log_emissions)[:-2], dynamics.longest, len(dynamics.log_initial)))
    return call(_filter, dynamics, Scores(log_emissions), lengths, state, spare_matrices=1)


def smooth(dynamics: Dynamics, log_emissions: ArrayLike, lengths: ArrayLike | None = None, *, lag: int) -> Array:
    """(..., T, K) the law of the state at t given the observations up to t + `lag`. It costs about `lag` filters."""
    checks.count("lag", lag)
    return call(
        _smoother(min(int(lag), max(jnp.shape(log_emissions)[-2] - 1, 0))), dynamics, Scores(log_emissions), lengths
    )


@jax.custom_jvp
def _filter(dynamics: Dynamics, scores: Scores, lengths: Array | None, state: Array | None) -> Filter:
    arguments = dynamics, scores, lengths, state
    if dynamics.log_durations is not None or dynamics.log_transitions.ndim > 2:
        return _filter_logs(*arguments)
    # No later proof would do: `state` must hold every weight that the next call's data could favour.
    return lax.cond(rescaled.needs_no_proof(dynamics.log_transitions), _filter_linear, _filter_logs, *arguments)


_filter.defjvp(lambda primals, tangents: jax.jvp(_filter_logs, primals, tangents))


def _filter_linear(dynamics: Dynamics, scores: Scores, lengths: Array | None, state: Array | None) -> Filter:
    start = dynamics.log_initial[None] if state is None else state[:, 0].astype(dynamics.log_initial.dtype)
    lattice = Lattice(Weights(start, None, dynamics.log_transitions[None]), scores)
    _, after, found = _filter_tiles(lattice, lengths)
    window = after.initial if lengths is None else jnp.where(lengths[:, None] > 0, after.initial, start)
    log_probs = found.first + settle(jnp.zeros_like(window[:, 0]), scores, lengths)[:, None]
    return Filter(log_probs, found.emissions, found.segment_ends, Untimed(window[:, None]))


_filter_tiles = transformable(lambda *x: over_tiles(markov_linear.filter, fastest(), *x), markov_linear.filter)


def _filter_logs(dynamics: Dynamics, scores: Scores, lengths: Array | None, state: Array | None) -> Filter:
    scores = computed(scores)
    process, positions = causal.prepare(dynamics, scores, lengths)
    window = process.start if state is None else jnp.moveaxis(state, 0, -1).astype(process.start.dtype)
    window = jnp.broadcast_to(window, (*window.shape[:2], len(scores.emissions)))
    window, (log_probs, filtered, predicted) = causal.scan(_filter_step, process, window, positions)
    laws = (jnp.where(positions.active[:, None], x, 0) for x in (jnp.exp(filtered), logspace.shares(predicted, 1)))
    states, before = (jnp.moveaxis(x, -1, 0) for x in laws)
    log_probs = log_probs.T + settle(jnp.zeros_like(log_probs[0]), scores, lengths)[:, None]
    return Filter(log_probs, states, before, Untimed(jnp.moveaxis(window, -1, 0)))


def _filter_step(loops: Loops, process: Process) -> Callable[..., Any]:
    moves = process.moves(loops)

    def step(window: Array, position: Position) -> Any:
        seen = process.observe(loops, window, position)
        return process.advance(moves, window, seen, position), (seen.log_prob, seen.filtered, seen.predicted)

    return step


@functools.cache
def _smoother(lag: int) -> Callable[..., Array]:
    return functools.partial(_smooth, lag)


def _smooth(lag: int, dynamics: Dynamics, scores: Scores, lengths: Array | None) -> Array:
    """From the window before each position, the derivative by its scores of the next lag + 1 log-probabilities."""
    process, positions = causal.prepare(dynamics, scores, lengths)
    (length, _, batch), step = positions.emissions.shape, _filter_step(PLAIN, process)
    size = min(max(SMOOTHING_CELLS // ((lag + 1) * process.start.size * batch), 1), length)
    positions = jax.tree.map(lambda x: jnp.pad(x, [(0, size + lag)] + [(0, 0)] * (x.ndim - 1)), positions)

    def look_ahead(window: Array, t: Array) -> Array:
        ahead = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, t, lag + 1), positions)

        def total(first: Array) -> tuple[Array, Array]:
            log_probs = PLAIN.scan(step, window, ahead._replace(emissions=ahead.emissions.at[0].set(first)))[1][0]
            return log_probs.sum(), log_probs.sum(0)

        law, log_prob = jax.grad(total, has_aux=True)(ahead.emissions[0])
        return jnp.where(log_prob == -jnp.inf, 0, law)

    def block(window: Array, start: Array) -> tuple[Array, Array]:
        own = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), positions)
        after, windows = lax.scan(lambda window, position: (step(window, position)[0], window), window, own)
        return after, jax.vmap(look_ahead)(windows, start + jnp.arange(size))

    window = jnp.broadcast_to(process.start, (*process.start.shape[:2], batch))
    laws = lax.scan(block, window, jnp.arange(0, length, size))[1]
    laws = jnp.moveaxis(laws.reshape(-1, *laws.shape[2:])[:length], -1, 0)
    return laws + settle(jnp.zeros(batch, laws.dtype), scores, lengths)[:, None, None]
