"""Tables of numbers as people save them: CSV, TSV and ATF, with titles, decimal commas and empty cells."""

import collections
import contextlib
import csv
import gzip
import io
import itertools
import math
import re
import warnings
from collections.abc import Iterator
from typing import IO, NamedTuple, cast

import numpy as np

from jaxhmm.ion.formats import columns, foreign
from jaxhmm.ion.formats.source import BLOCK, Options, Source

DELIMITERS = ("\t", ";", "|", ",", " ")
WHOLE_LINE = "\n"
MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-", "--", "?", "."}
NUMBER = re.compile(r"[-+\u2212]?(?=[.,]?\d)[\d.,]+(?<!,)([eE][-+\u2212]?\d+)?")
NUMERIC = re.compile(r"\W{0,2}\d(?!\d*[-:/]\d)")  # meant as a number, even if it cannot be read; not a date
COMMENT = re.compile(r"#(?!N/A|DIV/0|VALUE!|REF!|NUM!|NAME\?)")
GROUPED = {mark: re.compile(rf"[-+\u2212]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(?![\d\{mark}])") for mark in ".,"}
SPLIT_NUMBER = re.compile(r"(^|,)(-0,\d|-?\d+,0\d)")  # no two whole numbers are written like this
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]  # the last is Latin-1 as Windows writes it
CONTROL = re.compile(r"[\x00-\x06]")  # characters that no table holds
DWELLS = re.compile(r"\W*Segment:\s*\d+\W+Dwells:", re.IGNORECASE)
SWEEP = re.compile(r"\W*(Series|Sweep)[_ ]\d+(_\d+)+")  # HEKA's heading, after which the titles come again
BLANK = ' \t\n;,|"\x1a'  # what an empty row may hold
SAMPLED = 2000  # lines from which the layout is judged


class Layout(NamedTuple):
    """How a line is read."""

    delimiter: str
    decimal: str
    numeric: list[bool]  # for each column

    def parse(self, line: str) -> list[float]:
        """A row's numbers. Raises ValueError, with the reason, if it is not a row of this table."""
        cells = split(line, self.delimiter)
        if any(cells[len(self.numeric) :]):
            raise ValueError(f"has {len(cells)} cells, where the others have {len(self.numeric)}")
        cells += [""] * (len(self.numeric) - len(cells))
        return [self._number(cell) if used else math.nan for cell, used in zip(cells, self.numeric, strict=False)]

    def parse_plain(self, lines: list[str]) -> np.ndarray | None:
        """Many rows at once, if all their cells are plain numbers."""
        text, cells = "".join(lines), len(split(lines[0], self.delimiter))
        if self.decimal == ",":
            if "." in text or self.delimiter == ",":
                return None
            lines = text.replace(",", ".").splitlines()
        delimiter = {" ": None, WHOLE_LINE: ";"}.get(self.delimiter, self.delimiter)
        even = (
            len(text.split()) == cells * len(lines)
            if delimiter is None
            else text.count(delimiter) == (cells - 1) * len(lines)
        )
        values, used = np.full((len(lines), len(self.numeric)), np.nan), np.flatnonzero(self.numeric).tolist()
        with contextlib.suppress(ValueError, UserWarning), warnings.catch_warnings(action="error"):
            found = np.loadtxt(lines, delimiter=delimiter, comments=None, quotechar='"', ndmin=2, usecols=used)
            if even and len(found) == len(lines) and not any(split(lines[0], self.delimiter)[len(self.numeric) :]):
                values[:, used] = found
                return values
        return None

    def _number(self, cell: str) -> float:
        if cell.lower() in MISSING:
            return math.nan
        other = ",."[self.decimal == ","]
        if NUMBER.fullmatch(cell) and (other not in cell or GROUPED[other].match(cell)):
            with contextlib.suppress(ValueError):
                return float(cell.replace(other, "").replace(",", ".").replace("\u2212", "-"))
        raise ValueError(f"has {cell[:40]!r}, which is not a number with {self.decimal!r} as its decimal mark")


def decoded(file: IO[bytes], suffix: str, if_binary: str = "") -> IO[str]:
    """The file as text, with any of the three line endings. `if_binary` replaces the advice for a file that is not."""
    import charset_normalizer

    buffered = io.BufferedReader(cast(io.RawIOBase, gzip.GzipFile(fileobj=file) if suffix == ".gz" else file))
    head = buffered.peek()
    whole = head.rstrip(bytes(range(128, 256)))  # the head may end within a character
    found = charset_normalizer.from_bytes(whole, cp_isolation=ENCODINGS, threshold=math.inf).best()
    if found is None or CONTROL.search(str(found)):
        if if_binary:
            raise ValueError(if_binary)
        foreign.refuse(head, suffix)
        raise ValueError(foreign.UNKNOWN)
    return io.TextIOWrapper(buffered, found.encoding, "replace")


