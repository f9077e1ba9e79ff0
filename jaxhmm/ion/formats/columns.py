"""Which column of a table is the time and which the current, and what the time says about gaps and episodes."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxhmm.ion.formats.source import PICOAMPERES, Blocks, Options, Source, find_channel, listing

SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "usec", "\u00b5s", "\u03bcs", "microsecond", "microseconds"), 1e-6),
    "ns": 1e-9,
    "min": 60.0,
}
VOLTS = ("V", "mV")
TIME = re.compile(r"(time|timestamp|t|zeit|temps|tiempo|tempo|s|sec|seconds|ms)(?![a-z0-9])", re.IGNORECASE)
CURRENT = re.compile(r"current|^i(m|patch)?(?![a-z])", re.IGNORECASE)
EPISODE = re.compile(r"(sweep|trace|episode)\W*_?\d+", re.IGNORECASE)
SLOWEST = 500.0  # Hz: a time column without a unit that implies less is more likely in ms than in s
LONGEST_GAP = 10**7  # samples
MOST_LABELS = 17
IGNORE = "if the rows are consecutive samples, give --ignore-time and --sample-rate"


class Rows(NamedTuple):
    """N rows of a table."""

    numbers: np.ndarray  # (N,) in the file, from 1
    values: np.ndarray  # (N, columns)
    empty: np.ndarray | bool = False  # (N,) which hold nothing at all
    sweep: int = 0  # how many headings have started a new one


def current(names: list[str], batches: Iterator[Rows], options: Options, signals: list[str] | None = None) -> Source:
    """The current in a table, judged by its first batch. Columns with the same entry in `signals` are episodes."""
    head = next(batches)
    clocks = [i for i, x in enumerate(head.values.T) if _ticks(x)]
    named = [i for i, name in enumerate(names) if TIME.match(name) and len(names) > 1]
    named = [i for i in named if np.isfinite(head.values[:, i]).any()]
    chosen = _choose(names, head.values, {*clocks, *named}, options.channel, signals)
    label = names[chosen[0]] if len(chosen) == 1 else (signals or [""] * len(names))[chosen[0]]
    unit = unit_of(names[chosen[0]]) if unit_of(names[chosen[0]]) in (*PICOAMPERES, *VOLTS) else ""
    batches = itertools.chain([head], batches)

    # A column that counts the rows can show gaps, but a true time column is better.
    times = [i for i in named if i in clocks] + named + sorted(clocks, key=lambda i: _is_whole(head.values[:, i]))
    if not times or options.ignore_time:
        return Source(_consecutive(batches, chosen, options.empty_rows), None, unit, label)
    interval = _interval(head.values[:, times[0]])
    rate = options.sample_rate or _sample_rate(interval, names[times[0]])
    return Source(_timed(batches, times[0], interval, chosen), rate, unit, label)


def unit_of(name: str) -> str:
    """What stands in brackets, or else the last word if that is a unit."""
    known = {unit.lower(): unit for unit in (*SECONDS, *VOLTS, *PICOAMPERES)}
    if bracketed := re.search(r"[(\[]\s*([^()\[\]]*?)\s*[)\]]\s*$", name):
        return known.get(bracketed[1].lower().replace(" ", ""), bracketed[1])
    word = re.split(r"[\s_/,.]+", name.strip())[-1]
    return word if "\ufffd" in word else known.get(word.lower(), "") if word != "a" else ""


def _choose(
    names: list[str], values: np.ndarray, times: set[int], wanted: str | int | None, signals: list[str] | None
) -> list[int]:
    """The columns of the current, one for each episode."""
    others = [i for i in range(len(names)) if i not in times]
    if signals and wanted is not None and (matching := [i for i in others if signals[i] == wanted]):
        return matching
    if wanted not in (None, "all"):
        if (index := find_channel(names, wanted or 0)) in times:
            raise ValueError(f"column {listing(names, [index])} holds the time, not a current")
        return [index]
    if not (others := [i for i in others if np.isfinite(values[:, i]).any()] or others):
        raise ValueError("it has a column of times, but none of current")
    if wanted == "all":
        return others
    for is_likely in (
        lambda i: unit_of(names[i]) in PICOAMPERES or CURRENT.search(names[i]),
        lambda i: unit_of(names[i]) not in VOLTS,
        lambda i: len(np.unique(values[:, i])) > (MOST_LABELS if _is_whole(values[:, i]) else 2),
    ):
        others = [i for i in others if is_likely(i)] or others
    if signals:
        return [i for i in others if signals[i] == signals[others[0]]]
    if len(others) > 1 and not all(EPISODE.search(names[i]) for i in others):
        raise ValueError(
            f"columns {listing(names, others)} could each be the current; choose one with --channel, "
            "or take them as episodes with --channel all"
        )
    return others


def _ticks(x: np.ndarray) -> bool:
    """Whether a column moves one way, as a clock does, even one that is rounded or starts again with each episode."""
    steps = np.diff(x[np.isfinite(x)])
    fewer, more = sorted([(steps > 0).sum(), (steps < 0).sum()])
    return bool(more > 10 * fewer and more > max(len(steps) / 200, 0) and (more > 5 or more == len(steps)))


def _is_whole(x: np.ndarray) -> bool:
    return bool((x[np.isfinite(x)] % 1 == 0).all())


def _interval(times: np.ndarray) -> float:
    steps = np.diff(times[np.isfinite(times)])
    typical = np.sort(steps)[len(steps) // 2] if len(steps) else 0
    if typical <= 0:
        raise ValueError(f"its times do not rise from row to row, or are rounded too coarsely; {IGNORE}")
    if (steps > 1.6 * typical).mean() > 0.15:
        raise ValueError(
            f"its times are uneven: either many rows are missing, or they are rounded too coarsely; {IGNORE}"
        )
    return float(steps[abs(steps / typical - 1) <= 0.6].mean())


def _sample_rate(interval: float, name: str) -> float:
    unit = unit_of(name)
    if unit and unit.lower() not in SECONDS:
        raise ValueError(f"the time column's unit, {unit!r}, is not known; give --sample-rate")
    if not unit and interval * SLOWEST > 1:
        raise ValueError(
            f"its times rise by {interval:.6g}, with no unit: that is {1 / interval:.6g} Hz in seconds, and "
            f"{1000 / interval:.6g} Hz in milliseconds; give --sample-rate"
        )
    return float(f"{1 / (interval * SECONDS.get(unit.lower(), 1)):.7g}")


def _consecutive(batches: Iterator[Rows], chosen: Sequence[int], empty_rows: str | None) -> Blocks:
    """Each row is the next sample. Empty rows at the end are nothing, and others are ambiguous."""
    waiting, since, sweep = 0, 0, 0
    for rows in batches:
        waiting, sweep = waiting if rows.sweep == sweep else 0, rows.sweep
        empty = np.broadcast_to(rows.empty, len(rows.values))
        filled = np.flatnonzero(~empty)
        if len(filled):
            if (waiting or len(filled) <= filled[-1]) and empty_rows is None:
                line = since if waiting else rows.numbers[empty.argmax()]
                raise ValueError(
                    f"line {line} is empty, and without a time column that may or may not be a missing sample; "
                    "give --empty-rows missing or --empty-rows skip"
                )
            values = rows.values[filled] if empty_rows == "skip" else rows.values[: filled[-1] + 1]
            lead = np.full(waiting if empty_rows == "missing" else 0, np.nan)
            for number, column in enumerate(chosen, sweep * len(chosen) + 1):
                yield number, np.concatenate([lead, values[:, column]])
            waiting = 0
        after = rows.numbers[filled[-1] + 1 if len(filled) else 0 :]
        since, waiting = since if waiting or not len(after) else after[0], waiting + len(after)


def _timed(batches: Iterator[Rows], column: int, interval: float, chosen: Sequence[int]) -> Blocks:
    """Where the time jumps, samples are missing. Where it starts again, so does an episode."""
    origin, last, episode, sweep = None, 0.0, 0, 0
    for rows in batches:
        used = np.isfinite(rows.values[:, [column, *chosen]]).any(1)
        numbers, values = rows.numbers[used], rows.values[used]
        if not len(times := values[:, column]):
            continue
        if origin is None or rows.sweep > sweep:
            origin, last, episode, sweep = times[0], times[0] - interval, episode + rows.sweep - sweep, rows.sweep
        before = np.append(last, times[:-1])
        steps = np.rint((times - before) / interval)
        restarts = (steps < -1) & (times < origin + interval / 2)
        if len(wrong := np.flatnonzero(~(restarts | ((steps >= 1) & (steps <= LONGEST_GAP))))):
            i = wrong[0]
            problem = "is missing" if not np.isfinite(times[i]) else f"goes from {before[i]:.12g} to {times[i]:.12g}"
            raise ValueError(f"in row {numbers[i]} the time {problem}, but samples are {interval:.6g} apart; {IGNORE}")
        steps = np.where(restarts, 1, steps).astype(int)
        # A piece also ends before each long gap, so that no block is much larger than one such gap.
        for piece in np.split(np.arange(len(times)), np.flatnonzero(restarts | (steps > 1000))):
            if len(piece):
                episode += int(restarts[piece[0]])
                block = np.full((len(chosen), steps[piece].sum()), np.nan)
                block[:, np.cumsum(steps[piece]) - 1] = values[piece][:, chosen].T
                yield from enumerate(block, episode * len(chosen) + 1)
        last = times[-1]
