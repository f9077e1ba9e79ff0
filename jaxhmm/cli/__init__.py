"""The `jaxhmm` command. Its modules import the library inside each command, so that help appears at once."""

import atexit
import errno
import gc
import glob
import os
import re
import warnings
from pathlib import Path
from typing import Any

import click

from jaxhmm import __version__
from jaxhmm.cli.ion import ion
from jaxhmm.cli.polya import polya


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Turn bad input into a one-line message. A closed pipe is left to click, which ends quietly."""
        try:
            return super().invoke(ctx)
        except (ValueError, OSError) as error:
            if getattr(error, "errno", None) == errno.EPIPE:
                raise
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, commands=[ion, polya], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="jaxhmm")
def main() -> None:
    """Hidden Markov and semi-Markov models for poly(A) sites and ion channels.

    Compiled code is kept between runs in a per-user cache folder, which JAX_COMPILATION_CACHE_DIR overrides.
    """
    gc.set_threshold(100_000)  # by default, collecting among JAX's modules takes a quarter of the time to load them
    atexit.register(gc.freeze)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxhmm")
    try:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return  # a read-only home costs only time
    if os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache)) == str(cache):
        _discard_damaged_entries(cache)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def _discard_damaged_entries(cache: Path) -> None:
    """JAX warns of an entry that it cannot read, and compiles anew, but never writes over the entry."""
    damaged, show = r"Error reading persistent compilation cache entry for '([^']+)'", warnings.showwarning

    def discard_or_show(message: Warning | str, *details: Any, **named: Any) -> None:
        if match := re.match(damaged, str(message)):
            for entry in cache.glob(f"{glob.escape(match[1])}-*"):
                entry.unlink(missing_ok=True)
        else:
            show(message, *details, **named)

    warnings.filterwarnings("always", damaged)
    warnings.showwarning = discard_or_show
