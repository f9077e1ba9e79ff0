"""A progress bar for work that turns out to be long."""

import importlib.util
import sys
import time
from collections.abc import Iterable, Iterator

PATIENCE = 3.0  # seconds


def track[Item](items: Iterable[Item], total: int | None, label: str, shown: bool | None = None) -> Iterator[Item]:
    """`items`, with a bar on standard error. By default it appears after a while, in a terminal or a notebook."""
    start, bar = time.monotonic(), None
    watched = sys.stderr is not None and (
        shown or (shown is None and (sys.stderr.isatty() or "ipykernel" in sys.modules))
    )
    watched = watched and importlib.util.find_spec("tqdm") is not None
    try:
        for done, item in enumerate(items):
            if bar is not None:
                bar.update()
            elif watched and (shown or time.monotonic() - start > PATIENCE):
                from tqdm import tqdm

                bar = tqdm(desc=label, total=total, initial=done, leave=False)
            yield item
    finally:
        if bar is not None:
            bar.close()
