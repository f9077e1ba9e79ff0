"""Labelled windows of DNA, for fitting and grading."""

import os
import re
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxhmm._utils.files import PathLike
from jaxhmm.polya import bases, tails
from jaxhmm.polya.formats.bed import read_sites
from jaxhmm.polya.formats.genome import read_genome
from jaxhmm.polya.formats.names import check_within, matched
from jaxhmm.polya.formats.sequences import read_records

HALF = 720  # bases kept on each side of a labelled position
FLANKS = 200, 99  # a window that reaches this far before and after its position shows it as a genome does
ENOUGH = 100  # windows with flanks, to go by them alone
SITE, NEARBY = "site", "nearby"
NEARBY_RANGE = 300, 1000  # how far a drawn control lies from the nearest site, and from its own
NEIGHBOURHOOD = 1000  # positions this near are held out together
MOST_OF_A_GENE = 50  # a name that more windows share is not a gene's
FINGERPRINT = 32  # bases up to a site that identify it
_PLACE = re.compile(r"(\S+):(\d+)")
_POSITION = re.compile(r"\bat=(\d+)")
_ISOFORM = re.compile(r"(?<=\d{4})[._]T?\d{1,3}(_\w+)?$")


class Examples(NamedTuple):
    """Windows from one file that are all sites, or all one kind of control.

    Attributes:
        source: The file's name.
        kind: "site", or the name of the control, which is no site.
        codes: (N, 2 HALF + 1) the sense strand, with the labelled base in the middle.
        genes: (N,) names; windows with the same one are held out together.
        chromosomes, positions: (N,) the place in the genome, where known; "" otherwise.
    """

    source: str
    kind: str
    codes: np.ndarray
    genes: np.ndarray
    chromosomes: np.ndarray
    positions: np.ndarray

    def select(self, rows: np.ndarray) -> Examples:
        """The windows that an index or a mask picks."""
        return Examples(self.source, self.kind, *(x[rows] for x in self[2:]))


def has_flanks(codes: np.ndarray) -> np.ndarray:
    """Which of (N, 2 HALF + 1) windows reach as far as FLANKS."""
    return (codes[:, [HALF - FLANKS[0], HALF + FLANKS[1]]] != bases.OUTSIDE).all(1)


def fingerprint(codes: np.ndarray) -> int:
    """A number for the site in the middle of (2 HALF + 1,) codes, whatever its file and its name."""
    return zlib.crc32(codes[HALF - FINGERPRINT + 1 : HALF + 1].tobytes())


def from_genome(genome: PathLike, bed: PathLike) -> list[Examples]:
    """Windows about the sites of a BED6 file: each is the A of a YA, or a cluster about one.

    For each site, a position of the same strand 300 to 1,000 bases away is drawn as a control, of the kind "nearby",
    and kept if no site is nearer.

    Args:
        genome: FASTA.
        bed: The sites, each with a strand. Those with the same name are held out together.

    Returns:
        The sites, and then the controls if any was kept.

    Example:
        >>> with open("sites.bed", "w") as bed:
        ...     print("NC_003070.9 5945 5946 AT1G01010 0 +", file=bed)
        >>> [x.kind for x in jh.polya.from_genome("examples/arabidopsis_excerpt.fa", "sites.bed")]
        ['site', 'nearby']
    """
    rng = np.random.default_rng(0)
    kinds: dict[str, list[tuple]] = {SITE: [], NEARBY: []}
    for record, rows in matched(read_genome(genome), read_sites(bed), "sites"):
        found = [row.interval for row in rows]
        check_within(record, (site.start for site in found), "sites")
        taken = {strand: np.sort([site.start for site in found if site.strand == strand]) for strand in "+-"}
        for start, _, strand, label in found:
            gene = _ISOFORM.sub("", label) if label not in ("", ".") else f"{record.name}:{start}"
            control = start + int(rng.choice([-1, 1]) * rng.integers(*NEARBY_RANGE))
            first, last = np.searchsorted(taken[strand], [control - NEARBY_RANGE[0] + 1, control + NEARBY_RANGE[0]])
            free = first == last and 0 <= control < len(record.sequence)
            for kind, at in [(SITE, start), (NEARBY, control)][: 1 + free]:
                codes = bases.window(record.sequence, at - HALF, at + HALF + 1, strand)
                kinds[kind].append((codes, gene, record.name, at))
    return [_gather(bed, kind, rows) for kind, rows in kinds.items() if rows]


