"""The base of durations with a few parameters for each state."""

import abc
from typing import TYPE_CHECKING, Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import parameters
from jaxhmm._utils import checks
from jaxhmm._utils.linear import product, solve_free
from jaxhmm.durations.base import Duration, log_tail, with_tail
from jaxhmm.engine import logspace
from jaxhmm.engine.dynamics import MAX_DURATION

ITERATIONS = 8


class Parametric(Duration):
    """A distribution that is exact up to `max_duration`. From there it keeps its hazard, as a geometric tail."""

    grows: bool = eqx.field(default=False, static=True, kw_only=True, repr=False)  # whether a fit may raise that

    if TYPE_CHECKING:  # each subclass has this field

        @property
        def max_duration(self) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def log_prob(self, steps: Array) -> Array:
        """(K, n) the log-probabilities of lasting `steps`, which are (1, n): 0, 1, ..., n - 1."""

    def check_shapes(self) -> None:
        shift = getattr(self, "shift", 1)
        checks.count("shift", shift)
        arrays = {name: x for name, x in parameters.fields(self).items() if eqx.is_array(x)}
        for name, value in arrays.items():
            checks.shape(name, value, (self.num_states,) if value is not jax.tree.leaves(self)[0] else ("K",))
        limits = np.array(self.max_duration)
        checks.shape("max_duration", limits, (1,), (self.num_states,))
        least = max(shift, 1)
        checks.require(
            "max_duration", limits, (limits >= least) & (limits <= MAX_DURATION), f"be from {least} to {MAX_DURATION}"
        )

    @property
    def num_states(self) -> int:
        return len(jax.tree.leaves(self)[0])

    @property
    def limits(self) -> np.ndarray:
        return np.broadcast_to(self.max_duration, self.num_states)

    def grown(self, longest: int) -> Self | None:
        return self.edit(max_duration=(longest,)) if self.grows else None

    def log_table(self) -> tuple[Array, Array]:
        longest = max(self.max_duration)
        steps = np.arange(2 * longest + 64)[None]
        log_probs = self.log_prob(jnp.asarray(steps, jax.tree.leaves(self)[0].dtype))
        below, beyond = steps < self.limits[:, None], steps > self.limits[:, None]
        last = log_probs[np.arange(self.num_states), self.limits]
        rest = self.log_rest(log_probs, beyond)
        reach = logspace.add(last, rest)
        tail = jnp.stack([last, rest], -1) - logspace.finite(reach)[:, None]
        tail = jnp.where(reach[:, None] == -jnp.inf, log_tail(jnp.ones_like(reach)), tail)
        head = jnp.where(below, log_probs, -jnp.inf)[:, : longest + 1]
        table = with_tail(head, reach, tail, self.limits)
        return table - logspace.total(table, 1)[:, None], tail

    def log_rest(self, log_probs: Array, beyond: np.ndarray) -> Array:
        """(K,) the log-probability of outlasting the limit: by its terms if they die out, else from the others."""
        listed = logspace.total(jnp.where(beyond, log_probs, -jnp.inf), 1)
        complement = 1 - jnp.where(beyond, 0, jnp.exp(log_probs)).sum(1)
        unlisted = complement - jnp.exp(listed) > 16 * jnp.finfo(listed.dtype).eps
        slowest = jnp.log(jnp.finfo(listed.dtype).eps / log_probs.shape[1])
        unlisted &= (log_probs[:, -1] > slowest) | (log_probs[:, -1] >= log_probs[:, -2])
        return jnp.where(unlisted, jnp.log(jnp.where(unlisted, complement, 1)), listed)

    def room(self) -> Any:
        """(K, parameters) the offsets beyond which an M-step is not to raise each parameter."""
        return jnp.inf

    def m_step(self, counts: Array, tail_counts: Array | None, free: Self) -> Self:
        """Scoring steps for each state apart. One that would lower the fit is dropped, and the next is shorter."""
        assert tail_counts is not None
        counts, (leaves, structure) = jnp.concatenate([counts, tail_counts], 1), jax.tree.flatten(self)
        mask = jnp.stack([jnp.broadcast_to(x, self.num_states) for x in jax.tree.leaves(free)], 1)
        zero = jnp.zeros(mask.shape, counts.dtype)
        room = zero + self.room()

        def moved(offsets: Array) -> Any:
            own = jax.tree.unflatten(structure, list(offsets.T))
            return parameters.map_with_units(lambda rule, unit, x, offset: rule.move(x, offset * unit, True), self, own)

        def weights(offsets: Array) -> Array:
            return jnp.where(counts > 0, jnp.concatenate(moved(offsets).log_table(), 1), 0)

        def improve(iteration: int, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            offsets, step, old = carry
            tried = offsets + step
            axes = jnp.eye(len(leaves), dtype=counts.dtype)[:, None] + zero[None]
            new, scores = jax.vmap(lambda axis: jax.jvp(weights, (tried,), (axis,)), out_axes=(None, 0))(axes)
            gradient = product("kd,pkd->kp", counts, scores)
            # The added diagonal keeps each coordinate's step near 1 at most, however flat the fit is along it.
            curvature = product("kd,pkd,qkd->kpq", counts, scores, scores) + jax.vmap(jnp.diag)(abs(gradient))
            onward = jax.vmap(solve_free)(curvature, gradient, mask & ((tried < room) | (gradient < 0)))
            better = (iteration == 0) | ((counts * (new - old)).sum(1, keepdims=True) > 0)
            return jnp.where(better, tried, offsets), jnp.where(better, onward, step / 3), jnp.where(better, new, old)

        return moved(jax.lax.fori_loop(0, ITERATIONS, improve, (zero, zero, jnp.zeros_like(counts)))[0])


def limits_of(value: Any) -> tuple[int, ...]:
    return checks.integers("max_duration", value)
