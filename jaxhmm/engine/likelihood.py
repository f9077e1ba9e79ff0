"""The likelihood of a batch and its derivatives, which are the posterior's expected counts."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxhmm.engine import logspace, markov, markov_linear, rescaled, semimarkov, spans, wide
from jaxhmm.engine.domains import Linear, Logs
from jaxhmm.engine.lattice import Lattice, Scale, Scores, Weights
from jaxhmm.engine.loops import FUSED, Loops, fastest
from jaxhmm.engine.spans import Spans
from jaxhmm.engine.tiles import Output, over_tiles, transformable


def forward(linear: bool, loops: Loops, weights: Weights, scores: Scores, keep: bool) -> tuple[Scale, Array, Any]:
    """The scale, the log-weights of the last segment, and the trace if it is to be kept."""
    if linear:
        return rescaled.forward(loops, weights, scores, keep)
    recursion: Any = markov if weights.durations is None else semimarkov

    def chunk(carry: Any, positions: Scores) -> Any:
        carry, trace = recursion.forward(Logs(loops), weights, carry, positions)
        return carry, trace if keep else None

    carry, trace = loops.sweep(chunk, recursion.start(weights, jnp.full_like(weights.initial, -jnp.inf)), scores)
    last = carry.open + weights.closing
    return carry.scale, last if scores.segment_ends is None else last + scores.segment_ends[-1, -1, -1], trace


def _backward(
    linear: bool, loops: Loops, weights: Weights, scores: Scores, last: Array, trace: Any, count: bool
) -> Any:
    recursion: Any = semimarkov if weights.durations is not None else markov_linear if linear else markov
    domain, weights = (Linear(loops), jax.tree.map(jnp.exp, weights)) if linear else (Logs(loops), weights)
    counted = weights._replace(closing=None) if count else Weights(weights.initial, None)
    zeros = jax.tree.map(lambda x: jnp.zeros((*x.shape[:-1], last.shape[-1]), x.dtype), counted)
    carry, posteriors = loops.sweep(
        lambda carry, inputs: recursion.backward(domain, weights, carry, *inputs, count),
        recursion.finish(last, zeros),
        (scores._replace(emissions=None, segment_ends=None), trace),
        reverse=True,
    )
    return carry.counts._replace(closing=last), posteriors


def _recursion(task: str, linear: bool, loops: Loops, weights: Weights, scores: Scores) -> Output:
    """`task` is "total", "posteriors" or "counts"."""
    scale, last, trace = forward(linear, loops, weights, scores, task != "total")
    axes = tuple(range(last.ndim - 1))
    total = scale.restore(logspace.total(last, axes))
    if task == "total":
        return total, None, None
    counts, found = _backward(linear, loops, weights, scores, logspace.shares(last, axes), trace, task == "counts")
    if linear:
        total = rescaled.unless_overflowed(total, counts.initial.sum(0))
    if found.segment_ends is not None:
        found = found._replace(segment_ends=found.segment_ends.at[-1, -1, -1].set(found.emissions[-1, -1, -1]))
    return total, counts, found


def _route(task: str, linear: bool, lattice: Lattice, lengths: Array | None) -> Output:
    recursion, on_cpu = functools.partial(_recursion, task, linear), fastest() is FUSED
    if linear and on_cpu and wide.suits(lattice):
        return wide.run(task, lattice, lengths)
    count = 1 if linear and on_cpu else spans.count_for(lattice)  # spans gain a CPU nothing over the linear scan
    if count == 1:
        return over_tiles(recursion, fastest(), lattice, lengths)
    transfer, parts = functools.partial(forward, linear, keep=False), Spans.of(lattice, lengths, count)
    return spans.total(transfer, parts) if task == "total" else spans.expect(transfer, recursion, parts)


def _fastest(task: str, lattice: Lattice, lengths: Array | None) -> Output:
    return rescaled.or_logs(functools.partial(_route, task), lattice, lengths)


_total, posteriors, _counts = (
    transformable(functools.partial(_fastest, task), functools.partial(_recursion, task, False))
    for task in ("total", "posteriors", "counts")
)


@jax.custom_jvp
def log_likelihood(lattice: Lattice, lengths: Array | None) -> Array:
    """One value for each sequence. Its derivatives come from the backward scan, in O(B T K) memory."""
    return _total(lattice, lengths)[0]


def _tangent(primals: tuple[Lattice, Array | None], tangents: Any) -> tuple[Array, Array]:
    changes = jax.tree.map(lambda x: None if isinstance(x, SymbolicZero) else x, tangents[0])
    counted = jax.tree.leaves((changes.weights, changes.scores.arrivals))
    total, weights, scores = (_counts if counted else posteriors)(*primals)
    change = jnp.zeros_like(total)
    for count, tangent in zip((*weights, *scores), (*changes.weights, *changes.scores), strict=True):
        if tangent is not None:
            change += (count * tangent).reshape(len(total), -1).sum(1)
    return total, change


log_likelihood.defjvp(_tangent, symbolic_zeros=True)
