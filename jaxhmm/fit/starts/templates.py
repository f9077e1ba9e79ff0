"""A family of the kind that the user names, in the shape and on the scale of the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxhmm import emissions as families
from jaxhmm._utils import checks
from jaxhmm.emissions import Emission, Gaussian, MultivariateGaussian, Product
from jaxhmm.emissions.base import Recipe
from jaxhmm.emissions.coordinatewise import Coordinatewise
from jaxhmm.models import reading, sharding

WIDEST_ROW = 32  # a list of many arrays that are all as short as this may be the rows of a table


def family(kind: Any, states: int, y: Any, lengths: Any, inputs: Any) -> Emission:
    """`kind` is the `emissions` of `initialize`."""
    listed = isinstance(y, list | tuple) and reading.depth(y) > 1
    arrays = [np.asarray(checks.numbers("y", sharding.to_host(x))) for x in (y if listed else [y])]
    rank = max(x.ndim for x in arrays) + listed
    last = {x.shape[-1] for x in arrays if x.size and x.ndim}
    is_column = rank > 1 and last == {1} and (lengths is None or np.ndim(lengths) < rank - 1)
    if isinstance(kind, Emission):
        if kind.num_states != states:
            raise ValueError(f"emissions has {kind.num_states} states, but states is {states}")
        return Product([kind]) if is_column and not (kind.event_shape or kind.lags) else kind

    kinds = [Gaussian] if kind is None else kind if isinstance(kind, Sequence) else [kind]
    if not all(isinstance(x, Recipe) or (isinstance(x, type) and issubclass(x, Emission)) for x in kinds):
        raise TypeError(
            f"emissions must be a class from jaxhmm.emissions, a list of them, or an instance; got {kind!r}"
        )
    vector = isinstance(kind, Sequence) or (None if kind is None else kind.vectors)
    if vector is None:
        vector = rank > 2 or is_column or checks.is_table(y)
        if rank == 2 and not vector and lengths is None and len(last) == 1:
            _refuse_rows(y, len(y), last.pop())
    if vector and rank < 2:
        raise ValueError(f"y must have an axis for the coordinates of each observation, got shape {arrays[0].shape}")
    if kind is None:
        kind = MultivariateGaussian if vector and not (is_column and rank == 2) else Gaussian
    if (
        is_column
        and not isinstance(kind, Sequence)
        and kind.vectors is False
        and not (isinstance(kind, type) and issubclass(kind, families.MarkovChain))
    ):
        vector, kind = True, next((x for x in Coordinatewise.__subclasses__() if x.scalar is kind), [kind])

    if listed and vector and rank == 2:  # one sequence, as a list of its rows
        arrays, listed = [np.asarray(checks.numbers("y", y))], False
    positions = arrays[0].shape[: arrays[0].ndim - vector]
    if inputs is not None:
        inputs = reading.covariates("inputs", inputs[0] if listed else inputs, positions)
    if lengths is not None and not listed:
        within = ~checks.in_padding(checks.lengths(lengths, positions[:-1], positions[-1]), positions[-1])
        arrays = [arrays[0][within]]
    return _like(kind, _rows(arrays, vector), states, inputs)


def _refuse_rows(y: Any, count: int, width: int) -> None:
    if count > width and (width <= WIDEST_ROW or not (isinstance(y, list | tuple) and hasattr(y[0], "shape"))):
        raise ValueError(
            f"y of shape {(count, width)} could be one sequence of vectors or a batch of short ones: for vectors, "
            "pass [y] or name their family; for a batch, name a scalar family, or pass an array with lengths="
        )


def _rows(arrays: list[np.ndarray], vector: bool) -> np.ndarray:
    """(N, *event) all the observations."""
    rows = np.concatenate([x.reshape(-1, *x.shape[x.ndim - vector :]) for x in arrays if x.size] or [np.zeros(0)])
    rows = np.where(np.isinf(rows), np.nan, rows.astype(float))  # infinities are refused later, by name
    if np.isnan(rows).all(0).any():
        raise ValueError("y holds no observations to fit: it is empty, or a coordinate is always missing")
    return rows


def _like(kind: Any, rows: np.ndarray, states: int, inputs: Any) -> Emission:
    if not isinstance(kind, Sequence):
        return kind.like(rows, states, inputs)
    if len(kind) != rows.shape[1]:
        raise ValueError(f"emissions lists {len(kind)} families, but y has {rows.shape[1]} columns")
    return Product([x.like(column, states, inputs) for x, column in zip(kind, rows.T, strict=True)])
