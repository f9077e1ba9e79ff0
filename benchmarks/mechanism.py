"""`jaxhmm ion rates` on the five-state receptor of Colquhoun and Hawkes (1982): its time, and its accuracy.

`python -m benchmarks.mechanism --full` fits 20 sets of records instead of 3.
"""

import bisect
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.ion import command, heading, row
from jaxhmm import ion

SCHEME = "C0-C1-C2-O2-O1-C1"  # a state's number is that of the agonist molecules bound
BINDING = "C0>C1", "C1>C2", "O1>O2"
RATES = {"C0>C1": 1e8, "C1>C0": 2000, "C1>C2": 5e8, "C2>C1": 4000, "C2>O2": 15_000, "O2>C2": 500}
RATES |= {"O2>O1": 2 / 3, "O1>O2": 5e8, "O1>C1": 3000, "C1>O1": 15}
STATES = "O1", "O2", "C2", "C1", "C0"
CONCENTRATIONS = 1e-7, 1e-6, 1e-5
INTERVALS, DEAD_TIME = 20_000, 25e-6


def generator(concentration):
    """In 1/s, between the `STATES`."""
    rates = np.zeros((len(STATES),) * 2)
    for move, rate in RATES.items():
        rates[*map(STATES.index, move.split(">"))] = rate * (concentration if move in BINDING else 1)
    return rates - np.diag(rates.sum(1))


def simulate(generator, level, count, rng):
    """The first `count` visits to levels, in continuous time and with none missed, from the last state."""
    leaving = -generator.diagonal()
    thresholds = (np.maximum(generator, 0).cumsum(1) / leaving[:, None]).tolist()
    states, visits = [len(generator) - 1], 1
    while visits <= count:
        states.append(bisect.bisect(thresholds[states[-1]], rng.random()))
        visits += level[states[-1]] != level[states[-2]]
    levels = np.take(level, states[:-1])
    starts = np.flatnonzero(np.diff(levels, prepend=-1))
    return ion.Intervals(levels[starts], np.add.reduceat(rng.exponential(1 / leaving[states[:-1]]), starts))


def records(seed, concentrations=CONCENTRATIONS, count=INTERVALS):
    rng, level = np.random.default_rng(seed), [int(name[0] == "O") for name in STATES]
    return [simulate(generator(molar), level, count, rng) for molar in concentrations]


def write_dwt(path, record):
    heading = f"Segment: 1 Dwells: {len(record.level)}"
    np.savetxt(path, np.c_[record.level, 1e3 * record.duration], "%d\t%.6g", header=heading, comments="")


def speed(folder):
    heading(f"Mechanisms: the whole `ion rates` command on 3 records of {INTERVALS:,} intervals", "Cache", "s", "CPU s")
    paths = [folder / f"{molar}.dwt" for molar in CONCENTRATIONS]
    for path, record in zip(paths, records(0), strict=True):
        write_dwt(path, record)
    options = ["--scheme", SCHEME, "--binding", ",".join(BINDING), "--dead-time", DEAD_TIME, "-o", folder / "fitted"]
    options += ["--concentrations", ",".join(map(str, CONCENTRATIONS))]
    for cache in "empty", "filled":
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        seconds = command(folder / "cache", "rates", *paths, *options)[0]
        row(cache, f"{seconds:.1f}", f"{sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before:.1f}")


def coverage(seeds, concentrations=CONCENTRATIONS):
    """A rate that the data do not determine gets no interval, and so none that holds."""
    columns = "Move", "True rate", "Median miss", "Largest miss", "95% intervals that hold", "Not determined"
    heading(f"Mechanisms: rates from {len(seeds)} sets of records", *columns)
    options = {"dead_time": DEAD_TIME, "concentrations": concentrations, "binding": BINDING}
    fits = [ion.fit_rates(records(seed, concentrations), SCHEME, **options) for seed in seeds]
    for p, move in enumerate(map(">".join, fits[0].moves)):
        misses = [abs(fit.value[p] / RATES[move] - 1) for fit in fits]
        held = sum(0 < fit.interval[p, 0] < RATES[move] < fit.interval[p, 1] for fit in fits)
        unknown = sum(fit.moves[p] in fit.undetermined for fit in fits)
        spread = f"{np.median(misses):.1%}", f"{max(misses):.1%}"
        row(move, f"{RATES[move]:.5g}", *spread, f"{held} of {len(fits)}", str(unknown))


def main(full: bool = False) -> None:
    with tempfile.TemporaryDirectory() as folder:
        speed(Path(folder))
    coverage(range(1000, 1020 if full else 1003))


if __name__ == "__main__":
    main("--full" in sys.argv)
