"""Computing in float64 wherever float32 would spoil the answer, without a change to any global setting.

While JAX's x64 is off, a float64 array can only be a NumPy one. So that is how such parameters, data and results are
held, and a call that meets one turns x64 on for its own thread and its own duration.
"""

import contextlib
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxhmm import parameters
from jaxhmm._utils.compiling import is_eager
from jaxhmm.constraints import FINEST, RANGE, Constraint, NonNegative

LARGEST, SMALLEST = 2.0**24, 1e-15  # beyond these, float32 skips whole numbers, or has no room for a variance
ENOUGH = 8  # values whose range says something of their noise
RUINOUS = 2.0**-17


def is_wide(*trees: Any) -> bool:
    """Whether an eager call on these has to turn x64 on."""
    if jax.enable_x64.value:
        return False
    return any(getattr(x, "dtype", None) == np.float64 for x in jax.tree.leaves(trees)) and is_eager()


def spoils(values: np.ndarray, within: np.ndarray | None = None, ruinously: bool = False) -> bool:
    """Whether float32 would spoil some column of the (N, ...) `values`, of which only those `within` count.

    It does so `ruinously` if it leaves about a hundred distinct values, or fewer, within the column's range.
    """
    if values.itemsize < 4 or values.dtype == np.float32 or not values.size:
        return False
    values = values if within is None else values[within.ravel()]
    if not values.size:
        return False
    columns = values.reshape(len(values), -1).T
    low, high = (np.array([extreme.reduce(x) for x in columns], float) for extreme in (np.fmin, np.fmax))
    peak = np.maximum(abs(low), abs(high))
    with np.errstate(invalid="ignore"):
        offset = (high > low) & (high - low < (RUINOUS if ruinously else 2 * FINEST) * peak) & (len(values) >= ENOUGH)
    if ruinously:
        return bool(offset.any())
    return bool((offset | (peak > LARGEST) | ((peak > 0) & (peak < SMALLEST)) | ((low > 0) & (low < RANGE[0]))).any())


def scope(wide: bool) -> contextlib.AbstractContextManager[Any]:
    return jax.enable_x64(True) if wide else contextlib.nullcontext()


def held[Tree](tree: Tree) -> Tree:
    """`tree` as a caller can hold it. Call this outside `scope`."""
    if jax.enable_x64.value:
        return tree
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) and x.itemsize == 8 else x, tree)


def with_room[Tree](model: Tree) -> Tree:
    """A fitted model, with any probability that the fit drove nearly to 0 raised into the range of float32."""

    def lift(rule: Constraint, x: np.ndarray) -> np.ndarray:
        return np.where(x > 0, np.maximum(x, 2 * RANGE[0]), x) if isinstance(rule, NonNegative) else x

    def is_delicate(x: object) -> bool:
        return isinstance(x, parameters.Parameters) and x.is_delicate()

    model = jax.device_get(model)
    lifted = parameters.map_parameters(lift, model)
    return jax.tree.map(lambda old, new: old if is_delicate(old) else new, model, lifted, is_leaf=is_delicate)


def narrowed[Tree](model: Tree, dtype: Any) -> Tree:
    """A concrete model in JAX arrays of this type, unless that would spoil it. Call this outside `scope`."""
    if (
        dtype == np.float32
        and any(x.itemsize == 8 for x in parameters.floats(model))
        and parameters.needs_float64(model)
    ):
        dtype = np.float64
    model = parameters.cast(jax.device_get(model), dtype)
    return jax.tree.map(lambda x: jax.device_put(x) if eqx.is_array(x) and not is_wide(x) else x, model)
