"""The coordinates of gradient training: offsets from the tables that EM found.

A weight's offset is a sum of parts that it shares with others: with every context that ends alike, and with
neighbouring positions or lengths. Weight decay on the parts then draws a rarely seen weight towards its relatives.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import log_softmax

from jaxhmm.polya.scorer import Weights

SHRINK = 0.5  # how much a part counts, against that of the next lower order
SIGNAL_BLUR, GAP_BLUR = 4, 2  # standard deviations of the sharing between neighbours, in bases

ByOrder = list[Array]  # (..., 4^j, 4) for each order j up to the model's


class Offsets(NamedTuple):
    """The parts, for the fields of `Weights` of the same names. A signal has a sharp and a blurred set."""

    background: ByOrder
    signals: list[tuple[ByOrder, ByOrder]]
    spacers: ByOrder
    gaps: list[Array]

    @classmethod
    def zeros(cls, start: Weights) -> Self:
        def parts(table: Array) -> list:
            return [np.zeros((*table.shape[:-2], 4**j, 4), table.dtype) for j in range(start.order + 1)]

        signals = [(parts(signal), parts(signal)) for signal in start.signals]
        return cls(parts(start.background), signals, parts(start.spacers), [np.zeros_like(x) for x in start.gaps])

    def apply(self, start: Weights) -> Weights:
        """`start`, moved and normalised again."""
        signals = (
            log_softmax(signal + _summed(sharp) + _blurred(_summed(broad), SIGNAL_BLUR))
            for signal, (sharp, broad) in zip(start.signals, self.signals, strict=True)
        )
        gaps = (log_softmax(gap + 2 * _blurred(x, GAP_BLUR)) for gap, x in zip(start.gaps, self.gaps, strict=True))
        background = log_softmax(start.background + _summed(self.background))
        return Weights(background, tuple(signals), log_softmax(start.spacers + _summed(self.spacers)), tuple(gaps))


def _summed(parts: ByOrder) -> Array:
    contexts = parts[-1].shape[-2]
    terms = [SHRINK ** (j + 1) * jnp.concatenate([x] * (contexts // 4**j), -2) for j, x in enumerate(parts)]
    return sum(terms[1:], terms[0])


def _blurred(x: Array, width: float) -> Array:
    places = np.arange(len(x))
    kernel = np.exp(-0.5 * ((places[:, None] - places) / width) ** 2)
    kernel /= np.sqrt((kernel**2).sum(1, keepdims=True) * min(width, len(x)))
    return jnp.tensordot(kernel.astype(x.dtype), x, 1, precision="highest")
