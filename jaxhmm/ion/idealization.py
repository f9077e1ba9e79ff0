"""From a raw recording to levels, events and rates."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg

from jaxhmm import checks
from jaxhmm.ion import channels as meaning
from jaxhmm.ion import events, search, semimarkov, starts
from jaxhmm.ion.events import Events
from jaxhmm.ion.gating import Gating
from jaxhmm.ion.kinetics import Rates
from jaxhmm.ion.levels import decompose
from jaxhmm.ion.scheme import Scheme
from jaxhmm.models import HSMM, Model

MIN_SAMPLES = 50
FLICKER = 0.1  # of the detection limit: a briefer event is only the posterior wavering between two levels


@dataclasses.dataclass(frozen=True, eq=False)
class Idealization:
    """A recording as L levels, in its own units. Levels count from 0, the lowest current.

    Attributes:
        path: The level of each sample, in the shape of the current: (T,), (episodes, T) or a list.
        current: The recording, and in the same shape:
        drift: The slow baseline, around its mean.
        hum: The mains and its harmonics.
        sample_rate: In Hz.
        amplitudes: (L,) the current at each level.
        noise: (L,) its standard deviation.
        correlation: (L,) its lag-1 autocorrelation.
        closed: The level that is taken to be closed.
        closed_reason: Why.
        channels: How many identical channels were asked for, or None.
        mains: The hum's frequency in Hz, or None if there is none.
        rise_time: How long a step takes, in seconds; one sample's time if the record is not filtered.
        detection_limit: The length of a visit that is found half the time, in seconds.
        dead_time: No event is shorter, in seconds.
        artefacts: How many samples lay so far from every level that they were taken as missing.
        events: The visits to levels.
        model: The HMM or HSMM that gave the path, for the current less drift and hum. Its emissions are `Levels`.
    """

    path: Any
    current: Any = dataclasses.field(repr=False)
    drift: Any = dataclasses.field(repr=False)
    hum: Any = dataclasses.field(repr=False)
    sample_rate: float
    amplitudes: np.ndarray
    noise: np.ndarray
    correlation: np.ndarray
    closed: int
    closed_reason: str
    channels: int | None
    mains: float | None
    rise_time: float
    detection_limit: float
    dead_time: float
    artefacts: int
    events: Events = dataclasses.field(repr=False)
    model: Model = dataclasses.field(repr=False)
    _fit_rates: Callable[[], Rates] = dataclasses.field(repr=False)

    @functools.cached_property
    def rates(self) -> Rates:
        """The rate constants with their errors, fitted on first use."""
        return self._fit_rates()

    @property
    def semi_markov(self) -> bool:
        """Whether the model has laws of its own for the dwell times."""
        return isinstance(self.model, HSMM)

    @staticmethod
    def episodes(samples: Any) -> list[np.ndarray]:
        """`path`, `current`, `drift` or `hum` as a list with one (T,) array for each episode."""
        if isinstance(samples, list) or (samples.ndim == 2 and samples.shape[1] > 1):
            return list(samples)
        return [samples.ravel()]

    @property
    def occupancy(self) -> np.ndarray:
        """(L,) the share of the time spent at each level, leaving out gaps."""
        return np.bincount(self.events.level, self.events.length, len(self.amplitudes)) / self.events.length.sum()

    @property
    def open_probability(self) -> float:
        """The share of the time spent away from the closed level; with `channels`, that of one channel."""
        if self.channels:
            return float(self.occupancy @ abs(np.arange(self.channels + 1) - self.closed) / self.channels)
        return float(1 - self.occupancy[self.closed])


def idealize(
    current: Any,
    sample_rate: float,
    levels: int | None = None,
    *,
    channels: int | None = None,
    scheme: str | None = None,
    dwells: str = "markov",
    dead_time: float = 0.0,
    closed: int | str | None = None,
    drift: bool = True,
    hum: bool = True,
) -> Idealization:
    """Find the levels of a single-channel recording, its baseline, and the most probable level of each sample.

    Args:
        current: One trace (T,), or episodes as (episodes, T) or a list, in any units. NaN is missing.
        sample_rate: In Hz.
        levels: How many there are. By default the data decide.
        channels: How many identical, independent channels there are. Their levels are equally spaced.
        scheme: One channel's states and allowed moves, such as "C1-C2-O". `-` goes both ways, `>` one way,
            and commas separate branches. C is closed, O is open, and other letters are sublevels, in
            alphabetical order from the closed level.
        dwells: "markov", or a law for semi-Markov dwell times: "gamma", "lognormal" or "table", which is free.
        dead_time: Visits shorter than this many seconds join the one before, and the rates allow for it.
        closed: "lowest", "highest" or a level's number. By default it is inferred.
        drift, hum: Whether to estimate them.
    """
    y, cuts, shaped = _episodes(current)
    _check(sample_rate, dead_time, dwells, closed, bool(scheme or channels))
    parsed = Scheme.parse(scheme or "C-O") if scheme is not None or channels is not None else None
    counts = _level_counts(levels, channels, parsed)
    dead = max(math.ceil(dead_time * sample_rate - 1e-6), 1)
    if dead > max(np.diff([0, *cuts, len(y)])):
        raise ValueError(f"dead_time is in seconds, and {dead_time:g} s is longer than the recording")

    if counts.start > 1 and np.nanmin(y) == np.nanmax(y):
        raise ValueError("the current is constant, so it cannot have more than one level")
    artefacts = starts.artefacts(y)
    standard, centre, scale, sign = _standardised(np.where(artefacts, np.nan, y))
    found = decompose(sign * standard, cuts, sample_rate, counts, drift, hum)
    episodes = np.split(standard - sign * (found.drift + found.hum), cuts)
    chain = found.chain if sign > 0 else found.chain.mirrored()
    if channels:
        chain = meaning.equally_spaced(chain, channels)

    gating = Gating(episodes, chain.decode(episodes), chain)
    amplitudes, count = centre + scale * chain.mean, len(chain.mean)
    occupancy = np.bincount(np.concatenate(gating.paths), minlength=count) / len(y)
    closed, reason = _closed(closed, count, parsed) or meaning.closed_level(amplitudes, chain.deviation, occupancy)
    if parsed and closed:
        parsed = parsed._replace(level=parsed.level.max() - parsed.level)
    fit_rates = functools.cache(functools.partial(gating.rates, sample_rate, parsed, channels or 1, closed, dead))

    model: Any = chain.model()
    paths = gating.paths
    if parsed and (rates := fit_rates()).moves:
        moves = np.maximum(linalg.expm(rates.generator / sample_rate), 0)
        chain = chain._replace(level=rates.level, transitions=moves)
        model, paths = chain.model(), chain.decode(episodes)
    elif dwells != "markov" and count > 1:
        model, paths = semimarkov.refine(gating, dwells)
    paths = [events.without_transits(path, chain.edge) for path in paths]
    dead = max(dead, round(FLICKER * min(gating.limit, gating.dwell)))
    paths = [events.resolve(path, dead) for path in paths]
    return Idealization(
        path=shaped(np.concatenate(paths)),
        current=shaped(y),
        drift=shaped(sign * scale * found.drift),
        hum=shaped(sign * scale * found.hum),
        sample_rate=float(sample_rate),
        amplitudes=amplitudes,
        noise=scale * chain.deviation,
        correlation=chain.correlation,
        closed=closed,
        closed_reason=reason,
        channels=channels,
        mains=found.mains.frequency if found.mains else None,
        rise_time=chain.rise / sample_rate,
        detection_limit=gating.limit / sample_rate,
        dead_time=dead / sample_rate,
        artefacts=int(artefacts.sum()),
        events=events.table(gating.with_gaps(paths), [centre + scale * x for x in episodes]),
        model=model.replace(emissions=model.emissions.rescaled(centre, scale)),
        _fit_rates=fit_rates,
    )


def _episodes(current: Any) -> tuple[np.ndarray, np.ndarray, Callable[[np.ndarray], Any]]:
    """The samples end to end, where the later episodes start, and a function that restores the user's shape."""
    listed = isinstance(current, list | tuple) and len(current) > 0 and np.ndim(current[0]) > 0
    if listed:
        episodes = [checks.numbers(f"current[{i}]", x) for i, x in enumerate(current)]
        for i, x in enumerate(episodes):
            checks.shape(f"current[{i}]", x, ("T",))
    else:
        array = checks.numbers("current", current)
        checks.shape("current", array, ("T",), ("episodes", "T"))
        if array.ndim == 2 and 1 < array.shape[1] < min(MIN_SAMPLES, len(array)):
            raise ValueError(
                f"current has shape {array.shape}, but a row is an episode: pick a column, or transpose it"
            )
        episodes = Idealization.episodes(array)
    y, cuts = np.concatenate(episodes, dtype=float), np.cumsum([len(x) for x in episodes[:-1]], dtype=int)
    checks.require("current", y, ~np.isinf(y), "be finite, or NaN where it is missing")
    if (seen := np.count_nonzero(~np.isnan(y))) < MIN_SAMPLES:
        raise ValueError(f"current must have at least {MIN_SAMPLES} samples that are not missing, got {seen}")
    return (
        y,
        cuts,
        functools.partial(np.split, indices_or_sections=cuts) if listed else lambda x: x.reshape(array.shape),
    )


