"""One step of the hidden process, with the backward kernel that carries statistics along it.

Online EM conditions on the current *position* of the process: its state for an HMM, and the pair
of elapsed time and state for an HSMM.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxhmm.backends.loops import Loops, same
from jaxhmm.engine import forward, logspace
from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.engine.forward import Kernel
from jaxhmm.engine.lattice import Scores, Weights
from jaxhmm.models import HSMM, Model


class Step(NamedTuple):
    """An observation whose probability is evidence * exp(peak). If `peak` is -inf, it was taken as missing."""

    belief: Any  # the filter phi
    peak: Array
    evidence: Array
    kernel: Any  # the backward kernel r: the last position given the new one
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

    def filter(self, loops: Loops, belief: tuple[Array, ...]) -> Array:
        return belief[0]

    def guess(self, loops: Loops, belief: tuple[Array, ...]) -> tuple[Prediction, Array]:
        """A prediction without logarithms, and whether it may have lost something to underflow."""
        joint = belief[0][:, None] * self.transitions
        total = loops.sum(same, joint)
        info = jnp.finfo(total.dtype)
        return Prediction(joint, total, jnp.zeros_like(total)), loops.max(jnp.negative, total) > -(info.tiny**0.5)

    def predict(self, loops: Loops, belief: tuple[Array, ...], started: Array) -> Prediction:
        """The exact prediction, in which each column is scaled by its own best source."""
        _, mantissa, scale = belief
        sources = (logspace.log(mantissa) + scale)[:, None] + logspace.log(self.transitions)
        shift = lax.stop_gradient(loops.max(same, sources))
        joint = jnp.exp(sources - logspace.finite(shift)[None])
        first = logspace.log(self.initial)
        return Prediction(joint, jnp.where(started, loops.sum(same, joint), 1), jnp.where(started, shift, first))

    def step(self, loops: Loops, belief: Any, started: Array, scores: Array, prediction: Prediction) -> Step:
        joint, total, shift = prediction
        kernel = joint * logspace.divide(1, total)[None]
        peak, gain = _gain(loops, shift, scores)
        terms = total * jnp.exp(shift + gain)
        evidence = loops.sum(same, terms)
        norm = logspace.divide(1, evidence)
        moves = jnp.where(np.eye(len(total), dtype=bool)[:, None, :], kernel.T[:, :, None], 0)
        return Step((terms * norm, total * norm, shift + gain), peak, evidence, kernel, moves)

    def carry(self, loops: Loops, kernel: Array, sums: Array) -> Array:
        """Statistics given the last position, to those given the new one."""
        return _mix(loops, kernel, sums)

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
    def of(cls, dynamics: Dynamics) -> SemiMarkov:
        staying = (
            jnp.full_like(dynamics.log_initial, -jnp.inf) if dynamics.log_tail is None else dynamics.log_tail[:, 1]
        )
        return cls(*dynamics.without_empty_visits(), *dynamics.duration_weights(), staying)

    def start(self, window: Array | None) -> Array:
        """The belief is the engine's window: the log-weights of the open segments, without their durations."""
        return jnp.full_like(self.ending, -jnp.inf) if window is None else window

    def filter(self, loops: Loops, window: Array) -> Array:
        return _log_sum(loops, (window + self.lasting).ravel())[1].reshape(window.shape)

    def predict(self, loops: Loops, window: Array, started: Array) -> None:
        """There is no shortcut to choose, so `step` does it all."""

    def step(self, loops: Loops, window: Array, started: Array, scores: Array, prediction: None) -> Step:
        weights = Weights(self.initial, self.lasting, self.transitions, self.ending, self.lasting, self.staying)
        seen = Scores(jnp.zeros_like(scores))  # the belief holds the last observation already
        after, kernel = forward.advance(weights, window, seen, functools.partial(_log_sum, loops))
        after = jnp.where(started, after, forward.start(weights)[0])
        assert kernel.age is not None
        assert kernel.tail is not None
        tail = jnp.where(started, kernel.tail, jnp.array([[0], [1]], window.dtype))  # the first segment arrives
        age, kernel = kernel.age, kernel._replace(tail=tail)

        def on_entry(moves: Array) -> Array:
            return _aged(kernel, moves, jnp.zeros((len(window), *moves.shape), moves.dtype))

        eye = jnp.eye(len(scores), dtype=window.dtype)
        moves = (
            on_entry(jnp.where(started, 0, eye)),
            on_entry(kernel.state.T[:, :, None] * eye[:, None, :]),
            on_entry(kernel.state.T[:, None, :] * age[None]),
            jnp.pad(tail[0][None, :, None] * eye[None], ((len(window) - 1, 0), (0, 0), (0, 0))),
        )
        predicted = loops.log_sum(same, after + self.lasting)
        peak, gain = _gain(loops, predicted, scores)
        evidence = loops.sum(same, jnp.exp(predicted + gain))
        return Step(after + (gain - logspace.finite(logspace.log(evidence)))[None], peak, evidence, kernel, moves)

    def carry(self, loops: Loops, kernel: Kernel, sums: Array) -> Array:
        assert kernel.age is not None
        ended = loops.sum(lambda row, share: _expand(share, row.ndim) * row, sums, kernel.age)
        return _aged(kernel, _mix(loops, kernel.state, ended), sums)

    def counts(self, model: Model, moves: Any, unfinished: Array) -> Dynamics:
        """Unfold empty visits, and share the `unfinished` segment among the durations that it could reach."""
        initial, transitions, ending, staying = moves
        _, unfold = jax.vjp(SemiMarkov.of, model.dynamics())
        return unfold(SemiMarkov(initial, transitions, ending, unfinished, staying))[0]


Process = Any  # either of the two, each with its own kinds of belief and prediction


def of(model: Model) -> Process:
    return SemiMarkov.of(model.dynamics()) if isinstance(model, HSMM) else Markov(model.initial, model.transitions)


def _aged(kernel: Kernel, entering: Array, sums: Array) -> Array:
    """The rows of `sums` one step older, after those of the segments that are `entering`."""
    assert kernel.tail is not None
    rows = jnp.concatenate([entering[None], sums[:-1]])
    last = _expand(kernel.tail[0], entering.ndim) * sums[-1] + _expand(kernel.tail[1], entering.ndim) * rows[-1]
    return jnp.concatenate([rows[:-1], last[None]])


def _gain(loops: Loops, predicted: Array, scores: Array) -> tuple[Array, Array]:
    """The best of `predicted + scores`, and the scores less that; or 0 in their place if none is possible."""
    peak = lax.stop_gradient(loops.max(jnp.add, predicted, scores))
    return peak, jnp.where(peak == -jnp.inf, 0, scores - logspace.finite(peak))


def _log_sum(loops: Loops, terms: Array) -> tuple[Array, Array]:
    """The log-sum over rows, and each row's share of it."""
    shift = logspace.offset(loops.max(same, terms))
    linear = jnp.exp(terms - shift[None])
    total = loops.sum(same, linear)
    return logspace.log(total) + shift, linear * logspace.divide(1, total)[None]


def _mix(loops: Loops, kernel: Array, sums: Array) -> Array:
    return loops.sum(lambda row, shares: _expand(shares, sums.ndim) * row[None], sums, kernel)


def _expand(x: Array, rank: int) -> Array:
    return x.reshape(*x.shape, *(1,) * (rank - x.ndim))