def table(file: IO[str], options: Options) -> Source:
    """The current in a table. Its layout is judged from the first lines, and the others must follow it."""
    head = [line.removeprefix("\ufeff") for line in itertools.islice(file, BLOCK)]
    if any(DWELLS.match(line) for line in head[:SAMPLED]):
        raise ValueError("it is a QuB dwell-time (DWT) file, which holds events and no current; see `jaxhmm ion rates`")
    skipped, signals = _atf_header(head)
    layout = layout_of(head[skipped:], options.decimal)
    start = next((i for i in range(skipped, len(head)) if _is_row(head[i], layout)), None)
    if start is None:
        raise ValueError(f"it has no rows of plain numbers; line {len(head)} is {head[-1].strip()[:60]!r}")
    names = _names(head[skipped:start], layout)
    batches = itertools.chain([head[start:]], iter(lambda: list(itertools.islice(file, BLOCK)), []))
    signals = signals if len(signals) == len(names) else []
    return columns.current(names, _rows(batches, start + 1, layout), options, signals or None)


def rows(lines: list[tuple[int, str]], layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """The line numbers and the values of numbered lines, which must all be rows."""
    if (values := layout.parse_plain([line for _, line in lines])) is None:
        values = np.empty((len(lines), len(layout.numeric)))
        for i, (number, line) in enumerate(lines):
            try:
                values[i] = layout.parse(line)
            except ValueError as error:
                raise ValueError(f"line {number} {error}") from None
    return np.array([number for number, _ in lines]), values


def split(line: str, delimiter: str) -> list[str]:
    if delimiter == WHOLE_LINE:
        return [line.strip().strip('"')]
    line = (" ".join(line.split()) if delimiter == " " else line)[: csv.field_size_limit()]
    cells = (
        next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) if '"' in line else line.split(delimiter)
    )
    return [cell.strip() for cell in cells]


def _atf_header(head: list[str]) -> tuple[int, list[str]]:
    """The lines before an Axon text file's column titles, and the signal to which each column belongs."""
    if len(head) < 2 or not re.match(r"ATF\W+\d", head[0]) or not (count := re.match(r"\s*(\d+)\W+\d", head[1])):
        return 0, []
    records = [line for line in head[2 : 2 + int(count[1])] if "Signals=" in line]
    return 2 + int(count[1]), split(records[0], "\t" if "\t" in records[0] else ",") if records else []


