"""Reading idealised records: QuB's dwell-time files, and the events.csv that `idealize` writes."""

import re
from pathlib import Path

import numpy as np

from jaxhmm._utils.files import PathLike
from jaxhmm.ion.channels import NEAR_ZERO
from jaxhmm.ion.formats import text
from jaxhmm.ion.formats.source import Options, naming
from jaxhmm.ion.kinetics.visits import Intervals

SEGMENT = re.compile(r"\W*Segment\W*:", re.IGNORECASE)
COUNT = re.compile(r"Dwells\W*:\W*(\d+)", re.IGNORECASE)
CLASSES = re.compile(r"ClassCount\W*:\W*(\d+)(.*)", re.IGNORECASE)
ASK = "give --closed lowest, --closed highest or its number"
BINARY = "it is binary, not a DWT file or events.csv; a recording goes through `jaxhmm ion idealize` first"

Lines = list[tuple[int, str]]  # with their numbers in the file


def read_intervals(path: PathLike, *, closed: int | str | None = None, decimal: str | None = None) -> Intervals:
    """Read an idealised record from a DWT file, or from the `events.csv` of `idealize`.

    Args:
        path: The file, whose content tells which kind it is.
        closed: "lowest", "highest", or the number that the closed class or level has in the file. By default it is
            class 0 of a DWT file. For `events.csv` it is the one that the `levels.csv` beside it marks, or else the
            outer level near zero current.
        decimal: "." or ",", for a file in which that is ambiguous.

    Returns:
        The record, with its levels counted from the closed one.

    Example:
        >>> with open("patch.dwt", "w") as file:
        ...     print("Segment: 1 Dwells: 3", "0 250", "1 2", "0 100", sep="\\n", file=file)
        >>> jh.ion.read_intervals("patch.dwt").duration.tolist()
        [0.25, 0.002, 0.1]
    """
    decimal = Options(decimal=decimal).decimal
    if not (closed in (None, "lowest", "highest") or isinstance(closed, int | np.integer)):
        raise ValueError(f"closed must be lowest, highest or a level's number, got {closed!r}")
    with naming(str(path)):
        lines = _lines(Path(path))
        if any(SEGMENT.match(line) for _, line in lines):
            return _dwt(lines, closed, decimal)._replace(name=str(path))
        if any("duration_s" in line.lower() for _, line in lines):
            return _events(lines, Path(path), closed, decimal)._replace(name=str(path))
        raise ValueError(
            "it holds no idealised events: a DWT file has a line such as 'Segment: 1 Dwells: 250', and events.csv has "
            "a column duration_s. A recording of the current goes through `jaxhmm ion idealize` first"
        )


def _dwt(lines: Lines, closed: int | str | None, decimal: str | None) -> Intervals:
    """Each segment has a heading, and then a class and a time in ms on each line."""
    headings = [(number, line) for number, line in lines if SEGMENT.match(line)]
    if early := next((n for n, line in lines if n < headings[0][0] and re.fullmatch(r"\d+\s+[\d.,]+\s*", line)), None):
        raise ValueError(f"line {early} is a dwell, but no 'Segment:' line comes before it")
    body = [(n, " ".join(line.split()) + "\n") for n, line in lines if n > headings[0][0] and not SEGMENT.match(line)]
    if not body:
        raise ValueError("it holds no dwells")
    numbers, values = text.rows(body, text.layout_of([line for _, line in body], decimal))
    level, time = np.pad(values, ((0, 0), (0, 1)), constant_values=np.nan).T[:2]
    segment = np.searchsorted([number for number, _ in headings], numbers) - 1
    _require(numbers, _is_whole(level), "must start with a class, which is 0, 1, 2 and so on")
    _require(numbers, (time >= 0) & (time < np.inf), "must have a time in ms after its class, and not a negative one")
    currents = np.zeros(0)
    for (number, line), found in zip(headings, np.bincount(segment, minlength=len(headings)), strict=True):
        if not (count := COUNT.search(line)):
            raise ValueError(f"line {number} starts a segment, but does not give its number of dwells after 'Dwells:'")
        if int(count[1]) != found:
            raise ValueError(f"line {number} announces {count[1]} dwells, but {found} follow it")
        if classes := CLASSES.search(line):
            fault = f"has a class of {classes[1]} or more, but line {number} announces only {classes[1]} classes"
            first = np.searchsorted(numbers, number)
            _require(numbers[first : first + found], level[first : first + found] < int(classes[1]), fault)
            stated = re.findall(r"[-+\u2212]?\d[\d.,]*(?:[eE][-+]?\d+)?", classes[2])  # a mean and a noise for each
            if len(stated) == 2 * int(classes[1]) > 2 * len(currents):
                currents = np.array(
                    [x.rstrip(",").replace(",", ".").replace("\u2212", "-") for x in stated[::2]], float
                )
    if len(np.unique(currents)) < max(len(currents), level.max() + 1):
        currents = np.arange(level.max() + 1)
    if closed is None and (at_zero := _at_zero(currents)):
        raise ValueError(f"class 0 is closed by custom, but class {at_zero} is the one near zero current; {ASK}")
    return Intervals(_from_closed(level, currents, closed or 0), time / 1e3, segment)


