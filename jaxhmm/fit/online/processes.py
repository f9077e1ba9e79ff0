"""One step of the hidden process, with the backward kernel that carries statistics along it.

Online EM conditions on the current *position* of the process: its state for an HMM, and the pair
of elapsed time and state for an HSMM.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxhmm.engine import Dynamics, logspace
from jaxhmm.engine.loops import fastest, same
from jaxhmm.models import HSMM, Model

MOST_POSITIONS = 4096  # the statistics of an HSMM grow as the square of states times durations


class Step(NamedTuple):
    """An observation whose probability is evidence * exp(peak). If `peak` is -inf, it was taken as missing."""

    belief: Any
    peak: Array
    evidence: Array
    carry: Callable[[Array], Array]  # statistics given the last position, to those given the new one
    moves: Any  # the moves that this step made, given the new position


class Prediction(NamedTuple):
    """The weights joint[i, j] * exp(shift[j]) of the last state and the next; their sums over i are `total`."""

    joint: Array
    total: Array
    shift: Array


class Markov(NamedTuple):
    """Its belief is the filter, and the same as mantissa * exp(scale), which keeps a state that is far behind."""

    initial: Array
    transitions: Array

    def start(self, window: Array | None) -> tuple[Array, ...]:
        """The belief before any data: none, or that of a stationary `window`."""
        zeros = jnp.zeros_like(self.initial)
        return (zeros,) * 3 if window is None else (jnp.exp(window[0]), jnp.exp(window[0]), zeros)

    def filter(self, belief: tuple[Array, ...]) -> Array:
        return belief[0]

    def guess(self, belief: tuple[Array, ...]) -> tuple[Prediction, Array]:
        """A prediction without logarithms, and whether it may have lost something to underflow."""
        joint = belief[0][:, None] * self.transitions
        total = fastest().sum(same, joint)
        info = jnp.finfo(total.dtype)
        return Prediction(joint, total, jnp.zeros_like(total)), fastest().max(jnp.negative, total) > -(info.tiny**0.5)

    def predict(self, belief: tuple[Array, ...], started: Array) -> Prediction:
        """The exact prediction, in which each column is scaled by its own best source."""
        loops, (_, mantissa, scale) = fastest(), belief
        sources = (logspace.log(mantissa) + scale)[:, None] + logspace.log(self.transitions)
        shift = lax.stop_gradient(loops.max(same, sources))
        joint = jnp.exp(sources - logspace.finite(shift)[None])
        first = logspace.log(self.initial)
        return Prediction(joint, jnp.where(started, loops.sum(same, joint), 1), jnp.where(started, shift, first))

    def step(self, belief: Any, started: Array, scores: Array, prediction: Prediction) -> Step:
        joint, total, shift = prediction
        kernel = joint * logspace.divide(1, total)[None]
        peak, gain = _gain(shift, scores)
        terms = total * jnp.exp(shift + gain)
        evidence = fastest().sum(same, terms)
        norm = logspace.divide(1, evidence)
        moves = jnp.where(np.eye(len(total), dtype=bool)[:, None, :], kernel.T[:, :, None], 0)
        return Step((terms * norm, total * norm, shift + gain), peak, evidence, lambda sums: _mix(kernel, sums), moves)

    def counts(self, model: Model, moves: Array, unfinished: Array) -> Dynamics:
        return Dynamics(jnp.zeros_like(self.initial), moves)


class SemiMarkov(NamedTuple):
    """Log-weights with the empty visits summed out. The last of the D rows holds all longer segments too."""

    initial: Array
    transitions: Array
    ending: Array
    lasting: Array
    staying: Array

    @classmethod
    def of(cls, dynamics: Dynamics) -> "SemiMarkov":
        staying = (
            jnp.full_like(dynamics.log_initial, -jnp.inf) if dynamics.log_tail is None else dynamics.log_tail[:, 1]
        )
        return cls(*dynamics.without_empty_visits(), *dynamics.duration_weights(dynamics.longest), staying)

    def start(self, window: Array | None) -> Array:
        """The belief is the engine's window: the log-weights of the open segments, without their durations."""
        return jnp.full_like(self.ending, -jnp.inf) if window is None else window

    def filter(self, window: Array) -> Array:
        return _log_sum((window + self.lasting).ravel())[1].reshape(window.shape)

    def predict(self, window: Array, started: Array) -> None:
        """There is no shortcut to choose, so `step` does it all."""

    def step(self, window: Array, started: Array, scores: Array, prediction: None) -> Step:
        loops = fastest()
        ends, by_age = _log_sum(window + self.ending)
        starts, by_state = _log_sum(ends[:, None] + self.transitions)
        aged = jnp.concatenate([jnp.where(started, starts, self.initial)[None], window[:-1]])
        oldest, (arrived, stayed) = _log_sum(jnp.stack([aged[-1], window[-1] + self.staying]))

        def age(entering: Array, older: Array, lingering: Array) -> Array:
            rows = jnp.concatenate([entering[None], older])
            last = _expand(arrived, entering.ndim) * rows[-1] + _expand(stayed, entering.ndim) * lingering
            return jnp.concatenate([rows[:-1], last[None]])

        def carry(sums: Array) -> Array:
            ended = loops.sum(lambda row, share: _expand(share, row.ndim) * row, sums, by_age)
            return age(_mix(by_state, ended), sums[:-1], sums[-1])

        def on_entry(moves: Array) -> Array:
            return age(moves, jnp.zeros((len(window) - 1, *moves.shape), moves.dtype), jnp.zeros_like(moves))

        eye, nothing = (
            jnp.eye(len(starts), dtype=window.dtype),
            jnp.zeros((len(window) - 1, *by_state.shape), window.dtype),
        )
        moves = (
            on_entry(jnp.where(started, 0, eye)),
            on_entry(by_state.T[:, :, None] * eye[:, None, :]),
            on_entry(by_state.T[:, None, :] * by_age[None]),
            age(jnp.zeros_like(eye), nothing, eye),
        )
        after = jnp.concatenate([aged[:-1], oldest[None]])
        predicted = loops.log_sum(same, after + self.lasting)
        peak, gain = _gain(predicted, scores)
        evidence = loops.sum(same, jnp.exp(predicted + gain))
        return Step(after + (gain - logspace.finite(logspace.log(evidence)))[None], peak, evidence, carry, moves)

    def counts(self, model: Model, moves: Any, unfinished: Array) -> Dynamics:
        """Unfold empty visits, and share the `unfinished` segment among the durations that it could reach."""
        initial, transitions, ending, staying = moves
        _, unfold = jax.vjp(SemiMarkov.of, model.dynamics())
        return unfold(SemiMarkov(initial, transitions, ending, unfinished, staying))[0]