def layout_of(head: list[str], decimal: str | None) -> Layout:
    lines = [line for line in head if line.strip(' \t\n;,"') and not COMMENT.match(line)]
    lines = lines[len(lines) // 4 :][:SAMPLED]  # beyond any titles
    if not lines:
        raise ValueError("it has no rows of numbers")

    def numbers(delimiter: str) -> float:
        """A delimiter is the right one if it leaves the least text that is not a number."""
        cells = [cell for line in lines[:200] for cell in split(line, delimiter)]
        good = sum(len(cell) for cell in cells if NUMBER.fullmatch(cell))
        return good / (sum(map(len, cells)) + 1e-9) if len(cells) > 1.5 * len(lines[:200]) else 0

    delimiter = max(DELIMITERS, key=numbers) if any(map(numbers, DELIMITERS)) else WHOLE_LINE
    if delimiter == "," and not any(mark in line for line in lines[: len(lines) // 2 + 1] for mark in '."'):
        delimiter = _comma_role(lines, decimal)
    rows = [split(line, delimiter) for line in lines]
    width = collections.Counter(map(len, rows)).most_common(1)[0][0]
    filled = [[row[i] for row in rows if i < len(row) and row[i].lower() not in MISSING] for i in range(width)]
    while len(filled) > 2 and not filled[-1]:  # a delimiter at the end of each line
        filled.pop()
    found = [[cell for cell in column if NUMERIC.match(cell)] for column in filled]
    numeric = [2 * len(good) >= len(column) for good, column in zip(found, filled, strict=True)]
    if not any(good and used for good, used in zip(found, numeric, strict=True)):
        raise ValueError("it has no rows of numbers")
    if width > max(len(head), 50):
        raise ValueError(f"it has {width} columns and {len(head)} lines; samples must run down a column")
    cells = [cell for good, used in zip(found, numeric, strict=True) if used for cell in good if NUMBER.fullmatch(cell)]
    return Layout(delimiter, decimal or _decimal_mark(cells), numeric)


def _comma_role(lines: list[str], decimal: str | None) -> str:
    """The delimiter of lines such as `1,25`, whose commas may part whole numbers or be decimal marks."""
    rows = [line.strip().split(",") for line in lines]
    in_numbers = decimal == "," or (decimal is None and any(SPLIT_NUMBER.search(line) for line in lines))
    pairs = sum(len(row) <= 2 for row in rows) > len(rows) / 2
    if in_numbers and not pairs:
        raise ValueError(
            f"in {lines[0].strip()!r}, commas are both delimiters and decimal marks; save it with semicolons"
        )
    if in_numbers:
        return WHOLE_LINE
    counted = len({row[0] for row in rows}) == len(rows)
    if decimal is None and pairs and not counted and not any(",-" in line for line in lines):
        raise ValueError(
            f"{lines[0].strip()!r} may be one number or two; give --decimal , for one or --decimal . for two"
        )
    return ","


def _decimal_mark(cells: list[str]) -> str:
    """The last mark in a number is the decimal one, unless it could be grouping thousands."""
    marked = [cell for cell in cells if "," in cell or "." in cell]
    lasts = [(cell, max(".,", key=cell.rfind)) for cell in marked]
    votes = collections.Counter(mark for cell, mark in lasts if not GROUPED[mark].fullmatch(cell))
    if not votes and (doubtful := next((cell for cell in marked if "," in cell), None)):
        raise ValueError(f"the comma in {doubtful!r} may be a decimal mark or group thousands; give --decimal , or .")
    return votes.most_common(1)[0][0] if votes else "."


def _is_row(line: str, layout: Layout) -> bool:
    """Whether a line is data, even faulty data, rather than a title."""
    cells = [cell for cell, used in zip(split(line, layout.delimiter), layout.numeric, strict=False) if used]
    if len(cells) < min(2, sum(layout.numeric)) or COMMENT.match(line):
        return False
    wordless = NUMERIC.match(cells[0]) and not any(map(str.isalpha, cells[0]))
    if (
        wordless
        or NUMBER.fullmatch(cells[0])
        or re.fullmatch(r"nan?|n/a|[-+]?inf(inity)?|#.*", cells[0], re.IGNORECASE)
    ):
        return True
    # A title may start with a digit, and a setting such as "Gain;2.5" may end with a number.
    return len(cells) > 1 and bool(
        NUMBER.fullmatch(cells[1]) and re.search(r"^$|\d", cells[0]) and layout.decimal in cells[1]
    )


def _names(above: list[str], layout: Layout) -> list[str]:
    """The columns' titles, with the units from a second row of them if there is one."""
    width = len(layout.numeric)
    lines = [line.lstrip("#% ") for line in above if line.strip(' \t\n;,"#-=')][-2:]
    if layout.delimiter == " ":
        lines = [re.sub(r"\s+(?=[(\[])", "", line) for line in lines]
    rows = [(split(line, layout.delimiter) + [""] * width)[:width] for line in lines]
    if not rows or sum(map(bool, rows[-1])) < min(2, width - 1):
        return [""] * width
    units = [cell.strip("()[]-") for cell in rows[-1]]
    if len(rows) == 2 and all(len(unit) < 4 for unit in units) and any(map(columns.unit_of, units)):
        return [f"{name} ({unit})" if unit else name for name, unit in zip(rows[0], units, strict=True)]
    if layout.delimiter != " " and len(split(lines[-1], layout.delimiter)) == width - 1:
        return ["", *rows[-1][:-1]]  # R gives no title to the rows' names
    return rows[-1]


def _rows(batches: Iterator[list[str]], first: int, layout: Layout) -> Iterator[columns.Rows]:
    """Batches of lines as numbers. Text may follow the last row or head a sweep, but may not come between rows."""
    complaint, sweep, heading = None, 0, False
    for lines in batches:
        numbers, first = first + np.arange(len(lines)), first + len(lines)
        if not (complaint or heading) and (plain := layout.parse_plain(lines)) is not None:
            yield columns.Rows(numbers, plain, sweep=sweep)
            continue
        rows = []
        for number, line in zip(numbers, lines, strict=True):
            if SWEEP.match(line) and not heading:
                sweep, heading = sweep + 1, True
            if (heading := heading and not _is_row(line, layout)) or COMMENT.match(line):
                continue
            blank = not line.strip(BLANK) and line.strip() != '""'  # pandas' NaN in a lone column
            try:
                row = [math.nan] * len(layout.numeric) if blank else layout.parse(line)
            except ValueError as error:
                complaint = complaint or f"line {number} {error}"
                if _is_row(line, layout) or line.lstrip(' "-')[:1].isdigit():
                    raise ValueError(complaint) from None
                continue
            if complaint and not np.isnan(row).all():
                raise ValueError(complaint)
            rows.append([sweep, number, blank, *row])
        found = np.array(rows, float).reshape(-1, 3 + len(layout.numeric))
        for part in np.split(found, np.flatnonzero(np.diff(found[:, 0])) + 1) if rows else ():
            yield columns.Rows(part[:, 1].astype(int), part[:, 3:], part[:, 2] == 1, int(part[0, 0]))
