"""A very long sequence in overlapping stretches, which bound the memory and keep every core busy."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxhmm._utils import checks
from jaxhmm.backends.cpu import Stretch
from jaxhmm.backends.scan import Backend, Vouched
from jaxhmm.backends.tuning import LANES
from jaxhmm.models.data import Batch
from jaxhmm.models.pieces import aligned
from jaxhmm.models.structure import Structure


class _Unjoined(Exception):
    """Ends a join early."""


class Cut(NamedTuple):
    """A stretch. It starts at position `first`, and its results count for the positions `own`."""

    batch: Batch
    backend: Stretch
    first: int
    own: slice


def cut(backend: Backend, model: Structure, batch: Batch) -> list[Cut]:
    """The stretches of a piece, if it is one long sequence. They have one shape, whatever its length."""
    if len(batch.y) > 1 or model.listed or not checks.on_host(batch):
        return []
    length = batch.y.shape[1] if batch.lengths is None else int(batch.lengths[0])
    if not (span := backend.stretch(model.job(1, length))):
        return []
    whole, size = batch.map(np.asarray), LANES * span

    def stretch(end: int) -> Cut:
        first = max(end - size, 0)
        part = whole.map_positions(lambda x: checks.grow(x[:, first:end], 1, size))
        own = slice(max(end - size + span, 0), end if end == length else end - span)
        return Cut(
            part._replace(lengths=np.array([end - first], np.int32)), Stretch(last=np.bool_(end == length)), first, own
        )

    return list(map(stretch, range(length, span, 2 * span - size)))


def if_vouched(attempts: Iterator[Vouched[Any]], combine: Callable[[Iterator[Any]], Any]) -> Any:
    """`combine` of the stretches' results; or None, as soon as one is not vouched for."""

    def sure(attempt: Vouched[Any]) -> Any:
        if not np.asarray(attempt[1]).all():
            raise _Unjoined
        return attempt[0]

    try:
        return combine(map(sure, attempts))
    except _Unjoined:
        return None


def join(results: Iterator[Any], cuts: list[Cut], length: int) -> Any:
    """The stretches' results as those of a piece (1, `length`). Log-weights add up."""

    def blank(x: Any) -> np.ndarray:
        if x.ndim == 1:
            return np.zeros(1)
        whole = aligned((1, length, *x.shape[2:]), x.dtype)
        whole[:, cuts[0].own.stop :] = -1 if x.dtype.kind == "i" else 0
        return whole

    joined = None
    for part, result in zip(cuts, results, strict=True):
        joined = jax.tree.map(blank, result) if joined is None else joined
        for whole, x in zip(jax.tree.leaves(joined), map(np.asarray, jax.tree.leaves(result)), strict=True):
            if x.ndim == 1:
                whole += x
            else:
                whole[:, part.own] = x[:, part.own.start - part.first : part.own.stop - part.first]
    return jax.tree.map(lambda whole, x: whole.astype(x.dtype, copy=False), joined, result)
