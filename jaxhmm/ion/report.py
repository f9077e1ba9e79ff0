"""An idealisation or a fitted scheme as files: tables, QuB's dwell times, the model, a figure and a summary."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

import jaxhmm as jh
from jaxhmm._utils.files import PathLike, atomic
from jaxhmm.ion.formats.source import PICOAMPERES
from jaxhmm.ion.kinetics import report as about_rates
from jaxhmm.ion.kinetics.result import Rates
from jaxhmm.ion.result import Idealization

LISTED = 8  # jumps or stretches in the summary
RATE_FILES = "report.txt", *about_rates.TABLES, "figure.png"
FILES = *RATE_FILES, "events.csv", "events.dwt", "levels.csv", "baseline.csv", "path.npy", "model.jaxhmm"


def write(
    result: Idealization | Rates, folder: PathLike, *, unit: str = "", title: str = "", numbers: ArrayLike | None = None
) -> str:
    """Write a report, tables and a figure into a folder.

    Args:
        result: That of `idealize` or of `fit_rates`.
        folder: It is made if need be.
        unit: That of the current.
        title: Heads the report and the figure.
        numbers: Of the episodes, by default 1, 2, ...

    Returns:
        The text of `report.txt`.

    Example:
        >>> made = jh.ion.simulate(2**14, 1e4, [[0, 200], [400, 0]])
        >>> jh.ion.write(jh.ion.idealize(made.current, 1e4), "results", title="Cell 1").splitlines()[0]
        'Cell 1'
    """
    from jaxhmm.ion import plot

    text = summary(result, unit, title, numbers)
    if isinstance(result, Rates):
        tables, drawing = about_rates.tables(result), plot.records(result, title=title)
    else:
        numbers, drawing = _numbers(result, numbers), plot.figure(result, unit=unit, title=title)
        tables = about_rates.tables(result.rates) | {
            "events.csv": _events(result, numbers),
            "events.dwt": _dwt(result, PICOAMPERES.get(unit, 1.0)),
            "levels.csv": _levels(result),
            "baseline.csv": _baseline(result, numbers),
        }
    os.makedirs(folder, exist_ok=True)
    for name, lines in {"report.txt": [text], **tables}.items():
        with atomic(Path(folder, name)) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            file.writelines(lines)
    if isinstance(result, Idealization):
        with atomic(Path(folder, "path.npy")) as draft:
            np.save(draft, np.concatenate(result.episodes(result.path)).astype(np.int8))
        extra = {"sample_rate": result.sample_rate, "unit": unit, "closed": result.closed}
        jh.save(Path(folder, "model.jaxhmm"), result.model, extra=extra)
    with atomic(Path(folder, "figure.png")) as draft:
        drawing.savefig(draft, dpi=110)
    return text


def summary(result: Idealization | Rates, unit: str = "", title: str = "", numbers: ArrayLike | None = None) -> str:
    """What was found and what was assumed, in a few lines.

    Args:
        result, unit, title, numbers: As for `write`.

    Returns:
        The text.

    Example:
        >>> made = jh.ion.simulate(2**14, 1e4, [[0, 200], [400, 0]])
        >>> jh.ion.summary(jh.ion.idealize(made.current, 1e4)).splitlines()[0]
        '16384 samples at 10000 Hz in 1 episode(s), 0 missing'
    """
    if isinstance(result, Rates):
        lines = about_rates.summary(result)
    else:
        lines = _about_the_idealization(result, f" {unit}" if unit else "", _numbers(result, numbers))
    return "\n".join([*([title] if title else []), *lines, ""])


def _about_the_idealization(result: Idealization, suffix: str, numbers: np.ndarray) -> Iterator[str]:
    yield from _about_the_recording(result, suffix, numbers)
    yield ""
    yield f"{'Level':>5} {'Current' + suffix:>13} {'Noise':>10} {'Lag-1':>6}  Occupancy   Events  Mean dwell, ms"
    yield from ("{:5d} {:13.5g} {:10.3g} {:6.2f} {:10.4f} {:8d} {:15.4g}".format(*row) for row in _level_rows(result))
    yield ""
    if len(result.amplitudes) == 1:
        yield "There is one level, so no open probability and no rates."
        return
    if result.closed is None:
        yield f"The recording does not tell which level is closed: {result.closed_reason}."
        yield "So no open probability is stated. --closed lowest or --closed highest settles it."
    else:
        yield f"Level {result.closed} is taken as closed: {result.closed_reason}."
        yield f"Open probability: {result.open_probability:.4f}" + (" for each channel" if result.channels else "")
    yield ""
    yield from _about_the_rates(result)


def _about_the_recording(result: Idealization, suffix: str, numbers: np.ndarray) -> Iterator[str]:
    episodes = result.episodes(result.current)
    samples, missing = sum(map(len, episodes)), sum(int(np.isnan(y).sum()) for y in episodes)
    drift, hum = (np.concatenate(result.episodes(x)) for x in (result.drift, result.hum))
    places = [f" of episode {number}" if len(episodes) > 1 else "" for number in numbers]
    window = f" from {result.start:g} s on" if result.start else ""
    yield f"{samples} samples at {result.sample_rate:g} Hz in {len(episodes)} episode(s){window}, {missing} missing"
    if result.set_aside:
        seconds = sum(x.stop - x.start for x in result.set_aside)
        yield f"Set aside: {seconds:.4g} s, which is {seconds * result.sample_rate / samples:.2%} of the recording"
        reasons = "the current keeps to none of the channel's levels", "you excluded it"
        yield from _listed(
            [f"{a:.6g} to {b:.6g} s{places[i]}: {reasons[asked]}" for i, a, b, asked in result.set_aside]
        )
    yield f"Drift: {np.ptp(drift):.3g}{suffix} from lowest to highest"
    if result.transient:
        yield f"  {result.transient:.3g}{suffix} is a leak and transient that all the episodes share"
    yield from _listed([f"a jump of {size:+.3g}{suffix} at {time:.6g} s{places[i]}" for i, time, size in result.jumps])
    if any((abs(abs(jump.size) - np.diff(result.amplitudes)) < result.noise.min()).any() for jump in result.jumps):
        yield "  A jump of one step could also be a second channel that stays open; --levels keeps it as a level."
    yield (
        f"Hum: {hum.std():.3g}{suffix} rms at {result.mains:.2f} Hz and its harmonics" if result.mains else "Hum: none"
    )
    yield f"Rise time: {result.rise_time * 1e3:.3g} ms"
    yield f"Limit of detection: events of {result.detection_limit * 1e3:.2g} ms"


def _about_the_rates(result: Idealization) -> Iterator[str]:
    rates = result.rates
    if not rates.moves:
        yield "No transitions were resolved, so there are no rates."
        return
    yield from about_rates.constants(rates)
    if rates.misfit and len(result.amplitudes) > 3 and not result.channels:
        yield "If the levels are those of identical channels, --channels and --scheme fit one channel's states."
    missed = f"the events, allowing for those under {rates.dead_time * 1e3:.3g} ms being missed"
    yield f"The rates are fitted to {missed if rates.dead_time else 'the samples'}."
    if result.semi_markov:
        yield "They are those of the nearest Markov scheme; the saved model holds the dwell times' distributions."
    yield ""
    yield from about_rates.dwell_times(rates.records[0])


def _listed(items: Sequence[str]) -> Iterator[str]:
    yield from (f"  {item}" for item in items[:LISTED])
    if len(items) > LISTED:
        yield f"  and {len(items) - LISTED} more, in baseline.csv"


def _numbers(result: Idealization, numbers: ArrayLike | None) -> np.ndarray:
    return np.arange(len(result.episodes(result.path))) + 1 if numbers is None else np.asarray(numbers)


def _level_rows(result: Idealization) -> Iterator[tuple[int, float, float, float, float, int, float]]:
    found, count = result.events, len(result.amplitudes)
    whole, time = (np.bincount(found.level, found.complete * x, count) for x in (1, found.length))
    dwell = 1e3 * time / np.where(whole, whole, np.nan) / result.sample_rate
    visits = np.bincount(found.level, minlength=count)
    columns = range(count), result.amplitudes, result.noise, result.correlation, result.occupancy, visits, dwell
    return zip(*columns, strict=True)


def _levels(result: Idealization) -> Iterator[str]:
    yield "level,amplitude,noise,correlation,occupancy,events,mean_dwell_ms,closed\n"
    for row in _level_rows(result):
        yield "{},{:.9g},{:.6g},{:.4f},{:.6g},{},{:.6g},{}\n".format(
            *row, "" if result.closed is None else int(row[0] == result.closed)
        )


def _baseline(result: Idealization, numbers: np.ndarray) -> Iterator[str]:
    yield "episode,start_s,stop_s,kind,size\n"
    for episode, start, stop, asked in result.set_aside:
        yield f"{numbers[episode]},{start:.12g},{stop:.12g},{'excluded' if asked else 'fault'},\n"
    for episode, time, size in result.jumps:
        yield f"{numbers[episode]},{time:.12g},{time:.12g},jump,{size:.6g}\n"


def _events(result: Idealization, numbers: np.ndarray) -> Iterator[str]:
    found, rate = result.events, result.sample_rate
    yield "episode,start_s,duration_s,level,amplitude,complete\n"
    columns = numbers[found.episode], result.start + found.start / rate, found.length / rate, *found[3:]
    yield from _formatted("{},{:.12g},{:.12g},{},{:.7g},{:d}\n", columns)


def _dwt(result: Idealization, scale: float) -> Iterator[str]:
    """QuB's class 0 is the closed level; if that is not known, it is the lowest. A gap starts a new segment."""
    found, step = result.events, 1e3 / result.sample_rate
    order = np.argsort(abs(result.amplitudes - result.amplitudes[result.closed or 0]))
    classes = " ".join(f"{scale * result.amplitudes[k]:.7g} {scale * result.noise[k]:.7g}" for k in order)
    lengths = [len(path) for path in result.episodes(result.path)]
    starts = np.cumsum([0, *lengths])[found.episode] + found.start
    breaks = np.flatnonzero((np.diff(found.episode) != 0) | (np.diff(starts) != found.length[:-1])) + 1
    for segment, rows in enumerate(np.split(np.arange(len(starts)), breaks), 1):
        yield (
            f"Segment: {segment} Dwells: {len(rows)} Sampling(ms): {step:.12g} "
            f"Start(ms): {starts[rows[0]] * step + 1e3 * result.start:.12g} ClassCount: {len(order)} {classes}\r\n"
        )
        yield from _formatted("{}\t{:.12g}\r\n", (order.argsort()[found.level[rows]], found.length[rows] * step))


def _formatted(pattern: str, columns: Iterable[np.ndarray], size: int = 2**16) -> Iterator[str]:
    columns = list(columns)
    for start in range(0, len(columns[0]), size):
        yield "".join(map(pattern.format, *(column[start : start + size].tolist() for column in columns), strict=True))
