"""Levels and baseline, estimated together by turns."""

from typing import NamedTuple

import numpy as np

from jaxhmm.ion import baseline, search, starts
from jaxhmm.ion.chain import Chain

PIECE = 2**13
SOUGHT, REFINED = 16, 128  # the pieces of a long recording on which levels are sought, and then refined
GLIMPSE = 5e-4  # seconds in which the hum hardly changes
ROUNDS = 3
SETTLED, UPSET = 0.03, 0.4  # changes of the baseline, in deviations of the noise


class Decomposition(NamedTuple):
    """A recording as levels, drift and hum. The episodes lie end to end."""

    chain: Chain
    drift: np.ndarray  # (T,)
    hum: np.ndarray  # (T,)
    mains: baseline.Mains | None


def decompose(
    y: np.ndarray, cuts: np.ndarray, sample_rate: float, levels: range, drifting: bool, humming: bool
) -> Decomposition:
    """Find the levels and the baseline of a standardised recording (T,), whose later episodes start at `cuts`."""

    def fit_hum(residual: np.ndarray) -> tuple[baseline.Mains | None, np.ndarray]:
        episodes = np.split(residual, cuts)
        mains = baseline.find_mains(episodes, sample_rate) if humming else None
        return mains, np.concatenate([baseline.hum(x, sample_rate, mains) for x in episodes])

    tame = np.clip(y, *np.nanquantile(y, [1e-4, 1 - 1e-4], method="nearest"))
    mains, hum = fit_hum(tame)
    if humming and len(y) > (size := max(int(sample_rate * GLIMPSE), 1)) * 100:
        # Gating at about the mains' frequency hides them in the spectrum, and extra levels would then trace the hum.
        other = fit_hum(starts.without_steps(tame, size))
        if starts.is_sharper(tame - other[1], tame - hum, size):
            mains, hum = other
    rise = starts.rise_time(tame - hum)
    survey = starts.survey(y - hum, cuts, sample_rate, rise, drifting)
    drift = survey.drift
    spans = _excerpt(y - hum - drift, cuts, SOUGHT)

    def excerpt() -> list[np.ndarray]:
        return [y[span] - hum[span] - drift[span] for span in spans]

    chain, searched = search.search(excerpt(), survey, rise, levels), hum + drift
    for turn in range(ROUNDS if drifting or humming else 0):
        before, noise = hum + drift, np.median(chain.deviation)
        ideal, path = chain.expected(np.split(y - before, cuts))
        reach = 4 * chain.deviation.max()
        residual = before + np.clip(y - before - ideal, -reach, reach)
        mains, hum = fit_hum(residual - drift)
        if drifting:
            drift = np.concatenate([baseline.drift(x, sample_rate) for x in np.split(residual - hum, cuts)])
            chain, drift = chain._replace(mean=chain.mean + drift.mean()), drift - drift.mean()
        if turn < ROUNDS - 1 and np.std(hum + drift - searched) > UPSET * noise:
            survey, searched = starts.survey(y - hum - drift, cuts, sample_rate, rise, False), hum + drift
            chain = search.search(excerpt(), survey, rise, levels)
            continue
        chain = chain.refit(excerpt(), [path[span] for span in spans], rise)
        if np.std(hum + drift - before) < SETTLED * noise:
            break
    chain = chain.simplest(excerpt())
    if len(y) > 4 * PIECE * SOUGHT:
        spans = _excerpt(y - hum - drift, cuts, REFINED)
    chain = chain.refit(excerpt(), chain.decode(excerpt()), rise)
    return Decomposition(chain, drift, hum, mains)


def _excerpt(y: np.ndarray, cuts: np.ndarray, pieces: int) -> list[slice]:
    """All of a short recording. Of a long one, evenly spread pieces and those that reach farthest up and down."""
    episodes = list(zip([0, *cuts], [*cuts, len(y)], strict=True))
    if len(y) <= PIECE * pieces:
        return [slice(*episode) for episode in episodes]
    # An episode's last piece overlaps the one before, since each further length would be compiled.
    spans = [
        slice(max(start, min(i, stop - PIECE)), min(i + PIECE, stop))
        for start, stop in episodes
        for i in range(start, stop, PIECE)
    ]
    spans = [span for span in spans if not np.isnan(y[span]).all()]
    wanted = min(pieces * PIECE * len(spans) // len(y), len(spans))
    low, high = np.array([np.nanquantile(y[span], [0.001, 0.999]) for span in spans]).T
    spread = np.linspace(0, len(spans) - 1, max(wanted - 4, 1)).astype(int)
    chosen = dict.fromkeys([*low.argsort()[:2], *high.argsort()[-2:], *spread, *range(len(spans))])
    return [spans[i] for i in sorted(list(chosen)[:wanted])]
