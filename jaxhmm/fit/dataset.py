"""The data of a fit, cut into pieces."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxhmm import checks, parameters
from jaxhmm.frames import Frame
from jaxhmm.models import Model, pieces, sharding
from jaxhmm.models.data import Batch
from jaxhmm.models.pieces import Piece


class Batches:
    """Data too large for memory, which a fitter reads batch by batch on each iteration.

    Args:
        source: Something that can be iterated again and again, or a function that returns an iterator. It must give
            the same data each time. An item is a `y`, or a mapping of `y` and any of `lengths`, `inputs` and `allowed`.
    """

    def __init__(self, source: Iterable[Any] | Callable[[], Iterable[Any]]):
        if isinstance(source, Iterator):
            raise TypeError("source is an iterator, which can be read only once; pass the function that makes it")
        self.source = source

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        for item in self.source() if callable(self.source) else self.source:
            yield item if isinstance(item, Mapping) else {"y": item}


class Summary(NamedTuple):
    """Of each coordinate of some values."""

    count: Any
    mean: Any
    squares: Any
    low: Any
    high: Any

    @classmethod
    def of(cls, values: Any, present: Any) -> "Summary":
        """`values` are (B, T, ...)."""
        arrays, axes = checks.namespace(values), (0, 1)
        wide = np.float64 if arrays is np else values.dtype
        where = {} if present.all() else {"where": present}
        count = arrays.broadcast_to(present, values.shape).sum(axes) if where else np.int64(math.prod(values.shape[:2]))
        mean = values.sum(axes, wide, **where) / arrays.maximum(count, 1)
        with np.errstate(invalid="ignore", over="ignore"):
            squares = arrays.square(values - mean[None, None]).sum(axes, **where)
        low, high = values.min(axes, initial=np.inf, **where), values.max(axes, initial=-np.inf, **where)
        return cls(*(np.asarray(x, float) for x in sharding.to_host((count, mean, squares, low, high))))

    def merge(self, other: "Summary") -> "Summary":
        count = self.count + other.count
        step, share = other.mean - self.mean, other.count / np.maximum(count, 1)
        squares = self.squares + other.squares + step**2 * self.count * share
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Summary(count, self.mean + step * share, squares, low, high)

    def frame(self, dtype: Any) -> Frame:
        radius = np.maximum(self.high - self.mean, self.mean - self.low)
        radius = np.where(self.high > self.low, radius, np.where(self.mean == 0, 1, abs(self.mean)))
        return Frame(np.asarray(self.mean, dtype), np.asarray(radius, dtype))


class Dataset:
    """Checked observations, with the summaries that fitters need.

    Attributes:
        count: How many observations are not missing.
        spread: Their variance, which sets the floor of a state's.
        frames: The ranges of the observations and of the inputs.
    """

    def __init__(self, model: Model, y: Any, lengths: Any, inputs: Any, allowed: Any, copies: int = 1):
        self._model, self._shape = model, model.shape._replace(width=model.shape.width * copies)
        self._source = y if isinstance(y, Batches) else None
        if self._source is None:
            self._given = self._read(y, lengths, inputs, allowed)
            self._pieces = pieces.split(self._given, self._shape)
        elif any(x is not None for x in (lengths, inputs, allowed)):
            raise ValueError("with Batches, each item brings its own lengths, inputs and allowed")
        found = [self._summarise(piece.batch) for group in self.groups() for piece in group]
        self.count = sum(count for count, *_ in found)
        if not self.count:
            raise ValueError("y holds no observations to fit: it is empty, or all missing")
        _, types, of_y, of_inputs = zip(*found, strict=True)
        self.dtype = checks.float_type(*types, *parameters.floats(model))
        of_y = functools.reduce(Summary.merge, of_y)
        self.spread = np.asarray(of_y.squares / np.maximum(of_y.count, 1), self.dtype)
        self.frames = (
            of_y.frame(self.dtype),
            of_inputs[0] and functools.reduce(Summary.merge, of_inputs).frame(self.dtype),
        )
        self._sequences: int | None = None

    @property
    def streamed(self) -> bool:
        return self._source is not None

    def groups(self) -> Iterator[list[Piece]]:
        """The pieces, as many at a time as are in memory together."""
        if self._source is None:
            yield self._pieces
        else:
            yield from (pieces.split(self._read(**item), self._shape) for item in self._source)

    def shuffled(self, size: int, rng: np.random.Generator) -> Iterator[list[Piece]]:
        """Like `groups`, for random minibatches of `size` sequences."""
        given: Any
        if isinstance(self._given, list):
            given, count = self._given, len(self._given)
        else:
            (whole,) = pieces.split(sharding.to_host(self._given), self._shape, whole=True)
            given, count = whole.batch, len(whole.rows)
        for rows in np.array_split(rng.permutation(count), -(-count // size)):
            chosen = (
                [given[i] for i in rows] if isinstance(given, list) else jax.tree.map(lambda x, i=rows: x[i], given)
            )
            yield pieces.split(chosen, self._shape)

    def total(self, function: Callable[..., tuple[Any, Any]], shared: Any) -> tuple[np.ndarray, Any]:
        """Run `function(shared, batch)` on all the data. It gives values for each sequence, and a pytree to sum."""
        values, sums = [], None
        for group in self.groups():
            own, own_sums = add_up(function, shared, group)
            values.append(own)
            sums = own_sums if sums is None else sums if own_sums is None else jax.tree.map(np.add, sums, own_sums)
        found = np.concatenate([x for x in values if len(x)] or [np.zeros(0)])
        self._sequences = self._sequences or len(found)
        if len(found) != self._sequences or not len(found):
            raise ValueError("the batches differ from one pass to the next; their source must give the same each time")
        return found, parameters.cast(sums, self.dtype)

    def _read(self, y: Any, lengths: Any = None, inputs: Any = None, allowed: Any = None) -> Any:
        given = self._model.read(y, lengths, inputs, allowed)
        if not checks.is_concrete(self._model, given):
            raise TypeError("this fitter decides when to stop, so it cannot be traced; fit_online can")
        return given

    def _summarise(self, batch: Batch) -> tuple[int, Any, Summary, Summary | None]:
        within = ~checks.in_padding(batch.lengths, batch.y.shape[1])
        present = ~self._model.emissions.is_missing(batch.y) & within[(..., *(None,) * (batch.y.ndim - 2))]
        count = int(present.any(tuple(range(2, present.ndim))).sum())
        of_inputs = None if batch.inputs is None else Summary.of(batch.inputs, within[..., None])
        return count, np.zeros((), batch.y.dtype), Summary.of(batch.y, present), of_inputs


def add_up(function: Callable[..., tuple[Any, Any]], shared: Any, group: list[Piece]) -> tuple[np.ndarray, Any]:
    """Like `Dataset.total`, for some pieces, in float64."""
    if not group:
        return np.zeros(0), None
    results = sharding.to_host(list(pieces.run(function, shared, group)))
    values = np.zeros((sum(len(piece.rows) for piece in group), *results[0][0].shape[1:]))
    for piece, (found, _) in zip(group, results, strict=True):
        values[piece.rows] = found[: len(piece.rows)]
    return values, jax.tree.map(lambda *x: np.sum(x, 0, np.float64), *(sums for _, sums in results))


def require_possible(log_probs: np.ndarray) -> None:
    """Raise an error that names the sequences whose log-likelihood is not finite."""
    if np.isnan(log_probs).any():
        raise ValueError(f"the model gives NaN for sequence {np.isnan(log_probs).argmax()}; are its parameters valid?")
    if (impossible := np.flatnonzero(log_probs == -math.inf)).size:
        more = f", and so are {len(impossible) - 1} more" if len(impossible) > 1 else ""
        raise ValueError(
            f"sequence {impossible[0]} is impossible under the model{more}: every path through it has probability 0"
        )
