"""The data of a fit, cut into pieces."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import backends, parameters, precision
from jaxhmm._utils import checks, threads
from jaxhmm._utils.compiling import Effort, compiled, outline
from jaxhmm.backends import Name, Request
from jaxhmm.backends.scan import Backend, Vouched
from jaxhmm.backends.transforms import Transformable, exactly
from jaxhmm.fit.moments import Moments
from jaxhmm.models import Model, pieces, running, sharding, stretches
from jaxhmm.models.data import Batch
from jaxhmm.models.pieces import Piece

Summarise = Callable[..., Any]  # compiled; from what is shared, a batch, its Dynamics and its Expected, to sums


class Batches:
    """Data too large for memory, which a fitter reads batch by batch on each iteration.

    Args:
        source: Something that can be iterated again and again, or a function that returns an iterator. It must give
            the same data each time. An item is a `y`, or a mapping of `y` and any of `lengths`, `inputs`, `allowed` and
            `weights`.

    Example:
        >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
        >>> batches = jh.Batches(lambda: (np.array([0, 1, 8, 9]) + i for i in range(3)))
        >>> jh.fit_em(model, batches).converged
        True
    """

    def __init__(self, source: Iterable[Any] | Callable[[], Iterable[Any]]):
        if isinstance(source, Iterator):
            raise TypeError("source is an iterator, which can be read only once; pass the function that makes it")
        self.source = source

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        for item in self.source() if callable(self.source) else self.source:
            yield item if isinstance(item, Mapping) else {"y": item}


class Dataset:
    """Checked observations, with the summaries that fitters need. Use it inside its `scope`.

    Attributes:
        model: One of the structure that is being fitted.
        count: How many observations are not missing, each times its sequence's weight.
        lengths: Of all the sequences, in no order.
        dtype: The type to compute in.
        spread: The observations' variance, which sets the floor of a state's.
        frames: The ranges of the observations and of the inputs.
        effort: How hard to optimise work on the parameters alone, beside the last pass.
    """

    def __init__(
        self,
        model: Model,
        y: Any,
        lengths: Any = None,
        inputs: Any = None,
        allowed: Any = None,
        backend: Name = "auto",
        weights: Any = None,
    ):
        self.model, self._arguments, self._backend = model, (y, lengths, inputs, allowed, weights), backend
        self.streamed, self.effort = isinstance(y, Batches), Effort.FULL
        if self.streamed and any(x is not None for x in self._arguments[1:]):
            raise ValueError("with Batches, each item brings its own lengths, inputs, allowed and weights")
        self._given = None if self.streamed else self._read(*self._arguments)
        self._pieces: dict[Backend, list[Piece]] = {}
        self._sequences: int | None = None

        found = []
        for given in self.groups():
            with precision.scope(precision.is_wide(_first(given))):
                found += [self._summarise(piece) for piece in self.plan(model, given)[2]]
        self.count = sum(count for count, *_ in found)
        if not self.count:
            raise ValueError("y holds no observations to fit: it is empty, all missing, or of weight 0")
        _, own_lengths, types, of_y, of_inputs = zip(*found, strict=True)
        self.lengths, self.dtype = np.concatenate(own_lengths), np.result_type(*types)
        self.model = parameters.cast(model, self.dtype)
        of_y = functools.reduce(Moments.merge, of_y)
        self.spread = of_y.spread(self.dtype)
        self.frames = (
            of_y.frame(self.dtype),
            of_inputs[0] and functools.reduce(Moments.merge, of_inputs).frame(self.dtype),
        )

    def scope(self) -> Any:
        return precision.scope(self.dtype == np.float64)

    @functools.cached_property
    def in_float64(self) -> Dataset:
        if self.dtype == np.float64:
            return self
        with precision.scope(True):
            y, lengths, inputs, allowed, weights = self._arguments
            return Dataset(parameters.cast(self.model, np.float64), y, lengths, inputs, allowed, self._backend, weights)

    def groups(self) -> Iterator[Batch | list[Batch]]:
        """The data, as much at a time as is in memory together."""
        if self._given is not None:
            yield self._given
        else:
            yield from (self._read(**item) for item in self._arguments[0])

    def shuffled(self, size: int, rng: np.random.Generator) -> Iterator[Batch | list[Batch]]:
        """Like `groups`, for random minibatches of `size` sequences."""
        given: Any = self._given
        if not isinstance(given, list):
            given = self.whole(sharding.to_host(given))[0].batch
        for rows in np.array_split(rng.permutation(len(self.lengths)), -(-len(self.lengths) // size)):
            yield [given[i] for i in rows] if isinstance(given, list) else given.map(lambda x, rows=rows: x[rows])

    def whole(self, given: Batch | list[Batch]) -> list[Piece]:
        """A group in as few pieces as may be."""
        rank = len(self.model.emissions.event_shape)
        return pieces.split(given, rank, self.model.job(*pieces.extent(given, rank)), None)

    def request(self, given: Batch | list[Batch]) -> Request:
        return backends.request(self._backend, *_first(given), *jax.tree.leaves(self.model))

    def plan(self, model: Model, given: Batch | list[Batch], runs: float = 0) -> tuple[Request, Backend, list[Piece]]:
        """The back end for one of about `runs` more passes over a group, and the group's pieces."""
        rank, asked = len(model.emissions.event_shape), self.request(given)
        job = model.job(*pieces.extent(given, rank))
        backend = backends.choose(asked, job, Backend.counts, runs)
        if given is not self._given:
            return asked, backend, pieces.split(given, rank, job, backend)
        if backend not in self._pieces:
            self._pieces = {backend: pieces.split(given, rank, job, backend)}
        return asked, backend, self._pieces[backend]

    def expect(self, model: Model, summarise: Summarise, shared: Any, runs: float = 0) -> tuple[np.ndarray, Any]:
        """One forward-backward pass over all the data: each sequence's log-likelihood, and the summed summaries."""
        values, sums = [], None
        for given in self.groups():
            own, own_sums = self.expect_on(given, model, summarise, shared, runs)
            values.append(own)
            sums = own_sums if sums is None else sums if own_sums is None else _add(sums, own_sums)
        found = np.concatenate(values or [np.zeros(0)])
        self._sequences = self._sequences or len(found)
        if len(found) != self._sequences or not len(found):
            raise ValueError("the batches differ from one pass to the next; their source must give the same each time")
        return found, parameters.cast(sums, self.dtype)

    def expect_on(
        self, given: Batch | list[Batch], model: Model, summarise: Summarise, shared: Any, runs: float = 0
    ) -> tuple[np.ndarray, Any]:
        """The same for one group."""
        asked, backend, parts = self.plan(model, given, runs)
        if not parts:
            return np.zeros(0), None
        summed = self._summing(model, summarise, shared, backend, parts)

        def one(piece: Piece) -> tuple[Any, Any]:
            if divided := sharding.of(piece.batch.y):
                return _over_shards(_on_shard, divided, (asked, model, summarise, shared), piece.batch)
            if cuts := stretches.cut(backend, model, piece.batch):
                attempts = running.each(lambda x: summed(x.backend, x.batch), cuts, model, asked)
                if joined := stretches.if_vouched(attempts, lambda found: _add(*found)):
                    return joined
            return exactly(lambda x: summed(x, piece.batch), backend, model.job(*piece.batch.y.shape[:2]))

        results = list(running.each(one, parts, model, asked))
        values = np.zeros(sum(len(piece.rows) for piece in parts))
        for piece, (found, _) in zip(parts, results, strict=True):
            values[piece.rows] = sharding.to_host(found)[: len(piece.rows)]
        alone = len(parts) == 1 and not sharding.of(parts[0].batch.y)
        return values, results[0][1] if alone else _add(*(sums for _, sums in results))

    def rehearse(self, model: Model, summarise: Summarise, shared: Any, runs: float = 0) -> Any:
        """Start to compile the programs of `expect`. Returns the outline of its sums, or None if it cannot tell."""
        if self._given is None or not threads.may_spread():
            return None
        _, backend, parts = self.plan(model, self._given, runs)
        batch = parts[0].batch
        if not checks.on_host(model, batch) or stretches.cut(backend, model, batch):
            return None
        (_, sums), _ = self._summing(model, summarise, shared, backend, parts)(backend, outline(batch))
        return sums

    def _summing(
        self, model: Model, summarise: Summarise, shared: Any, planned: Backend, parts: list[Piece]
    ) -> Callable[[Backend, Batch], Vouched[tuple[Any, Any]]]:
        """The work on one piece: its log-likelihoods and its sums."""
        job = model.job(*parts[-1].batch.y.shape[:2])
        effort, self.effort = planned.effort(job), running.parameter_effort(planned, job)

        def summed(backend: Backend, batch: Batch) -> Vouched[tuple[Any, Any]]:
            (_, dynamics, found), exact = running.counts(backend, model, batch, defer=True)
            found = found if batch.weights is None else _weighted(found, batch.weights, effort=effort)
            return (found.log_prob, summarise(shared, batch, dynamics, found, effort=effort)), exact

        return summed

    def _read(self, y: Any, lengths: Any = None, inputs: Any = None, allowed: Any = None, weights: Any = None) -> Any:
        given = self.model.read(y, lengths, inputs, allowed)
        if not checks.is_concrete(self.model, given):
            raise TypeError("this fitter decides when to stop, so it cannot be traced; fit_online can")
        if weights is None:
            return given
        weights = sharding.to_host(checks.numbers("weights", weights))
        rank = len(self.model.emissions.event_shape)
        batch = (len(given),) if isinstance(given, list) else given.y.shape[: given.y.ndim - rank - 1]
        if weights.shape != batch and not (weights.shape == (1,) and not batch):
            raise ValueError(f"weights must have one entry for each sequence, shape {batch}, got {weights.shape}")
        checks.require("weights", weights, (weights >= 0) & (weights < np.inf), "be finite and not negative")
        if isinstance(given, list):
            return [x._replace(weights=np.asarray(w, x.y.dtype)) for x, w in zip(given, weights, strict=True)]
        return given._replace(weights=weights.reshape(batch).astype(given.y.dtype))

    def _summarise(self, piece: Piece) -> tuple[float, np.ndarray, Any, Moments, Moments | None]:
        batch = piece.batch
        rows, length = batch.y.shape[:2]
        lengths = np.full(rows, length) if batch.lengths is None else sharding.to_host(batch.lengths)
        if checks.on_host(batch):
            batch = batch.map_positions(lambda x: np.asarray(x)[:, : max(lengths.max(), 1)])
        within = ~checks.in_padding(batch.lengths, batch.y.shape[1])
        within = within if batch.weights is None else within & (batch.weights > 0)[:, None]
        present = ~self.model.emissions.is_missing(batch.y) & within[(..., *(None,) * (batch.y.ndim - 2))]
        counts = sharding.to_host(present.any(tuple(range(2, present.ndim))).sum(1))
        count = int(counts.sum()) if batch.weights is None else float(counts @ sharding.to_host(batch.weights))
        of_inputs = None if batch.inputs is None else Moments.of(batch.inputs, within[..., None])
        return count, lengths[: len(piece.rows)], batch.y.dtype, Moments.of(batch.y, present), of_inputs


