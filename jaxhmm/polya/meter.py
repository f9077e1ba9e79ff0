"""The progress bar of a scan."""

from tqdm import tqdm

from jaxhmm.polya.readers import Interval
from jaxhmm.polya.scanning import Block


class Meter:
    """Counts scanned bases on standard error; by default only in a terminal.

    The total is that of the regions, or else an estimate from the share of the file that has been read.
    """

    def __init__(self, shown: bool | None, regions: dict[str, list[Interval]] | None):
        total = sum(x.stop - x.start for found in regions.values() for x in found) if regions else None
        self.bar = tqdm(
            total=total, unit="b", unit_scale=True, leave=False, disable=None if shown is None else not shown
        )
        self.watch = None if regions or self.bar.disable else self._estimate
        self.read = 0

    def advance(self, block: Block) -> None:
        self.bar.update(sum(stretch.stop - stretch.start for stretch in block.stretches))

    def close(self) -> None:
        self.bar.close()

    def _estimate(self, length: int, share: float | None) -> None:
        self.read += length
        self.bar.total = round(self.read / share) if share else None
