"""A table with a row for each observation, as sequences."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from jaxhmm._utils import checks
from jaxhmm._utils.checks import Numbers

type Table = Any  # whatever `pandas.DataFrame` takes
type Names = Hashable | list[Hashable]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sequences(Mapping[str, Any]):
    """What `from_table` returns. Pass it to any method or fitter as `**data`, which gives `y` and any `inputs`.

    Attributes:
        y: A list with each sequence's observations, (T,) or (T, E).
        inputs: A list with each one's covariates, (T, P), or None.
        ids: Each one's ID, in the order of their first rows.
        rows: A list with each one's row numbers in the table, (T,).
        columns: For each covariate's name, its columns of `inputs`, as `columns=` takes them.
    """

    y: list[np.ndarray]
    inputs: list[np.ndarray] | None
    ids: list[Hashable]
    rows: list[np.ndarray]
    columns: dict[Hashable, list[int]]

    def per_row(self, results: Sequence[Numbers]) -> np.ndarray:
        """Results for each sequence, as one array in the order of the table's rows.

        Args:
            results: An array (T, ...) for each sequence. Of a `viterbi` this takes the path, and of a `posterior` or a
                `filter` the states' probabilities.

        Returns:
            (N, ...), which can be assigned to the table as one or more columns.

        Example:
            >>> data = jh.from_table({"ID": ["a", "b", "a"], "count": [0, 9, 1]}, "count", by="ID")
            >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
            >>> data.per_row(model.viterbi(**data)).tolist()
            [0, 1, 0]
        """
        arrays = [np.asarray(getattr(x, "path", getattr(x, "states", x))) for x in results]
        if [x.shape[:1] for x in arrays] != [x.shape for x in self.rows]:
            raise ValueError(f"results must hold an array for each of the {len(self.rows)} sequences, of its length")
        return np.concatenate(arrays)[np.argsort(np.concatenate(self.rows))]

    def __iter__(self) -> Iterator[str]:
        return iter(["y"] if self.inputs is None else ["y", "inputs"])

    def __len__(self) -> int:
        return 1 + (self.inputs is not None)

    def __getitem__(self, name: str) -> Any:
        return {key: getattr(self, key) for key in self}[name]

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("pass the result of from_table as **data, or its parts as data.y and inputs=data.inputs")

    def __repr__(self) -> str:
        covariates = f", with the covariates {self.columns}" if self.columns else ""
        return f"Sequences: {len(self.y)}, of {sum(map(len, self.y))} rows in all{covariates}"


def from_table(
    table: Table,
    y: Names,
    *,
    by: Names | None = None,
    order: Hashable | None = None,
    inputs: Names | Mapping[str, Hashable | Numbers] | None = None,
    ahead: Names | None = None,
) -> Sequences:
    """Split a table with a row for each observation into sequences. This needs pandas.

    Args:
        table: A data frame, or whatever `pandas.DataFrame` takes.
        y: The column of observations, or a list of columns for vectors. A categorical one gives its codes.
        by: The column, or columns, whose value names a row's sequence. Without it there is one sequence.
        order: A column, such as a time, by which to sort each sequence. Otherwise its rows stay in their order.
        inputs: The columns of covariates. Or a mapping from names to columns, or to arrays with a row for each of the
            table's, such as a `Spline` gives. A categorical column becomes an indicator for each category but the
            first. The `by` column becomes one for each sequence, for random effects.
        ahead: The names of covariates to take from the next row. Transitions read row t for the move from t to t + 1,
            so they then read the row that the move leads to.

    Returns:
        `Sequences`, to be passed on as `**data`.

    Example:
        >>> data = jh.from_table({"ID": ["a", "b", "a"], "count": [0, 9, 1]}, "count", by="ID")
        >>> data.ids, [y.tolist() for y in data.y]
        (['a', 'b'], [[0, 1], [9]])
    """
    import pandas

    frame = pandas.DataFrame(table)
    if not len(frame) or not _listed(y):
        raise ValueError("the table has no rows" if _listed(y) else "y names no column")
    ids, rows = _groups(frame, by, order)
    values = np.column_stack([_numbers(name, _column(frame, name)) for name in _listed(y)])
    observations = [values[own] if isinstance(y, list) else values[own, 0] for own in rows]

    sources = inputs if isinstance(inputs, Mapping) else {name: name for name in _listed(inputs)}
    if unknown := [name for name in _listed(ahead) if name not in sources]:
        raise ValueError(f"ahead names {unknown[0]!r}, which is not among the inputs")
    sequence, following = np.zeros(len(frame), int), np.zeros(len(frame), int)
    for number, own in enumerate(rows):
        sequence[own], following[own] = number, np.append(own[1:], own[-1])
    blocks: list[np.ndarray] = []
    columns: dict[Hashable, list[int]] = {}
    for name, source in sources.items():
        is_id = isinstance(source, Hashable) and _listed(by) == [source]
        block = np.equal.outer(sequence, np.arange(len(rows))) if is_id else _covariate(frame, name, source)
        taken = following if name in _listed(ahead) else np.arange(len(frame))
        if (gaps := taken[~np.isfinite(block[taken]).all(1)]).size:
            raise ValueError(
                f"the covariate {name!r} is missing or infinite in the row labelled {frame.index[gaps[0]]}. "
                "Observations may be missing, but covariates must be filled in"
            )
        first = sum(x.shape[1] for x in blocks)
        columns[name] = list(range(first, first + block.shape[1]))
        blocks.append(block[taken])
    covariates = np.concatenate(blocks, 1, dtype=float) if blocks else None
    return Sequences(
        observations, None if covariates is None else [covariates[own] for own in rows], ids, rows, columns
    )


def _groups(frame: Table, by: Names | None, order: Hashable | None) -> tuple[list[Hashable], list[np.ndarray]]:
    """Each sequence's ID and row numbers."""
    for name in (*_listed(by), *_listed(order)):
        if (gaps := _column(frame, name).isna()).any():
            raise ValueError(f"column {name!r} places each row, but it is missing in the row labelled {gaps.idxmax()}")
    frame = frame.reset_index(drop=True)
    groups = list(frame.groupby(by, sort=False, observed=True)) if _listed(by) else [(None, frame)]
    if order is not None:
        if frame[order].dtype.kind not in "iufmM":
            raise TypeError(f"column {order!r} must hold numbers or times to sort by; pandas.to_datetime converts text")
        for name, group in groups:
            if (repeats := group[order][group[order].duplicated()]).size:
                raise ValueError(f"sequence {name!r} has two rows with {order} {repeats.iloc[0]}, so it has no order")
        groups = [(name, group.sort_values(order)) for name, group in groups]
    return [name for name, _ in groups], [group.index.to_numpy() for _, group in groups]


