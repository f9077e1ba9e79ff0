"""An M-step for families that have no closed form: one damped step of Newton's method.

The statistics are the gradient g and the curvature H of the expected log-likelihood, by offsets from the present
parameters that keep their constraints. The step is |H|^-1 g. It points uphill, so if it goes too far, EM can take it
back and try a shorter one.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxhmm import constraints, parameters
from jaxhmm._utils.linear import eigh, product, solve_free
from jaxhmm.parameters import Parameters

SHORTER = 0.25  # the share of a step that is kept, if it went too far


class Stepping(Parameters):
    """A family whose M-step moves towards the maximum, and may overshoot it."""


class Quadratic(NamedTuple):
    """The expected log-likelihood near the present parameters, for G independent groups of Q offsets."""

    gradient: Array  # (G, Q)
    curvature: Array  # (G, Q, Q) minus the Hessian
    reach: Array  # (G, Q, Q); s' reach s is the mean square by which a step s moves the family, on its links' scales


@dataclasses.dataclass
class Offsets[Family: Parameters]:
    """Offsets from a family's parameters, in natural units, as one array (G, Q).

    Attributes:
        family: Where the offsets are 0.
        groups: (A, B), with G = A B. Each field is cut in A parts along its first axis, and in B along its last.
    """

    family: Family
    groups: tuple[int, int] = (1, 1)

    def __post_init__(self) -> None:
        self.fields = {name: x for name, x in parameters.described(self.family).items() if "frame." not in name}

    def flatten(self, fields: Mapping[str, Array | np.ndarray]) -> Array:
        """(G, Q) from an array for each field."""
        parts = (
            jnp.broadcast_to(fields[name], x.value.shape).reshape(self.groups[0], -1, self.groups[1])
            for name, x in self.fields.items()
        )
        return jnp.concatenate(list(parts), 1).swapaxes(1, 2).reshape(self.groups[0] * self.groups[1], -1)

    def zeros(self) -> Array:
        return jnp.zeros_like(self.flatten({name: x.value for name, x in self.fields.items()}))

    def units(self) -> Array:
        return self.flatten({name: jnp.asarray(x.unit, x.value.dtype) for name, x in self.fields.items()})

    def spread(self, offsets: Array) -> dict[str, Array]:
        """(..., G, Q) offsets as each field's, (..., *shape), along its link."""
        batch = offsets.shape[:-2]
        offsets = (offsets * jnp.broadcast_to(self.units(), offsets.shape)).reshape(*batch, *self.groups, -1)
        edges = np.cumsum([x.value.size for x in self.fields.values()]) // (self.groups[0] * self.groups[1])
        parts = zip(self.fields.items(), jnp.split(offsets.swapaxes(-1, -2), edges[:-1], -2), strict=True)
        return {name: part.reshape((*batch, *x.value.shape)) for (name, x), part in parts}

    def at(self, offsets: Array, free: Family | None = None) -> Family:
        return parameters.moved(self.family, self.spread(offsets), free)

    def to(self, other: Family) -> Array:
        """The offsets at which another family lies."""
        values = parameters.described(other)
        return self.flatten({k: x.rule.offset(x.value, values[k].value) for k, x in self.fields.items()}) / self.units()

    def step(self, local: Quadratic, free: Family) -> Family:
        """The family after a step in the `free` entries. A step of size r is cut to log(1 + r).

        The curvature must have no negative eigenvalue: see `absolute`.
        """
        if any(isinstance(x.rule, constraints.Simplex) for x in self.fields.values()):
            # With some of a distribution's entries frozen, an offset moves the others in another way.
            zeros = self.zeros()
            chart = jax.jacfwd(lambda x: self.to(self.at(zeros + x[None], free)))(zeros[0])
            curvature = product("gqa,gqr,grb->gab", chart, local.curvature, chart)
            moves = (abs(chart) > 1e-3).any(1)
            offsets = jax.vmap(solve_free)(curvature, product("gqa,gq->ga", chart, local.gradient), moves)
            size = _size(local, product("gqa,ga->gq", chart, offsets))
        else:
            offsets = jax.vmap(solve_free)(local.curvature, local.gradient, self.flatten(parameters.named(free)))
            size = _size(local, offsets)
        return self.at(offsets * jnp.log1p(size) / size, free)

    def rebase(self, local: Quadratic, new: Family) -> tuple[Array, Array]:
        """The gradient and curvature at `new`. On the way, the curvature is taken to be what the damping assumes."""
        offsets, scale = self.to(new), Offsets(new, self.groups).units() / self.units()
        size = _size(local, offsets)
        gradient = local.gradient - product("gqr,gr->gq", local.curvature, offsets * jnp.expm1(size) / size)
        return gradient * scale, local.curvature * scale[:, None] * scale[..., None]


def may_overshoot(model: Parameters) -> bool:
    return any(isinstance(part, Stepping) for part in parameters.parts(model))


def shortened[Tree](old: Tree, new: Tree) -> Tree:
    """The model that has come only part of the way from `old` to `new`. Every constraint holds in between."""
    return parameters.map_parameters(lambda _, x, y: x + SHORTER * (y - x), old, new)


def _size(local: Quadratic, offsets: Array) -> Array:
    return jnp.sqrt(jnp.maximum(product("gq,gqr,gr->g", offsets, local.reach, offsets), 1e-24))[:, None]


def absolute(curvature: Array) -> Array:
    """The matrices with their negative eigenvalues turned round, so that a step leads away from a saddle."""
    scale = jnp.sqrt(jnp.maximum(abs(curvature.diagonal(0, 1, 2)), float(jnp.finfo(curvature.dtype).tiny) ** 0.5))
    scale = lax.stop_gradient(scale[:, None] * scale[..., None])
    values, vectors = eigh(lax.stop_gradient(curvature / scale))
    return curvature - 2 * scale * product("gqa,ga,gra->gqr", vectors, jnp.minimum(values, 0), vectors)
