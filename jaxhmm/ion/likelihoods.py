"""Two likelihoods of a generator, in rates per sample: of the samples, and of the visits that outlast a dead time.

The second is exact for a chain in discrete time. Pair each state with the length of its level's current
run, capped at d. A level appears when its run reaches d, and stays until another level's does. So an
apparent visit is a power of that larger chain, and the record is a product with one matrix for each visit.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import linalg

import jaxhmm as jh
from jaxhmm import engine
from jaxhmm.ion import events
from jaxhmm.ion.chain import equilibrium

Likelihood = Callable[[np.ndarray], tuple[float, np.ndarray]]  # a (K, K) generator's value and gradient
Scaled = tuple[Array, Array]  # matrices, and the logarithms of the factors taken out of them

HALVINGS = 32
BITS = 30  # of a visit's length
TINY = 1e-250


class Distinct(NamedTuple):
    """The U distinct apparent visits to each of L levels, and the order in which E of them occur."""

    powers: np.ndarray  # (L, U) steps taken before the one that ends the visit
    following: np.ndarray  # (L, U) the next level, or -1 where the data end first
    order: np.ndarray  # (E,) into the flattened (L, U)
    first: np.ndarray  # (E,) the level of the visit that starts a stretch, or -1
    size: np.ndarray  # () visits that are not padding


def of_samples(scores: list[np.ndarray], level: np.ndarray) -> Likelihood:
    """From each episode's (T, L) log-densities, for states on the (K,) levels."""
    with jax.enable_x64(True):
        return _bind(_samples, *jh.pad(scores), level)