def _covariate(frame: Table, name: Hashable, source: Hashable | Numbers) -> np.ndarray:
    """(N, P)."""
    column: Any = _column(frame, source) if np.ndim(source) == 0 else source  # type: ignore[arg-type]
    values = _numbers(name, column)
    checks.shape(f"inputs[{name!r}]", values, (len(frame),), (len(frame), "P"))
    if hasattr(column, "cat"):
        return np.where(
            np.isnan(values)[:, None], np.nan, np.equal.outer(values, np.arange(1, len(column.cat.categories)))
        )
    return values.reshape(len(frame), -1)


def _column(frame: Table, name: Hashable) -> Table:
    if (count := list(frame.columns).count(name)) != 1:
        found = f"{count} columns" if count else "no column"
        raise ValueError(f"the table has {found} named {name!r}; its columns are {', '.join(map(repr, frame.columns))}")
    return frame[name]


def _numbers(name: Hashable, column: Table) -> np.ndarray:
    if hasattr(column, "cat"):
        return np.where(column.isna(), np.nan, column.cat.codes)
    try:
        return np.asarray(checks.numbers(f"column {name!r}", column))
    except TypeError as error:
        raise TypeError(f'{error}. For labels, use astype("category"); for numbers, pandas.to_numeric') from None


def _listed(names: Names | None) -> list[Hashable]:
    return [] if names is None else names if isinstance(names, list) else [names]
