"""The hidden process as log-weights, and the folding of its special structure into what the recursions read."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.engine import logspace
from jaxhmm.engine.lattice import Lattice, Scores, Weights

MAX_DURATION = 100_000


class Dynamics(eqx.Module):
    """Everything about a model but its emissions. Weights are logarithms, and need not be normalised.

    The derivative of `log_prob` by each field is the expected number of times that weight is used.

    Attributes:
        log_initial: (K,), or (..., K) if each sequence has its own transitions too.
        log_transitions: (K, K), from row to column, or (T - 1, K, K) with one matrix for each step, or
            (..., T - 1, K, K) with those of each sequence.
        log_durations: (K, D + 1), for lasting 0, 1, ..., D steps. None for a hidden Markov model.
        log_tail: (K, 2) or None. With it, the last column of `log_durations` is for lasting D steps
            or more, and from then on a segment ends (column 0) or goes on (column 1) at each step.
        log_final: (K,) or None: the weight of the last segment's state.
        censored: Whether a last segment of d steps weighs P(duration >= d) rather than P(duration = d).
        in_progress: Whether the first segment began before the data, so that d more steps of it weigh P(duration >= d).
        empty_visits: Whether a duration of 0 is possible. False ignores that column, and compiles sooner.

    Example:
        >>> dynamics = jh.engine.Dynamics(np.log([0.5, 0.5]), np.log([[0.9, 0.1], [0.2, 0.8]]))
        >>> jh.engine.posterior(dynamics, np.zeros((5, 2))).states.shape
        (5, 2)
    """

    log_initial: Array
    log_transitions: Array
    log_durations: Array | None = None
    log_tail: Array | None = None
    log_final: Array | None = None
    censored: bool = eqx.field(default=True, static=True)
    in_progress: bool = eqx.field(default=False, static=True)
    empty_visits: bool = eqx.field(default=True, static=True)

    def __check_init__(self) -> None:
        first, shape = jnp.shape(self.log_initial), jnp.shape(self.log_transitions)
        if not first or not first[-1] or first[:-1] not in ((), shape[:-3]):
            raise ValueError(f"log_initial must have shape (K,) with K >= 1, got {first}")
        states = self.num_states
        if shape[-2:] != (states, states):
            raise ValueError(f"log_transitions must have shape ({states}, {states}) or (T - 1, ...), got {shape}")
        if self.log_final is not None and jnp.shape(self.log_final) != (states,):
            raise ValueError(f"log_final must have shape ({states},), got {jnp.shape(self.log_final)}")
        if self.log_durations is not None:
            shape = jnp.shape(self.log_durations)
            if len(shape) != 2 or shape[0] != states or not 1 < shape[1] <= MAX_DURATION + 1:
                raise ValueError(
                    f"log_durations must have shape ({states}, D + 1) with 1 <= D <= {MAX_DURATION}, got {shape}"
                )
        if self.log_tail is not None and (self.log_durations is None or jnp.shape(self.log_tail) != (states, 2)):
            raise ValueError(f"log_tail needs log_durations, and shape ({states}, 2); got {jnp.shape(self.log_tail)}")
        if self.in_progress and self.log_durations is None:
            raise ValueError("in_progress needs log_durations")

    @property
    def num_states(self) -> int:
        """K."""
        return jnp.shape(self.log_initial)[-1]

    @property
    def longest(self) -> int:
        """D. A Markov model's segments last one step."""
        return 1 if self.log_durations is None else self.log_durations.shape[1] - 1

    def lattice(self, scores: Scores, lengths: Array | None, causal: bool = False) -> Lattice:
        """This process and a batch's (B, T, ...) `scores`, as the recursions read them.

        A segment in progress becomes K more states, unless the lattice is for a filter, which is `causal`.
        """
        if self.in_progress and not causal:
            return self.with_first_segment_apart().lattice(_tile_states(scores), lengths)
        initial, transitions = self.without_empty_visits()
        ending, lasting = (None, None) if self.log_durations is None else self.duration_weights()
        closing = lasting if self.censored else ending
        closing = jnp.zeros((1, self.num_states), initial.dtype) if closing is None else closing
        closing = closing if self.log_final is None else closing + self.log_final[None]
        staying = None if self.log_tail is None else self.log_tail[:, 1]
        weights = jax.tree.map(lambda x: x[None], Weights(initial, closing, transitions, ending, lasting, staying))
        if transitions.ndim > 2:
            (batch, length, states), steps = scores.emissions.shape, transitions.shape[-3]
            moves = jnp.broadcast_to(transitions, (batch, steps, states, states))[:, :length]
            scores = scores._replace(transitions=jnp.pad(moves, ((0, 0), (0, max(length - steps, 0)), (0, 0), (0, 0))))
            weights = weights._replace(initial=jnp.atleast_2d(initial), transitions=None)
        if causal:
            weights = weights._replace(window=self._first_windows(weights.initial))
        return Lattice(weights, scores, lengths)

    def duration_weights(self) -> tuple[Array, Array]:
        """The weights, each (D, K), of lasting exactly and at least 1, 2, ..., D steps."""
        assert self.log_durations is not None
        table = self.log_durations.T[1:]
        last = table[-1:] if self.log_tail is None else table[-1:] + self.log_tail[None, :, 0]
        return jnp.concatenate([table[:-1], last]), logspace.totals_from(table)

    def without_empty_visits(self) -> tuple[Array, Array]:
        """Initial and transition weights that lead to the next non-empty segment, through any empty ones."""
        if self.log_durations is None or not self.empty_visits:
            return self.log_initial, self.log_transitions
        empty = self.log_durations[:, 0]
        initial = jnp.broadcast_to(self.log_initial, (*self.log_transitions.shape[:-3], len(empty)))
        operands = initial, self.log_transitions, empty
        return lax.cond(jnp.all(empty == -jnp.inf), lambda *kept: kept[:2], jax.checkpoint(_sum_out), *operands)

    def remaining_durations(self) -> Array:
        """The `log_durations` of what is left of a segment in progress. A row's weights sum to its mean duration."""
        lasting = self.duration_weights()[1]
        if self.log_tail is not None:
            lasting = lasting.at[-1].add(-self.log_tail[:, 0])
        return jnp.pad(lasting.T, ((0, 0), (1, 0)), constant_values=-jnp.inf)

    def with_first_segment_apart(self) -> Dynamics:
        """The same process, in which K more states hold the segment that is in progress."""
        assert self.log_durations is not None
        never = jnp.full_like(self.log_transitions, -jnp.inf)
        return dataclasses.replace(
            self,
            log_initial=jnp.concatenate([jnp.full_like(self.log_initial, -jnp.inf), self.log_initial], -1),
            log_transitions=jnp.block([[self.log_transitions, never]] * 2),
            log_durations=jnp.concatenate([self.log_durations, self.remaining_durations()]),
            log_tail=None if self.log_tail is None else jnp.concatenate([self.log_tail] * 2),
            log_final=None if self.log_final is None else jnp.concatenate([self.log_final] * 2),
            in_progress=False,
        )

    def first_window(self) -> Array:
        """(D, K) the weights of the segments that have lasted 1, ..., D or more steps at the first position."""
        return self._first_windows(self.without_empty_visits()[0][None])[0]

    def _first_windows(self, initial: Array) -> Array:
        if not self.in_progress:
            return jnp.pad(initial[:, None], ((0, 0), (0, self.longest - 1), (0, 0)), constant_values=-jnp.inf)
        windows = jnp.tile(self.log_initial.reshape(-1, 1, self.num_states), (1, self.longest, 1))
        return windows if self.log_tail is None else windows.at[:, -1].add(-self.log_tail[None, :, 0])


