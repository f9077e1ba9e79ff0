"""Durations with a free probability for each length."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm._utils import checks
from jaxhmm._utils.checks import Numbers
from jaxhmm.constraints import PROBABILITY, SIMPLEX, normalise
from jaxhmm.durations.base import Duration, extend, log_tail, tail_rate
from jaxhmm.engine import logspace
from jaxhmm.engine.dynamics import MAX_DURATION
from jaxhmm.parameters import Field, Parameter, parameter


class Table(Duration):
    """Any distribution on 0, 1, ..., D steps, with an optional geometric tail.

    Attributes:
        probs: (K, D + 1); `probs[k, d]` is the probability that state k lasts d steps. Rows sum to 1.
        tail: (K,) or None. With it, the last column is the probability of lasting D steps or more,
            and from then on a segment ends with probability `tail[k]` at each step. 1 means no tail.

    Example:
        >>> durations = jh.durations.Table(probs=[[0.0, 0.2, 0.8]], tail=[0.5])
        >>> np.asarray(durations.probabilities(3), float).round(2).tolist()
        [[0.0, 0.2, 0.4, 0.2]]
    """

    probs: Parameter = parameter(SIMPLEX)
    tail: Field[Numbers | None, Array | None] = parameter(PROBABILITY, default=None)
    grows: bool = eqx.field(default=False, static=True, kw_only=True, repr=False)  # whether a fit may add columns

    def check_shapes(self) -> None:
        checks.shape("probs", self.probs, ("K", "D + 1"))
        if not 1 <= self.probs.shape[1] - 1 <= MAX_DURATION:
            raise ValueError(
                f"probs must have columns for 0 to D steps, with 1 <= D <= {MAX_DURATION}, got {self.probs.shape}"
            )
        if self.tail is not None:
            checks.shape("tail", self.tail, self.probs.shape[:1])

    @classmethod
    def like(cls, mean: np.ndarray, max_duration: int) -> Self:
        steps = np.arange(max_duration + 1)
        lasting = (1 - 1 / mean[:, None]) ** (steps - 1.0) + 1e-3 * (1 - steps / (max_duration + 1))
        probs = np.where(steps > 0, -np.diff(lasting, append=0), 0)
        return cls(probs / probs.sum(1, keepdims=True), 1 / mean)

    @property
    def num_states(self) -> int:
        return len(self.probs)

    @property
    def limits(self) -> np.ndarray:
        return np.full(self.num_states, self.probs.shape[1] - 1)

    def grown(self, longest: int) -> Self | None:
        return self.edit(probs=jnp.exp(extend(*self.log_table(), longest)[0])) if self.grows else None

    def log_table(self) -> tuple[Array, Array | None]:
        return logspace.log(self.probs), None if self.tail is None else log_tail(self.tail)

    def m_step(self, counts: Array, tail_counts: Array | None, free: Self) -> Self:
        tail = None if self.tail is None or tail_counts is None else tail_rate(tail_counts, self.tail)
        return self.edit(probs=normalise(counts, self.probs, free.probs), tail=tail)
