"""What is fixed before fitting: the signals, the gaps between them and the Markov order."""

import dataclasses
import re

from jaxhmm.polya.scorer import MAX_ORDER

LONGEST_REACH = 350  # on either side of the site; examples hold enough flank for this


@dataclasses.dataclass(frozen=True)
class Topology:
    """The shape of a chain. The default is the 11 states of PASS, for plants.

    Attributes:
        signals: NAME=LENGTH or NAME=MOTIF for each signal from 5' to 3', with commas between. A motif seeds EM.
        gaps: LONGEST or SHORTEST-LONGEST for each gap between two signals.
        anchor: The name of the signal that ends on the site.
        order: How many bases before it a base's probability depends on.

    Example:
        >>> jh.polya.Topology("PAS=AATAAA,YA=2,DSE=TGTGTT", gaps="5-35,40").ranges
        [(5, 35), (0, 40)]
    """

    signals: str = "FUE=NNTTTGTATTNN,NUE=NNAATAAANN,CE-L=10,YA=2,CE-R=18"
    gaps: str = "120,30,10,60"
    anchor: str = "YA"
    order: int = 3

    def __post_init__(self) -> None:
        if not isinstance(self.order, int) or not 0 <= self.order <= MAX_ORDER:
            raise ValueError(f"order must be an integer from 0 to {MAX_ORDER}, got {self.order!r}")
        names, gaps = list(self.motifs), self.ranges
        if len(names) < 2 or len(gaps) != len(names) - 1:
            raise ValueError(f"there must be two or more signals and one gap fewer, got {len(names)} and {len(gaps)}")
        if self.anchor not in names:
            raise ValueError(f"anchor must be one of the signals ({', '.join(names)}), got {self.anchor!r}")
        widths, longest, split = [len(m) for m in self.motifs.values()], [gap[1] for gap in gaps], self.anchor_index
        reach = max(sum(widths[: split + 1] + longest[:split]), sum(widths[split + 1 :] + longest[split:]))
        if reach > LONGEST_REACH:
            raise ValueError(f"signals and gaps may reach {LONGEST_REACH} bases to each side of the site, not {reach}")

    @property
    def motifs(self) -> dict[str, str]:
        """Each signal's seed, with N where it has none."""
        motifs = {}
        for entry in self.signals.split(","):
            found = re.fullmatch(r"\s*([A-Za-z][\w-]*)\s*=\s*(?:([1-9]\d{0,3})|([ACGTUNacgtun]+))\s*", entry)
            if not found or found[1] in motifs:
                raise ValueError(f"signals must be NAME=LENGTH or NAME=MOTIF, with distinct names, got {entry!r}")
            motifs[found[1]] = found[3] or "N" * int(found[2])
        return motifs

    @property
    def ranges(self) -> list[tuple[int, int]]:
        """Each gap's shortest and longest length."""
        ranges = []
        for entry in self.gaps.split(","):
            found = re.fullmatch(r"\s*(?:(\d+)\s*-\s*)?(\d+)\s*", entry)
            if not found or int(found[1] or 0) > int(found[2]):
                raise ValueError(f"gaps must be LONGEST or SHORTEST-LONGEST, got {entry!r}")
            ranges.append((int(found[1] or 0), int(found[2])))
        return ranges

    @property
    def anchor_index(self) -> int:
        return list(self.motifs).index(self.anchor)