def _standardised(y: np.ndarray) -> tuple[np.ndarray, float, float, int]:
    """`y` with mean 0 and variance 1, its centre and scale, and the sign of its skew.

    With these taken out, the fit sees the same numbers whatever the units, the offset and the polarity.
    """
    low, high = np.nanmin(y), np.nanmax(y)
    if low == high:
        return y - low, low, 1e-6 * (abs(low) or 1), 1
    unit = (y - low) / (high - low)
    centre, scale = np.nanmean(unit), np.nanstd(unit)
    unit = (unit - centre) / scale
    return unit, low + centre * (high - low), scale * (high - low), 1 if np.nansum(unit * unit * unit) > 0 else -1


def _check(sample_rate: Any, dead_time: Any, dwells: str, closed: Any, markov: bool) -> None:
    if not (isinstance(sample_rate, int | float | np.number) and 0 < sample_rate < math.inf):
        raise ValueError(f"sample_rate must be a positive number of Hz, got {sample_rate!r}")
    if not (isinstance(dead_time, int | float | np.number) and 0 <= dead_time < math.inf):
        raise ValueError(f"dead_time must be a number of seconds that is not negative, got {dead_time!r}")
    if dwells not in ("markov", *semimarkov.LAWS):
        raise ValueError(f"dwells must be markov, {', '.join(semimarkov.LAWS)}; got {dwells!r}")
    if dwells != "markov" and markov:
        raise ValueError("semi-Markov dwells cannot go with a scheme or with channels, whose states are Markov")
    if not (closed in (None, "lowest", "highest") or isinstance(closed, int | np.integer)):
        raise ValueError(f"closed must be lowest, highest or a level's number, got {closed!r}")


