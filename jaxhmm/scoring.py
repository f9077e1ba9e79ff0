"""An M-step for families that have no closed form: one step of Fisher scoring.

The statistics are the gradient g and the information H of the expected log-likelihood, by each of the family's Q
parameters. The step is H^-1 g, taken in coordinates that keep the constraints. It points uphill, so if it goes too far,
EM can take it back and try a shorter one.
"""

from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxhmm import constraints, parameters
from jaxhmm.linear import product, solve_free
from jaxhmm.parameters import Parameters, Tree

SHORTER = 0.25  # the share of a step that is kept, if it went too far

Family = TypeVar("Family", bound=Parameters)


class Stepping(Parameters):
    """A family whose M-step moves towards the maximum, and may overshoot it."""


def shortened(old: Tree, new: Tree) -> Tree:
    """The model `new`, in which each `Stepping` family has come only part of the way from `old`."""

    def between(a: object, b: object) -> object:
        if not isinstance(a, Stepping):
            return b
        return parameters.map_parameters(lambda _, x, y: x + SHORTER * (y - x), a, b)

    return jax.tree.map(between, old, new, is_leaf=lambda x: isinstance(x, Stepping))


def may_overshoot(model: Parameters) -> bool:
    return any(isinstance(part, Stepping) for part in parameters.parts(model))


def derivatives(function: Callable[[Family], Array], family: Family) -> tuple[Array, Array]:
    """`function(family)`, and on one more axis its derivatives by the Q parameters, each in its own scale."""
    values, rebuild = _flatten(family)
    scales = _scales(family)
    found, slopes = jax.vmap(lambda x: jax.jvp(lambda x: function(rebuild(x)), (values,), (x,)), 0, (None, -1))(
        jnp.diag(scales)
    )
    return found, slopes


def step(family: Family, free: Family, gradient: Array, information: Array, reach: Array) -> Family:
    """The family after a step s. If its size r = sqrt(s' `reach` s) is large, it is cut to log(1 + r)."""
    values, rebuild = _flatten(family)
    scales = _scales(family)

    def moved(offsets: Array) -> Family:
        return parameters.map_with_units(
            lambda rule, unit, x, offset, free: rule.move(x, offset * unit, free), family, rebuild(offsets), free
        )

    chart = jax.jacfwd(lambda x: (_flatten(moved(x))[0] - values) / scales)(jnp.zeros_like(values))
    curvature = product("qa,qr,rb->ab", chart, information, chart)
    offsets = solve_free(curvature, product("qa,q->a", chart, gradient), jnp.ones(len(values), bool))
    change = product("qa,a->q", chart, offsets)
    size = jnp.sqrt(jnp.maximum(product("q,qr,r->", change, reach, change), 1e-12))
    return moved(offsets * jnp.log1p(size) / size)


def _flatten(family: Family) -> tuple[Array, Callable[[Array], Family]]:
    arrays, rest = eqx.partition(family, eqx.is_inexact_array)
    values, unravel = ravel_pytree(arrays)
    return values, lambda x: eqx.combine(unravel(x), rest)


def _scales(family: Parameters) -> Array:
    """(Q,) a positive parameter's own size, which keeps the information about a tiny one within range."""

    def scale(rule: constraints.Constraint, x: Array) -> Array:
        return jnp.where(x > 0, x, 1) if isinstance(rule, constraints.Positive) else jnp.ones_like(x)

    return _flatten(parameters.map_parameters(scale, family))[0]
