"""Gradient training of the site posterior, and of sites against controls."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm._utils import progress
from jaxhmm.polya.bases import OUTSIDE
from jaxhmm.polya.batches import CANDIDATES, CONTROLS, SITES, Batch, Sampler
from jaxhmm.polya.examples import Examples
from jaxhmm.polya.network import Network
from jaxhmm.polya.offsets import Offsets
from jaxhmm.polya.peaks import NEAR
from jaxhmm.polya.scorer import Scorer, Table, Weights

if TYPE_CHECKING:
    import optax

# The weights of the terms of `_loss`.
EXACT, CLOSE, TOP = 0.15, 0.85, 12.0
CONTRAST, NETWORK_CONTRAST = 9.0, 14.0
SHARPNESS = 1.3  # the posterior to this power stands in for picking the top score
BLOCK, BLOCKS = 11, 9  # a site is one block of positions, and a control is several

TABLE_RATE, NETWORK_RATE, CALIBRATION_RATE = 0.013, 0.004, 0.03
WEIGHT_DECAY, NETWORK_WEIGHT_DECAY = 0.5, 0.3
NOISE = 0.025  # the share of bases drawn anew for a network
GROUP, NETWORK_GROUP = 16, 8  # windows differentiated at once, so that their arrays stay near the cache


class Point(NamedTuple):
    """What is learned. `calibration` (2, kinds of control) shifts and scales a block's score into odds of a site."""

    offsets: Offsets
    network: Network | None
    calibration: Table


def fit_discriminative(
    start: Weights, anchor: int, sets: Sequence[Examples], steps: int, stress: str | None, rng: np.random.Generator
) -> Weights:
    """`start` after `steps` batches of AdamW on its tables, and on its network if it has one."""
    sampler = Sampler(sets, Scorer.build(start, anchor).context, NOISE if start.network else 0, stress, rng)
    point = Point(Offsets.zeros(start), start.network, np.zeros((2, len(sampler.windows) - 1), np.float32))
    state, shares = _optimiser(point).init(point), sampler.shares.astype(np.float32)
    for step in progress.track(range(steps), steps, "gradient"):
        done = (step + 1) / (steps + 1)
        pace = min(20 * done, (1 + np.cos(np.pi * done)) / 2)
        point, state = jax.block_until_ready(
            _step(anchor, start, point, state, sampler.draw(), shares, np.float32(pace))
        )
    return jax.device_get(jax.jit(_weights)(start, point))


def _optimiser(point: Point, pace: Array | float = 1.0) -> optax.GradientTransformation:
    """AdamW with a rate and a decay for each part of a point. `pace` scales every rate."""
    import optax

    decay = NETWORK_WEIGHT_DECAY if point.network else WEIGHT_DECAY
    settings = {"tables": (TABLE_RATE, decay), "network": (NETWORK_RATE, decay), "calibration": (CALIBRATION_RATE, 0.0)}
    parts = {name: optax.adamw(pace * rate, b2=0.99, weight_decay=decay) for name, (rate, decay) in settings.items()}
    labels = Point._make(jax.tree.map(lambda _, name=name: name, x) for name, x in zip(parts, point, strict=True))
    return optax.chain(optax.clip_by_global_norm(5.0), optax.partition(parts, labels))


def _weights(start: Weights, point: Point) -> Weights:
    return point.offsets.apply(start)._replace(network=point.network)


@jax.jit(static_argnums=0)
def _step(
    anchor: int, start: Weights, point: Point, state: Any, batch: Batch, shares: Array, pace: Array
) -> tuple[Point, Any]:
    built, pull_back = jax.vjp(lambda x: (Scorer.build(_weights(start, x), anchor), x.calibration), point)

    def accumulate(total: tuple[Scorer, Array], group: Batch) -> tuple[tuple[Scorer, Array], None]:
        return jax.tree.map(jnp.add, total, jax.grad(_loss, (0, 1))(*built, group, shares)), None

    groups = jax.tree.map(lambda x: x.reshape(-1, NETWORK_GROUP if point.network else GROUP, *x.shape[1:]), batch)
    gradient, _ = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, built), groups)
    with jax.numpy_dtype_promotion("standard"):  # Adam raises a float to the power of an integer count
        updates, state = _optimiser(point, pace).update(pull_back(gradient)[0], state, point)
    return jax.tree.map(jnp.add, point, updates), state


def _loss(scorer: Scorer, calibration: Array, batch: Batch, shares: Array) -> Array:
    """For a site, -log P(its base) - log P(within NEAR) + P(the top score is farther); for both, a logistic loss."""
    (before, after), scores = scorer.context, scorer(jnp.asarray(batch.codes))
    inside = batch.codes[:, before:-after] != OUTSIDE
    offset = np.arange(CANDIDATES)[None] - batch.at[:, None]
    close = jnp.abs(offset) <= NEAR

    def total(where: Array | bool, power: float = 1) -> Array:
        return jax.nn.logsumexp(power * scores, 1, where=inside & where)

    missed = 1 - jnp.exp(total(close, SHARPNESS) - total(True, SHARPNESS))
    placing = EXACT * (total(True) - total(offset == 0)) + CLOSE * (total(True) - total(close)) + TOP * missed
    if not calibration.size:
        return placing.sum() / SITES

    def odds(blocks: Array) -> Array:
        """(..., kinds) from (...,). Each kind of control is told from sites at its own threshold."""
        shift, scale = jnp.expand_dims(calibration, range(1, blocks.ndim + 1))
        return (blocks[..., None] + 3 * (shift - 1)) * jnp.exp(scale)

    first = (CANDIDATES - BLOCKS * BLOCK + 1) // 2  # a control is labelled in the middle of its candidates
    blocks = jax.nn.logsumexp(scores[:, first : first + BLOCKS * BLOCK].reshape(-1, BLOCKS, BLOCK), 2)
    contrast = NETWORK_CONTRAST if scorer.network else CONTRAST
    site = placing + contrast * (shares[None] * jax.nn.softplus(-odds(total(jnp.abs(offset) <= BLOCK // 2)))).sum(1)
    control = contrast * jax.nn.softplus(odds(blocks)).mean(1)[np.arange(len(blocks)), batch.kind - 1]
    return jnp.where(batch.kind == 0, site / SITES, control / CONTROLS).sum()
