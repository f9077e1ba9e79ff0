"""From an HMM to an HSMM: how long states last shows only once they have been told apart."""

from typing import Any

import numpy as np

from jaxhmm import parameters
from jaxhmm._utils import checks
from jaxhmm.backends.job import power_of_two
from jaxhmm.durations import Duration
from jaxhmm.engine.dynamics import MAX_DURATION
from jaxhmm.fit.restarts import FEWEST_VISITS
from jaxhmm.models import HSMM, Model, segments

SHORTEST_DEFAULT = 16
COVERED, MARGIN = 0.9, 1.25  # the default `max_duration` is this quantile of a state's stays, times this


def check(kind: Any, max_duration: int | None) -> None:
    is_class = isinstance(kind, type) and issubclass(kind, Duration)
    if not (kind is None or is_class or isinstance(kind, Duration)):
        raise TypeError(f"durations must be a class from jaxhmm.durations, or an instance; got {kind!r}")
    if max_duration is not None:
        checks.count("max_duration", max_duration, least=1)
        if not is_class:
            raise ValueError("max_duration goes with a class of durations; an instance has its own, and an HMM none")


def with_durations(models: list[Model], path: np.ndarray, kind: Any, max_duration: int | None) -> list[Model]:
    """`path` holds the first model's likeliest states."""
    longest = max_duration or _default_longest(path)

    def convert(model: Model) -> Model:
        moves = np.asarray(model.transitions, float)
        stay = np.clip(1 / np.maximum(1 - moves.diagonal(), 1 / max(len(path), 100)), 1.5, None)
        moves = (moves + 1e-3 / stay[:, None]) * (1 - np.eye(len(stay)) * (len(stay) > 1))
        durations = kind if isinstance(kind, Duration) else kind.like(stay, longest)
        if max_duration is None and durations is not kind and "grows" in parameters.fields(durations):
            durations = durations.edit(grows=True)
        return HSMM(model.initial, moves / moves.sum(1, keepdims=True), durations, model.emissions)

    return list(map(convert, models))


def _default_longest(path: np.ndarray) -> int:
    """Rounded up, so that similar data share their programs."""
    table = segments(path)
    stays = [table.length[table.state == state] for state in np.unique(table.state)]
    needed = max((MARGIN * np.quantile(x, COVERED) for x in stays if len(x) >= FEWEST_VISITS), default=0)
    step = max(power_of_two(int(needed)) // 8, SHORTEST_DEFAULT)
    return int(np.clip(-(-needed // step) * step, SHORTEST_DEFAULT, MAX_DURATION))
