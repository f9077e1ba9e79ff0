"""The files of acquisition programs, through neo."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

from jaxhmm.files import PathLike
from jaxhmm.ion.formats.source import BLOCK, PICOAMPERES, Blocks, Options, Source, find_channel

READERS = {".abf": "AxonRawIO", ".axgd": "AxographRawIO", ".axgx": "AxographRawIO", ".edr": "WinEdrRawIO"}


def recording(path: PathLike, options: Options) -> Source:
    """The chosen channel; or else the first in units of current, or the first of all."""
    from neo import rawio

    suffix = Path(path).suffix.lower()
    with _explained(suffix), contextlib.redirect_stdout(io.StringIO()):
        reader = getattr(rawio, READERS[suffix])(str(path))
        reader.logger.setLevel("ERROR")
        reader.parse_header()
    channels = reader.header["signal_channels"]
    names, units = ([str(x).strip(" ?") for x in channels[field]] for field in ("name", "units"))
    if not names:
        raise ValueError("it holds no signals")
    index = next((i for i, unit in enumerate(units) if unit in PICOAMPERES), 0)
    index = index if options.channel is None else find_channel(names, options.channel)
    stream = list(reader.header["signal_streams"]["id"]).index(channels["stream_id"][index])
    which = {"stream_index": stream, "channel_ids": [channels["id"][index]]}

    def blocks() -> Blocks:
        with _explained(suffix):
            for episode in range(reader.segment_count(0)):
                size = reader.get_signal_size(0, episode, stream)
                for start in range(0, size, 16 * BLOCK):
                    raw = reader.get_analogsignal_chunk(0, episode, start, min(start + 16 * BLOCK, size), **which)
                    yield episode + 1, reader.rescale_signal_raw_to_float(raw, "float64", **which)[:, 0]

    label = names[index] if len(names) == 1 else f"{names[index]} (number {index + 1} of {len(names)})".strip()
    return Source(blocks(), float(channels["sampling_rate"][index]), units[index], label)


@contextlib.contextmanager
def _explained(suffix: str) -> Iterator[None]:
    """neo meets a damaged file with whichever error its parser runs into."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"it is damaged, or not a {suffix} file ({type(error).__name__}: {error})") from None
