"""What the levels mean: which one is closed, and how many identical channels each stands for."""

import numpy as np
from scipy import special

from jaxhmm.ion import events
from jaxhmm.ion.chain import Chain
from jaxhmm.ion.gating import Gating

NEAR_ZERO = 0.15  # of the step to the next level
OFTEN, HARDLY = 0.25, 0.05  # shares of the time for which one outer level must lie near zero, and the other may
NOISIER = 1.15
SIGNIFICANT = 4.0  # standard errors


def closed_level(amplitudes: np.ndarray, drift: np.ndarray, gating: Gating) -> tuple[int | None, str]:
    """The lowest or the highest level if the evidence shows it to be closed, or else None; and why.

    A closed channel passes no current and adds no noise. How often a level is occupied is no evidence.
    """
    if len(amplitudes) == 1:
        return 0, "it is the only one"
    ends = [0, len(amplitudes) - 1]
    steps = np.diff(amplitudes)[[0, -1], None]
    near = abs(amplitudes[ends, None] + drift[:: 1 + len(drift) // 10_000]) < NEAR_ZERO * steps
    # An amplifier is zeroed before the recording, and the baseline may drift off from there.
    zeroed = (near.mean(1) > OFTEN) | (near[:, : 1 + int(HARDLY * near.shape[1])].mean(1) > 0.5)
    at_zero = next((ends[i] for i in (0, 1) if zeroed[i] and near[1 - i].mean() < HARDLY), None)
    quieter = _quieter(gating, ends)
    if at_zero is not None and quieter in (None, at_zero):
        return at_zero, "it lies near zero current"
    if quieter is None:
        return None, "neither outer level lies near zero current or is clearly the quieter"
    # A blocked pore is often noisier than an open one, and then the quieter level is the one that passes more current.
    quiet, noisy = amplitudes[quieter], amplitudes[ends[1] - quieter]
    if at_zero is not None or (quiet * noisy > 0 and abs(quiet) > abs(noisy)):
        return None, "the quieter outer level is the one that passes more current"
    return quieter, "it is the quieter of the outer levels"


def _quieter(gating: Gating, ends: list[int]) -> int | None:
    """The clearly quieter of the outer levels, judged on their far sides, which unresolved events do not reach."""
    chain, y, path = gating.chain, np.concatenate(gating.episodes), np.concatenate(gating.paths)
    settled = events.interior(path, 2 * chain.edge) & ~np.isnan(y)
    spreads, variance = [], 0.0
    for level, outward in zip(ends, (-1, 1), strict=True):
        x, correlation = outward * y[settled & (path == level)], max(chain.correlation[level], 0)
        if len(x) < 20:
            return None
        spreads.append(np.ptp(np.quantile(x, [0.6, 0.97])) + 1e-12)
        variance += 3 * (1 + correlation) / (1 - correlation) / len(x)  # of that spread's logarithm
    clear = abs(np.log(spreads[0] / spreads[1])) > max(np.log(NOISIER), SIGNIFICANT * np.sqrt(variance))
    return ends[int(np.argmin(spreads))] if clear else None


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