def _tile_states(scores: Scores) -> Scores:
    emissions, segment_ends = jax.tree.map(lambda x: jnp.tile(x, 2), scores[:2])
    return scores._replace(emissions=emissions, segment_ends=segment_ends)


def _sum_out(initial: Array, transitions: Array, empty: Array) -> tuple[Array, Array]:
    """Eliminate each state's empty visits in turn (Kleene's algorithm), which keeps zeros exactly zero."""
    if transitions.ndim == 4:
        return jax.vmap(_sum_out, (0, 0, None))(initial, transitions, empty)
    if transitions.ndim == 3:
        if not len(transitions):
            return initial, transitions
        initials, transitions = jax.vmap(_sum_out, (None, 0, None))(initial, transitions, empty)
        return initials[0], transitions

    def eliminate(weights: Array, state: Array) -> tuple[Array, None]:
        onward = weights[state] + empty[state]
        # Going round a loop of weight p any number of times weighs 1 / (1 - p). A sure loop leads nowhere.
        repeats = -logspace.finite(logspace.log(jnp.maximum(-jnp.expm1(onward[state]), 0)))
        return logspace.add(weights, weights[:, state, None] + repeats + onward[None]), None

    weights = jnp.concatenate([transitions, initial[None]])
    # Two steps to an iteration can alternate between two buffers, where one would copy its own.
    weights, _ = lax.scan(jax.checkpoint(eliminate, prevent_cse=False), weights, jnp.arange(len(empty)), unroll=2)
    return weights[-1], weights[:-1]
