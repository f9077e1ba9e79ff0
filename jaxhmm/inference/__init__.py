"""Inference on plain arrays, for scores that come from anywhere. `jaxhmm.engine` exports these functions."""

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxhmm._utils import checks
from jaxhmm.backends import Name
from jaxhmm.backends.operations import Structured, smoothing
from jaxhmm.backends.scan import Backend
from jaxhmm.engine import structured
from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.engine.results import Filter, Path, Posterior, Viterbi
from jaxhmm.inference.calling import call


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
    return call(operation, dynamics, log_emissions, lengths, backend, log_segment_ends, log_segments)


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
    return call(operation, dynamics, log_emissions, lengths, backend, log_segment_ends, log_segments)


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
        return call(Backend.viterbi, dynamics, log_emissions, lengths, backend, log_segment_ends)
    operation = Structured(structured.best_paths, 1)
    best = call(operation, dynamics, log_emissions, lengths, backend, log_segment_ends, log_segments)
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
    return call(operation, dynamics, log_emissions, lengths, backend, log_segment_ends, log_segments)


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
    found = call(operation, dynamics, log_emissions, lengths, backend, log_segment_ends, log_segments)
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
    return call(Backend.filter, dynamics, log_emissions, lengths, backend, window=state)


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
    return call(smoothing(int(lag)), dynamics, log_emissions, lengths, backend)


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
    return call(Backend.sample_path, dynamics, log_emissions, lengths, backend, key=key)