def _events(lines: Lines, path: Path, closed: int | str | None, decimal: str | None) -> Intervals:
    numbers, table = _table(lines, "duration_s", decimal)
    if "level" not in table:
        raise ValueError("it has no column named level")
    level, duration = table["level"], table["duration_s"]
    _require(numbers, _is_whole(level), "must have a level, which is 0, 1, 2 and so on")
    _require(numbers, (duration > 0) & (duration < np.inf), "must have a positive duration_s")
    episode, start = table.get("episode", 0 * level), table.get("start_s", duration.cumsum() - duration)
    _require(numbers, np.isfinite(episode + start), "must have an episode and a start_s")
    # A spreadsheet may have rounded the times, so a slight gap counts only between events that it cut short.
    gap, cut = start[1:] - (start + duration)[:-1], table.get("complete", 1 + 0 * level) == 0
    slack = duration.min() / 2 + np.where(cut[1:] & cut[:-1], 0, 1e-6 + 1e-5 * abs(start[1:]))
    within = np.diff(episode) == 0
    in_order = ~within | (np.diff(start) >= 0)
    _require(numbers[1:], in_order, "starts before the event above it; sort the rows by episode and start_s")
    segment = np.cumsum(np.append(False, ~within | (gap > slack)))

    if closed is None and path.name == "events.csv" and (beside := path.with_name("levels.csv")).is_file():
        with naming(beside.name):
            marks = _table(_lines(beside), "closed", decimal)[1]["closed"] == 1
        closed = int(marks.argmax()) if marks.any() else None
    elif closed is None and "amplitude" in table:
        measured = [table["amplitude"][level == k] for k in range(int(level.max()) + 1)]
        closed = _at_zero(np.array([np.nanmedian(x) if np.isfinite(x).any() else np.nan for x in measured]))
    if closed is None:
        raise ValueError(f"it does not tell which level is closed; {ASK}")
    count = max(level.max(), 0 if isinstance(closed, str) else min(closed, level.max() + 1)) + 1
    return Intervals(_from_closed(level, np.arange(count), closed), duration, segment)


def _lines(path: Path) -> Lines:
    with path.open("rb") as file, text.decoded(file, path.suffix.lower(), BINARY) as decoded:
        lines = [(number, line.removeprefix("\ufeff")) for number, line in enumerate(decoded, 1)]
    return [(number, line) for number, line in lines if line.strip(text.BLANK) and not text.COMMENT.match(line)]


def _table(lines: Lines, column: str, decimal: str | None) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The line numbers and the named columns of the table that has this `column`."""
    top = next((i for i, (_, line) in enumerate(lines[:-1]) if column in line.lower()), None)
    if top is None:
        raise ValueError(f"it has no rows under a column named {column}")
    layout = text.layout_of([line for _, line in lines[top + 1 :]], decimal)
    numbers, values = text.rows(lines[top + 1 :], layout)
    names = [name.lower() for name in text.split(lines[top][1], layout.delimiter)]
    if column not in names:
        raise ValueError(f"line {lines[top][0]} must name the columns, parted as the rows below it are")
    values = np.pad(values, ((0, 0), (0, len(names))), constant_values=np.nan)
    return numbers, dict(zip(names, values.T, strict=False))


def _at_zero(currents: np.ndarray) -> int | None:
    """The outer level that lies near zero current, if one does."""
    order = np.argsort(currents)
    pairs = [order[:2], order[:-3:-1]] if len(order) > 1 else []
    return next((int(k) for k, n in pairs if abs(currents[k]) < NEAR_ZERO * abs(currents[n] - currents[k])), None)


def _from_closed(level: np.ndarray, currents: np.ndarray, closed: int | str) -> np.ndarray:
    closed = int({"lowest": currents.argmin(), "highest": currents.argmax()}.get(str(closed), closed))
    if not 0 <= closed < len(currents):
        raise ValueError(f"closed must be 0 to {len(currents) - 1} for its levels, got {closed}")
    return np.argsort(abs(currents - currents[closed]), kind="stable").argsort()[level.astype(int)]


def _is_whole(level: np.ndarray) -> np.ndarray:
    return (level >= 0) & (level < 1000) & (level == level.round())


def _require(numbers: np.ndarray, good: np.ndarray, fault: str) -> None:
    if not good.all():
        raise ValueError(f"line {numbers[good.argmin()]} {fault}")
