"""The one reader of data: observations as users give them, checked against a family of emissions."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxhmm import parameters, precision
from jaxhmm._utils import checks
from jaxhmm._utils.compiling import is_eager
from jaxhmm.emissions import Emission
from jaxhmm.models.data import Batch
from jaxhmm.models.results import FilterState


def read(emissions: Emission, given: Batch, held: Any = (), is_batch: bool = False) -> Batch | list[Batch]:
    """Check a user's arguments. A list of sequences gives a list.

    The data come back in the type to compute in: the widest of theirs, the family's and that of the arrays in `held`.
    Without x64 that is float64 only where float32 would spoil something.

    Args:
        is_batch: Whether something else shows that sequences of one step are meant as such.
    """
    y, inputs, allowed, lengths = given[:4]
    if isinstance(y, Iterator):
        raise TypeError("y must be an array or a list, not an iterator; fitters take batches through jaxhmm.Batches")
    if listed := is_list(emissions, y):
        if lengths is not None:
            raise ValueError("lengths goes with a padded array, but y is a list, whose sequences have their own")
        for name, value in (("inputs", inputs), ("allowed", allowed)):
            if value is not None and (checks.is_table(value) or len(value) != len(y)):
                raise ValueError(
                    f"{name} must have one entry for each of the {len(y)} sequences in y, got {len(value)}"
                )
        if checks.is_concrete(y, inputs, allowed):  # they are padded on the host
            y, inputs, allowed = jax.tree.map(
                lambda x: np.asarray(x) if isinstance(x, Array) else x, (y, inputs, allowed)
            )
        items = zip(*([None] * len(y) if x is None else x for x in (y, inputs, allowed)), strict=True)
        named = {f"[{i}]": Batch(*item) for i, item in enumerate(items)}
    else:
        named = {"": given}
    batches = [_arrays(emissions, batch, item) for item, batch in named.items()]
    if not (is_batch or lengths is not None or emissions.event_shape):
        _refuse_columns(emissions, y, batches)

    floats = parameters.floats((emissions, held))
    wide = precision.is_wide(floats) or _is_spoiled(emissions, batches)
    with precision.scope(wide):
        dtype = np.dtype(np.float64) if wide else checks.float_type(*(x.y for x in batches), *floats)
        batches = [_checked(emissions, batch, item, dtype) for item, batch in zip(named, batches, strict=True)]
    return batches if listed else batches[0]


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
    if state.started is not None:
        checks.shape("state.started", state.started, batch)
    if emissions.lags:
        checks.shape("state.past", state.past, (*batch, emissions.lags, *emissions.event_shape))
    window, past, started = jax.tree.map(lambda x: checks.numbers("state", x), tuple(state))
    return given._replace(past=past, window=window, started=started)


def is_list(emissions: Emission, y: Any) -> bool:
    """Whether `y` is a list of sequences, rather than one sequence typed as a list."""
    return isinstance(y, list | tuple) and (not y or depth(y) > len(emissions.event_shape) + 1)


def depth(y: Any) -> float:
    """How many axes an array or nested lists have, going by their first items. Below an empty one there may be any."""
    lists = 0
    while isinstance(y, list | tuple) and y:
        lists, y = lists + 1, y[0]
    return math.inf if lists and np.shape(y) == (0,) else lists + np.ndim(y)


def covariates(name: str, value: Any, positions: tuple[int, ...]) -> Any:
    """`value` as an array (*positions, P). A single covariate needs no axis of its own."""
    inputs = checks.numbers(name, value)
    inputs = inputs[..., None] if inputs.shape == positions else inputs
    checks.shape(name, inputs, (*positions, "P"))
    return inputs


def _arrays(emissions: Emission, given: Batch, item: str) -> Batch:
    """Arrays of the right shapes, each in its own type."""
    event, name = emissions.event_shape, f"y{item}"
    try:
        y = checks.numbers(name, given.y)
    except TypeError as error:
        if not checks.is_table(given.y):
            raise
        raise TypeError(f"{error}. For a table with a column of IDs or labels, use jaxhmm.from_table") from None
    if y.shape == (0,):
        y = y.reshape(0, *event)
    rank = y.ndim - len(event)
    if rank < 1 or y.shape[rank:] != event or (item and rank > 1):
        wanted = ", ".join(map(str, ("T" if item else "..., T", *event))) + "," * bool(item and not event)
        cure = "; ravel() a column" if y.shape[1:] == (1,) and not event else ""
        raise ValueError(
            f"{name} must have shape ({wanted}) for {type(emissions).__name__} emissions, got {y.shape}{cure}"
        )
    positions = y.shape[:rank]
    lengths = checks.lengths(given.lengths, positions[:-1], positions[-1])
    inputs, allowed = given.inputs, given.allowed
    if inputs is not None:
        inputs = covariates(f"inputs{item}", inputs, positions)
    if allowed is not None:
        allowed = _allowed(f"allowed{item}", allowed, positions, emissions.num_states, lengths)
    return Batch(y, inputs, allowed, lengths)


def _refuse_columns(emissions: Emission, y: Any, batches: list[Batch]) -> None:
    """Scalar observations that come as columns would be taken for a batch of short sequences."""
    steps = {x.y.shape[-1] for x in batches}
    sequences = sum(math.prod(x.y.shape[:-1]) for x in batches)
    if steps == {1} and sequences > 1:
        raise ValueError(
            f"y is a column, which {type(emissions).__name__} emissions would take for {sequences} sequences of one "
            "step. For one sequence, drop the last axis, as np.ravel(y) does. For a batch, pass an array with lengths="
        )
    if checks.is_table(y) and sequences > 1:
        raise ValueError(
            f"y is a table of {steps.pop()} columns, but {type(emissions).__name__} emissions take one number at each "
            "step. Pick a column, or use a family of vectors. If each row is a sequence, pass y.to_numpy()"
        )


def _is_spoiled(emissions: Emission, batches: list[Batch]) -> bool:
    """Whether float32 would spoil the data of an eager call. A traced one cannot turn x64 on, and is refused."""
    if jax.enable_x64.value or not batches or not checks.is_concrete([x.lengths for x in batches]):
        return False
    first = batches[0]
    rank = first.y.ndim - len(emissions.event_shape)
    for arrays in ([x.y for x in batches], [x.inputs for x in batches]):
        if all(isinstance(x, np.ndarray) for x in arrays) and len({x.shape[rank:] for x in arrays}) == 1:
            rows = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
            within = (
                None if first.lengths is None else ~checks.in_padding(np.asarray(first.lengths), rows.shape[rank - 1])
            )
            if precision.spoils(rows.reshape(math.prod(rows.shape[:rank]), *rows.shape[rank:]), within, not is_eager()):
                if is_eager():
                    return True
                raise ValueError(
                    "the data have an offset that float32 cannot hold, and under jit, grad or vmap JAX has no more. "
                    "Subtract the offset, or turn on jax_enable_x64"
                )
    return False


def _checked(emissions: Emission, batch: Batch, item: str, dtype: np.dtype) -> Batch:
    """The batch in this type, if its values are ones that the family takes."""
    event, name, lengths = emissions.event_shape, f"y{item}", batch.lengths
    rank = batch.y.ndim - len(event)
    length = batch.y.shape[rank - 1]
    with np.errstate(over="ignore", invalid="ignore"):
        y, inputs = (None if x is None else x.astype(dtype, copy=False) for x in batch[:2])
        good = emissions.supports(y) if checks.is_concrete(y, lengths) else np.True_
    if not good.all():
        good = good | emissions.is_missing(y) | checks.in_padding(lengths, length, len(event))
        column = int(np.argmin(good)) % math.prod(event)
        where = f"column {column} of {name}" if len(event) == 1 else name
        checks.require(name, batch.y, good, emissions.support_of(column), where)
        if event and not emissions.partial:
            missing, axes = emissions.is_missing(y), tuple(range(rank, batch.y.ndim))
            whole = missing.all(axes) | ~missing.any(axes) | checks.in_padding(lengths, length)
            checks.require(name, y, whole, f"be missing in every coordinate or in none, for {type(emissions).__name__}")
    if inputs is not None:
        checks.require(
            f"inputs{item}", inputs, (abs(inputs) < np.inf) | checks.in_padding(lengths, length, 1), "be finite"
        )
    return batch._replace(y=y, inputs=inputs)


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
    array = array if array.dtype.kind == "f" else array.astype(np.int32)
    unknown = (array == -1) | checks.namespace(array).isnan(array) | checks.in_padding(lengths, positions[-1])
    mask = unknown[..., None] | (
        array[..., None] == np.arange(states, dtype=array.dtype).reshape((1,) * array.ndim + (-1,))
    )
    checks.require(name, array, mask.any(-1), f"be states from 0 to {states - 1}, or -1 where unknown")
    return mask
