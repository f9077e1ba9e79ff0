"""`jaxhmm ion`."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import click

POSITIVE = click.FloatRange(0, min_open=True)
SCHEME = "States and allowed moves: - both ways, > one way, commas for branches."
CRITICAL = "The closure that ends a burst. By default it is chosen from the fit."

Command = Callable[..., None]


@click.group()
def ion() -> None:
    """Single-channel recordings: levels, events and rate constants."""


def _episodes(_: click.Context, __: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    numbers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,6})\s*(?:-\s*(\d{1,6})\s*)?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise click.BadParameter(f"give numbers and rising ranges, such as 1,4-9; cannot read {part!r}")
        numbers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return numbers


class _Span(click.ParamType):
    name = "START:STOP"

    def convert(self, value: str, *_: object) -> tuple[float | None, float | None]:
        try:
            start, stop = (float(part) if part.strip() else None for part in value.split(":"))
        except ValueError:
            self.fail(f"give two times in seconds, such as 1.5:20, :20 or 1.5:; cannot read {value!r}")
        return start, stop


class _Numbers(click.ParamType):
    name = "NUMBERS"

    def convert(self, value: str, *_: object) -> list[float]:
        try:
            return [float(part) for part in value.split(",")]
        except ValueError:
            self.fail(f"give plain numbers parted by commas, such as 1e-6,2.5e-5; cannot read {value!r}")


def _assignments(_: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, object]:
    """MOVE=RATE, or for a tie MOVE=FACTOR*MOVE. Each option may list several, parted by commas."""
    found: dict[str, object] = {}
    for text in (part for listed in texts for part in listed.split(",")):
        move, _equals, value = "".join(text.split()).upper().partition("=")
        factor, times, other = value.rpartition("*")
        try:
            parsed = (float(factor) if times else 1.0, other) if option.name == "tied" and other else float(value)
        except ValueError:
            raise click.BadParameter(f"give it in the form {option.metavar}; cannot read {text!r}") from None
        if found.setdefault(move, parsed) != parsed:
            raise click.BadParameter(f"{move} is given two values, which contradict each other")
    return found


def _level(_: click.Context, __: click.Parameter, text: str | None) -> int | str | None:
    return int(text) if text and text.isdecimal() else text


def _all_of(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda done, option: option(done), reversed(options), command)


def _rates_option(flag: str, name: str, form: str, text: str) -> Callable[[Command], Command]:
    return click.option(flag, name, multiple=True, callback=_assignments, metavar=form, help=f"{text}; repeatable.")


_output = click.option(
    "-o", "--output", required=True, type=click.Path(file_okay=False), help="Folder for the results."
)
_decimal = click.option(
    "--decimal", type=click.Choice([".", ","]), help="A table's decimal mark, where it is ambiguous."
)
_constraints = _all_of(
    click.option("--binding", multiple=True, metavar="'C0>C1'", help="A move that binds the agonist; repeatable."),
    _rates_option("--fix", "fixed", "'C0>C1=1e8'", "A rate that is known"),
    _rates_option("--tie", "tied", "'C2>C1=2*C1>C0'", "A rate that is a factor times another"),
    _rates_option("--start", "start", "'C1>O=5000'", "A rate's starting value"),
    click.option("--reversible/--no-reversible", default=True, help="Hold cycles to microscopic reversibility."),
)
_reading = _all_of(  # the trace, the output folder, and the options of `jaxhmm.ion.read`
    click.argument("trace", type=click.Path(exists=True, dir_okay=False, allow_dash=True)),
    _output,
    click.option("--sample-rate", type=POSITIVE, metavar="HZ", help="Overrides the file's."),
    click.option(
        "--channel", help="Name or number, from 1, of a channel, column or variable; 'all' takes columns as episodes."
    ),
    click.option("--episodes", callback=_episodes, metavar="1,4-9", help="Those to read, numbered from 1."),
    _decimal,
    click.option("--empty-rows", type=click.Choice(["missing", "skip"]), help="In a table without a time column."),
    click.option("--ignore-time", is_flag=True, help="Take a table's rows as consecutive samples."),
    click.option("--dtype", help="Read raw binary samples of this type, such as int16, float32 or '>i2'."),
    click.option("--interleaved", type=click.IntRange(1), default=1, metavar="N", help="Channels in raw binary."),
    click.option("--header-bytes", type=click.IntRange(0), default=0, metavar="N", help="Before raw binary samples."),
    click.option("--scale", type=float, default=1.0, help="A factor for the current, such as pA per count."),
)


@ion.command()
@_reading
@click.option("--levels", type=click.IntRange(1), metavar="N", help="How many levels. By default the data decide.")
@click.option("--channels", type=click.IntRange(1), metavar="N", help="Identical channels, with equally spaced levels.")
@click.option("--scheme", metavar="C1-C2-O", help=SCHEME)
@click.option(
    "--dwells",
    type=click.Choice(["markov", "gamma", "lognormal", "table"]),
    default="markov",
    help="The dwell times' distribution.",
)
@click.option(
    "--dead-time", type=click.FloatRange(0), default=0.0, metavar="SECONDS", help="The shortest event to keep."
)
@click.option(
    "--closed",
    callback=_level,
    metavar="LEVEL",
    help="lowest, highest or a level's number. By default it is inferred, if it can be.",
)
@click.option("--drift/--no-drift", default=True, help="Estimate the baseline's drift, jumps and transients.")
@click.option("--hum/--no-hum", default=True, help="Estimate mains hum.")
@click.option("--window", type=_Span(), help="Analyse only these seconds of each episode.")
@click.option("--exclude", type=_Span(), multiple=True, help="Leave out these seconds of each episode; repeatable.")
@click.option("--concentration", type=POSITIVE, metavar="MOLAR", help="Of the agonist, for --binding.")
@_constraints
@click.option("--critical-time", type=POSITIVE, metavar="SECONDS", help=CRITICAL)
def idealize(trace: str, output: str, **options: Any) -> None:
    """Find the levels, events and rate constants of a recording.

    TRACE is an ABF, Axograph or WinEDR file, a text table, a .npy, .npz or .mat file, raw binary, or - for standard
    input. The folder gets report.txt, figure.png, events.csv, events.dwt, levels.csv, rates.csv, components.csv,
    bursts.csv, baseline.csv, path.npy and model.jaxhmm.

    \b
    Examples:
      jaxhmm ion idealize patch.abf -o results
      jaxhmm ion idealize patch.csv -o results --scheme C1-C2-O --closed lowest --dead-time 2e-4
      jaxhmm ion idealize patch.abf -o results --window 2:60 --exclude 31.5:33
      jaxhmm ion idealize sweeps.axgd -o results --episodes 1-20 --channels 3
    """
    from jaxhmm import ion as library
    from jaxhmm.ion.report import FILES

    names = "levels", "channels", "scheme", "dwells", "dead_time", "drift", "hum", "window", "exclude", "closed"
    kinetics = "concentration", "binding", "fixed", "tied", "start", "reversible", "critical_time"
    model = {name: options.pop(name) for name in names + kinetics}
    _check_output(trace, output, FILES)
    recording = library.read(trace, **options)
    result = library.idealize(recording.episodes, recording.sample_rate, **model)
    title = Path(trace).name + (f", channel {recording.channel}" if recording.channel else "")
    click.echo(library.write(result, output, unit=recording.unit, title=title, numbers=recording.numbers), nl=False)


@ion.command()
@click.argument("records", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False))
@_output
@click.option("--scheme", required=True, metavar="C0-C1-O", help=SCHEME)
@click.option(
    "--dead-time",
    type=_Numbers(),
    metavar="SECONDS",
    help="The shortest event that is certain to be found, for all records or for each. By default, its briefest.",
)
@click.option("--concentrations", type=_Numbers(), metavar="1e-6,1e-5", help="In molar, one for each record.")
@_constraints
@click.option("--channels", type=click.IntRange(1), default=1, metavar="N", help="Identical channels in each patch.")
@click.option("--critical-time", type=_Numbers(), metavar="SECONDS", help=f"{CRITICAL} For all records or for each.")
@click.option("--bursts-only", is_flag=True, help="Fit the bursts alone, where the number of channels is not known.")
@click.option("--closed", callback=_level, metavar="LEVEL", help="lowest, highest, or its number in the files.")
@_decimal
def rates(records: tuple[str, ...], output: str, closed: int | str | None, decimal: str | None, **options: Any) -> None:
    """Fit one scheme to idealised records, allowing for the events that were missed.

    RECORDS are DWT files, or the events.csv of idealize. The folder gets report.txt, figure.png, rates.csv,
    components.csv and bursts.csv.

    \b
    Examples:
      jaxhmm ion rates results/events.csv -o fitted --scheme C1-C2-O --dead-time 2e-4
      jaxhmm ion rates low.dwt high.dwt -o fitted --scheme C0-C1-O --concentrations 1e-6,1e-5 --binding 'C0>C1'
      jaxhmm ion rates patch.dwt -o fitted --scheme C1-C2-O --bursts-only --critical-time 5e-3
    """
    from jaxhmm import ion as library
    from jaxhmm.ion.report import RATE_FILES

    for path in records:
        _check_output(path, output, RATE_FILES)
    if Path(output, "path.npy").exists():
        raise ValueError(f"{output} holds the results of idealize, which these would overwrite; choose another folder")
    read = [library.read_intervals(path, closed=closed, decimal=decimal) for path in records]
    click.echo(library.write(library.fit_rates(read, **options), output, title=f"Scheme {options['scheme']}"), nl=False)


@ion.command()
@_reading
@click.option("--levels", type=click.IntRange(2), metavar="N", help="How many levels. By default, all that appear.")
@click.option(
    "--memory", type=POSITIVE, default=5.0, metavar="SECONDS", help="How long data are remembered; 5 by default."
)
@click.option("--lead-in", type=POSITIVE, metavar="SECONDS", help="The stretch that gives the starting values.")
@click.option("--resume", is_flag=True, help="Go on from the folder's checkpoint, if it has one.")
def track(trace: str, output: str, **options: Any) -> None:
    """Follow a recording of any size, or a live pipe, with online EM.

    TRACE is as for idealize. The folder gets parameters.csv, with a row every few tenths of a second; levels.npy,
    with the filtered level of each sample; and checkpoint.jaxhmm, from which a killed run can be resumed.

    \b
    Examples:
      jaxhmm ion track overnight.abf -o tracked
      jaxhmm ion track overnight.abf -o tracked --resume
      acquire | jaxhmm ion track - --dtype int16 --sample-rate 500000 -o live
    """
    from jaxhmm import ion as library
    from jaxhmm.ion.tracking import FILES

    settings = {name: options.pop(name) for name in ("levels", "memory", "lead_in", "resume")}
    _check_output(trace, output, FILES)
    with library.stream(trace, **options) as source:
        assert source.sample_rate
        live = not Path(trace).is_file()
        tracker = library.track(_in_order(source.blocks), source.sample_rate, output, live=live, **settings)
    for name, value in zip(tracker.columns(), tracker.values(), strict=True):
        click.echo(f"{name:12} {value:.5g}")


def _in_order(blocks: Iterable[tuple[int, Any]]) -> Iterator[Any]:
    last = 0
    for number, block in blocks:
        if number < last:
            raise ValueError(
                "the episodes lie side by side in columns, so they cannot be streamed; choose one with --episodes"
            )
        last = number
        yield block


def _check_output(trace: str, output: str, files: Iterable[str]) -> None:
    for path in (Path(output, name) for name in files):
        if trace != "-" and path.exists() and path.samefile(trace):
            raise ValueError(f"the results would overwrite {trace}; choose another folder")