Process = Any  # either of the two, each with its own kinds of belief and prediction


def of(model: Model) -> Process:
    if not isinstance(model, HSMM):
        return Markov(model.initial, model.transitions)
    process = SemiMarkov.of(model.dynamics())
    if process.ending.size > MOST_POSITIONS:
        raise ValueError(
            f"online EM takes an HSMM with states x longest duration up to {MOST_POSITIONS}, "
            f"got {process.ending.size}; give the durations a geometric tail sooner"
        )
    return process


def _gain(predicted: Array, scores: Array) -> tuple[Array, Array]:
    """The best of `predicted + scores`, and the scores less that; or 0 in their place if none is possible."""
    peak = lax.stop_gradient(fastest().max(jnp.add, predicted, scores))
    return peak, jnp.where(peak == -jnp.inf, 0, scores - logspace.finite(peak))


def _log_sum(terms: Array) -> tuple[Array, Array]:
    """The log-sum over rows, and each row's share of it."""
    loops = fastest()
    shift = logspace.offset(loops.max(same, terms))
    linear = jnp.exp(terms - shift[None])
    total = loops.sum(same, linear)
    return logspace.log(total) + shift, linear * logspace.divide(1, total)[None]


def _mix(kernel: Array, sums: Array) -> Array:
    return fastest().sum(lambda row, shares: _expand(shares, sums.ndim) * row[None], sums, kernel)


def _expand(x: Array, rank: int) -> Array:
    return x.reshape(*x.shape, *(1,) * (rank - x.ndim))
