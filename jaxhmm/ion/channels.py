"""What the levels mean: which one is closed, and how many identical channels each stands for."""

import numpy as np
from scipy import special

from jaxhmm.ion.chain import Chain

NEAR_ZERO = 0.25  # of the step to the next level
NOISIER = 1.15


def closed_level(amplitudes: np.ndarray, noise: np.ndarray, occupancy: np.ndarray) -> tuple[int, str]:
    """The lowest or the highest level, and why it is taken to be the closed one."""
    ends = np.array([0, len(amplitudes) - 1])
    if len(amplitudes) == 1:
        return 0, "it is the only one"
    nearest = abs(amplitudes[ends]).argmin()
    if abs(amplitudes[ends[nearest]]) < NEAR_ZERO * np.diff(amplitudes)[-nearest]:
        return int(ends[nearest]), "it lies near zero current"
    if noise[ends].max() > NOISIER * noise[ends].min() and occupancy[ends[noise[ends].argmin()]] > 0.01:
        return int(ends[noise[ends].argmin()]), "it is the quieter of the outer levels"
    return int(ends[occupancy[ends].argmax()]), "it is the more occupied of the outer levels, which is only a guess"


def equally_spaced(chain: Chain, channels: int) -> Chain:
    """The `channels` + 1 equally spaced levels that best fit those of `chain`, which may not show them all."""
    occupancy, gaps = chain.occupancy, np.diff(chain.mean)
    typical = gaps[np.minimum(occupancy[1:], occupancy[:-1]).argmax()]
    counts = np.cumsum([0, *np.round(gaps / typical)])
    if counts[-1] > channels:
        counts = np.arange(len(counts))

    def binomial(shift: int) -> float:
        """Independent channels make the occupancy binomial, which says on which side the unseen levels lie."""
        n = counts + shift
        p = occupancy @ n / channels
        return occupancy @ (
            np.log(special.comb(channels, n)) + special.xlogy(n, p) + special.xlogy(channels - n, 1 - p)
        )

    counts = counts + max(range(channels + 1 - int(counts[-1])), key=binomial)
    line = np.polyfit(counts, chain.mean, 1, w=np.sqrt(occupancy) / chain.deviation)
    level = np.arange(channels + 1)
    nearest = abs(level[:, None] - counts).argmin(1)
    merged = chain.merged(range(len(counts))).transitions
    leaving = float(occupancy @ (1 - np.diag(merged)))
    moves = (leaving / 2) ** abs(level[:, None] - level) + 1e-12
    return chain._replace(
        mean=np.polyval(line, level),
        deviation=chain.deviation[nearest],
        correlation=chain.correlation[nearest],
        level=level,
        transitions=moves / moves.sum(1, keepdims=True),
    )
