"""Operations beyond a back end's own methods, and what they need before and after."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm._utils import checks
from jaxhmm.backends.scan import Backend, Operation, Vouched
from jaxhmm.engine import structured
from jaxhmm.engine.lattice import Lattice, Scores, Weights
from jaxhmm.engine.results import Path, Posterior, Viterbi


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
