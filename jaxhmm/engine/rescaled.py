"""Scans of plain weights, rescaled at each step, and the proof that underflow did not change their result.

A weight that underflows is lost, and a scan cannot know whether its paths would have won later. So the forward scan
runs a second time with a floor added wherever anything can underflow. The floor is 1 / eps times the most that can be
lost there, and the likelihood is convex in it. If the floors do not even double the likelihood, the losses together
changed it, and every posterior, by less than one rounding. A sequence that fails this test gets NaN.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.engine import logspace, markov_linear, semimarkov
from jaxhmm.engine.domains import Linear
from jaxhmm.engine.lattice import Lattice, Scale, Scores, Weights
from jaxhmm.engine.loops import FUSED, Loops, fastest, same
from jaxhmm.engine.product import least_exact
from jaxhmm.engine.tiles import Output

HEAVIEST = 10.0  # of a log-weight. Far heavier ones could take a backward scan out of range

# A caller that can look at the results may ask for "linear" alone, and for "logs" only if that gave a NaN.
# Then neither is compiled unless it is needed.
scan_domain = jax.make_user_context("either")


def or_logs(route: Callable[[bool, Lattice, Array | None], Output], lattice: Lattice, lengths: Array | None) -> Output:
    """The results of `route(True, ...)`, which scans plain weights, if they are exact; else of `route(False, ...)`."""
    linear, logs = (functools.partial(route, x, lattice, lengths) for x in (True, False))
    if scan_domain.value == "logs" or lattice.scores.arrivals is not None or lattice.scores.segment_ends is not None:
        return logs()
    if fastest() is not FUSED:  # a second run would double an accelerator's sequential steps
        if lattice.weights.durations is not None:
            return logs()
        return lax.cond(needs_no_proof(lattice.weights.transitions), linear, logs)
    found = linear()
    if scan_domain.value == "linear":
        return found
    return lax.cond((jnp.isnan(found[0]) & (lengths is None or lengths > 0)).any(), logs, lambda: found)


def domains(loops: Loops, like: Array) -> tuple[Linear, Linear]:
    """Those of the plain run and of the floored one."""
    return Linear(loops), Linear(loops, least_exact(like))


def needs_no_proof(transitions: Array) -> Array:
    """Whether a Markov model feeds every state, at each step, far more than it can have lost at the one before."""
    return ((transitions > jnp.log(jnp.finfo(transitions.dtype).tiny) / 3) & (transitions < 1)).all()


def proven(plain: tuple[Scale, Array], floored: tuple[Scale, Array], *weights: Array | None) -> Array:
    """The test, on each run's scale and the log-likelihood that is left beside it, and on the weights used."""
    (scale, rest), (higher, more) = plain, floored
    gain = (higher.total - scale.total) + (higher.error - scale.error) + (more - rest)
    return (gain < math.log(2)) & jnp.stack([x.max() < HEAVIEST for x in weights if x is not None]).all()


def unless_overflowed(total: Array, first: Array) -> Array:
    """`total`, or NaN if the backward scan overflowed, which shows in the sum of the `first` position's posterior."""
    return jnp.where(jnp.isfinite(first), total, jnp.nan)


def forward(loops: Loops, weights: Weights, scores: Scores, keep: bool) -> tuple[Scale, Array, Any]:
    """The scale, the log-weights of the last segment, and the trace if it is to be kept.

    Off the CPU there is no second run, and the caller sees to it that none is needed.
    """
    markov = weights.durations is None
    recursion: Any = markov_linear if markov else semimarkov
    plain, floored = domains(loops, weights.initial)
    tables = {domain: jax.tree.map(domain.exp, weights) for domain in (plain, floored)}
    absent = (weights.initial == -jnp.inf) & (weights.transitions.max(0) == -jnp.inf)  # as are those that pad a tile
    unproven = ~needs_no_proof(jnp.where(absent[:, None] | absent[None], 0, weights.transitions)) if markov else True

    def chunk(carry: Any, inputs: tuple[Scores, Array]) -> Any:
        (shifts, own, bound), (positions, last) = carry, inputs
        logs = positions.emissions
        if markov:  # these weights may be far apart, so they join the scores while those are logarithms
            logs += jnp.where(positions.first[..., None, :], weights.initial, 0) + jnp.where(last, weights.closing, 0)
        shift = logspace.finite(loops.max(same, jnp.moveaxis(logs, 2, 0)))

        def run(domain: Linear, carry: Any) -> Any:
            likelihoods = positions._replace(emissions=domain.exp(logs - shift[:, :, None]))
            return recursion.forward(domain, tables[domain], carry, likelihoods)

        if loops is FUSED:
            bound = lax.cond(unproven, lambda: run(floored, bound)[0], lambda: bound)
        own, trace = run(plain, own)
        return (shifts.add(loops.sum(same, loops.sum(same, shift))), own, bound), trace if keep else None

    start = recursion.start(weights, jnp.zeros_like(weights.initial))
    last = jnp.zeros((*scores.first.shape[:3], 1, 1), bool).at[-1, -1, -1].set(True)
    (shifts, own, bound), trace = loops.sweep(chunk, (Scale.start(weights.initial), start, start), (scores, last))
    ending, higher = (logspace.log(x.open) + (0 if markov else weights.closing) for x in (own, bound))
    if loops is FUSED:
        axes = tuple(range(ending.ndim - 1))
        runs = (own.scale, logspace.total(ending, axes)), (bound.scale, logspace.total(higher, axes))
        sure = proven(
            *runs, weights.transitions, weights.durations, weights.lingering, None if markov else weights.initial
        )
        shifts = shifts._replace(error=jnp.where(unproven & ~sure, jnp.nan, shifts.error))
    return shifts.add(own.scale.total).add(own.scale.error), ending, trace
