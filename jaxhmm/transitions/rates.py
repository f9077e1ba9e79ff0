"""A Markov chain in continuous time, seen at uneven times."""

import math
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxhmm._utils import checks
from jaxhmm._utils.checks import Numbers
from jaxhmm._utils.linear import product
from jaxhmm.constraints import RATE
from jaxhmm.engine import logspace
from jaxhmm.parameters import Parameter, parameter
from jaxhmm.transitions.base import LEAST_START, Transition

BITS, DIGITS = 8, 6  # a time is counted in ticks of the fastest state, as up to 6 digits of 8 bits
MOST_UNTABLED = 16  # states up to which a lone time goes bit by bit, in a program that compiles sooner
TERMS = 18  # of the exponential series, beyond the K - 1 jumps that it may take to reach a state: 1 / 18! is 2e-16


def _off_diagonal(value: Numbers) -> Numbers:
    rates = checks.numbers("rates", value)
    checks.shape("rates", rates, ("K", "K"))
    checks.shape("rates", rates, rates.shape[:1] * 2)
    return checks.namespace(rates).where(np.eye(len(rates), dtype=bool), 0, rates)


class Rates(Transition):
    """Transitions in continuous time. The matrix after step t is exp(Q inputs[t, column]), for the generator Q.

    A move that no chain of positive rates allows has probability exactly 0, and fitters keep a rate of 0.

    Attributes:
        rates: (K, K); `rates[i, j]` is the number of jumps from i to j per unit of time in i. The diagonal is ignored.
        column: The column of the inputs that holds the time from each observation to the next.

    Example:
        >>> transitions = jh.transitions.Rates([[0, 2.0], [0, 0]])
        >>> np.exp(transitions.log_matrices(np.array([[0.5]]))).astype(float).round(3).tolist()
        [[[0.368, 0.632], [0.0, 1.0]]]
    """

    rates: Parameter = parameter(RATE, prepare=_off_diagonal)
    column: int = eqx.field(default=0, static=True)

    def check_shapes(self) -> None:
        checks.count("column", self.column)

    @property
    def num_states(self) -> int:
        return self.rates.shape[-1]

    @property
    def num_inputs(self) -> int:
        return self.column + 1

    @property
    def columns(self) -> tuple[int]:
        return (self.column,)

    @property
    def generator(self) -> Array:
        """Q: the rates, with a diagonal that makes each row sum to 0."""
        arrays = checks.namespace(self.rates)
        rates = arrays.where(np.eye(self.num_states, dtype=bool), 0, self.rates)
        return rates - arrays.diag(rates.sum(1))

    def check_inputs(self, name: str, inputs: Array | np.ndarray, ignored: Array | np.ndarray) -> None:
        good = (inputs >= 0) | (np.indices(inputs.shape, sparse=True)[-1] != self.column) | ignored[..., None]
        checks.require(
            name,
            inputs,
            good,
            f"hold the time to the next observation in column {self.column}, which cannot be negative",
        )

    def possible_moves(self) -> np.ndarray:
        return (np.asarray(self.rates) > 0) | np.eye(self.num_states, dtype=bool)

    def in_equilibrium(self, inputs: Array) -> Array:
        """Any time gives the same stationary distribution, as long as it is not 0."""
        fastest = lax.stop_gradient(self.rates.sum(-1).max())
        return jnp.full_like(inputs, 1 / jnp.where(fastest > 0, fastest, 1), fastest.dtype)

    @classmethod
    def like(cls, states: int, inputs: np.ndarray) -> Self:
        return cls(np.ones((states, states)))

    def resembling(self, matrix: np.ndarray, inputs: np.ndarray | None) -> Self:
        assert inputs is not None
        rates = np.maximum(matrix, LEAST_START) / (inputs[:, self.column].mean(dtype=float) or 1)
        return self.replace(rates=np.where(self.possible_moves(), rates, 0).astype(self.rates.dtype))

    def log_matrices(self, inputs: Array) -> Array:
        times = jnp.asarray(inputs)[..., self.column]
        dtype = checks.float_type(times, self.rates)
        found = log_expm(jnp.asarray(self.generator, dtype), times.astype(dtype).ravel())
        return found.reshape(*times.shape, *found.shape[1:])


