"""Levels and baseline, estimated together by turns."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxhmm.ion import baseline, events, faults, jumps, sampling, search, starts, sweeps
from jaxhmm.ion.chain import Chain
from jaxhmm.ion.sampling import Blocks

PIECE = 2**13
SOUGHT, REFINED = 16, 128  # the pieces of a long recording on which levels are sought, and then refined
QUIET = 0.55  # the range of a piece without events, relative to one with them
GLIMPSE = 5e-4  # seconds in which the hum hardly changes
ROUNDS = 3
SETTLED, UPSET = 0.03, 0.4  # changes of the baseline, in deviations of the noise
STRAINED = 1.5  # times the noise from sample to sample, beyond which a level may be covering for a missing one
ANY_NUMBER = range(1, search.MAX_LEVELS + 1)


class Decomposition(NamedTuple):
    """A recording of T samples as levels and baseline, in its own units. The episodes lie end to end."""

    chain: Chain  # of the means over `blocks`, less the baseline and `centre`, divided by `scale`
    blocks: Blocks
    centre: float
    scale: float
    drift: np.ndarray  # (T,) all of the baseline but the hum
    hum: np.ndarray  # (T,)
    mains: float | None  # Hz
    transient: float  # the span of the part of `drift` that every episode shares
    jumps: dict[int, float]  # the size of each, by its sample
    faulty: np.ndarray  # (T,) the samples that are set aside
    blurred: np.ndarray  # (T,) those on the edge of a jump


def decompose(
    y: np.ndarray, cuts: np.ndarray, sample_rate: float, levels: range, drifting: bool, humming: bool
) -> Decomposition:
    """Find the levels and the baseline of a recording (T,), whose later episodes start at `cuts`."""
    shared = sweeps.first_estimate(y, cuts) if drifting else np.zeros(len(y))
    spiked = faults.spikes(y - shared)
    y, centre, scale = _standardised(np.where(spiked, np.nan, y - shared))
    mains, hum = _first_hum(y, cuts, sample_rate)
    lengths, size = np.diff([0, *cuts, len(y)]), sampling.block_size(y - hum)
    mains, hum = (mains, hum) if humming else (None, np.zeros(len(y)))

    def fitted(blocks: Blocks) -> _Fit:
        fit = _Fit(blocks.means(y), blocks.cuts, sample_rate / blocks.size, levels, drifting, blocks.means(hum), mains)
        fit.start(blocks.means(spiked) > 0)
        return fit

    fit = fitted(blocks := Blocks(lengths, size))
    if fit.chain.rise > 2 * sampling.RISE:  # noise added after the filter hid it, but the channel's steps show it
        fit = fitted(blocks := Blocks(lengths, round(size * fit.chain.rise / sampling.RISE)))
    fit.refine(humming, sharing=bool(shared.any()))

    drift, hum = blocks.interpolate(fit.drift + fit.shared), blocks.interpolate(fit.hum)
    moves = {int(blocks.starts[at]): float(scale * size) for at, size in fit.jump_sizes().items()}
    drift = shared + scale * drift
    origin = drift.mean() - sum(size * (1 - at / len(y)) for at, size in moves.items())  # as before any jump
    return Decomposition(
        chain=fit.chain if scale > 0 else fit.chain.mirrored(),
        blocks=blocks,
        centre=centre + origin,
        scale=abs(scale),
        drift=drift - origin,
        hum=scale * hum,
        mains=fit.mains.frequency if fit.mains else None,
        transient=float(np.ptp(shared + scale * blocks.interpolate(fit.shared))),
        jumps=moves,
        faulty=spiked | blocks.repeat(fit.faulty),
        blurred=blocks.repeat(fit.blurred),
    )


@dataclasses.dataclass
class _Fit:
    """The estimates so far for a standardised recording (T,), in which a step takes a few samples at most."""

    y: np.ndarray
    cuts: np.ndarray
    sample_rate: float
    levels: range
    drifting: bool
    hum: np.ndarray
    mains: baseline.Mains | None
    jumps: set[int] = dataclasses.field(default_factory=set)
    chain: Chain = dataclasses.field(init=False)
    path: np.ndarray = dataclasses.field(init=False)  # (T,) the most probable level
    ideal: np.ndarray = dataclasses.field(init=False)  # (T,) the expected current
    spans: list[slice] = dataclasses.field(init=False)  # the excerpt to which the levels are fitted

    def __post_init__(self) -> None:
        self.rise = starts.rise_time(_tamed(self.y) - self.hum)
        self.drift, self.shared = np.zeros((2, len(self.y)))
        self.faulty, self.blurred = np.zeros((2, len(self.y)), bool)

    def start(self, spiked: np.ndarray) -> None:
        """Find the levels. Where jumps or faults account for some of them, mend those and look again."""
        moves = np.zeros(len(self.y))
        for turn in range(ROUNDS + 1):
            self.drift = moves
            survey = starts.survey(self.corrected(), self.cuts, self.sample_rate, self.rise, self.drifting)
            self.drift = moves + survey.drift
            self._search(survey)
            if turn == ROUNDS:
                break
            y, chain, path = self.corrected(), self.chain, self.path
            if self.levels != ANY_NUMBER and self._is_strained(spiked):
                chain = search.search(self._excerpt(), survey, self.rise, ANY_NUMBER)
                path = np.concatenate(chain.decode(np.split(y, self.cuts)))
            doubting = self.levels == ANY_NUMBER or len(chain.mean) > self.levels[-1]
            found = jumps.in_levels(y, path, chain) if doubting and self.drifting else {}
            for at, size in found.items():
                moves[at:] += size
                self._add_jump(at)
            if not found:
                faulty = faults.stretches(y, path, chain, spiked, doubting)
                if not (faulty & ~np.isnan(y)).any():
                    break
                self.faulty |= faulty

    def refine(self, humming: bool, sharing: bool) -> None:
        """Fit the baseline to what the levels leave, and the levels to what the baseline leaves."""
        searched = self.baseline()
        for turn in range(ROUNDS if self.drifting or humming else 0):
            before, noise = self.baseline(), np.median(self.chain.deviation)
            self._fit_baseline(humming, sharing)
            if turn < ROUNDS - 1 and np.std(self.baseline() - searched) > UPSET * noise:
                searched = self.baseline()
                self._search(starts.survey(self.corrected(), self.cuts, self.sample_rate, self.rise, False))
                continue
            self.chain = self.chain.refit(self._excerpt(), [self.path[span] for span in self.spans], self.rise)
            if turn == ROUNDS - 1 or np.std(self.baseline() - before) < SETTLED * noise:
                break
            self._decode()
        chain = self.chain.simplest(self._excerpt())
        if len(self.y) > 4 * PIECE * SOUGHT:
            self.spans = _excerpt(self.corrected(), self.cuts, REFINED)
        excerpt = self._excerpt()
        paths = chain.decode(excerpt)
        self.chain = chain.refit(excerpt, paths, self.rise).at_peaks(np.concatenate(excerpt), np.concatenate(paths))

    def baseline(self) -> np.ndarray:
        return self.drift + self.hum + self.shared

    def corrected(self) -> np.ndarray:
        """The current less its baseline, with NaN for the samples that cannot be used."""
        return np.where(self.faulty | self.blurred, np.nan, self.y - self.baseline())

    def jump_sizes(self) -> dict[int, float]:
        """Those within an episode that still stand out of the noise."""
        sizes = {at: float(self.drift[at] - self.drift[at - 1]) for at in sorted(self.jumps - set(self.cuts))}
        return {at: size for at, size in sizes.items() if abs(size) > self.chain.deviation.min()}

    def _excerpt(self) -> list[np.ndarray]:
        y = self.corrected()
        return [y[span] for span in self.spans]

    def _search(self, survey: starts.Survey) -> None:
        self.spans = _excerpt(self.corrected(), self.cuts, SOUGHT)
        self.chain = search.search(self._excerpt(), survey, self.rise, self.levels)
        self._decode()

    def _decode(self) -> None:
        self.ideal, self.path = self.chain.expected(np.split(self.corrected(), self.cuts))

    def _add_jump(self, at: int) -> None:
        """The filter spreads a jump as it does a step, so the samples around it belong to neither side."""
        reach = int(np.ceil(self.chain.rise))
        self.jumps.add(at)
        self.blurred[max(at - reach, 0) : at + reach] = True

    def _is_strained(self, spiked: np.ndarray) -> bool:
        """Whether the number of levels that was asked for may leave jumps or faults unexplained."""
        y, lag = self.corrected(), int(np.ceil(2 * self.chain.rise))
        wide = self.chain.deviation.max() > STRAINED * starts.noise(y, lag)
        return bool(wide or faults.stretches(y, self.path, self.chain, spiked, False).any())

    def _fit_baseline(self, humming: bool, sharing: bool) -> None:
        chain, path = self.chain, self.path
        reach = 4 * chain.deviation.max()
        left = np.clip(self.corrected() - self.ideal, -reach, reach)
        if humming:
            left += self.hum
            self.mains, self.hum = _hum(left, self.cuts, self.sample_rate)
            left -= self.hum
        if not self.drifting:
            return
        # The edges of steps, and a level with slow noise of its own, say little about the baseline.
        precision = (1 - chain.correlation) / (1 + chain.correlation) / chain.deviation**2
        weights = np.where(np.isnan(left), 0, precision[path] * (events.interior(path, chain.edge) + 1e-3))
        if sharing:
            left += self.shared
            self.shared = sweeps.shared(left, self.cuts, chain.rise)
            left -= self.shared
        left += self.drift
        # A level whose current is a little off would pass for drift wherever it is in use.
        left -= baseline.level_errors(left, weights, path, self._pieces(), self.sample_rate)[path]
        for span in self._pieces():
            for at in jumps.in_residual(left[span], weights[span], self.sample_rate, np.median(chain.deviation)):
                self._add_jump(span.start + at)
        drift = np.concatenate([baseline.drift(left[span], self.sample_rate, weights[span]) for span in self._pieces()])
        self.chain, self.drift = chain._replace(mean=chain.mean + drift.mean()), drift - drift.mean()

    def _pieces(self) -> list[slice]:
        """The stretches within which the baseline is smooth."""
        edges = sorted({0, *self.cuts.tolist(), *self.jumps, len(self.y)})
        return list(map(slice, edges[:-1], edges[1:], strict=True))


def _standardised(y: np.ndarray) -> tuple[np.ndarray, float, float]:
    """`y` with mean 0, variance 1 and a positive skew; its centre; and its scale, which is negative for a flip.

    With these taken out, the fit sees the same numbers whatever the units, the offset and the polarity.
    """
    low, high = np.nanmin(y), np.nanmax(y)
    if low == high:
        return y - low, low, 1e-6 * (abs(low) or 1)
    unit = (y - low) / (high - low)
    centre, scale = np.nanmean(unit), np.nanstd(unit)
    unit = (unit - centre) / scale
    sign = 1 if np.nansum(unit * unit * unit) > 0 else -1
    return sign * unit, low + centre * (high - low), sign * scale * (high - low)


def _tamed(y: np.ndarray) -> np.ndarray:
    return np.clip(y, *np.nanquantile(y, [1e-4, 1 - 1e-4], method="nearest"))


def _hum(residual: np.ndarray, cuts: np.ndarray, sample_rate: float) -> tuple[baseline.Mains | None, np.ndarray]:
    episodes = np.split(residual, cuts)
    mains = baseline.find_mains(episodes, sample_rate)
    return mains, np.concatenate([baseline.hum(x, sample_rate, mains) for x in episodes])


def _first_hum(y: np.ndarray, cuts: np.ndarray, sample_rate: float) -> tuple[baseline.Mains | None, np.ndarray]:
    """The hum before any levels are known."""
    y = _tamed(y)
    found = _hum(y, cuts, sample_rate)
    if len(y) > (size := max(int(sample_rate * GLIMPSE), 1)) * 100:
        # Gating at about the mains' frequency hides them in the spectrum, and extra levels would then trace the hum.
        other = _hum(starts.without_steps(y, size), cuts, sample_rate)
        if starts.is_sharper(y - other[1], y - found[1], size):
            return other
    return found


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
    wanted = pieces * PIECE * len(spans) // len(y)
    spans = [span for span in spans if not np.isnan(y[span]).all()]
    low, high = np.array([np.nanquantile(y[span], [0.001, 0.999]) for span in spans]).T
    spread, width = np.linspace(0, len(spans) - 1, np.clip(wanted - 4, 1, len(spans))).astype(int), high - low
    # Where events are sparse, a piece that has none gives way to a later one that has.
    busiest = np.array([i + part.argmax() for i, part in zip(spread, np.split(width, spread[1:]), strict=True)])
    spread = np.where(width[spread] < QUIET * width[busiest], busiest, spread)
    chosen = dict.fromkeys([*low.argsort()[:2], *high.argsort()[-2:], *spread, *range(len(spans))])
    return [spans[i] for i in sorted(list(chosen)[: max(wanted, 1)])]
