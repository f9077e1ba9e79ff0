"""Pairing the records of a genome with what another file says about each, when the two spell names differently."""

import collections
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jaxhmm.polya.formats.genome import Contig
from jaxhmm.polya.formats.sequences import Record

Records = Iterable[Record | Contig]

_PREFIX = re.compile(r"^(chr(om(osome)?)?_?)?0*(?=.)")


def matched[Item](records: Records, items: Mapping[str, list[Item]], what: str) -> Iterator[tuple[Contig, list[Item]]]:
    """The records that have items, in their own order, each with its items.

    A name that no record has goes to a record that differs from it only as `Chr1`, `chr01` and `1` do, if there is
    exactly one. Names that remain are reported, and it is an error if all do.

    Args:
        what: The items in a word, for messages.
    """
    asked, offered = collections.defaultdict[str, list[str]](list), collections.defaultdict[str, list[str]](list)
    for name in items:
        asked[plain_name(name)].append(name)
    waiting, first = list[Contig](), None
    for record in records:
        first = first or record.name
        if (plain := plain_name(record.name)) in asked:
            offered[plain].append(record.name)
            if waiting or asked[plain] != [record.name]:  # only the last record shows whether another spelling is its
                waiting.append(Contig(record.name, record.sequence))
            else:
                yield Contig(record.name, record.sequence), items[record.name]

    owners, absent = collections.defaultdict[str, list[Item]](list), []
    for name in items:
        candidates = offered[plain_name(name)]
        if name not in candidates and len(candidates) > 1:
            raise ValueError(f"there are {what} on {name!r}, which could be any of the records {listed(candidates)}")
        if candidates:
            owners[name if name in candidates else candidates[0]] += items[name]
        else:
            absent.append(name)
    if absent and not owners:
        raise ValueError(f"the {what} lie on {listed(absent)}, not among the records; the first record is {first!r}")
    if absent:
        count = sum(len(items[name]) for name in absent)
        warnings.warn(f"the genome lacks {listed(absent)}, so {count} of the {what} have no result", stacklevel=2)
    yield from ((contig, owners[contig.name]) for contig in waiting if contig.name in owners)


def check_within(contig: Contig, positions: Iterable[int], what: str) -> None:
    """Refuse positions that the record is too short to have."""
    if (last := max(positions)) >= max(len(contig.sequence), 1):
        raise ValueError(
            f"the {what} reach position {last} on {contig.name!r}, which is {len(contig.sequence)} bases long; "
            "are they of the same assembly?"
        )


def listed(names: Sequence[str], most: int = 5) -> str:
    """The first few names, for a message."""
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")


def plain_name(name: str) -> str:
    """What the spellings of a record's name have in common."""
    name = _PREFIX.sub("", name.lower())
    return "m" if name == "mt" else name
