"""Exact results from any back end, under `jit`, `vmap` and derivatives of every order.

A gradient is the expected counts of the fast back end. All other derivatives go through the plain scan.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from jaxhmm import backends
from jaxhmm._utils import checks
from jaxhmm.backends import Request
from jaxhmm.backends.deferred import Deferred
from jaxhmm.backends.job import Job
from jaxhmm.backends.scan import Backend, Operation, Vouched
from jaxhmm.engine.lattice import Expected, Lattice, Scores, Weights


def exactly[Result](attempt: Callable[[Backend], Vouched[Result]], backend: Backend, job: Job) -> Result:
    """The result of `attempt(backend)` if that vouches for every row, and otherwise that of its fallback.

    Outside `jit`, the fallback is compiled only when it is needed.
    """
    result, exact = attempt(backend)
    if (fallback := backend.fallback(job)) is None:
        return result
    if checks.is_concrete(exact):
        return result if np.asarray(exact).all() else exactly(attempt, fallback, job)
    return lax.cond(exact.all(), lambda: result, lambda: exactly(attempt, fallback, job))


@dataclasses.dataclass(frozen=True)
class Transformable(Backend):
    """The back end of a traced call. It chooses another once any axes of `vmap` have joined the batch."""

    asked: Request = dataclasses.field(kw_only=True)

    @property
    def defers(self) -> bool:
        return backends.tuned(self.asked).defers

    def run[Result](self, operation: Operation[Result], lattice: Lattice) -> Vouched[Result]:
        is_total = operation is Backend.log_prob
        found: Any = _log_prob(self.asked, lattice) if is_total else _run(self.asked, operation, lattice)
        return found, jnp.ones(lattice.scores.emissions.shape[0], bool)


def cotangent(lattice: Lattice, found: Expected) -> tuple[Weights, Scores]:
    """The derivative of the summed log-likelihood by `lattice[:2]`, from counts that may have more states."""

    def fit(count: Array | None, like: Array | None) -> Array | None:
        if like is None or count is None:
            return None if like is None else jnp.zeros_like(like)
        count = count[(slice(None), *map(slice, like.shape[1:]))]
        return count if len(like) == len(count) else count.sum(0, keepdims=True)

    assert found.counts is not None
    scores = found.states, found.ends, found.moves, None
    return Weights._make(map(fit, found.counts, lattice.weights, strict=True)), Scores._make(
        map(fit, scores, lattice.scores, strict=True)
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_prob(asked: Request, lattice: Lattice) -> Expected:
    return _mappable(asked, Backend.log_prob)(lattice)


def _gradient(asked: Request, primals: tuple[Lattice], tangents: tuple[Any]) -> tuple[Expected, Expected]:
    """The change in the log-likelihood is that in each log-weight, times how often it is expected to be used."""
    weights, scores, _ = jax.tree.map(lambda x: None if isinstance(x, SymbolicZero) else x, tangents[0])
    counted = jax.tree.leaves((weights, scores.transitions))
    found = _run(asked, Backend.counts if counted else Backend.posterior, primals[0])
    change, counts = jnp.zeros_like(found.log_prob), found.counts or (None,) * len(weights)
    if isinstance(deferred := primals[0].scores.emissions, Deferred):
        moving = jax.tree.map(lambda x, dx: None if dx is None else x, deferred, scores.emissions)
        change += jax.jvp(lambda x: eqx.combine(x, deferred).weighted(found.states), (moving,), (scores.emissions,))[1]
        scores = scores._replace(emissions=None)
    for count, tangent in zip((*counts, found.states, found.ends, found.moves), (*weights, *scores[:3]), strict=True):
        if count is not None and tangent is not None:
            change += (count * tangent).reshape(len(change), -1).sum(1)
    return Expected(found.log_prob), Expected(change)


_log_prob.defjvp(_gradient, symbolic_zeros=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _run(asked: Request, operation: Operation[Any], lattice: Lattice) -> Any:
    return _mappable(asked, operation)(lattice)


@_run.defjvp
def _differentiate(asked: Request, operation: Operation[Any], primals: Any, tangents: Any) -> Any:
    def plain(weights: Weights, scores: Scores) -> Any:
        return Backend().run(operation, Lattice(weights, scores, primals[0].lengths))[0]

    return jax.jvp(plain, primals[0][:2], tangents[0][:2])


@functools.cache
def _mappable(asked: Request, operation: Operation[Any]) -> Callable[[Lattice], Any]:
    @custom_vmap
    def run(lattice: Lattice) -> Any:
        job = Job.of(lattice)
        return exactly(lambda backend: backend.run(operation, lattice), backends.choose(asked, job), job)

    @run.def_vmap
    def run_mapped(size: int, mapped: list[Lattice], lattice: Lattice) -> Any:
        flags, rows = mapped[0], lattice.scores.emissions.shape[-3]

        def merge(x: Any, is_mapped: Any, shared: bool = False) -> Any:
            if isinstance(x, Deferred):
                return x.merged(is_mapped, merge)
            if shared and not is_mapped and len(x) == 1:
                return x
            shape = x.shape[1 + is_mapped :]
            return jnp.broadcast_to(x, (size, rows, *shape)).reshape(size * rows, *shape)

        weights = jax.tree.map(functools.partial(merge, shared=True), lattice.weights, flags.weights)
        rest = jax.tree.map(merge, lattice[1:], flags[1:], is_leaf=lambda x: isinstance(x, Deferred))
        found = run(Lattice(weights, *rest))
        return jax.tree.map(lambda x: x.reshape(size, rows, *x.shape[1:]), found), jax.tree.map(lambda _: True, found)

    return run
