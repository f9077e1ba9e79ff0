"""Working through data in pieces: few shapes to compile, bounded memory, and every core of a CPU."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm import checks
from jaxhmm.compiling import compiled, is_eager
from jaxhmm.engine.calls import map_results
from jaxhmm.engine.layout import LANES, lanes_for
from jaxhmm.engine.rescaled import scan_domain
from jaxhmm.models import sharding
from jaxhmm.models.data import Batch, stack_batches
from jaxhmm.threads import cores, in_threads

CPU_PIECE = 2**20  # positions times states: a piece's arrays then stay near the cache
ACCELERATOR_PIECE = 2**27
SMALLEST_PIECE = 2**15  # anything less is done before another thread could start on it
SHORT = 2**14  # a single sequence up to this length is padded to a power of 2, like those of a list
SHORTEST_PADDED = 64
WORTH_SHARING = 2**14  # numbers. JAX copies a smaller array sooner than it takes over its memory
DEBUGGING = "jax_disable_jit", "jax_debug_nans", "jax_check_tracer_leaks"  # these would object to a retry
ALIGNMENT = 64  # bytes


class Piece(NamedTuple):
    """A batch (B, T, ...), whose first rows are the sequences numbered `rows`."""

    batch: Batch
    rows: Sequence[int]


class Shape(NamedTuple):
    """What the cost of a model depends on."""

    states: int
    semi_markov: bool
    event_rank: int
    width: int  # numbers held for each position and state
    traces: bool = True  # whether the task keeps anything of each position. If not, its pieces can be larger


def each(function: Callable[..., Any], shared: Any, items: Sequence[Any]) -> Iterator[Any]:
    """`function(shared, item)` for each item: on threads if that helps."""
    if len(items) < 2 or jax.default_backend() != "cpu" or not checks.is_concrete(shared, items):
        return (function(shared, item) for item in items)
    return in_threads(lambda item: jax.block_until_ready(function(shared, item)), items)


_over_shards = compiled(sharding.over_shards)


def run(function: Callable[..., Any], shared: Any, pieces: Sequence[Piece], retry: bool = True) -> Iterator[Any]:
    """The compiled `function(shared, batch)` for each piece: a tree with a row for each sequence, and one of sums.

    With `retry`, its first float array must hold log-probabilities. The engine's linear scans then run alone, and a
    piece for which they give a NaN runs again in logarithms.
    """

    debugging = any(getattr(jax.config, name) for name in DEBUGGING)
    retry = retry and is_eager() and jax.default_backend() == "cpu" and not debugging

    def one(shared: Any, batch: Batch) -> Any:
        call = functools.partial(_over_shards, function, sharding.of(batch.y), shared, batch)
        if not (retry and checks.on_host(shared, batch)):
            return call()
        with scan_domain("linear"):
            found = call()
        if np.isnan(next(x for x in jax.tree.leaves(found) if x.dtype.kind == "f")).any():
            with scan_domain("logs"):
                return call()
        return found

    return each(one, shared, [x.batch for x in pieces])


def in_turn(function: Callable[..., Any], batch: Batch, shape: Shape) -> Any:
    """`function(batch)`, which has a row for each sequence, as a traced loop over pieces, to bound a CPU's memory."""
    count, length = batch.y.shape[:2]
    rows = _rows_per_piece(count, length, shape, 1) if count and jax.default_backend() == "cpu" else count
    if 2 * rows > count or not count:
        return function(batch)
    order = np.minimum(np.arange(-(-count // rows) * rows), count - 1)
    parts = batch.map(lambda x: (x[order] if count % rows else x).reshape(-1, rows, *x.shape[1:]))
    return jax.tree.map(lambda x: x.reshape(len(order), *x.shape[2:])[:count], jax.lax.map(function, parts))


def split(data: Batch | list[Batch], shape: Shape, whole: bool = False) -> list[Piece]:
    """Pieces that cover the data. With `whole`, an array stays in one."""
    if isinstance(data, list):
        return _split_list(data, shape)
    rank = data.y.ndim - shape.event_rank - 1
    count, length = math.prod(data.y.shape[:rank]), data.y.shape[rank]
    flat = data if rank == 1 else data.map(lambda x: x.reshape(count, *x.shape[rank:]))
    if (divided := sharding.of(flat.y)) and not whole:
        return [Piece(jax.device_put(flat, divided), range(count))]
    if whole or not count:
        return [Piece(flat, range(count))]
    rows = _rows_per_piece(count, length, shape, cores()) if rank else 1
    padded = _padded_length(length) if not rank and length <= SHORT else length
    if count % rows or (not rank and length <= SHORT):
        flat = flat._replace(lengths=np.full(count, length, np.int32) if flat.lengths is None else flat.lengths)
        flat = flat.map_positions(lambda x: grow(x, 1, padded))
    if rows == count:
        return [Piece(flat, range(count))]
    return [
        Piece(flat.map(lambda x, i=i: grow(x[i : i + rows], 0, rows)), range(i, min(i + rows, count)))
        for i in range(0, count, rows)
    ]


def join(results: Iterator[Any], pieces: list[Piece], data: Batch, shape: Shape) -> Any:
    """The results for the pieces of an array, in the shape of that array."""
    *batch, length = data.y.shape[: data.y.ndim - shape.event_rank]
    count, first = math.prod(batch), next(results)
    on_host = checks.on_host(first)

    def finish(extent: tuple[int, ...], *parts: Any) -> Any:
        x = parts[0] if len(parts) == 1 else jnp.concatenate(parts)
        if len(batch) == 1 and x.shape[: len(extent)] == extent and not isinstance(x, np.ndarray):
            return x
        x = (np.asarray(x) if on_host else x)[tuple(map(slice, extent))]  # NumPy compiles nothing for each new shape
        x = x.reshape((*batch, *x.shape[1:]))
        return jax.device_put(x) if on_host and x.size > WORTH_SHARING else jnp.asarray(x)

    if on_host and len(pieces) > 1:  # each is copied as it comes, so that its memory serves the next
        whole = jax.tree.map(lambda x: _aligned((count, *x.shape[1:]), x.dtype), first)
        for piece, result in zip(pieces, itertools.chain([first], results), strict=True):
            for target, part in zip(jax.tree.leaves(whole), jax.tree.leaves(result), strict=True):
                target[piece.rows[0] : piece.rows[-1] + 1] = np.asarray(part)[: len(piece.rows)]
        first = whole
    return map_results(functools.partial(finish, (count, length)), functools.partial(finish, (count,)), first, *results)


def unpack(results: Iterator[Any], pieces: list[Piece]) -> list[Any]:
    """The results for the pieces of a list, as one for each sequence. They hold NumPy arrays unless traced."""
    unpacked = {}
    for result, piece in zip(results, pieces, strict=True):
        timed, structure = jax.tree.flatten(map_results(lambda _: True, lambda _: False, result))
        leaves = list(
            zip(jax.tree.leaves(jax.device_get(result) if checks.is_concrete(result) else result), timed, strict=True)
        )
        for i, (row, length) in enumerate(zip(piece.rows, piece.batch.lengths, strict=False)):
            unpacked[row] = jax.tree.unflatten(
                structure, [x[i, :length] if has_time else x[i] for x, has_time in leaves]
            )
    return [unpacked[row] for row in range(len(unpacked))]


def _aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty array that JAX can take over without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def _split_list(sequences: list[Batch], shape: Shape) -> list[Piece]:
    lengths = np.array([len(x.y) for x in sequences], np.int32)
    order = np.argsort(lengths, kind="stable").tolist()
    groups = {
        padded: list(rows) for padded, rows in itertools.groupby(order, lambda i: _padded_length(int(lengths[i])))
    }
    for shorter, longer in itertools.pairwise(list(groups)):
        if len(groups[shorter]) * longer * shape.states * shape.width <= CPU_PIECE:  # padding is cheaper than compiling
            groups[longer] += groups.pop(shorter)
    pieces = []
    for padded, members in groups.items():
        size = _rows_per_piece(power_of_two(len(members)), padded, shape, cores())
        for start in range(0, len(members), size):
            rows = members[start : start + size]
            pieces.append(Piece(stack_batches([sequences[i] for i in rows], size, padded), rows))
    return pieces


def _rows_per_piece(count: int, length: int, shape: Shape, workers: int) -> int:
    size = max(length, 1) * shape.states * shape.width
    if jax.default_backend() != "cpu":
        return -(-count // -(-count * size // ACCELERATOR_PIECE))
    work = count * size * (4 if shape.semi_markov else 1)
    threads = max(1, min(workers, work // SMALLEST_PIECE))
    lanes = lanes_for(-(-count // threads), shape.states, shape.semi_markov)
    if lanes * size > LANES * CPU_PIECE:
        lanes = 1
    tiles = -(-count // lanes)
    pieces = threads * -(-count * size // (threads * CPU_PIECE * (1 if shape.traces else 4)))
    return min(count, lanes * -(-tiles // pieces))


def _padded_length(length: int) -> int:
    """A power of 2; or, where padding would cost more than compiling, a multiple of an eighth of one."""
    step = power_of_two(max(length, SHORTEST_PADDED)) // (8 if length > 4 * SHORT else 1)
    return max(1, -(-length // step)) * step


def power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def grow(x: Any, axis: int, size: int) -> Any:
    if x.shape[axis] == size:
        return x
    zeros = np.zeros((*x.shape[:axis], size - x.shape[axis], *x.shape[axis + 1 :]), x.dtype)
    return checks.namespace(x).concatenate([x, zeros], axis)
