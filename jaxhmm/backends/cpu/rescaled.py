"""Scans of plain weights, rescaled at each step, and the proof that underflow did not change their result.

A weight that underflows is lost, and a scan cannot know whether its paths would have won later. So the forward scan
runs a second time with a floor added wherever anything can underflow. The floor is 1 / eps times the most that can be
lost there, and the likelihood is convex in it. If the floors do not even double the likelihood, the losses together
changed it, and every posterior, by less than one rounding.
A sequence that fails this test is not vouched for.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.backends.cpu import markov_linear, semimarkov
from jaxhmm.backends.cpu.domains import Linear
from jaxhmm.backends.cpu.fused import FusedLoops
from jaxhmm.backends.cpu.problem import Positions, Tables
from jaxhmm.backends.cpu.product import least_exact
from jaxhmm.backends.loops import same
from jaxhmm.engine import logspace
from jaxhmm.engine.compensated import Sum

HEAVIEST = 10.0  # of a log-weight. Far heavier ones could take a backward scan out of range


def domains(loops: FusedLoops, like: Array) -> tuple[Linear, Linear]:
    """Those of the plain run and of the floored one."""
    return Linear(loops), Linear(loops, least_exact(like))


def needs_no_proof(transitions: Array) -> Array:
    """Whether a Markov model feeds every state, at each step, far more than it can have lost at the one before."""
    return ((transitions > jnp.log(jnp.finfo(transitions.dtype).tiny) / 3) & (transitions < 1)).all()


def proven(plain: tuple[Sum, Array], floored: tuple[Sum, Array], *weights: Array | None) -> Array:
    """The test, on each run's scale and the log-likelihood that is left beside it, and on the weights used."""
    (scale, rest), (higher, more) = plain, floored
    gain = (higher.total - scale.total) + (higher.error - scale.error) + (more - rest)
    return (gain < math.log(2)) & jnp.stack([x.max() < HEAVIEST for x in weights if x is not None]).all()


def forward(loops: FusedLoops, weights: Tables, scores: Positions, keep: bool) -> tuple[Sum, Array, Any, Array]:
    """The scale, the log-weights of the last segment, the trace if it is to be kept, and whether all that is exact."""
    markov = weights.durations is None
    recursion: Any = markov_linear if markov else semimarkov
    plain, floored = domains(loops, weights.initial)
    tables = {domain: jax.tree.map(domain.exp, weights) for domain in (plain, floored)}
    absent = (weights.initial == -jnp.inf) & (weights.transitions.max(0) == -jnp.inf)  # as are those that pad a tile
    unproven = ~needs_no_proof(jnp.where(absent[:, None] | absent[None], 0, weights.transitions)) if markov else True
    exact = jnp.broadcast_to(jnp.logical_not(unproven), weights.initial.shape[1:])

    def chunk(carry: Any, inputs: tuple[Positions, Array]) -> Any:
        (shifts, own, bound), (positions, last) = carry, inputs
        logs = positions.emissions
        if markov:  # these weights may be far apart, so they join the scores while those are logarithms
            logs += jnp.where(positions.first[..., None, :], weights.initial, 0) + jnp.where(last, weights.closing, 0)
        shift = logspace.finite(loops.max(same, jnp.moveaxis(logs, 2, 0)))

        def run(domain: Linear, carry: Any) -> Any:
            likelihoods = positions._replace(emissions=domain.exp(logs - shift[:, :, None]))
            return recursion.forward(domain, tables[domain], carry, likelihoods)

        own, trace = run(plain, own)
        bound = lax.cond(unproven, lambda: run(floored, bound)[0], lambda: own)
        return (shifts.add(loops.sum(same, loops.sum(same, shift))), own, bound), trace if keep else None

    start = recursion.start(weights, jnp.zeros_like(weights.initial))
    last = jnp.zeros((*scores.first.shape[:3], 1, 1), bool).at[-1, -1, -1].set(True) & loops.closing
    (shifts, own, bound), trace = loops.sweep(chunk, (Sum.zeros_like(weights.initial[0]), start, start), (scores, last))
    ending, higher = (logspace.log(x.open) + (0 if markov else weights.closing) for x in (own, bound))
    axes = tuple(range(ending.ndim - 1))
    rest, more = (loops.at_end(logspace.total(x, axes)) for x in (ending, higher))
    used = weights.transitions, weights.durations, weights.lingering, None if markov else weights.initial
    exact |= proven((own.scale, rest), (bound.scale, more), *used)
    return shifts.add(own.scale.total).add(own.scale.error), ending, trace, exact
