"""Checks of arguments. Values are checked when they are concrete; under tracing a bad one gives NaN."""

from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


class SupportsArray(Protocol):
    def __array__(self) -> np.ndarray: ...


type Numbers = ArrayLike | Sequence[Any] | SupportsArray  # also nested lists, and pandas' series and frames
PLAIN_ITEMS = {bool, int, float, np.ndarray, np.float32, np.float64, np.int64}  # these cannot hide a mask


def is_concrete(*trees: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def on_host(*trees: Any) -> bool:
    """Whether every array is concrete, and whole in this process's main memory."""
    for leaf in jax.tree.leaves(trees):
        if isinstance(leaf, jax.core.Tracer):
            return False
        devices: Any = leaf.sharding.device_set if isinstance(leaf, jax.Array) else ()
        if len(devices) > 1 or any(device.platform != "cpu" for device in devices):
            return False
    return True


def namespace(*arrays: Any) -> Any:
    """NumPy if it can read `arrays` where they lie, since it compiles nothing, and otherwise jax.numpy."""
    return np if (type(arrays[0]) is np.ndarray and len(arrays) == 1) or on_host(arrays) else jnp


def numbers(name: str, value: Any) -> Any:
    """`value` as an array of real numbers: a NumPy one, if it is on the host.

    Whatever marks an entry as missing becomes NaN: a mask, None, or pandas' NA.
    """
    try:
        if isinstance(value, list | tuple) and not set(map(type, jax.tree.leaves(value))) <= PLAIN_ITEMS:
            value = jax.tree.map(_unmasked, value)
        array = _unmasked(value)
        array = namespace(array).asarray(array)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype == object:
        array = _from_objects(name, array)
    if array.dtype.kind not in "biuf" and array.dtype != jnp.bfloat16:
        raise TypeError(f"{name} must hold real numbers, got {type(value).__name__} with dtype {array.dtype}")
    return array


def is_table(value: Any) -> bool:
    """Whether `value` is a data frame, whose rows are positions."""
    return hasattr(value, "columns")


def _unmasked(value: Any) -> Any:
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(np.promote_types(value.dtype, np.float32)), np.nan)
    if hasattr(value, "isna") and hasattr(value, "to_numpy"):
        types = list(value.dtypes) if is_table(value) else [value.dtype]
        if all(x.kind in "biuf" for x in types) and not (len(set(types)) == 1 and isinstance(types[0], np.dtype)):
            return value.to_numpy(float, na_value=np.nan)
    return value


def _from_objects(name: str, array: np.ndarray) -> np.ndarray:
    def number(item: Any) -> float:
        if item is None or type(item).__name__ == "NAType":
            return np.nan
        if isinstance(item, Real | Decimal | np.bool_):
            return float(item)
        cure = "; for several sequences, pass a list of them" if np.ndim(item) else ""
        raise TypeError(f"{name} must hold real numbers, but it holds a {type(item).__name__}{cure}")

    return np.fromiter(map(number, array.flat), float, array.size).reshape(array.shape)


def float_type(*arrays: Any) -> np.dtype:
    """The type to compute in: that of the floats among `arrays`, at least float32, and float64 only with x64 on."""
    sizes = [x.dtype.itemsize for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)]
    return jax.dtypes.canonicalize_dtype(np.float64 if max(sizes, default=8) > 4 else np.float32)


def require(name: str, value: Any, good: Any, must: str, subject: str = "") -> None:
    """Raise an error that shows the first entry of `value` that is not `good`, if they are concrete."""
    if not is_concrete(value, good) or np.all(good):
        return
    index = tuple(int(i) for i in np.unravel_index(int(np.argmin(good)), np.shape(good)))
    found = np.array2string(np.asarray(namespace(value).asarray(value)[index]), threshold=12, precision=7)
    raise ValueError(f"{subject or name} must {must}, but {name}{list(index) if index else ''} is {found}")


def shape(name: str, value: Any, *options: tuple[int | str, ...]) -> None:
    """Raise an error unless `value` has one of these shapes, in which a string stands for any size but 0."""
    found = np.shape(value)
    for option in options:
        if len(option) == len(found) and all(
            n > 0 if isinstance(m, str) else n == m for n, m in zip(found, option, strict=True)
        ):
            return
    wanted = " or ".join(str(option).replace("'", "") for option in options)
    raise ValueError(f"{name} must have shape {wanted}, got {found}")


def count(name: str, value: Any, least: int = 0) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")


def integers(name: str, value: Any) -> tuple[int, ...]:
    """One or more concrete whole numbers that are not negative."""
    array = np.atleast_1d(numbers(name, value))
    shape(name, array, ("K",))
    require(name, array, (array >= 0) & (array < 2**31) & (array == array.round()), "be whole numbers, not negative")
    return tuple(int(x) for x in array)


def lengths(value: Any, batch: tuple[int, ...], longest: int) -> Any:
    """`value` as checked lengths of a padded batch, or None."""
    if value is None:
        return None
    array = numbers("lengths", value)
    if array.shape != batch:
        raise ValueError(f"lengths must have one entry for each sequence, shape {batch}, got {array.shape}")
    good = (array >= 0) & (array <= longest) & (array % 1 == 0)
    require("lengths", array, good, f"be whole numbers from 0 to the padded length, {longest}")
    return namespace(array).where(good, array, -1).astype(np.int32)


def in_padding(lengths: Any, longest: int, trailing: int = 0) -> Any:
    """Which positions lie beyond `lengths`, with `trailing` more axes of size 1."""
    if lengths is None:
        return np.False_
    positions = np.arange(longest, dtype=np.int32).reshape((1,) * lengths.ndim + (-1,))
    return (positions >= lengths[..., None])[(..., *(None,) * trailing)]


def grow(x: Any, axis: int, size: int) -> Any:
    """`x`, padded with zeros to this size along an axis."""
    if x.shape[axis] == size:
        return x
    zeros = np.zeros((*x.shape[:axis], size - x.shape[axis], *x.shape[axis + 1 :]), x.dtype)
    return namespace(x).concatenate([x, zeros], axis)
