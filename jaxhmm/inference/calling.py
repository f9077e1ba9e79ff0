"""The way from a user's arrays to a back end, and back."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import backends
from jaxhmm._utils import checks
from jaxhmm._utils.compiling import Effort, compiled, is_eager
from jaxhmm.backends import Name, tuning
from jaxhmm.backends.job import Job, power_of_two
from jaxhmm.backends.operations import Structured, with_uniforms, without_doubles
from jaxhmm.backends.scan import Backend, Operation, Vouched, padded_length
from jaxhmm.backends.transforms import Transformable, exactly
from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.engine.lattice import Scores
from jaxhmm.engine.results import Filter, Viterbi
from jaxhmm.inference.arguments import checked_lengths, checked_segments

LARGEST_SCORE = 2.0**13  # beyond this, float32 rounds the best score of a position by over 0.0005 nats


def call(
    operation: Operation[Any],
    dynamics: Dynamics,
    emissions: Any,
    lengths: Any,
    backend: Name,
    segment_ends: Any = None,
    segments: Any = None,
    window: Any = None,
    key: Array | None = None,
) -> Any:
    """Check the arguments, give them one batch axis and a padded shape, run the operation, and undo that."""
    asked = backends.request(backend, emissions, *jax.tree.leaves(dynamics))
    ends = None if segment_ends is None else checks.numbers("log_segment_ends", segment_ends)
    scores = Scores(checks.numbers("log_emissions", emissions), ends)
    lengths = checked_lengths(dynamics, scores, lengths, spare_matrices=int(operation is Backend.filter))
    segments = None if segments is None else checked_segments(dynamics, segments, scores.emissions.shape, lengths)
    *shape, length, states = scores.emissions.shape
    count, eager = math.prod(shape), is_eager() and checks.is_concrete(dynamics, scores, segments, lengths, window, key)
    job = Job(max(count, 1), max(length, 1), states, 0 if dynamics.log_durations is None else dynamics.longest)
    if isinstance(operation, Structured):
        chosen = Backend()
    else:
        chosen = backends.choose(asked, job, operation) if eager else Transformable(asked=asked)
    rows, size = job[:2]
    if eager and job.rows * job.numbers <= tuning.MOST_COARSE:  # padding a small job is cheaper than compiling it
        rows, size = power_of_two(rows), padded_length(size)
    if lengths is None and (rows, size) != (count, length):
        lengths = np.full(shape, length, np.int32)

    def enter(x: Any) -> Any:
        return checks.grow(x.reshape(count, *x.shape[len(shape) :]), 0, rows)

    def leave(x: Any, timed: bool = True) -> Any:
        x = checks.namespace(x).asarray(x)
        x = x[:count, :length] if timed and x.ndim > 1 else x[:count]
        x = x.reshape((*shape, *x.shape[1:]))
        return jax.device_put(x) if isinstance(x, np.ndarray) and not wide else x

    wide = eager and not jax.enable_x64.value and _is_spoiled(scores.emissions)
    with jax.enable_x64(wide or jax.enable_x64.value):
        scores, segments = jax.tree.map(lambda x: checks.grow(enter(x), 1, size), (scores, segments))
        if np.ndim(dynamics.log_transitions) > 3:
            initial = enter(dynamics.log_initial) if np.ndim(dynamics.log_initial) > 1 else dynamics.log_initial
            dynamics = dataclasses.replace(
                dynamics, log_initial=initial, log_transitions=enter(dynamics.log_transitions)
            )
        data = dynamics, scores, segments, *jax.tree.map(enter, (lengths, window)), key
        effort = Effort.QUICK if type(chosen) is Backend else Effort.FULL
        found = exactly(lambda x: _run(x, operation, *data, effort=effort), chosen, job)
        if isinstance(found, Filter):
            return Filter._make([*map(leave, found[:3]), leave(found.state, timed=False)])
        if isinstance(found, Viterbi):
            return Viterbi(leave(found.path), leave(found.ends), leave(found.log_prob, timed=False))
        return jax.tree.map(leave, found)


@compiled
def _run(
    backend: Backend,
    operation: Operation[Any],
    dynamics: Dynamics,
    scores: Scores,
    segments: Any,
    lengths: Any,
    window: Any,
    key: Any,
) -> Vouched[Any]:
    rows, length, states = scores.emissions.shape
    cast = functools.partial(jnp.asarray, dtype=checks.float_type(*jax.tree.leaves((dynamics, scores, segments))))
    dynamics, scores, segments, window = jax.tree.map(cast, (dynamics, scores, segments, window))
    if lengths is not None:
        scores = jax.tree.map(lambda x: jnp.where(checks.in_padding(lengths, length, 1), 0, x), scores)
    causal = operation is Backend.filter or isinstance(operation, functools.partial)
    lattice = dynamics.lattice(scores, lengths, causal)
    if window is not None:
        lattice = lattice._replace(weights=lattice.weights._replace(window=window))
    if key is not None:
        lattice = with_uniforms(lattice, key, jnp.arange(rows, dtype=jnp.uint32), 1)
    run = operation
    if isinstance(operation, Structured) and segments is not None:
        run = functools.partial(operation, segments=jnp.tile(segments, 1 + dynamics.in_progress))
    found, exact = backend.run(run, lattice)
    return without_doubles(operation, found, states, dynamics.in_progress), exact


def _is_spoiled(scores: Any) -> bool:
    if scores.dtype != np.float64:
        return False
    best = abs(scores.max(-1))
    return bool(((best > LARGEST_SCORE) & (best < np.inf)).any())
