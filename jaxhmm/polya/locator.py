"""A second network, which only chooses among the bases at the end of a gene.

The chain must also tell sites from coding DNA and introns. This network need not, and it errs in other places than the
chain does, so that the two together place more sites than either.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm._utils import progress
from jaxhmm.polya.bases import OUTSIDE, UNKNOWN
from jaxhmm.polya.batches import CANDIDATES, SITES, Batch, Sampler
from jaxhmm.polya.discriminative import NETWORK_GROUP, NETWORK_RATE, NETWORK_WEIGHT_DECAY, SHARPNESS
from jaxhmm.polya.examples import SITE, Examples
from jaxhmm.polya.network import MOTIF
from jaxhmm.polya.peaks import NEAR
from jaxhmm.polya.scorer import Table
from jaxhmm.polya.tape import NETWORK_TILE

# The offsets from a site at which each band of 5 bases and of 15 begins, and those of the bases that are read singly.
NARROW, WIDE, SINGLE = range(-37, 13, 5), range(-127, -37, 15), range(-6, 6)
CONTEXT = MOTIF // 2 - WIDE.start, NARROW.stop - 1 + MOTIF // 2  # bases that a score depends on, before and after
MOTIFS, POOLED, HIDDEN = 128, 24, 64
SHARE = 0.7  # of a gene's scores; the rest is the chain's
NOISE = 0.04
EXACT, TOP = 0.4, 2.0  # the weights of the terms of `_loss`


class Locator(NamedTuple):
    """Motif detectors, summed over bands about a base, and two layers that weigh the sums.

    Each layer is a matrix (outputs, inputs + 1), with its biases in the last column.
    """

    motifs: Table
    pooled: Table
    first: Table
    second: Table
    readout: Table

    @classmethod
    def initial(cls, rng: np.random.Generator) -> Self:
        """Random features with a readout of zero."""
        features = POOLED * (len(NARROW) + len(WIDE)) + 4 * len(SINGLE)
        layers = (MOTIFS, 4 * MOTIF, 2), (POOLED, MOTIFS, 1), (HIDDEN, features, 1), (HIDDEN, HIDDEN, 1), (1, HIDDEN, 0)
        matrices = (rng.normal(0, scale * inputs**-0.5, (outputs, inputs)) for outputs, inputs, scale in layers)
        return cls(*(np.pad(x, ((0, 0), (0, 1))).astype(np.float32) for x in matrices))

    def __call__(self, codes: Array) -> Array:
        """The scores (..., T - sum(CONTEXT)) of the positions of (..., T) codes that have their context."""
        letters = jax.nn.one_hot(codes, 4, dtype=jnp.float32, axis=0) - (codes < UNKNOWN)[None].astype(jnp.float32) / 4
        motifs = jax.nn.relu(_dense(self.motifs, jnp.concatenate(_shifted(letters, MOTIF, 1))))
        narrow = sum(_shifted(_dense(self.pooled, motifs), 5, 1), jnp.float32(0)) / 5**0.5
        wide = sum(_shifted(narrow, 3, 5), jnp.float32(0)) / 3**0.5
        count = codes.shape[-1] - sum(CONTEXT)
        parts = (narrow, NARROW, -WIDE.start), (wide, WIDE, -WIDE.start), (letters, SINGLE, CONTEXT[0])
        features = [x[..., origin + offset :][..., :count] for x, offsets, origin in parts for offset in offsets]
        hidden = jax.nn.relu(_dense(self.first, jnp.concatenate(features)))
        return _dense(self.readout, hidden + jax.nn.relu(_dense(self.second, hidden)))[0]

    def blend(self, codes: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """The chain's (T,) scores of (T,) codes, averaged with its own."""
        padded = np.pad(codes, (CONTEXT[0], CONTEXT[1] + -len(codes) % NETWORK_TILE), constant_values=OUTSIDE)
        placed, length = jax.device_put(self), NETWORK_TILE + sum(CONTEXT)
        own = np.concatenate([_score(placed, padded[i : i + length]) for i in range(0, len(codes), NETWORK_TILE)])
        return SHARE * own[: len(codes)] + (1 - SHARE) * scores


def fit_locator(sets: Sequence[Examples], steps: int, seed: int) -> Locator:
    """A locator after `steps` batches of AdamW on the sites of `sets`."""
    import optax

    rng = np.random.default_rng(seed)
    sampler, locator = Sampler([x for x in sets if x.kind == SITE], CONTEXT, NOISE, None, rng), Locator.initial(rng)
    rate = optax.warmup_cosine_decay_schedule(0, NETWORK_RATE, steps // 20, steps)
    adam = optax.adamw(rate, b2=0.99, weight_decay=NETWORK_WEIGHT_DECAY)
    optimiser = optax.chain(optax.clip_by_global_norm(5.0), adam)

    @jax.jit
    def step(locator: Locator, state: Any, batch: Batch) -> tuple[Locator, Any]:
        def accumulate(total: Locator, group: Batch) -> tuple[Locator, None]:
            return jax.tree.map(jnp.add, total, jax.grad(_loss)(locator, group)), None

        groups = jax.tree.map(lambda x: x.reshape(-1, NETWORK_GROUP, *x.shape[1:]), batch)
        gradient, _ = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, locator), groups)
        with jax.numpy_dtype_promotion("standard"):  # Adam and its schedule mix floats with an integer count
            updates, state = optimiser.update(gradient, state, locator)
        return jax.tree.map(jnp.add, locator, updates), state

    state = optimiser.init(locator)
    for _ in progress.track(range(steps), steps, "locator"):
        locator, state = jax.block_until_ready(step(locator, state, sampler.draw()))
    return jax.device_get(locator)


_score = jax.jit(Locator.__call__)


def _loss(locator: Locator, batch: Batch) -> Array:
    """-log P(the site's base), -log P(within NEAR) and P(the top score is farther), in a weighted sum."""
    scores, inside = locator(jnp.asarray(batch.codes)), batch.codes[:, CONTEXT[0] : -CONTEXT[1]] != OUTSIDE
    distance = jnp.abs(np.arange(CANDIDATES)[None] - batch.at[:, None])

    def log_within(radius: int, power: float = 1) -> Array:
        near, anywhere = (jax.nn.logsumexp(power * scores, 1, where=inside & x) for x in (distance <= radius, True))
        return near - anywhere

    gain = EXACT * log_within(0) + (1 - EXACT) * log_within(NEAR) + TOP * jnp.exp(log_within(NEAR, SHARPNESS))
    return -gain.sum() / SITES


def _shifted(x: Array, count: int, step: int) -> list[Array]:
    """`count` views of (..., T), each `step` further along."""
    return [x[..., i * step : x.shape[-1] - (count - 1 - i) * step] for i in range(count)]


def _dense(layer: Array, x: Array) -> Array:
    flat = jnp.matmul(layer[:, :-1], x.reshape(len(x), -1), precision="highest") + layer[:, -1:]
    return flat.reshape(-1, *x.shape[1:])
