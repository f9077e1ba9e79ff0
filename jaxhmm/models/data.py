"""Observations as users give them, checked against a family of emissions."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxhmm import checks, parameters
from jaxhmm.emissions import Emission
from jaxhmm.models.results import FilterState


class Batch(NamedTuple):
    """Padded sequences, with whatever comes with each position."""

    y: Any  # (..., T, *event)
    inputs: Any = None  # (..., T, P)
    allowed: Any = None  # (..., T, K)
    lengths: Any = None  # (...,)
    past: Any = None  # (..., lags, *event) the observations before the first
    extra: Any = None  # (..., ...) whatever else a task needs for each sequence

    def map(self, function: Any) -> "Batch":
        return Batch(*[None if x is None else function(x) for x in self])

    def map_positions(self, function: Any) -> "Batch":
        """Apply `function` to the arrays that have a time axis."""
        y, inputs, allowed = (None if x is None else function(x) for x in self[:3])
        return self._replace(y=y, inputs=inputs, allowed=allowed)


def pad(sequences: Sequence[ArrayLike]) -> tuple[Array, Array]:
    """Stack sequences of any lengths into a batch (B, T, ...), padded with zeros, and their lengths (B,)."""
    arrays = [checks.numbers(f"sequences[{i}]", x) for i, x in enumerate(sequences)]
    event = next((x.shape[1:] for x in arrays if x.size), ())
    for i, x in enumerate(arrays):
        if x.shape != (0,):
            checks.shape(f"sequences[{i}]", x, (len(x) if x.ndim else "T", *event))
    lengths = np.array([len(x) for x in arrays], np.int32)
    arrays = [x.reshape(len(x), *event) for x in arrays] or [np.zeros(0)]
    return jax.device_put((stack(arrays, len(arrays), lengths.max(initial=0))[: len(lengths)], lengths))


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
    return Batch(*map(column, Batch._fields, zip(*sequences, strict=True)))


def resume(emissions: Emission, given: Any, state: Any) -> Any:
    """`given`, to be filtered from an earlier filter's `state`."""
    if isinstance(given, list):
        if not isinstance(state, list) or len(state) != len(given):
            raise ValueError(f"state must be a list with the state of each of the {len(given)} sequences in y")
        return [resume(emissions, *pair) for pair in zip(given, state, strict=True)]
    if not isinstance(state, FilterState):
        raise TypeError(f"state must be the .state of an earlier filter, got {type(state).__name__}")
    batch = given.y.shape[: given.y.ndim - len(emissions.event_shape) - 1]
    checks.shape("state.window", state.window, (*batch, "R", emissions.num_states))
    if emissions.lags:
        checks.shape("state.past", state.past, (*batch, emissions.lags, *emissions.event_shape))
    return given._replace(
        past=jax.tree.map(lambda x: checks.numbers("state", x), state.past), extra=checks.numbers("state", state.window)
    )


def is_list(emissions: Emission, y: Any) -> bool:
    """Whether `y` is a list of sequences, rather than one sequence typed as a list."""
    if not isinstance(y, list | tuple):
        return False
    if not y:
        return True
    depth, item = 0, y[0]
    while isinstance(item, list | tuple) and item:
        depth, item = depth + 1, item[0]
    return np.shape(item) == (0,) or depth + np.ndim(item) > len(emissions.event_shape)


def read(emissions: Emission, y: Any, lengths: Any, inputs: Any, allowed: Any) -> Batch | list[Batch]:
    """Check a user's arguments. A list of sequences gives a list."""
    if isinstance(y, Iterator):
        raise TypeError("y must be an array or a list, not an iterator; fitters take batches through jaxhmm.Batches")
    if not is_list(emissions, y):
        return _read(emissions, Batch(y, inputs, allowed, lengths), "")
    if lengths is not None:
        raise ValueError("lengths goes with a padded array, but y is a list, whose sequences have their own")
    for name, value in (("inputs", inputs), ("allowed", allowed)):
        if value is not None and len(value) != len(y):
            raise ValueError(f"{name} must have one entry for each of the {len(y)} sequences in y, got {len(value)}")
    if checks.is_concrete(y, inputs, allowed):  # they are padded on the host
        y, inputs, allowed = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, Array) else x, (y, inputs, allowed))
    batches = [Batch(*(None if x is None else x[i] for x in (y, inputs, allowed))) for i in range(len(y))]
    return [_read(emissions, batch, f"[{i}]") for i, batch in enumerate(batches)]


def _read(emissions: Emission, given: Batch, item: str) -> Batch:
    event, name = emissions.event_shape, f"y{item}"
    y = checks.numbers(name, given.y)
    if y.shape == (0,):
        y = y.reshape(0, *event)
    rank = y.ndim - len(event)
    if rank < 1 or y.shape[rank:] != event or (item and rank > 1):
        wanted = ", ".join(map(str, ("T" if item else "..., T", *event)))
        raise ValueError(f"{name} must have shape ({wanted}) for {type(emissions).__name__} emissions, got {y.shape}")
    positions = y.shape[:rank]
    lengths = checks.lengths(given.lengths, positions[:-1], positions[-1])
    dtype = checks.float_type(y, *parameters.floats(emissions))
    if checks.is_concrete(y, lengths):
        with np.errstate(over="ignore", invalid="ignore"):
            good = emissions.supports(y.astype(dtype, copy=False))
        if not good.all():
            good = good | emissions.is_missing(y) | checks.in_padding(lengths, positions[-1], len(event))
            checks.require(name, y, good, emissions.support)
            if event and not emissions.partial:
                missing, axes = emissions.is_missing(y), tuple(range(rank, y.ndim))
                whole = missing.all(axes) | ~missing.any(axes) | checks.in_padding(lengths, positions[-1])
                checks.require(
                    name, y, whole, f"be missing in every coordinate or in none, for {type(emissions).__name__}"
                )
    with np.errstate(over="ignore"):
        y = y.astype(dtype, copy=False)

    inputs, allowed = given.inputs, given.allowed
    if inputs is not None:
        inputs = checks.numbers(f"inputs{item}", inputs).astype(dtype, copy=False)
        checks.shape(f"inputs{item}", inputs, (*positions, "P"))
        good = (abs(inputs) < np.inf) | checks.in_padding(lengths, positions[-1], 1)
        checks.require(f"inputs{item}", inputs, good, "be finite")
    if allowed is not None:
        allowed = _allowed(f"allowed{item}", allowed, positions, emissions.num_states, lengths)
    return Batch(y, inputs, allowed, lengths)


def _allowed(name: str, value: Any, positions: tuple[int, ...], states: int, lengths: Any) -> Any:
    """A mask of the states that are possible at each position, from a mask or from labels."""
    array = checks.numbers(name, value)
    checks.shape(name, array, (*positions, states), positions)
    if array.ndim > len(positions):
        checks.require(name, array, (array == 0) | (array == 1), "be a boolean mask")
        return array.astype(bool)
    if array.dtype == bool:
        raise ValueError(
            f"{name} must be states, or a mask of shape {(*positions, states)}, got a mask of shape {array.shape}"
        )
    unknown = (array == -1) | checks.namespace(array).isnan(array) | checks.in_padding(lengths, positions[-1])
    mask = unknown[..., None] | (array[..., None] == np.arange(states).reshape((1,) * array.ndim + (-1,)))
    checks.require(name, array, mask.any(-1), f"be states from 0 to {states - 1}, or -1 where unknown")
    return mask
