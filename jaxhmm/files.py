"""Writing files whole or not at all, and the archive that holds everything jaxhmm saves."""

import contextlib
import json
import os
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

FORMAT, VERSION = "jaxhmm", 1

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only if the block succeeds. A device or pipe is its own."""
    if os.path.isdir(path):
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    if os.path.exists(path) and not os.path.isfile(path):
        yield Path(path)
        return
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {Path(path).parent} does not exist")
    draft = target.with_name(f".{secrets.token_hex(4)}.{target.name}")  # the suffix may choose the format
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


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
    with open(path, "rb") as file:
        if file.read(2) != b"PK":
            raise ValueError(f"{path} is not a jaxhmm file")
        try:
            with zipfile.ZipFile(file) as archive:
                names = archive.namelist()
                header = json.loads(archive.read("header.json")) if "header.json" in names else None
                problem = _problem(header, kinds)
                arrays = {
                    name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                    for name in names
                    if name.endswith(".npy") and not problem
                }
                if not problem and (damaged := archive.testzip()):
                    raise zipfile.BadZipFile(f"bad checksum for {damaged}")
        except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError, ValueError) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None
    if problem:
        raise ValueError(f"{path} {problem}")
    assert header is not None
    return header, arrays


def _problem(header: Any, kinds: tuple[str, ...]) -> str | None:
    if not isinstance(header, dict) or header.get("format") != FORMAT or not isinstance(header.get("version"), int):
        return "is not a jaxhmm file"
    if header["version"] > VERSION:
        return f"has format version {header['version']}, newer than the {VERSION} that this jaxhmm reads; upgrade it"
    if header.get("kind") not in kinds:
        return f"holds a {header.get('kind')}, not a {' or '.join(kinds)}"
    return None
