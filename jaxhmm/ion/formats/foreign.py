"""Saying what a file is, when it is not one that can be read."""

import contextlib
import errno
import re
from collections.abc import Iterator

HEAD = 128  # bytes that hold a signature
EXPORT = "export the current as ABF, as a text table, or as .npy"
UNKNOWN = f"it is binary, of no format that is known here; give --dtype if it holds raw samples, or {EXPORT}"

# Formats that can be read, but only under their own suffix.
MISNAMED = {
    rb"ABF[ 2]": ("an ABF file", ".abf"),
    rb"axgx|AxGr": ("an Axograph file", ".axgd"),
    rb"\x93NUMPY": ("a NumPy array", ".npy"),
    rb"MATLAB 5": ("a MAT file", ".mat"),
    rb"(?s)PK\x03\x04.{26}[^/]*?\.npy": ("a NumPy archive", ".npz"),
    rb"\x1f\x8b": ("compressed with gzip", ".gz"),
}
SIGNATURES = {
    rb"MATLAB 7\.3": "a MAT file of version 7.3, which MATLAB's save -v7 avoids",
    rb"\x89HDF": "an HDF5 file, such as NWB or FAST5",
    rb"DAT[12]\0": "a HEKA Patchmaster bundle",
    rb"TDSm": "a LabVIEW TDMS file",
    rb"CEDFILE": "a CED Signal file",
    rb"(?s)..\(C\) CED": "a CED Spike2 file",
    rb"PK\x03\x04": "a zip archive, such as an Excel or OpenDocument workbook",
    rb"\xd0\xcf\x11\xe0": "an old Microsoft Office file, such as an Excel workbook",
    rb"PAR1": "a Parquet table",
    rb"SQLite format": "an SQLite database",
    rb"(?s)RIFF....WAVE": "a WAV file",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"%PDF": "a PDF document",
    rb"\x89PNG|\xff\xd8\xff|II\*\0|MM\0\*": "an image",
    rb"BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": "compressed, but not with gzip",
}
SUFFIXES = {
    ".ibw": "an Igor Pro wave",
    ".pxp": "an Igor Pro experiment",
    ".qdf": "a QuB data file",
    ".ldt": "a QuB data file",
    ".wcp": "a WinWCP file",
    ".scn": "a SCAN file of idealised events",
    ".ssd": "a CONSAM file",
    ".smrx": "a CED Spike2 file",
}


def refuse(head: bytes, suffix: str) -> None:
    """Raise an error that names the format of a file with these first bytes, if its suffix's reader cannot take it."""
    for pattern, (name, own) in MISNAMED.items():
        if re.match(pattern, head):
            if suffix == own:
                return
            raise ValueError(f"it is {name}, so its name must end with {own}")
    kind = next((name for pattern, name in SIGNATURES.items() if re.match(pattern, head)), SUFFIXES.get(suffix))
    if kind:
        raise ValueError(f"it is {kind}. That cannot be read: {EXPORT}")


@contextlib.contextmanager
def explained(suffix: str) -> Iterator[None]:
    """A library meets a damaged file with whichever error its parser runs into."""
    try:
        yield
    except Exception as error:
        if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # no fault of the file
            raise
        raise ValueError(f"it is damaged, or not a {suffix} file ({type(error).__name__}: {error})") from None
