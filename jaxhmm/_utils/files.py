"""Writing files whole or not at all, and the archive that holds everything jaxhmm saves."""

import contextlib
import io
import json
import os
import secrets
import shutil
import signal
import tempfile
import threading
import time
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

FORMAT, VERSION = "jaxhmm", 2
PATIENCE = 5.0  # seconds for which a rename is tried again

PathLike = str | os.PathLike[str]

_drafts: set[Path] = set()


@contextlib.contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only if the block succeeds. A device or pipe is its own.

    A file that is named by its descriptor, as by /dev/stdout, is added to from where that descriptor stands.
    """
    if os.path.isdir(path):
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    if os.path.exists(path) and not os.path.isfile(path):
        yield Path(path)
        return
    descriptor = _descriptor(Path(path))
    target = Path(path).resolve() if descriptor is None else Path(tempfile.gettempdir(), Path(path).name)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {Path(path).parent} does not exist")
    with _temporary(target.with_name(f".{secrets.token_hex(4)}.{target.name}")) as draft:  # the suffix may matter
        yield draft
        with draft.open("rb+") as file:
            if descriptor is not None:  # opening it anew by its name would empty it
                with open(descriptor, "wb", closefd=False) as sink:
                    shutil.copyfileobj(file, sink)
                return
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        _rename(draft, target)


def _descriptor(path: Path) -> int | None:
    """The open file that `path` names, directly or through links, if it names one."""
    folders = {os.path.realpath(x) for x in ("/dev/fd", "/proc/self/fd")}
    for _ in range(40):  # as many links as Linux follows
        if os.path.realpath(path.parent) in folders and path.name.isdigit():
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


@contextlib.contextmanager
def _temporary(draft: Path) -> Iterator[Path]:
    """`draft`, which is deleted afterwards, and also if a signal ends the process, which would skip any `finally`."""
    in_main = threading.current_thread() is threading.main_thread()
    fatal = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if in_main and hasattr(signal, name)]
    taken = [number for number in fatal if signal.getsignal(number) is signal.SIG_DFL]
    _drafts.add(draft)
    try:
        for number in taken:
            signal.signal(number, _end)
        yield draft
    finally:
        draft.unlink(missing_ok=True)
        _drafts.discard(draft)
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def _end(number: int, _: Any) -> None:
    for draft in list(_drafts):
        draft.unlink(missing_ok=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _rename(draft: Path, target: Path) -> None:
    """Windows refuses to replace a file while another program has it open, which a reader does for a moment."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            os.replace(draft, target)
            return
        except PermissionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def write_archive(path: PathLike, kind: str, header: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Write a zip of `header.json` and one `.npy` for each array. The same content gives the same bytes."""
    with atomic(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        text = json.dumps({"format": FORMAT, "version": VERSION, "kind": kind, **header}, indent=1)
        archive.writestr(zipfile.ZipInfo("header.json"), text)
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def read_archive(path: PathLike, *kinds: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and arrays of an archive of one of these `kinds`."""
    content = Path(path).read_bytes()
    ours = b"header.json" in content or (content and b"PK\x03\x04".startswith(content[:4]) and len(content) < 64)
    if not ours:
        raise ValueError(f"{path} is not a jaxhmm file" if content else f"{path} is not a jaxhmm file: it is empty")
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}  # this checks their checksums
        header = json.loads(members["header.json"])
        problem = _problem(header, kinds)
        arrays = {
            name.removesuffix(".npy"): np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
            for name, data in members.items()
            if name.endswith(".npy") and not problem
        }
    except Exception as error:  # one changed bit can make a member seem encrypted, or compressed in any of several ways
        raise ValueError(f"{path} is truncated or damaged: {error}") from None
    if problem:
        raise ValueError(f"{path} {problem}")
    return header, arrays


def _problem(header: Any, kinds: tuple[str, ...]) -> str | None:
    if not isinstance(header, dict) or header.get("format") != FORMAT or not isinstance(header.get("version"), int):
        return "is not a jaxhmm file"
    if header["version"] > VERSION:
        return f"has format version {header['version']}, newer than the {VERSION} that this jaxhmm reads; upgrade it"
    if header.get("kind") not in kinds:
        return f"holds a {header.get('kind')}, not a {' or '.join(kinds)}"
    return None
