"""Paths as tables."""

from typing import Any

import numpy as np

from jaxhmm._utils import checks

COLUMNS = ["sequence", "state", "start", "stop", "length"]


def segments(path: Any, ends: Any = None) -> np.recarray:
    """One row for each segment, with the columns `sequence`, `state`, `start`, `stop` (exclusive) and `length`.

    `pandas.DataFrame` takes the result as it is. Positions with state -1 belong to no segment.

    Args:
        path: A result of `viterbi` or `sample_path`, or states (T,) or (B, T), or a list of either.
        ends: In the shape of the states: where segments end, beside where the state changes.

    Returns:
        A NumPy record array.

    Example:
        >>> jh.segments(np.array([0, 0, 1])).tolist()
        [(0, 0, 0, 2, 2), (0, 1, 2, 3, 1)]
    """
    if isinstance(path, list) and any(hasattr(x, "path") or np.ndim(x) for x in path[:1]):
        tables = [segments(x, None if ends is None else ends[i]) for i, x in enumerate(path)]
        for i, table in enumerate(tables):
            table.sequence = i
        return np.concatenate(tables).view(np.recarray)
    if hasattr(path, "path"):
        path, ends = path.path, getattr(path, "ends", ends)
    states = np.asarray(checks.numbers("path", path))
    if states.ndim not in (1, 2):
        raise ValueError(f"path must have shape (T,) or (B, T), got {states.shape}")
    checks.require("path", states, (states >= -1) & (states == states.round()), "be states, or -1")
    closes = np.ones(states.shape, bool)
    closes[..., :-1] = states[..., 1:] != states[..., :-1]
    if ends is not None:
        checks.shape("ends", ends, states.shape)
        closes |= np.asarray(ends, bool)
    stops = np.flatnonzero(closes) + 1
    lengths, state = np.diff(stops, prepend=0), states.ravel()[stops - 1].astype(int)
    sequence, start = np.divmod(stops - lengths, max(states.shape[-1], 1))
    columns = [x[state >= 0] for x in (sequence, state, start, start + lengths, lengths)]
    return np.rec.fromarrays(columns, dtype=[(name, np.int64) for name in COLUMNS])