@jax.jit
def log_expm(generator: Array, times: Array) -> Array:
    """(N, K, K) log exp(Q t) for (N,) times. It is NaN for a negative one.

    By uniformisation: with a clock that ticks as fast as the fastest state is left, U = I + Q / clock is a transition
    matrix. Nothing is subtracted after that, so zeros stay exact and tiny probabilities keep their precision. A time of
    n + f ticks, with 0 < f <= 1, has exp(Q t) = exp(Q / clock)^n sum_m Poisson(m; f) U^m.
    """
    clock = lax.stop_gradient(-generator.diagonal().min())
    clock = jnp.where(clock > 0, clock, 1)
    ticks = clock * jnp.where(times < 0, 0, times)
    whole = lax.stop_gradient(jnp.clip(jnp.ceil(ticks) - 1, 0))
    fractions = jnp.append(jnp.where(whole + 1 > whole, ticks - whole, 1), 1)
    brief = _series(jnp.eye(len(generator), dtype=ticks.dtype) + generator / clock, fractions)
    found = _times_power(brief[:-1], brief[-1], whole)
    return jnp.where((times < 0)[:, None, None], jnp.nan, found)


def _series(jumps: Array, fractions: Array) -> Array:
    """(N, K, K) log sum_m Poisson(m; f) U^m, for (N,) f from 0 to 1."""

    def term(last: tuple[Array, Array], m: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        return (last[0] * fractions / m, product("ij,jk->ik", last[1], jumps)), last

    first = jnp.ones_like(fractions), jnp.eye(len(jumps), dtype=jumps.dtype)
    _, terms = lax.scan(term, first, jnp.arange(1, len(jumps) + TERMS, dtype=jumps.dtype))
    found = product("mn,mij->nij", *terms)
    return logspace.log(found / found.sum(-1, keepdims=True))


def _times_power(matrices: Array, base: Array, exponents: Array) -> Array:
    """Each of the (N, K, K) `matrices` times `base` to its own whole power, in logarithms.

    Each digit of the exponents looks its power up in a table, so that N products are made per digit, not per bit.
    """
    size = 2**BITS
    has_bit = np.arange(size)[None] >> np.arange(BITS)[:, None] & 1 == 1
    identities = jnp.broadcast_to(logspace.log(jnp.eye(len(base), dtype=base.dtype)), (size, *base.shape))

    def square(carry: tuple[Array, Array], chosen: Array) -> tuple[tuple[Array, Array], None]:
        table, base = carry
        products = _multiply(jnp.concatenate([table, base[None]]), base[None])
        return (jnp.where(chosen[:, None, None], products[:-1], table), products[-1]), None

    exponents = jnp.minimum(exponents, math.ldexp(0.5, BITS * DIGITS))
    if len(matrices) == 1 and len(base) <= MOST_UNTABLED:
        bits = jnp.floor(exponents[None] / (2.0 ** np.arange(BITS * DIGITS)).astype(base.dtype)[:, None]) % 2 == 1
        return lax.scan(square, (matrices, base), bits)[0][0]

    @jax.checkpoint
    def digit(carry: tuple[Array, Array], unit: Array) -> tuple[tuple[Array, Array], None]:
        left = jnp.floor(exponents / unit)

        def apply(matrices: Array, base: Array) -> tuple[Array, Array]:
            (table, base), _ = lax.scan(square, (identities, base), jnp.asarray(has_bit))
            return _multiply(matrices, table[(left % size).astype(jnp.int32)]), base

        return lax.cond((left > 0).any(), apply, lambda *same: same, *carry), None

    return lax.scan(digit, (matrices, base), (float(size) ** np.arange(DIGITS)).astype(base.dtype))[0][0]


def _multiply(a: Array, b: Array) -> Array:
    """Products of (N, K, K) transition matrices, in logarithms. Normalising them keeps rounding from growing."""
    found = logspace.total(a[:, :, :, None] + b[:, None], 2)
    return found - logspace.total(found, 2)[..., None]
