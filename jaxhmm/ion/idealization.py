"""From a raw recording to levels, events and rates."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import cast

import jax
import numpy as np
from numpy.typing import ArrayLike

import jaxhmm as jh
from jaxhmm._utils import checks
from jaxhmm.ion import channels as meaning
from jaxhmm.ion import events, markov, search, semimarkov
from jaxhmm.ion.emission import Levels
from jaxhmm.ion.gating import Gating, Question
from jaxhmm.ion.kinetics import bursts
from jaxhmm.ion.kinetics.constraints import Mechanism
from jaxhmm.ion.kinetics.scheme import Scheme
from jaxhmm.ion.levels import decompose
from jaxhmm.ion.record import Record, Span
from jaxhmm.ion.result import Idealization, Jump, Stretch

FLICKER = 0.1  # of the detection limit: a briefer event is only the posterior wavering between two levels


def idealize(
    current: ArrayLike | Sequence[ArrayLike],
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
    window: Span | None = None,
    exclude: Iterable[Span] = (),
    concentration: float | None = None,
    binding: str | Iterable[str] = (),
    fixed: Mapping[str, float] | None = None,
    tied: Mapping[str, tuple[float, str]] | None = None,
    start: Mapping[str, float] | None = None,
    reversible: bool = True,
    critical_time: float | None = None,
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
        dwells: "markov", or a family of semi-Markov dwell times: "gamma", "lognormal" or "table", which is free.
        dead_time: Visits shorter than this many seconds join the one before, and the rates allow for it.
        closed: "lowest", "highest" or a level's number. By default it is inferred where there is evidence. A scheme
            needs it otherwise.
        drift, hum: Whether to estimate them. Drift includes jumps, and a leak and transient that episodes share.
        window: (start, stop) in seconds from the start of each episode. The results cover only this part.
        exclude: Such ranges, whose samples are taken as missing.
        concentration: In molar, for the moves that bind.
        binding, fixed, tied, start, reversible, critical_time: As for `fit_rates`. All but the last need a scheme.

    Returns:
        The `.path`, the levels' `.amplitudes`, the `.events`, the `.rates` and more.

    Example:
        >>> made = jh.ion.simulate(2**14, 1e4, [[0, 200], [400, 0]])
        >>> abs(jh.ion.idealize(made.current, 1e4).amplitudes).round(1).tolist()
        [0.0, 1.0]
    """
    _check(sample_rate, dead_time, dwells, closed, bool(scheme or channels))
    record = Record.of(current, sample_rate, window, exclude)
    y, cuts = np.where(record.excluded, np.nan, record.y), record.cuts
    parsed = Scheme.parse(scheme or "C-O") if scheme is not None or channels is not None else None
    counts = _level_counts(levels, channels, parsed)
    if not parsed and (binding or fixed or tied or start or concentration is not None):
        raise ValueError("a concentration, and rates that bind, are fixed, are tied or have a start, need a scheme")
    if mechanism := parsed and Mechanism.of(parsed, binding, fixed, tied, start, reversible):
        mechanism.check([concentration])
    bursts.check(critical_time, dead_time, channels or 1)
    dead = max(math.ceil(dead_time * sample_rate - 1e-6), 1)
    if dead > max(np.diff([0, *cuts, len(y)])):
        raise ValueError(f"dead_time is in seconds, and {dead_time:g} s is longer than the recording")
    if counts.start > 1 and np.nanmin(y) == np.nanmax(y):
        raise ValueError("the current is constant, so it cannot have more than one level")

    found = decompose(y, cuts, sample_rate, counts, drift, hum)
    blocks, centre, scale = found.blocks, found.centre, found.scale
    standard = np.where(found.faulty | found.blurred, np.nan, (y - found.drift - found.hum - centre) / scale)
    chain = meaning.equally_spaced(found.chain, channels) if channels else found.chain
    coarse = Gating.of(np.split(blocks.means(standard), blocks.cuts), chain)
    gating = coarse.on_samples(standard, blocks)

    amplitudes = centre + scale * chain.mean
    closed, reason = _closed(closed, len(amplitudes), parsed) or meaning.closed_level(amplitudes, found.drift, coarse)
    if closed is None and scheme is not None:
        listed = ", ".join(f"{x:.4g}" for x in amplitudes)
        raise ValueError(
            f"a scheme needs to know which of the levels at {listed} is closed, and {reason}; "
            "give --closed lowest or --closed highest"
        )
    mechanism = mechanism and mechanism._replace(scheme=mechanism.scheme.oriented(closed))
    asked = Question(sample_rate, mechanism, channels or 1, closed, dead, concentration, critical_time)
    fit_rates = functools.cache(functools.partial(gating.rates, asked))

    final = gating
    if parsed and (rates := fit_rates()).moves:
        with jax.enable_x64(True):
            moves = np.asarray(markov.sampled(rates.generator * blocks.size / sample_rate))
        chain = chain._replace(level=rates.level, transitions=moves)
        final = Gating.of(coarse.episodes, chain).on_samples(standard, blocks)
    model: jh.HMM | jh.HSMM = final.chain.model()
    if dwells != "markov" and len(amplitudes) > 1:
        model, paths = semimarkov.refine(coarse, dwells)
        final = coarse._replace(paths=paths).on_samples(standard, blocks)
        model = model if blocks.size == 1 else semimarkov.from_visits(final, dwells)
    dead = max(dead, round(FLICKER * min(gating.limit, gating.dwell)))
    paths = [events.resolve(events.without_transits(path, final.chain.edge), dead) for path in final.paths]
    noise, correlation = (chain.deviation, chain.correlation) if blocks.size == 1 else gating.noise()
    return Idealization(
        path=record.shaped(np.concatenate(paths)),
        current=record.shaped(record.y),
        drift=record.shaped(found.drift),
        hum=record.shaped(found.hum),
        sample_rate=float(sample_rate),
        start=record.first / sample_rate,
        amplitudes=amplitudes,
        noise=scale * noise,
        correlation=correlation,
        closed=closed,
        closed_reason=reason,
        channels=channels,
        mains=found.mains,
        rise_time=gating.chain.rise / sample_rate,
        detection_limit=gating.limit / sample_rate,
        dead_time=dead / sample_rate,
        transient=found.transient,
        jumps=tuple(_jumps(record, found.jumps, sample_rate)),
        set_aside=tuple(sorted(_stretches(record, found.faulty, sample_rate))),
        artefacts=int(np.sum(found.faulty & ~np.isnan(y))),
        events=events.table(gating.with_gaps(paths), np.split(centre + scale * standard, cuts)),
        model=model.replace(emissions=cast(Levels, model.emissions).rescaled(centre, scale)),
        _fit_rates=fit_rates,
    )


