"""The sets that parameters live in: how to check a value, and how to move within the set.

Moves are relative to a starting value and free of units, so that a fit does not depend on the data's
scale or offset, and a probability that starts at zero stays there.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxhmm._utils import checks
from jaxhmm._utils.linear import cholesky, product
from jaxhmm.engine import logspace

SUM_TOLERANCE = 2e-4  # admits probabilities printed to four decimals
ROUNDING = float(np.finfo(np.float32).eps)
FINEST = 2.0**-11  # of a value: the least natural step, such as a standard deviation, that float32 resolves well
RANGE = 1e-32, 1e32  # within which float32 has room to spare


@dataclasses.dataclass(frozen=True)
class Constraint:
    """Finite numbers."""

    must = "be finite"

    def holds(self, value: Any, tolerance: float = SUM_TOLERANCE) -> Any:
        """Which entries, or rows, of a NumPy or JAX array are in the set."""
        return abs(value) < np.inf

    def move(self, value: Array, offset: Array, free: Any) -> Array:
        """The value at `offset` from this one. Any offset is allowed; entries that are not `free` stay."""
        return jnp.where(free, value + offset, value)

    def offset(self, old: Array, new: Array) -> Array:
        """An offset that would `move` one value to another."""
        return new - old

    def inside(self, old: Array, new: Array) -> Array:
        """`new`, kept off any bound to which a move from `old` would round."""
        return new

    def change(self, old: Array, new: Array) -> Array:
        """A step's size in each entry, scaled so that its square is about the likelihood gained per observation."""
        return new - old

    def keep_possible(self, old: Array, new: Array, least: Array, free: Any) -> Array:
        """`new`, but with no event's chance lowered below `least`, from where it could still be learned again."""
        return new

    def independent(self, value: np.ndarray, free: np.ndarray) -> np.ndarray:
        """Which entries to count as degrees of freedom."""
        return free

    def needs_float64(self, value: np.ndarray, unit: Any) -> bool:
        """Whether float32 would spoil this float64 value, whose natural step is `unit`."""
        return bool((FINEST * abs(value) > unit).any())

    def widened(self, value: Any) -> Any:
        """A float32 value in float64."""
        return value.astype(np.float64)


class Positive(Constraint):
    must = "be positive and finite"

    def holds(self, value: Any, tolerance: float = SUM_TOLERANCE) -> Any:
        return (value > 0) & (value < np.inf)

    def move(self, value: Array, offset: Array, free: Any) -> Array:
        return jnp.where(free, value * jnp.exp(offset), value)

    def offset(self, old: Array, new: Array) -> Array:
        both = (old > 0) & (new > 0)
        return jnp.log(jnp.where(both, new, 1) / jnp.where(both, old, 1))

    def inside(self, old: Array, new: Array) -> Array:
        least = float(jnp.finfo(new.dtype).tiny) * 2**16
        return jnp.where(old > 0, jnp.clip(new, jnp.minimum(old, least), jnp.maximum(old, 1 / least)), 0)

    def change(self, old: Array, new: Array) -> Array:
        return logspace.divide(new - old, new + old)

    def independent(self, value: np.ndarray, free: np.ndarray) -> np.ndarray:
        return free & (value > 0)

    def needs_float64(self, value: np.ndarray, unit: Any) -> bool:
        return bool((((value > 0) & (value < RANGE[0])) | (value > RANGE[1]) | (unit < FINEST)).any())


class NonNegative(Positive):
    must = "be finite and not negative"

    def holds(self, value: Any, tolerance: float = SUM_TOLERANCE) -> Any:
        return (value >= 0) & (value < np.inf)

    def change(self, old: Array, new: Array) -> Array:
        return 2 * (jnp.sqrt(new) - jnp.sqrt(old))

    def keep_possible(self, old: Array, new: Array, least: Array, free: Any) -> Array:
        arrays = checks.namespace(new)
        return arrays.maximum(new, arrays.minimum(old, least))

    def needs_float64(self, value: np.ndarray, unit: Any) -> bool:
        """A count's natural step is its square root."""
        return super().needs_float64(value, unit) or bool((FINEST**2 * value > 1).any())