def of_visits(paths: list[np.ndarray], level: np.ndarray, least: int) -> Likelihood | None:
    """From stretches of an idealisation, in which only visits of `least` samples or more are believed."""
    visits = []
    for path in paths:
        starts, lengths, levels = events.runs(path)
        shown, levels = starts[lengths >= least] + least - 1, levels[lengths >= least]
        changes, _, levels = events.runs(levels)
        if len(levels):
            powers = np.diff(shown[changes], append=len(path)) - 1
            first = np.where(np.arange(len(levels)) == 0, levels, -1)
            visits.append(np.stack([levels, powers, np.append(levels[1:], -1), first], 1))
    if not visits:
        return None
    levels, powers, following, first = np.concatenate(visits).T
    count = level.max() + 1
    keys = powers * (count + 1) + following + 1
    distinct = [np.unique(keys[levels == k], return_inverse=True) for k in range(count)]
    width = _padded(max(len(found) for found, _ in distinct))
    table, order = np.zeros((count, width), int), np.zeros(_padded(len(keys)), int)
    for k, (found, index) in enumerate(distinct):
        table[k, : len(found)], order[np.flatnonzero(levels == k)] = found, k * width + index
    first = np.pad(first, (0, len(order) - len(first)), constant_values=-1)
    tabled = Distinct(table // (count + 1), table % (count + 1) - 1, order, first, np.array(len(keys)))
    return _bind(_visits, tabled, *_layout(level, least))


def survival(generator: np.ndarray, level: np.ndarray, least: int, lengths: np.ndarray) -> np.ndarray:
    """(L, N) the chance that an apparent visit to each level lasts more than each of (N,) whole `lengths`."""
    links, allowed, entries = _layout(level, least)
    step = links * np.kron(linalg.expm(generator), np.ones((least, least)))
    shares = equilibrium(step - np.eye(len(step)))
    found = np.zeros((len(allowed), len(lengths)))
    for k, (inside, entry) in enumerate(zip(allowed, entries.sum(1), strict=True)):
        # Visits begin where a run reaches `least` and the last run to do so was on another level.
        settled = entries.sum((0, 1))
        elsewhere = (shares * (settled - entry)) @ linalg.inv(np.eye(len(shares)) - step * (1 - settled))
        start = elsewhere @ step * entry
        found[k] = [(start @ np.linalg.matrix_power(step * inside, n)).sum() / max(start.sum(), TINY) for n in lengths]
    return found


def _layout(level: np.ndarray, least: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The chain of S = K * least pairs of a state and a run.

    Returns:
        Its (S, S) possible moves; the (L, S) pairs during which each level can be apparent; and for each
        level, (L, J, S), one row for each of its states that marks the pair at which it appears.
    """
    levels, run = np.repeat(level, least), np.tile(np.arange(1, least + 1), len(level))
    links = run == np.where(levels[:, None] == levels, np.minimum(run + 1, least)[:, None], 1)
    allowed = (run < least) | (levels == np.arange(level.max() + 1)[:, None])
    entries = np.zeros((len(allowed), np.bincount(level).max(), len(run)))
    for k in range(len(allowed)):
        pairs = np.flatnonzero((levels == k) & (run == least))
        entries[k, np.arange(len(pairs)), pairs] = 1
    return links.astype(float), allowed.astype(float), entries


@jax.jit
@jax.value_and_grad
def _samples(generator: Array, scores: Array, lengths: Array, level: Array) -> Array:
    step = _exponential(generator)
    return engine.log_prob(_stationary(step), scores[..., level].astype(step.dtype), lengths).sum()


@jax.jit
@jax.value_and_grad
def _visits(generator: Array, visits: Distinct, links: Array, allowed: Array, entries: Array) -> Array:
    least, moves = len(links) // len(generator), _exponential(generator)
    step = links * jnp.kron(moves, jnp.ones((least, least)))

    def square(carry: tuple[Scaled, Scaled], bit: Array) -> tuple[tuple[Scaled, Scaled], None]:
        (rows, row_scale), (power, power_scale) = carry
        used = (visits.powers >> bit) & 1 == 1
        rows = jnp.where(used[..., None, None], jnp.einsum("lujs,lst->lujt", rows, power), rows)
        row_scale += jnp.where(used, power_scale[:, None], 0)
        return (_rescale(rows, row_scale), _rescale(power @ power, 2 * power_scale)), None

    rows = jnp.broadcast_to(entries[:, None], (*visits.powers.shape, *entries.shape[1:]))
    start = (rows, jnp.zeros(visits.powers.shape)), (step[None] * allowed[:, None], jnp.zeros(len(allowed)))
    ((rows, scale), _), _ = jax.lax.scan(square, start, jnp.arange(BITS))
    # Where the data end, any next step will do.
    exits = jnp.concatenate([entries, jnp.ones_like(entries[:1]) / entries.shape[1]])[visits.following]
    table = _log(jnp.einsum("lujs,st,luit->luji", rows, step, exits)) + scale[..., None, None]
    matrices = table.reshape(-1, *table.shape[2:])[visits.order]

    # A stretch starts at equilibrium within its first level, whatever came before.
    shares = entries @ jnp.repeat(jnp.exp(_stationary(moves).log_initial), least)
    initial = _log(shares / shares.sum(1, keepdims=True))
    scores = jnp.where(visits.first[:, None] >= 0, initial[visits.first] + jnp.log(shares.shape[1]), 0)
    uniform = jnp.full(shares.shape[1], -jnp.log(shares.shape[1]))
    return engine.log_prob(engine.Dynamics(uniform, matrices), jnp.pad(scores, ((0, 1), (0, 0))), visits.size + 1)


def _exponential(generator: Array) -> Array:
    """By squaring. Keeping the difference from the identity preserves small rates."""
    change = jax.lax.fori_loop(0, HALVINGS, lambda _, x: 2 * x + x @ x, generator / 2.0**HALVINGS)
    return jnp.eye(len(generator)) + change


def _stationary(step: Array) -> engine.Dynamics:
    return engine.stationary(engine.Dynamics(jnp.zeros(len(step)), _log(step)))


def _rescale(matrices: Array, log_scale: Array) -> Scaled:
    peak = jax.lax.stop_gradient(jnp.maximum(matrices.max((-2, -1)), TINY))
    return matrices / peak[..., None, None], log_scale + jnp.log(peak)


def _log(x: Array) -> Array:
    return jnp.where(x > TINY, jnp.log(jnp.where(x > TINY, x, 1)), -jnp.inf)


def _padded(size: int) -> int:
    return max(256, 1 << (size - 1).bit_length())


def _bind(function: Callable[..., tuple[Array, Array]], *data: object) -> Likelihood:
    """Differences of gradients need float64, whatever the caller's setting."""

    def likelihood(generator: np.ndarray) -> tuple[float, np.ndarray]:
        with jax.enable_x64(True):
            value, gradient = function(generator, *data)
        return float(value), np.asarray(gradient)

    return likelihood
