"""Opening text files, compressed or not. Bytes that are not UTF-8 pass from an input to an output unchanged."""

import contextlib
import io
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, TextIO

from jaxhmm._utils.files import PathLike, atomic

UNDECODED = "surrogateescape"
LINES = 1000  # written at once


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[TextIO]:
    """A file's decompressed text; "-" is standard input. Its name is added to any error."""
    from xopen import xopen

    standard = os.fspath(path) == "-"
    name = "standard input" if standard else path
    with contextlib.nullcontext(sys.stdin.buffer) if standard else open(path, "rb") as raw:
        try:
            with xopen(raw, "rb", threads=0) as file:
                yield io.TextIOWrapper(file, "utf-8-sig", UNDECODED)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        except Exception as error:  # each decompressor has its own error classes, with no common base
            if isinstance(error, OSError) and error.errno:  # the system's, such as a full disk
                raise
            raise ValueError(f"{name} is truncated or damaged: {error}") from None


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[Callable[[Iterable[str]], None]]:
    """A function that writes lines: to standard output for "-", or to a file that appears only once it is complete.

    The file is compressed as its suffix says. A .gz or .bgz is BGZF, which both gzip and tabix read.
    """
    with contextlib.ExitStack() as stack:
        file: BinaryIO
        if path == "-":
            file = sys.stdout.buffer
        elif os.fspath(path).endswith((".gz", ".bgz")):
            from Bio.bgzf import BgzfWriter

            raw = stack.enter_context(open(stack.enter_context(atomic(path)), "wb"))
            file = stack.enter_context(BgzfWriter(fileobj=raw))
        else:
            from xopen import xopen

            file = stack.enter_context(xopen(stack.enter_context(atomic(path)), "wb", threads=0))

        def write(lines: Iterable[str]) -> None:
            lines = iter(lines)
            while text := "".join(itertools.islice(lines, LINES)):
                file.write(text.encode("utf-8", UNDECODED))

        yield write
        if path == "-":
            file.flush()
