"""Checks of scores against their dynamics."""

from typing import Any

import numpy as np

from jaxhmm._utils import checks
from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.engine.lattice import Scores


def checked_lengths(dynamics: Dynamics, scores: Scores, lengths: Any, spare_matrices: int) -> Any:
    """`lengths`, if they and all the scores suit the dynamics."""
    shape, states = scores.emissions.shape, dynamics.num_states
    if len(shape) < 2 or shape[-1] != states:
        raise ValueError(f"log_emissions must have shape (..., T, {states}), got {shape}")
    if scores.segment_ends is not None:
        if dynamics.log_durations is None:
            raise ValueError("log_segment_ends needs dynamics with log_durations")
        checks.shape("log_segment_ends", scores.segment_ends, shape)
    if np.ndim(dynamics.log_transitions) > 2:
        steps = (max(shape[-2] - 1 + spare_matrices, 0), states, states)
        checks.shape("log_transitions", dynamics.log_transitions, steps, (*shape[:-2], *steps))
    lengths = checks.lengths(lengths, shape[:-2], shape[-2])
    for name, x in (("log_emissions", scores.emissions), ("log_segment_ends", scores.segment_ends)):
        if x is not None and checks.is_concrete(x, lengths):
            checks.require(name, x, checks.in_padding(lengths, shape[-2], 1) | (x < np.inf), "be finite or -inf")
    for name in ("log_initial", "log_transitions", "log_durations", "log_tail", "log_final"):
        if (x := getattr(dynamics, name)) is not None and checks.is_concrete(x):
            checks.require(name, x, checks.numbers(name, x) < np.inf, "be finite or -inf")
    return lengths


def checked_segments(dynamics: Dynamics, value: Any, shape: tuple[int, ...], lengths: Any) -> Any:
    """`log_segments`, with 0 in the entries that are not read. `shape` is that of the emissions."""
    if dynamics.log_durations is None:
        raise ValueError(
            "log_segments needs dynamics with log_durations. To let the segments' scores alone weigh the durations, "
            "pass log_durations=np.zeros((K, D + 1)) and empty_visits=False."
        )
    segments, length = checks.numbers("log_segments", value), shape[-2]
    checks.shape("log_segments", segments, (*shape[:-1], dynamics.longest, shape[-1]))
    unread = np.expand_dims(~np.tri(length, dynamics.longest, dtype=bool), (*range(len(shape) - 2), -1))
    segments = checks.namespace(segments, lengths).where(unread | checks.in_padding(lengths, length, 2), 0, segments)
    checks.require("log_segments", segments, segments < np.inf, "be finite or -inf")
    return segments