class Rate(Positive):
    """Like a positive number it may be in any units, but it may also be a structural zero."""

    must = NonNegative.must
    holds = NonNegative.holds


class Probability(NonNegative):
    must = "lie between 0 and 1"

    def holds(self, value: Any, tolerance: float = SUM_TOLERANCE) -> Any:
        return (value >= 0) & (value <= 1)

    def move(self, value: Array, offset: Array, free: Any) -> Array:
        odds = jnp.stack([logspace.log(value) + offset, logspace.log_complement(value)])
        return jnp.where(free, logspace.shares(odds, 0)[0], value)

    def offset(self, old: Array, new: Array) -> Array:
        return super().offset(old, new) - super().offset(1 - old, 1 - new)

    def inside(self, old: Array, new: Array) -> Array:
        return jnp.where(old < 1, jnp.minimum(super().inside(old, new), 1 - jnp.finfo(new.dtype).epsneg), 1)

    def keep_possible(self, old: Array, new: Array, least: Array, free: Any) -> Array:
        arrays = checks.namespace(new)
        least = arrays.maximum(least, jnp.finfo(old.dtype).eps)
        return arrays.minimum(super().keep_possible(old, new, least, free), arrays.maximum(old, 1 - least))

    def independent(self, value: np.ndarray, free: np.ndarray) -> np.ndarray:
        return free & (value > 0) & (value < 1)

    def needs_float64(self, value: np.ndarray, unit: Any) -> bool:
        lost = abs(value.astype(np.float32) - value)  # from the chance of the opposite
        return super().needs_float64(value, unit) or bool((lost > FINEST * (1 - value)).any())


class Fraction(Probability):
    must = "lie strictly between 0 and 1"

    def holds(self, value: Any, tolerance: float = SUM_TOLERANCE) -> Any:
        return (value > 0) & (value < 1)

    def move(self, value: Array, offset: Array, free: Any) -> Array:
        return self.inside(value, super().move(value, offset, free))


class Simplex(NonNegative):
    must = "hold probabilities that sum to 1 along the last axis"

    def holds(self, value: Any, tolerance: float = SUM_TOLERANCE) -> Any:
        return (value >= 0).all(-1) & (abs(value.sum(-1) - 1) <= tolerance)

    def move(self, value: Array, offset: Array, free: Any) -> Array:
        return normalise(logspace.shares(jnp.where(free, logspace.log(value) + offset, -jnp.inf), -1), value, free)

    def offset(self, old: Array, new: Array) -> Array:
        """The same offset in every entry moves nothing, so the likeliest entry is given none."""
        offsets = super().offset(old, new)
        return jnp.where(old > 0, offsets - jnp.take_along_axis(offsets, old.argmax(-1, keepdims=True), -1), 0)

    def keep_possible(self, old: Array, new: Array, least: Array, free: Any) -> Array:
        raised = super().keep_possible(old, new, least / old.shape[-1], free)
        return raised - new * (raised - new).sum(-1, keepdims=True) if free is True else normalise(raised, old, free)

    def independent(self, value: np.ndarray, free: np.ndarray) -> np.ndarray:
        free = free & (value > 0)
        largest = np.where(free, value, 0).argmax(-1, keepdims=True)
        return free & (np.indices(value.shape)[-1] != largest)

    def widened(self, value: Any) -> Any:
        """A sum that only rounding keeps from 1 becomes 1. Over a million steps it would be worth 0.05 nats."""
        value = super().widened(value)
        total = value.sum(-1, keepdims=True)
        total = checks.namespace(value).where(abs(total - 1) <= 2 * ROUNDING, total, 1)
        return value / (total if isinstance(total, np.ndarray) else lax.stop_gradient(total))


