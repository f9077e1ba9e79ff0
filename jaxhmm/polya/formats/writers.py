"""Writing sites as BED or as a table. A scan's writers are contexts that give a function to call with each block."""

import contextlib
import csv
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from jaxhmm._utils.files import PathLike
from jaxhmm.polya.annotation import GeneSite
from jaxhmm.polya.formats.bed import Row
from jaxhmm.polya.formats.opening import writing
from jaxhmm.polya.scanning import Block, Site

Writer = Callable[[Block], object]

POINTS = 50  # of BED's score for each unit of log-odds


@contextlib.contextmanager
def bed(path: PathLike, threshold: float) -> Iterator[Writer]:
    """BED6. The name holds the log-odds. The score, a whole number up to 1000, is 500 at the model's `threshold`."""

    def line(site: Site) -> str:
        points = min(max(round(500 + POINTS * (site.score - threshold)), 0), 1000)
        return f"{site.record}\t{site.position}\t{site.position + 1}\tpolyA:{site.score:.2f}\t{points}\t{site.strand}\n"

    with writing(path) as write:
        yield lambda block: write(map(line, block.sites))


@contextlib.contextmanager
def element_table(path: PathLike, signals: Sequence[str]) -> Iterator[Writer]:
    """A tab-separated table with a row for each site, and the start, end and bases of each signal."""
    with writing(path) as write:
        columns = (f"{_as_text(signal)}_{part}" for signal in signals for part in ("start", "end", "bases"))
        write(_table([["record", "position", "strand", "score", *columns]]))
        yield lambda block: write(
            _table(
                [_as_text(name), at, strand, f"{score:.2f}", *(part for element in elements for part in element)]
                for name, at, strand, score, elements in block.sites
            )
        )


def gene_lines(sites: Iterable[GeneSite]) -> Iterator[str]:
    """BED6, named by the gene and scored by 1000 times the probability; then the probability, rank and summit."""
    for record, at, strand, gene, probability, rank, summit in sites:
        yield _line(record, at, at + 1, gene, round(1000 * probability), strand, f"{probability:.4f}", rank, summit)


def peak_lines(
    header: Sequence[str], rows: Sequence[Row], best: Mapping[str, list[Site | None]], threshold: float | None
) -> Iterator[str]:
    """The rows in their own order, each with the log-odds, position and strand of its best base, or three dots.

    Positions are written as they were understood, and a header as a comment, so that other programs read the result.
    """
    width = max(len(row.columns) for row in rows)
    if header:
        names = [*header[:width], *["."] * (width - len(header)), "polya_score", "polya_position", "polya_strand"]
        yield "#" + "\t".join(names).removeprefix("#") + "\n"
    sites = {name: iter(found) for name, found in best.items()}
    for record, (start, stop, _, _), columns in rows:
        site = next(sites[record])
        if threshold is None or (site and site.score >= threshold):
            added = [f"{site.score:.2f}", site.position, site.strand] if site else "..."
            kept = [*(x or "." for x in columns[3:]), *"." * (width - len(columns))]
            yield _line(record, start, stop, *kept, *added)


def _line(*columns: object) -> str:
    return "\t".join(map(str, columns)) + "\n"


def _table(rows: Iterable[Iterable[object]]) -> list[str]:
    csv.writer(text := io.StringIO(), delimiter="\t", lineterminator="\n").writerows(rows)
    return [text.getvalue()]


def _as_text(name: str) -> str:
    """`name`, such that a spreadsheet does not run it as a formula."""
    return f"'{name}" if name[0] in "=+-@" else name
