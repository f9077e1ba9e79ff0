"""Cutting data into the pieces that a back end plans, and putting the results together again."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm import backends
from jaxhmm._utils import checks
from jaxhmm._utils.threads import cores
from jaxhmm.backends import tuning
from jaxhmm.backends.job import Job
from jaxhmm.backends.scan import Backend, padded_length
from jaxhmm.models import sharding
from jaxhmm.models.data import Batch, stack_batches
from jaxhmm.models.results import Counts, FilterState

ALIGNMENT = 64  # bytes


class Piece(NamedTuple):
    """A batch (B, T, ...), whose first rows are the sequences numbered `rows`."""

    batch: Batch
    rows: Sequence[int]


def extent(data: Batch | list[Batch], event_rank: int) -> tuple[int, int]:
    """How many sequences there are, and their length; for a list, the mean one."""
    if isinstance(data, list):
        return len(data), sum(len(x.y) for x in data) // max(len(data), 1)
    *batch, length = data.y.shape[: data.y.ndim - event_rank]
    return math.prod(batch), length


def split(data: Batch | list[Batch], event_rank: int, job: Job, backend: Backend | None) -> list[Piece]:
    """Pieces that cover the data. Without a back end, or if it lies on several devices, an array stays whole."""
    if isinstance(data, list):
        return _split_list(data, job, backend or backends.Cpu())
    (count, length), rank = extent(data, event_rank), data.y.ndim - event_rank - 1
    flat = data if rank == 1 else data.map(lambda x: x.reshape(count, *x.shape[rank:]))
    if backend and (divided := sharding.of(flat.y)):
        return [Piece(jax.device_put(flat, divided), range(count))]
    job = job._replace(rows=max(count, 1), length=max(length, 1))
    rows, padded = backends.plan(backend, job, cores()) if backend else job[:2]
    if count % rows or not count or padded != length or (backend and length <= tuning.COARSE_LENGTHS[0] and rows == 1):
        flat = flat._replace(lengths=np.full(count, length, np.int32) if flat.lengths is None else flat.lengths)
        flat = flat.map_positions(lambda x: checks.grow(x, 1, padded))
    if rows == count:
        return [Piece(flat, range(count))]

    def piece(first: int) -> Piece:
        own = flat.map(lambda x: checks.grow(x[first : first + rows], 0, rows))
        return Piece(own, range(first, min(first + rows, count)))

    return list(map(piece, range(0, job.rows, rows)))


def in_turn(function: Callable[[Batch], Any], batch: Batch, job: Job) -> Any:
    """`function(batch)`, which has a row for each sequence, as a traced loop over pieces, to bound a CPU's memory."""
    count, rows = job.rows, backends.Cpu().plan(job, 1)[0]
    if 2 * rows > count:
        return function(batch)
    order = np.minimum(np.arange(-(-count // rows) * rows), count - 1)
    parts = batch.map(lambda x: (x[order] if count % rows else x).reshape(-1, rows, *x.shape[1:]))
    return jax.tree.map(lambda x: x.reshape(len(order), *x.shape[2:])[:count], jax.lax.map(function, parts))


def join(results: Iterator[Any], pieces: list[Piece], data: Batch, event_rank: int) -> Any:
    """The results for the pieces of an array, in the shape of that array."""
    *batch, length = data.y.shape[: data.y.ndim - event_rank]
    count, first = math.prod(batch), next(results)
    on_host = checks.on_host(first)

    def finish(extent: tuple[int, ...], *parts: Any) -> Any:
        x = parts[0] if len(parts) == 1 else jnp.concatenate(parts)
        if len(batch) == 1 and x.shape[: len(extent)] == extent and not isinstance(x, np.ndarray):
            return x
        x = (np.asarray(x) if on_host else x)[tuple(map(slice, extent))]  # NumPy compiles nothing for each new shape
        x = x.reshape((*batch, *x.shape[1:]))
        return jax.device_put(x) if on_host else x

    if on_host and len(pieces) > 1:  # each is copied as it comes, so that its memory serves the next
        whole = _map_results(
            lambda x: aligned((count, length, *x.shape[2:]), x.dtype),
            lambda x: aligned((count, *x.shape[1:]), x.dtype),
            first,
        )
        for piece, result in zip(pieces, itertools.chain([first], results), strict=True):
            for target, part in zip(jax.tree.leaves(whole), jax.tree.leaves(result), strict=True):
                own = target[piece.rows[0] : piece.rows[-1] + 1]
                own[...] = np.asarray(part)[tuple(map(slice, own.shape))]
        first = whole
    return _map_results(
        functools.partial(finish, (count, length)), functools.partial(finish, (count,)), first, *results
    )


def unpack(results: Iterator[Any], pieces: list[Piece]) -> list[Any]:
    """The results for the pieces of a list, as one for each sequence. They hold NumPy arrays unless traced."""
    unpacked = {}
    for result, piece in zip(results, pieces, strict=True):
        timed, structure = jax.tree.flatten(_map_results(lambda _: True, lambda _: False, result))
        leaves = list(
            zip(jax.tree.leaves(jax.device_get(result) if checks.is_concrete(result) else result), timed, strict=True)
        )
        for i, (row, length) in enumerate(zip(piece.rows, piece.batch.lengths, strict=False)):
            unpacked[row] = jax.tree.unflatten(
                structure, [x[i, :length] if has_time else x[i] for x, has_time in leaves]
            )
    return [unpacked[row] for row in range(len(unpacked))]


def _map_results(timed: Callable[..., Any], untimed: Callable[..., Any], *trees: Any) -> Any:
    """Apply one function to the arrays (B, T, ...) of results, and another to the rest."""

    def visit(*parts: Any) -> Any:
        if isinstance(parts[0], Counts | FilterState):
            return jax.tree.map(untimed, *parts)
        return (timed if parts[0].ndim > 1 else untimed)(*parts)

    return jax.tree.map(visit, *trees, is_leaf=lambda x: isinstance(x, Counts | FilterState))


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty array that JAX can take over without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def _split_list(sequences: list[Batch], job: Job, backend: Backend) -> list[Piece]:
    """From the longest sequence down. Those of one padded length go together, and shorter ones fill any spare rows."""
    lengths = [len(x.y) for x in sequences]
    left, pieces = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True), []
    while left:
        job = job._replace(length=padded_length(lengths[left[0]]))
        count = sum(padded_length(lengths[i]) == job.length for i in left)
        count = min(count + tuning.CPU_PIECE // job.numbers, len(left))  # padding these is cheaper than compiling
        size, padded = backends.plan(backend, job._replace(rows=count), cores(), exact=False)
        for _ in range(0, count, size):
            rows, left = left[:size], left[size:]
            pieces.append(Piece(stack_batches([sequences[i] for i in rows], size, padded), rows))
    return pieces