class SimplexOrZero(Simplex):
    must = "have rows of probabilities that sum to 1 or are all zero"

    def holds(self, value: Any, tolerance: float = SUM_TOLERANCE) -> Any:
        return super().holds(value, tolerance) | (value == 0).all(-1)


class PositiveDefinite(Constraint):
    must = "be symmetric and positive definite"

    def holds(self, value: Any, tolerance: float = SUM_TOLERANCE) -> Any:
        if value.ndim < 2 or value.shape[-1] != value.shape[-2]:
            return np.False_
        with np.errstate(all="ignore"):
            correlation = value / self._scale(value)
            symmetric = (abs(correlation - correlation.swapaxes(-1, -2)) <= tolerance).all((-1, -2))
        if not isinstance(value, np.ndarray):
            return symmetric & (cholesky(lax.stop_gradient(correlation))[0].diagonal(0, -2, -1) > 0).all(-1)
        return np.linalg.eigvalsh(np.where(symmetric[..., None, None], correlation, 0))[..., 0] > 0

    def move(self, value: Array, offset: Array, free: Any) -> Array:
        eye = jnp.broadcast_to(jnp.eye(value.shape[-1], dtype=bool), value.shape)
        root = product("...ef,...fg->...eg", cholesky(value)[0], jnp.where(eye, jnp.exp(offset / 2), jnp.tril(offset)))
        return jnp.where(free, product("...ef,...gf->...eg", root, root), value)

    def offset(self, old: Array, new: Array) -> Array:
        eye = jnp.broadcast_to(jnp.eye(old.shape[-1], dtype=bool), old.shape)
        factor = product("...ef,...fg->...eg", cholesky(old)[1], cholesky(new)[0])
        return jnp.where(eye, 2 * jnp.log(jnp.where(eye, factor, 1)), jnp.tril(factor))

    def needs_float64(self, value: np.ndarray, unit: Any) -> bool:
        """Rounding disturbs the least eigenvalue of the correlations by about ROUNDING."""
        nearly_singular = (np.linalg.eigvalsh(value / self._scale(value))[..., 0] < FINEST).any()
        return bool(nearly_singular) or POSITIVE.needs_float64(value.diagonal(0, -2, -1), 1)

    def change(self, old: Array, new: Array) -> Array:
        return (new - old) / self._scale(new + old)

    def independent(self, value: np.ndarray, free: np.ndarray) -> np.ndarray:
        return free & np.tri(value.shape[-1], dtype=bool)

    @staticmethod
    def _scale(value: Any) -> Any:
        deviation = value.diagonal(0, -2, -1) ** 0.5
        return deviation[..., :, None] * deviation[..., None, :]


def normalise(counts: Array, old: Array, free: Any = True) -> Array:
    """The distributions, along the last axis, that best fit `counts` and keep the entries of `old` that are not `free`.

    A distribution without counts stays as it was.
    """
    if free is False:
        return old
    if free is not True:
        counts = jnp.where(free, counts, 0)
    total = counts.sum(-1, keepdims=True)
    new = logspace.divide(counts, total)
    if free is not True:
        left = jnp.where(free, old, 0).sum(-1, keepdims=True) / jnp.where(total > 0, old.sum(-1, keepdims=True), 1)
        new = jnp.where(free, new * left, old)
    return jnp.where(total == 0, old, new)


def check(name: str, value: Any, constraint: Constraint) -> None:
    if checks.is_concrete(value):
        value = np.asarray(value)
        checks.require(name, value, constraint.holds(value), constraint.must)


REAL, POSITIVE, NON_NEGATIVE = Constraint(), Positive(), NonNegative()
PROBABILITY, SIMPLEX, SIMPLEX_OR_ZERO = Probability(), Simplex(), SimplexOrZero()
RATE, FRACTION, POSITIVE_DEFINITE = Rate(), Fraction(), PositiveDefinite()
