"""Batches of padded sequences."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxhmm import precision
from jaxhmm._utils import checks
from jaxhmm._utils.checks import Numbers


class Batch(NamedTuple):
    """Padded sequences, with whatever comes with each position and with each sequence."""

    y: Any  # (..., T, *event)
    inputs: Any = None  # (..., T, P)
    allowed: Any = None  # (..., T, K)
    lengths: Any = None  # (...,)
    past: Any = None  # (..., lags, *event) the observations before the first
    window: Any = None  # (..., D, K) where a filter goes on from
    started: Any = None  # (...,) whether that filter has met any position
    serial: Any = None  # (...,) each sequence's place in the user's data, which seeds its draws
    weights: Any = None  # (...,) how many times each sequence counts in a fit

    def map(self, function: Callable[[Any], Any]) -> Batch:
        return Batch(*[None if x is None else function(x) for x in self])

    def map_positions(self, function: Callable[[Any], Any]) -> Batch:
        """Apply `function` to the arrays that have a time axis."""
        y, inputs, allowed = (None if x is None else function(x) for x in self[:3])
        return self._replace(y=y, inputs=inputs, allowed=allowed)


def pad(sequences: Sequence[Numbers]) -> tuple[Array, Array]:
    """Stack sequences of any lengths into a batch, padded with zeros.

    Args:
        sequences: B arrays (T, ...), each with its own T.

    Returns:
        The batch (B, T, ...), and the lengths (B,). Values that float32 would spoil stay in a float64 NumPy array.

    Example:
        >>> y, lengths = jh.pad([[1.0, 2.0], [3.0]])
        >>> y.tolist(), lengths.tolist()
        ([[1.0, 2.0], [3.0, 0.0]], [2, 1])
    """
    arrays = [checks.numbers(f"sequences[{i}]", x) for i, x in enumerate(sequences)]
    event = next((x.shape[1:] for x in arrays if x.size), ())
    for i, x in enumerate(arrays):
        if x.shape != (0,):
            checks.shape(f"sequences[{i}]", x, (len(x) if x.ndim else "T", *event))
    lengths = np.array([len(x) for x in arrays], np.int32)
    arrays = [x.reshape(len(x), *event) for x in arrays] or [np.zeros(0)]
    batch = stack(arrays, len(arrays), int(lengths.max(initial=0)))[: len(lengths)]
    kept = isinstance(batch, np.ndarray) and not jax.enable_x64.value and precision.spoils(np.concatenate(arrays))
    return batch if kept else jax.device_put(batch), jax.device_put(lengths)


def stack(arrays: Sequence[Any], rows: int, length: int) -> Any:
    """`arrays` as the first rows of a batch (rows, length, ...) of zeros."""
    dtype = np.result_type(*({x.dtype for x in arrays if len(x)} or {arrays[0].dtype}))
    batch = checks.namespace(arrays).zeros((rows, length, *arrays[0].shape[1:]), dtype)
    for i, x in enumerate(arrays):
        if isinstance(batch, np.ndarray):
            batch[i, : len(x)] = x
        else:
            batch = batch.at[i, : len(x)].set(x)
    return batch


def stack_batches(sequences: Sequence[Batch], rows: int, length: int) -> Batch:
    """Single sequences as the first rows of a padded batch."""

    def column(name: str, arrays: Sequence[Any]) -> Any:
        if arrays[0] is None:
            return None
        return (
            stack(arrays, rows, length)
            if name in Batch._fields[:3]
            else stack([x[None] for x in arrays], rows, 1)[:, 0]
        )

    sequences = [x._replace(lengths=np.int32(len(x.y))) for x in sequences]
    return Batch(*map(column, Batch._fields, zip(*sequences, strict=True), strict=True))