def _jumps(record: Record, sizes: dict[int, float], sample_rate: float) -> Iterator[Jump]:
    for sample, size in sizes.items():
        episode, at = record.locate(sample)
        yield Jump(episode, at / sample_rate, size)


def _stretches(record: Record, faulty: np.ndarray, sample_rate: float) -> Iterator[Stretch]:
    for asked, marked in ((True, record.excluded), (False, faulty & ~record.excluded)):
        for episode, part in enumerate(np.split(marked, record.cuts)):
            starts, lengths, inside = events.runs(part)
            for start, length in zip((starts[inside] + record.first).tolist(), lengths[inside].tolist(), strict=True):
                yield Stretch(episode, start / sample_rate, (start + length) / sample_rate, asked)


def _check(sample_rate: float, dead_time: float, dwells: str, closed: int | str | None, markov: bool) -> None:
    if not (isinstance(sample_rate, int | float | np.number) and 0 < sample_rate < math.inf):
        raise ValueError(f"sample_rate must be a positive number of Hz, got {sample_rate!r}")
    if not (isinstance(dead_time, int | float | np.number) and 0 <= dead_time < math.inf):
        raise ValueError(f"dead_time must be a number of seconds that is not negative, got {dead_time!r}")
    if dwells not in ("markov", *semimarkov.FAMILIES):
        raise ValueError(f"dwells must be markov, {', '.join(semimarkov.FAMILIES)}; got {dwells!r}")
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
    if channels:
        scheme.require_equal_steps()
    implied = int(scheme.patch(channels or 1)[0].max()) + 1
    if levels not in (None, implied):
        raise ValueError(f"levels is {levels}, but the {'channels make' if channels else 'scheme has'} {implied}")
    return range(2 if channels else implied, implied + 1)


def _closed(closed: int | str | None, count: int, scheme: Scheme | None) -> tuple[int, str] | None:
    if closed is None:
        return None
    level = {"lowest": 0, "highest": count - 1}[closed] if isinstance(closed, str) else closed
    if level not in ((0, count - 1) if scheme else range(count)):
        raise ValueError(f"closed must be 0 {'or' if scheme else 'to'} {count - 1} for these levels, got {closed}")
    return int(level), "you chose it"
