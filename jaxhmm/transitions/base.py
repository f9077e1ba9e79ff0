"""What a family of transitions provides."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import constraints, parameters, scoring
from jaxhmm._utils import checks
from jaxhmm._utils.linear import product
from jaxhmm.engine import logspace

LEAST_START = 1e-4  # the probability with which a move that is possible starts a fit, at the least


class Transition(scoring.Stepping):
    """The transition matrix after each position, as a function of parameters and of that position's covariates.

    A subclass declares its fields with `jaxhmm.parameter`, and gives `num_states`, `num_inputs` and `log_matrices`.
    That is enough for inference, sampling, `fit_em` and `fit_gradient`.

    Example:
        >>> class Sticky(jh.transitions.Transition):
        ...     stay: jax.Array = jh.parameter(jh.constraints.PROBABILITY)
        ...     num_states, num_inputs = 3, 0
        ...     def log_matrices(self, inputs):
        ...         matrix = jax.numpy.where(np.eye(3, dtype=bool), self.stay, (1 - self.stay) / 2)
        ...         return jax.numpy.tile(jax.numpy.log(matrix), (len(inputs), 1, 1))
        >>> jh.num_parameters(jh.HMM([1, 0, 0], Sticky(0.9), jh.emissions.Poisson([1.0, 5.0, 9.0])))
        4
    """

    @property
    @abc.abstractmethod
    def num_states(self) -> int:
        """K."""

    @property
    @abc.abstractmethod
    def num_inputs(self) -> int:
        """P, which is 0 for a matrix that does not vary."""

    @abc.abstractmethod
    def log_matrices(self, inputs: Array) -> Array:
        """(N, K, K) log-probabilities from row to column, for `inputs` (N, P). A move that cannot happen has -inf."""

    def check_inputs(self, name: str, inputs: Array | np.ndarray, ignored: Array | np.ndarray) -> None:
        """Raise an error if finite `inputs` (..., P) are of no use, other than at the `ignored` positions (...)."""

    def possible_moves(self) -> np.ndarray:
        """(K, K) which moves can happen."""
        with jax.ensure_compile_time_eval():
            return np.asarray(self._at_ones()) > -np.inf

    def in_equilibrium(self, inputs: Array) -> Array:
        """The covariates whose matrices give a stationary start, for a sequence that has these."""
        return inputs

    @classmethod
    def like(cls, states: int, inputs: np.ndarray) -> Self:
        """A family with all moves possible, for these (N, P) `inputs`, so that `initialize` can take the class."""
        raise NotImplementedError(f"{cls.__name__} cannot be built from data alone; pass an instance of it")

    def resembling(self, matrix: np.ndarray, inputs: np.ndarray | None) -> Self:
        """A start for a fit: a family of this structure whose matrices, at these `inputs`, are about this one."""
        return self

    def statistics(self, inputs: Array, counts: Array) -> tuple[Array, ...]:
        """Sums over N positions, from their `inputs` (N, P) and expected moves (N, K, K): see `jaxhmm.scoring`."""
        chart = scoring.Offsets(self)
        slopes, log_probs = jax.jacfwd(lambda x: (chart.at(x[None]).log_matrices(inputs),) * 2, has_aux=True)(
            chart.zeros()[0]
        )
        slopes = jnp.where((log_probs > -jnp.inf)[..., None], slopes, 0)
        visits = jnp.broadcast_to(counts.sum(-1, keepdims=True), counts.shape)
        weights = visits * jnp.exp(log_probs), visits / self.num_states
        information, reach = (product("nijq,nijr->qr", x[..., None] * slopes, slopes) for x in weights)
        return product("nij,nijq->q", counts - weights[0], slopes), information, reach, counts.sum()

    def m_step(self, statistics: tuple[Array, ...], free: Self) -> Self:
        """A family that fits `statistics` better. `free` has a mask in each field, of the entries that may change."""
        gradient, information, reach, moves = statistics
        local = scoring.Quadratic(gradient[None], information[None], logspace.divide(reach, moves)[None])
        return scoring.Offsets(self).step(local, free)

    def along(self, inputs: Array) -> Array:
        """`log_matrices` for `inputs` (..., P) of any rank."""
        flat = inputs.reshape(math.prod(inputs.shape[:-1]), inputs.shape[-1])
        found, shape = self.log_matrices(flat), (self.num_states,) * 2
        checks.shape(f"{type(self).__name__}.log_matrices(inputs)", found, (len(flat), *shape))
        return found.reshape(*inputs.shape[:-1], *shape)

    def check_rows(self) -> None:
        """Raise an error unless a user's own family gives probabilities, for covariates of 1."""
        if not type(self).__module__.startswith("jaxhmm.") and checks.is_concrete(self):
            with jax.ensure_compile_time_eval():
                matrix = jnp.exp(self._at_ones())
            constraints.check(f"exp({type(self).__name__}.log_matrices(1))", matrix, constraints.SIMPLEX_OR_ZERO)

    def _at_ones(self) -> Array:
        return self.along(jnp.ones(self.num_inputs, checks.float_type(*parameters.floats(self))))


@dataclasses.dataclass(frozen=True)
class Recipe[Family: Transition]:
    """What `initialize` needs of a class of transitions, with its options chosen."""

    like: Callable[[int, np.ndarray], Family]