def from_fasta(path: PathLike, at: int | None = None, controls: str | None = None) -> list[Examples]:
    r"""Windows from sense-strand records, without their poly(A) tails.

    Args:
        path: FASTA or FASTQ.
        at: The 0-based position of the site in records whose header has no `at=POSITION`.
        controls: A regular expression. A record whose name it matches is a control, of the kind that was matched.

    Returns:
        A set for the sites and for each kind of control, in the file's order.

    Example:
        >>> with open("windows.fa", "w") as file:
        ...     print(">gene1 at=4", "TTGCATT", ">cds1", "ATGGCTA", sep="\n", file=file)
        >>> [x.kind for x in jh.polya.from_fasta("windows.fa", at=3, controls="cds")]
        ['site', 'cds']
    """
    try:
        pattern = re.compile(controls) if controls else None
    except re.error as error:
        raise ValueError(f"controls must be a regular expression, but {controls!r} has {error}") from None
    kinds: dict[str, list[tuple]] = {}
    for name, sequence, header in read_records(path):
        position = int(stated[1]) if (stated := _POSITION.search(header)) else at
        if position is None:
            raise ValueError(f"{path}: record {name!r} has no at=POSITION in its header; give --at, or a BED of sites")
        if not 0 <= position < len(sequence):
            raise ValueError(f"{path}: record {name!r} has {len(sequence)} bases, so it has no position {position}")
        kind = control[0] if pattern and (control := pattern.search(name)) else SITE
        kind = "control" if pattern and control and kind in ("", SITE) else kind
        place = (found[1], int(found[2])) if (found := _PLACE.search(header)) else ("", 0)
        codes = bases.window(sequence[: max(tails.end(sequence), position + 1)], position - HALF, position + HALF + 1)
        kinds.setdefault(kind, []).append((codes, _ISOFORM.sub("", name), *place))
    if not kinds:
        raise ValueError(f"{path} has no records")
    return [_gather(path, kind, rows) for kind, rows in kinds.items()]


def split(sets: Sequence[Examples], share: float) -> tuple[list[Examples], list[Examples]]:
    """The windows to fit, and about `share` of them held out. No gene or neighbourhood is in both."""
    from scipy.sparse import coo_array, csgraph

    genes, chromosomes, positions = (np.concatenate(column) for column in list(zip(*sets, strict=True))[3:])
    _, gene, uses = np.unique(genes, return_inverse=True, return_counts=True)
    genes = np.where(uses[gene] > MOST_OF_A_GENE, np.arange(len(genes)).astype(str), genes)
    along = np.lexsort((positions, chromosomes))
    near = (chromosomes[along[1:]] == chromosomes[along[:-1]]) & (np.diff(positions[along]) <= NEIGHBOURHOOD)
    near &= chromosomes[along[1:]] != ""
    _, firsts, gene = np.unique(genes, return_index=True, return_inverse=True)
    links = np.concatenate([[along[1:][near], along[:-1][near]], [np.arange(len(genes)), firsts[gene]]], 1)
    _, group = csgraph.connected_components(coo_array((np.ones(links.shape[1]), links), (len(genes),) * 2))
    leaders = genes[np.unique(group, return_index=True)[1]]
    held = np.array([zlib.crc32(name.encode()) < share * 2**32 for name in leaders])[group]
    masks = np.split(held, np.cumsum([len(examples.codes) for examples in sets])[:-1])
    pairs = list(zip(sets, masks, strict=True))
    return [x.select(~mask) for x, mask in pairs if not mask.all()], [x.select(mask) for x, mask in pairs if mask.any()]


def _gather(path: PathLike, kind: str, rows: Iterable[tuple]) -> Examples:
    return Examples(os.path.basename(path), kind, *(np.array(column) for column in zip(*rows, strict=True)))
