"""The files of acquisition programs, through neo."""

import contextlib
import copy
import io
from pathlib import Path

from jaxhmm._utils.files import PathLike
from jaxhmm.ion.formats import foreign
from jaxhmm.ion.formats.source import BLOCK, PICOAMPERES, Blocks, Options, Source, find_channel

READERS = {".abf": "AxonRawIO", ".axgd": "AxographRawIO", ".axgx": "AxographRawIO", ".edr": "WinEdrRawIO"}
FIXED_SWEEPS = (2, 4, 5)  # ABF's modes of acquisition with sweeps of one length


def recording(path: PathLike, options: Options) -> Source:
    """The chosen channel; or else the first in units of current, or the first of all."""
    from neo import rawio

    suffix = Path(path).suffix.lower()
    with foreign.explained(suffix), contextlib.redirect_stdout(io.StringIO()):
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

    spans = [(segment, 0, reader.get_signal_size(0, segment, stream)) for segment in range(reader.segment_count(0))]
    if suffix == ".abf" and len(spans) == 1:
        spans = [(0, *span) for span in _abf_sweeps(path, spans[0][2])]

    def blocks() -> Blocks:
        with foreign.explained(suffix):
            for number, (segment, first, last) in enumerate(spans, 1):
                own = copy.copy(reader)  # a reader keeps the file open once for each segment, until it is deleted
                for start in range(first, last, 16 * BLOCK):
                    raw = own.get_analogsignal_chunk(0, segment, start, min(start + 16 * BLOCK, last), **which)
                    yield number, reader.rescale_signal_raw_to_float(raw, "float64", **which)[:, 0]

    label = names[index] if len(names) == 1 else f"{names[index]} (number {index + 1} of {len(names)})".strip()
    return Source(blocks(), float(channels["sampling_rate"][index]), units[index], label)


def _abf_sweeps(path: PathLike, samples: int) -> list[tuple[int, int]]:
    """Where each sweep starts and stops, in a file without the synch array from which neo takes that."""
    from neo.rawio.axonrawio import parse_axon_soup

    header = parse_axon_soup(str(path))
    count = int(header["lActualEpisodes"]) if header.get("protocol", header)["nOperationMode"] in FIXED_SWEEPS else 1
    if samples % max(count, 1):
        raise ValueError(f"it is damaged: its {samples} samples do not make the {count} equal sweeps that it declares")
    length = samples // max(count, 1)
    return [(i * length, (i + 1) * length) for i in range(max(count, 1))]
