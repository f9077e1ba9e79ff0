"""One step of the hidden process, with the backward kernel that carries statistics along it.

Online EM conditions on the current *position* of the process: its state for an HMM, and the pair
of elapsed time and state for an HSMM.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm.engine import Dynamics, logspace
from jaxhmm.engine.loops import fastest, same
from jaxhmm.models import HSMM, Model

MOST_POSITIONS = 4096  # the statistics of an HSMM grow as the square of states times durations


class Prediction(NamedTuple):
    """Each position has the weight factor * exp(log_base) before the next observation."""

    log_base: Array
    factor: Any
    carry: Callable[[Array], Array]  # statistics given the last position, to those given the next
    moves: Any  # the moves that this step makes, given the next position


class Markov(NamedTuple):
    initial: Array
    transitions: Array

    @property
    def positions(self) -> tuple[int, ...]:
        return self.initial.shape

    @property
    def lasting(self) -> None:
        return None

    def predict(self, log_weights: Array, started: Array) -> Prediction:
        loops = fastest()
        # Each column is scaled by its own best source, so none underflows.
        sources = jnp.where(self.transitions > 0, log_weights[:, None], -jnp.inf)
        shift = loops.max(same, sources)
        joint = jnp.exp(sources - logspace.offset(shift)[None]) * self.transitions
        total = loops.sum(same, joint)
        kernel = joint * logspace.divide(1, total)[None]
        return Prediction(
            jax.lax.stop_gradient(jnp.where(started, shift, jnp.where(self.initial == 0, -jnp.inf, jnp.zeros_like(shift)))),
            jnp.where(started, total, self.initial),
            lambda sums: _mix(kernel, sums),
            jnp.where(np.eye(len(total), dtype=bool)[:, None, :] & started, kernel.T[:, :, None], 0),
        )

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
        assert dynamics.log_durations is not None
        staying = jnp.full_like(dynamics.log_initial, -jnp.inf) if dynamics.log_tail is None else dynamics.log_tail[:, 1]
        return cls(*dynamics.without_empty_visits(), *dynamics.duration_weights(dynamics.log_durations.shape[1] - 1), staying)

    @property
    def positions(self) -> tuple[int, ...]:
        return self.ending.shape

    def predict(self, window: Array, started: Array) -> Prediction:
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

        eye, nothing = jnp.eye(len(starts), dtype=window.dtype), jnp.zeros((len(window) - 1, *by_state.shape), window.dtype)
        moves = (
            on_entry(jnp.where(started, 0, eye)),
            on_entry(by_state.T[:, :, None] * eye[:, None, :]),
            on_entry(by_state.T[:, None, :] * by_age[None]),
            age(jnp.zeros_like(eye), nothing, eye),
        )
        return Prediction(jnp.concatenate([aged[:-1], oldest[None]]), None, carry, moves)

    def counts(self, model: Model, moves: Any, unfinished: Array) -> Dynamics:
        """Unfold empty visits, and share the `unfinished` segment among the durations that it could reach."""
        initial, transitions, ending, staying = moves
        _, unfold = jax.vjp(SemiMarkov.of, model.dynamics())
        return unfold(SemiMarkov(initial, transitions, ending, unfinished, staying))[0]


Process = Markov | SemiMarkov


def of(model: Model) -> Process:
    if not isinstance(model, HSMM):
        return Markov(model.initial, model.transitions)
    process = SemiMarkov.of(model.dynamics())
    if process.ending.size > MOST_POSITIONS:
        raise ValueError(
            f"online EM takes an HSMM with states x longest duration up to {MOST_POSITIONS}, got {process.ending.size}; "
            "give the durations a geometric tail sooner"
        )
    return process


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
