"""A small dilated convolutional network, whose outputs are added to the chain's scores."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm.polya.bases import UNKNOWN

MOTIF = 7  # bases that the first layer sees
GAP_SCALE = 0.05  # a gap adds up many outputs, and a signal takes one


class Network(eqx.Module):
    """Motif detectors, then residual layers of three taps.

    Attributes:
        motifs: (C, 4 MOTIF).
        layers: (depth, C, 3 C).
        biases: (depth + 1, C, 1).
        readout: (2M - 1, C), for the M signals and then the gaps.
        dilations: For each layer, how many bases lie from one tap to the next.
    """

    motifs: Any
    layers: Any
    biases: Any
    readout: Any
    dilations: tuple[int, ...] = eqx.field(static=True)

    @classmethod
    def initial(cls, rng: np.random.Generator, signals: int, channels: int, dilations: tuple[int, ...]) -> Self:
        """Random features with a readout of zero, so that training starts from the chain as it is."""
        depth = len(dilations)
        motifs = rng.normal(0, MOTIF**-0.5, (channels, 4 * MOTIF))
        layers = rng.normal(0, 0.5 * (3 * channels) ** -0.5, (depth, channels, 3 * channels))
        network = cls(
            motifs, layers, np.zeros((depth + 1, channels, 1)), np.zeros((2 * signals - 1, channels)), dilations
        )
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), network)

    @property
    def radius(self) -> int:
        """How far an output looks to each side."""
        return MOTIF // 2 + sum(self.dilations)

    def __call__(self, codes: Array) -> Array:
        """(..., T) codes to (2M - 1, ..., T - 2 radius) scores, which are 0 at unknown bases."""
        known = codes < UNKNOWN
        hidden = jax.nn.one_hot(codes, 4, dtype=self.motifs.dtype, axis=0) - known[None].astype(self.motifs.dtype) / 4
        hidden = _layer(hidden, self.motifs, self.biases[0], 1)
        for kernel, bias, step in zip(self.layers, self.biases[1:], self.dilations, strict=True):
            hidden = hidden[..., step:-step] + _layer(hidden, kernel, bias, step)
        scale = np.where(np.arange(len(self.readout)) <= len(self.readout) // 2, 1, GAP_SCALE)
        scores = jnp.tensordot(self.readout * scale[:, None].astype(hidden.dtype), hidden, 1, precision="highest")
        return jnp.where(known[None, ..., self.radius : -self.radius], scores, 0)


def _layer(x: Array, kernel: Array, bias: Array, step: int) -> Array:
    """A convolution as one matrix product with the channels first, which XLA's CPU back end differentiates fastest."""
    taps = kernel.shape[1] // len(x)
    count = x.shape[-1] - (taps - 1) * step
    patches = jnp.concatenate([x[..., i * step : i * step + count] for i in range(taps)])
    flat = jnp.matmul(kernel, patches.reshape(len(patches), -1), precision="highest") + bias
    return jax.nn.relu(flat).reshape(-1, *patches.shape[1:])