def weighted[Rows](found: Rows, weights: Array | None) -> Rows:
    """Results with a row for each sequence, times its weight. A weight of 0 silences even an impossible sequence."""

    def scale(x: Array) -> Array:
        factor = jnp.asarray(weights, x.dtype).reshape(-1, *(1,) * (x.ndim - 1))
        return jnp.where(factor == 0, 0, factor * x)

    return found if weights is None else jax.tree.map(scale, found)


_weighted = compiled(weighted)


def _first(given: Batch | list[Batch]) -> list[Any]:
    return [x.y for x in (given[:1] if isinstance(given, list) else [given])]


def _add(*trees: Any) -> Any:
    """In float64, on the host."""
    return jax.tree.map(lambda *x: np.sum(x, 0, np.float64), *sharding.to_host(trees))


def _on_shard(arguments: Any, batch: Batch) -> tuple[Any, Any]:
    asked, model, summarise, shared = arguments
    lattice, dynamics = running.prepare(backend := Transformable(asked=asked), model, batch)
    found, _ = backend.run(Backend.counts, lattice)
    found = weighted(found, batch.weights)
    return found.log_prob, summarise(shared, batch, dynamics, found)


_over_shards = compiled(sharding.over_shards)


class Impossible(ValueError):
    """A model gives some sequence no finite log-likelihood, or no finite gradient of it."""


def require_possible(log_probs: np.ndarray) -> None:
    """Raise an error that names the sequences whose log-likelihood is not finite."""
    if np.isnan(log_probs).any():
        raise Impossible(f"the model gives NaN for sequence {np.isnan(log_probs).argmax()}; are its parameters valid?")
    if (impossible := np.flatnonzero(log_probs == -math.inf)).size:
        more = f", and so are {len(impossible) - 1} more" if len(impossible) > 1 else ""
        raise Impossible(
            f"sequence {impossible[0]} is impossible under the model{more}: every path through it has probability 0"
        )
