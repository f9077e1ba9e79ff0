"""Inference on plain arrays, for scores that come from anywhere. `jaxhmm.engine` exports these functions."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxhmm import backends
from jaxhmm._utils import checks
from jaxhmm._utils.compiling import Effort, compiled, is_eager
from jaxhmm.backends import Name, tuning
from jaxhmm.backends.job import Job, power_of_two
from jaxhmm.backends.scan import Backend, Operation, Vouched, padded_length
from jaxhmm.backends.transforms import Transformable, exactly
from jaxhmm.engine import structured
from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.engine.lattice import Lattice, Scores, Weights
from jaxhmm.engine.results import Filter, Path, Posterior, Viterbi

LARGEST_SCORE = 2.0**13  # beyond this, float32 rounds the best score of a position by over 0.0005 nats


def log_prob(
    dynamics: Dynamics,
    log_emissions: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    log_segment_ends: ArrayLike | None = None,
    log_segments: ArrayLike | None = None,
    backend: Name = "auto",
) -> Array:
    """The log of the summed weight of all segmentations, for each sequence.

    Args:
        dynamics: The hidden process. Use `jax.vmap` to give each sequence its own.
        log_emissions: (..., T, K) the score of each position under each state. Use 0 where it is missing.
        lengths: (...,) how many positions of each sequence count. The rest may hold anything.
        log_segment_ends: (..., T, K) a score added where a segment of state k ends at t.
        log_segments: (..., T, D, K) a score added for a segment of state k that ends at t and lasts d + 1 steps; with
            a geometric tail, the last row is for D or more. Entries with d > t are not read. With these scores, every
            back end uses the plain scan.
        backend: "auto", "scan", "cpu", "gpu" or "gpu-kernel".

    Returns:
        (...,), which is 0 for an empty sequence and -inf for an impossible one.

    Example:
        >>> dynamics = jh.engine.Dynamics(np.log([0.5, 0.5]), np.log([[0.9, 0.1], [0.2, 0.8]]))
        >>> round(float(jh.engine.log_prob(dynamics, np.ones((5, 2)))), 3)
        5.0
    """
    operation = Backend.log_prob if log_segments is None else Structured(structured.log_prob)
    return _call(operation, dynamics, log_emissions, lengths, backend, log_segment_ends, log_segments)


def posterior(
    dynamics: Dynamics,
    log_emissions: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    log_segment_ends: ArrayLike | None = None,
    log_segments: ArrayLike | None = None,
    backend: Name = "auto",
) -> Posterior:
    """The posterior of the states and of the segments' ends.

    Args:
        dynamics, log_emissions, lengths, log_segment_ends, log_segments, backend: As for `log_prob`.

    Returns:
        `.log_prob` (...), and `.states` and `.ends`, (..., T, K).

    Example:
        >>> dynamics = jh.engine.Dynamics(np.log([0.5, 0.5]), np.log([[0.9, 0.1], [0.2, 0.8]]))
        >>> jh.engine.posterior(dynamics, np.zeros((3, 5, 2))).states.shape
        (3, 5, 2)
    """
    operation = Backend.posterior if log_segments is None else Structured(structured.posterior)
    return _call(operation, dynamics, log_emissions, lengths, backend, log_segment_ends, log_segments)


def viterbi(
    dynamics: Dynamics,
    log_emissions: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    log_segment_ends: ArrayLike | None = None,
    log_segments: ArrayLike | None = None,
    backend: Name = "auto",
) -> Viterbi:
    """The most probable segmentation, with empty visits summed out.

    Args:
        dynamics, log_emissions, lengths, log_segment_ends, log_segments, backend: As for `log_prob`.

    Returns:
        `.path` and `.ends`, (..., T), and their `.log_prob` (...).

    Example:
        >>> dynamics = jh.engine.Dynamics(np.log([0.5, 0.5]), np.log([[0.9, 0.1], [0.2, 0.8]]))
        >>> jh.engine.viterbi(dynamics, np.array([[0.0, -9], [-9, 0]])).path.tolist()
        [0, 1]
    """
    if log_segments is None:
        return _call(Backend.viterbi, dynamics, log_emissions, lengths, backend, log_segment_ends)
    operation = Structured(structured.best_paths, 1)
    best = _call(operation, dynamics, log_emissions, lengths, backend, log_segment_ends, log_segments)
    return jax.tree.map(lambda x: x[..., 0], best)


def entropy(
    dynamics: Dynamics,
    log_emissions: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    log_segment_ends: ArrayLike | None = None,
    log_segments: ArrayLike | None = None,
    backend: Name = "auto",
) -> Array:
    """The entropy of the posterior over segmentations, with empty visits summed out. It can be differentiated.

    Args:
        dynamics, log_emissions, lengths, log_segment_ends, log_segments: As for `log_prob`.
        backend: Likewise, but each of them uses the plain scan.

    Returns:
        (...,) nats, which is 0 for an empty sequence and for an impossible one.

    Example:
        >>> dynamics = jh.engine.Dynamics(np.zeros(2), np.zeros((2, 2)))
        >>> round(float(np.exp(jh.engine.entropy(dynamics, np.zeros((5, 2))))))
        32
    """
    operation = Structured(structured.entropy)
    return _call(operation, dynamics, log_emissions, lengths, backend, log_segment_ends, log_segments)


def best_paths(
    dynamics: Dynamics,
    log_emissions: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    k: int,
    log_segment_ends: ArrayLike | None = None,
    log_segments: ArrayLike | None = None,
    backend: Name = "auto",
) -> Viterbi:
    """The k most probable segmentations, the best first, with empty visits summed out.

    Args:
        dynamics, log_emissions, lengths, log_segment_ends, log_segments, backend: As for `entropy`.
        k: How many. Time and memory grow in proportion.

    Returns:
        `.path` and `.ends`, (k, ..., T), and their `.log_prob` (k, ...). If fewer than k are possible, the rest have
        paths of -1 and a `log_prob` of -inf.

    Example:
        >>> dynamics = jh.engine.Dynamics(np.log([0.5, 0.5]), np.log([[0.9, 0.1], [0.2, 0.8]]))
        >>> jh.engine.best_paths(dynamics, np.array([[0.0, -9], [-5, 0]]), k=2).path.tolist()
        [[0, 1], [0, 0]]
    """
    checks.count("k", k, least=1)
    operation = Structured(structured.best_paths, int(k))
    found = _call(operation, dynamics, log_emissions, lengths, backend, log_segment_ends, log_segments)
    return jax.tree.map(lambda x: x.transpose(-1, *range(x.ndim - 1)), found)


def filter(
    dynamics: Dynamics,
    log_emissions: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    state: ArrayLike | None = None,
    backend: Name = "auto",
) -> Filter[Array]:
    """The causal filter. The data are taken to go on, so `log_final` and `censored` play no part.

    Args:
        dynamics, log_emissions, lengths, backend: As for `log_prob`. Varying transitions need T matrices.
        state: (..., D, K) that of an earlier `Filter`.

    Returns:
        `.log_probs` (..., T), `.states` and `.predicted` (..., T, K), and `.state`.

    Example:
        >>> dynamics = jh.engine.Dynamics(np.log([0.5, 0.5]), np.log([[0.9, 0.1], [0.2, 0.8]]))
        >>> jh.engine.filter(dynamics, np.zeros((5, 2))).state.shape
        (1, 2)
    """
    if state is not None:
        checks.shape("state", state, (*np.shape(log_emissions)[:-2], dynamics.longest, dynamics.num_states))
    return _call(Backend.filter, dynamics, log_emissions, lengths, backend, window=state)


def smooth(
    dynamics: Dynamics, log_emissions: ArrayLike, lengths: ArrayLike | None = None, *, lag: int, backend: Name = "auto"
) -> Array:
    """The distribution of the state at t, given the observations up to t + `lag`.

    Args:
        dynamics, log_emissions, lengths, backend: As for `log_prob`.
        lag: How far to look ahead. The time taken grows in proportion.

    Returns:
        (..., T, K).

    Example:
        >>> dynamics = jh.engine.Dynamics(np.log([0.5, 0.5]), np.log([[0.9, 0.1], [0.2, 0.8]]))
        >>> jh.engine.smooth(dynamics, np.zeros((5, 2)), lag=2).shape
        (5, 2)
    """
    checks.count("lag", lag)
    return _call(smoothing(int(lag)), dynamics, log_emissions, lengths, backend)


def sample_path(
    dynamics: Dynamics,
    key: Array,
    log_emissions: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    backend: Name = "auto",
) -> Path:
    """One draw from the posterior for each sequence.

    Args:
        dynamics, log_emissions, lengths, backend: As for `log_prob`.
        key: A JAX random key.

    Returns:
        `.path` and `.ends`, (..., T).

    Example:
        >>> dynamics = jh.engine.Dynamics(np.log([0.5, 0.5]), np.log([[0.9, 0.1], [0.2, 0.8]]))
        >>> jh.engine.sample_path(dynamics, jax.random.key(0), np.zeros((5, 2))).path.shape
        (5,)
    """
    return _call(Backend.sample_path, dynamics, log_emissions, lengths, backend, key=key)


@dataclasses.dataclass(frozen=True)
class Structured:
    """An operation that runs a function of `engine.structured` on each sequence, whatever the back end."""

    function: Callable[..., Any]
    count: int | None = None  # of paths

    def __call__(self, backend: Backend, lattice: Lattice, segments: Array | None = None) -> Vouched[Any]:
        (weights, scores, lengths), (rows, size, _) = lattice, lattice.scores.emissions.shape
        lengths = jnp.full(rows, size, jnp.int32) if lengths is None else lengths
        weights = jax.tree.map(lambda x: jnp.broadcast_to(x, (rows, *x.shape[1:])), weights)
        return jax.vmap(self._one)(weights, scores, segments, lengths), jnp.ones(rows, bool)

    def _one(self, weights: Weights, scores: Scores, segments: Array | None, length: Array) -> Any:
        """With the conventions for an empty sequence, and for a traced length that is out of range."""
        found = self.function(weights, scores, segments, length, *([self.count] if self.count else []))
        total = getattr(found, "log_prob", found)
        empty = jnp.where(np.arange(total.size).reshape(total.shape) == 0, 0, -jnp.inf).astype(total.dtype)
        total = jnp.where(
            (length < 0) | (length > len(scores.emissions)), jnp.nan, jnp.where(length == 0, empty, total)
        )
        return found._replace(log_prob=total) if hasattr(found, "log_prob") else total


@functools.cache
def smoothing(lag: int) -> Operation[Array]:
    return functools.partial(Backend.smooth, lag=lag)


def with_uniforms(lattice: Lattice, key: Array, serials: Array, samples: int) -> Lattice:
    """Each sequence `samples` times, with its own random numbers. They do not depend on how data are cut or padded."""
    shape = lattice.scores.emissions.shape[1], 1 if lattice.weights.ending is None else 3
    dtype, repeat = lattice.scores.emissions.dtype, functools.partial(jnp.repeat, repeats=samples, axis=0)

    def draw(serial: Array, sample: Array) -> Array:
        seed = jax.random.bits(jax.random.fold_in(jax.random.fold_in(key, serial), sample), (2,), jnp.uint32)
        with jax.threefry_partitionable(True):  # so that a longer draw starts with the shorter one
            return 1 - jax.random.uniform(jax.random.wrap_key_data(seed, impl="threefry2x32"), shape, dtype)

    uniforms = jax.vmap(draw)(repeat(serials), jnp.tile(jnp.arange(samples, dtype=jnp.uint32), len(serials)))
    weights, scores, lengths = jax.lax.stop_gradient(lattice)
    if samples > 1:
        weights = jax.tree.map(lambda x: repeat(x) if len(x) > 1 else x, weights)
        scores, lengths = jax.tree.map(repeat, (scores, lengths))
    return Lattice(weights, scores._replace(uniforms=uniforms), lengths)


def without_doubles(operation: Operation[Any], found: Any, states: int, doubled: bool) -> Any:
    """A back end's result as users get it. If the states were `doubled` for a segment in progress, they are merged."""
    if operation is Backend.log_prob:
        return found.log_prob
    if operation in (Backend.posterior, Structured(structured.posterior)):
        merged = (x[..., :states] + x[..., states:] if doubled else x[..., :states] for x in found[1:3])
        return Posterior(found.log_prob, *merged)
    if doubled and isinstance(found, Viterbi | Path):
        return found._replace(path=checks.namespace(found).where(found.path < states, found.path, found.path - states))
    return found


def _call(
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
    lengths = _check(dynamics, scores, lengths, spare_matrices=int(operation is Backend.filter))
    segments = None if segments is None else _checked_segments(dynamics, segments, scores.emissions.shape, lengths)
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


def _check(dynamics: Dynamics, scores: Scores, lengths: Any, spare_matrices: int) -> Any:
    """Returns the checked `lengths`."""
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


def _checked_segments(dynamics: Dynamics, value: Any, shape: tuple[int, ...], lengths: Any) -> Any:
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


def _is_spoiled(scores: Any) -> bool:
    if scores.dtype != np.float64:
        return False
    best = abs(scores.max(-1))
    return bool(((best > LARGEST_SCORE) & (best < np.inf)).any())
