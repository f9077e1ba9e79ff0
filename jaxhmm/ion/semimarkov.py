"""Dwell times that are not exponential."""

import numpy as np

import jaxhmm as jh
from jaxhmm import durations
from jaxhmm.ion.emission import previous
from jaxhmm.ion.gating import Gating

FAMILIES = ("gamma", "lognormal", "table")
LONGEST = 512  # samples, beyond which a geometric tail takes over
ITERATIONS = 8


def from_visits(gating: Gating, family: str) -> jh.HSMM:
    """A semi-Markov model with one state for each level, and the dwell times of an idealisation."""
    count, visits = len(gating.chain.mean), gating.visits(1, 1)
    jumps = (visits.jumps(count) + 0.1) * (1 - np.eye(count))
    chain = gating.chain.merged(range(count))
    return jh.HSMM(
        chain.occupancy,
        jumps / jumps.sum(1, keepdims=True),
        _durations([np.append(visits.lengths(k) + 1, 2) for k in range(count)], family),
        chain.model().emissions,
    )


def refine(gating: Gating, family: str) -> tuple[jh.HSMM, list[np.ndarray]]:
    """That model fitted to the samples, and its paths."""
    start = from_visits(gating, family)
    inputs = [previous(y) for y in gating.episodes]
    frozen = "initial", "emissions"
    model = jh.fit_em(
        start, gating.episodes, inputs=inputs, max_iterations=ITERATIONS, tolerance=0.5, frozen=frozen
    ).model
    return model, [x.states.argmax(1) for x in model.posterior(gating.episodes, inputs=inputs)]


def _durations(lengths: list[np.ndarray], family: str) -> durations.Duration:
    longest = int(np.clip(max(np.quantile(x, 0.99) for x in lengths), 8, LONGEST))
    if family == "gamma":
        mean, variance = np.array([((x - 0.5).mean(), x.var() + 0.1) for x in lengths]).T
        return durations.Gamma(mean, mean**2 / variance, (longest,))
    if family == "lognormal":
        mean, variance = np.array([(np.log(x - 0.5).mean(), np.log(x - 0.5).var() + 0.01) for x in lengths]).T
        return durations.LogNormal(mean, variance, (longest,))
    probs = np.array([np.bincount(np.minimum(x, longest), minlength=longest + 1) + 0.5 for x in lengths])
    probs[:, 0] = 0
    tail = [((x >= longest).sum() + 1) / (np.maximum(x - longest + 1, 0).sum() + x.mean() + 1) for x in lengths]
    return durations.Table(probs / probs.sum(1, keepdims=True), np.array(tail))
