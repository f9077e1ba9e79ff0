"""EM for any family whose log-density is smooth in its parameters."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxhmm import parameters
from jaxhmm.emissions.base import Emission, least_weight
from jaxhmm.scoring import Offsets, Quadratic, Stepping, absolute

Sums = tuple[Array, ...]


class Newton(Emission, Stepping):
    """A base for a family with no M-step of its own. EM then takes one step of Newton's method in each iteration.

    Its `log_prob` must have two derivatives by its parameters.

    Example:
        >>> class Gumbel(jh.emissions.Newton):
        ...     mode: jax.Array = jh.parameter()
        ...     num_states = 1
        ...     def log_prob(self, y, inputs=None):
        ...         return self.mode[None] - y[:, None] - jax.numpy.exp(self.mode[None] - y[:, None])
        ...     def sample(self, key, states, inputs=None):
        ...         return self.mode[states] + jax.random.gumbel(key, states.shape)
        >>> round(float(jh.fit_em(jh.HMM([1], [[1]], Gumbel([0.0])), [2.0, 3.0]).model.emissions.mode[0]), 2)
        2.38
    """

    @property
    def groups(self) -> tuple[int, int]:
        """Into how many independent parts each field falls along its first and last axes: see `Offsets`."""
        return 1, 1

    @property
    def concave(self) -> bool:
        """Whether the log-density is known to be concave along the links, which saves an eigendecomposition."""
        return False

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> Sums:
        chart = Offsets(self, self.groups)
        return derivatives(lambda offsets: chart.at(offsets).log_prob(y, inputs), weights, chart.zeros())

    def quadratic(self, statistics: Sums) -> Quadratic:
        """The statistics, with the measure of a step's size."""
        gradient, curvature = statistics
        unit = jnp.eye(gradient.shape[1], dtype=gradient.dtype)
        return Quadratic(gradient, curvature, jnp.broadcast_to(unit, curvature.shape))

    def updated(self, weight: Array, statistics: Sums, free: Self, least: Array | float) -> Self:
        if not parameters.any_free(free):
            return self
        local, visited = self.quadratic(statistics), weight > jnp.maximum(least, least_weight(weight))
        visited = jnp.repeat(visited.reshape(self.groups[0], -1).any(1), self.groups[1])
        local = local._replace(gradient=jnp.where(visited[:, None], local.gradient, 0))
        local = local if self.concave else local._replace(curvature=absolute(local.curvature))
        return Offsets(self, self.groups).step(local, free)

    def rebase(self, weight: Array, statistics: Sums, new: Self) -> Sums:
        return *Offsets(self, self.groups).rebase(self.quadratic(statistics), new), *statistics[2:]


def derivatives(log_prob: Callable[[Array], Array], weights: Array, zeros: Array) -> tuple[Array, Array]:
    """The gradient (..., Q) and curvature (..., Q, Q) of the weighted sum of `log_prob(offsets)`, at `zeros` (..., Q).

    The offsets along the other axes must not interact. So one tangent serves them all, and Q passes are enough.
    """
    gradient = jax.grad(lambda offsets: (weights * jnp.where(weights == 0, 0, log_prob(offsets))).sum())

    def along(direction: Array) -> tuple[Array, Array]:
        return jax.jvp(gradient, (zeros,), (jnp.broadcast_to(-direction, zeros.shape),))

    return jax.vmap(along, 0, (None, -1))(jnp.eye(zeros.shape[-1], dtype=zeros.dtype))