def _level_counts(levels: int | None, channels: int | None, scheme: Scheme | None) -> range:
    """The numbers of levels that the search may end with."""
    for name, value, most in (("levels", levels, search.MAX_LEVELS), ("channels", channels, search.MAX_LEVELS - 1)):
        if value is not None:
            checks.count(name, value, least=1)
            checks.require(name, value, value <= most, f"be at most {most}")
    if scheme is None:
        return range(levels or 1, (levels or search.MAX_LEVELS) + 1)
    if channels and scheme.level.max() > 1:
        raise ValueError("with channels, the scheme can have only closed and open states, so that steps are equal")
    implied = int(scheme.patch(channels or 1)[0].max()) + 1
    if levels not in (None, implied):
        raise ValueError(f"levels is {levels}, but the {'channels make' if channels else 'scheme has'} {implied}")
    return range(2 if channels else implied, implied + 1)


def _closed(closed: Any, count: int, scheme: Scheme | None) -> tuple[int, str] | None:
    if closed is None:
        return None
    level = {"lowest": 0, "highest": count - 1}.get(closed, closed)
    if level not in ((0, count - 1) if scheme else range(count)):
        raise ValueError(f"closed must be 0 {'or' if scheme else 'to'} {count - 1} for these levels, got {closed}")
    return int(level), "you chose it"
