"""What a user's own family does, found by tracing it."""

import functools
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from jaxhmm import parameters
from jaxhmm._utils import checks
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.categorical import Symbols
from jaxhmm.emissions.counts import Counts

FACTORISATIONS = {"cholesky", "eig", "eigh", "geqrf", "lu", "qr", "schur", "svd", "triangular_solve"}


def is_built_in(family: Emission) -> bool:
    return all(type(x).__module__.startswith("jaxhmm.emissions.") for x in parameters.parts(family))


def reads_inputs(family: Emission, width: int) -> bool:
    """Whether the scores depend on covariates, of which there are `width`."""
    if family.num_inputs or is_built_in(family):
        return bool(family.num_inputs)
    jaxpr = _trace(family, width)
    return any(x is jaxpr.invars[-1] for equation in jaxpr.eqns for x in equation.invars)


def is_discrete(family: Emission) -> bool:
    """Whether the family is of whole numbers. That of a user is, if its `sample` gives integers."""
    if not is_built_in(family):
        inputs = (
            jnp.ones((1, family.num_inputs), checks.float_type(*parameters.floats(family)))
            if family.num_inputs
            else None
        )
        drawn = jax.eval_shape(lambda: family.sample(jax.random.key(0), jnp.zeros(1, jnp.int32), inputs))
        return not jnp.issubdtype(drawn.dtype, jnp.floating)
    innermost = (x for x in parameters.parts(family) if len(list(parameters.parts(x))) == 1)
    return all(issubclass(getattr(x, "scalar", type(x)), Counts | Symbols) for x in innermost)


def calls_lapack(family: Emission, width: int | None) -> bool:
    """Whether the scores need factorisations that could hang if two threads ran them at once: see `linear`."""
    return not is_built_in(family) and not FACTORISATIONS.isdisjoint(_primitives(_trace(family, width)))


def _trace(family: Emission, width: int | None) -> Any:
    leaves, structure = jax.tree.flatten(family)
    dtype = jax.dtypes.canonicalize_dtype(np.float64)
    shapes = (
        jax.ShapeDtypeStruct(x.shape, dtype if eqx.is_inexact_array(x) else x.dtype) if eqx.is_array(x) else x
        for x in leaves
    )
    event = (family.lags + 1,) * bool(family.lags) + family.event_shape
    data = jax.ShapeDtypeStruct((2, *event), dtype), jax.ShapeDtypeStruct((2, width), dtype) if width else None
    return _trace_shapes(structure, tuple(shapes), *data)


@functools.lru_cache(64)
def _trace_shapes(structure: Any, leaves: tuple[Any, ...], y: Any, inputs: Any) -> Any:
    arrays, rest = eqx.partition(structure.unflatten(leaves), lambda x: isinstance(x, jax.ShapeDtypeStruct))
    return jax.make_jaxpr(lambda arrays, *data: eqx.combine(arrays, rest).log_prob(*data))(arrays, y, inputs).jaxpr


def _primitives(jaxpr: Any) -> Iterator[str]:
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from _primitives(inner)
