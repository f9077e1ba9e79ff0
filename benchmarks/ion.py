"""Single-channel analysis: accuracy, how often the rates' intervals hold the truth, and the commands' speed.

`python -m benchmarks.ion --full` uses more seeds, and goes to 10**7 samples for idealize and 10**8 for track.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from jaxhmm import ion

RATE = 1e4
RECORDINGS = ["10", "78", "1", "328", "985sined"]
CHANGES = {"as recorded": (1, 0), "times 1e-12": (1e-12, 0), "negated": (-1, 0), "offset by 1,000": (1, 1000)}
BURSTING = [[0, 50, 0], [200, 0, 1000], [0, 300, 0]]
UNTIDY = {"drift": 1.0, "hum": 0.3}
# The true rates, the options of `simulate`, and those of `idealize`.
SIMULATIONS = {
    "white noise 0.3, drift, hum": ([[0, 300], [500, 0]], {"noise": 0.3, **UNTIDY}, {}),
    "white noise 0.8": ([[0, 100], [150, 0]], {"noise": 0.8}, {}),
    "lag-1 correlation 0.8": ([[0, 300], [500, 0]], {"noise": 0.25, "correlation": 0.8}, {}),
    "1 kHz filter, drift, 60 Hz hum": ([[0, 200], [400, 0]], {"cutoff": 1000, "mains": 60, **UNTIDY}, {}),
    "1.5 kHz filter, 0.3 ms closures": ([[0, 3000], [200, 0]], {"noise": 0.1, "cutoff": 1500}, {}),
    "C1-C2-O, 2 kHz filter, drift, hum": (
        BURSTING,
        {"conducting": (0, 0, 1), "noise": 0.15, "cutoff": 2000, **UNTIDY},
        {"scheme": "C1-C2-O"},
    ),
    "3 channels, 2 kHz filter, drift, hum": (
        [[0, 100], [200, 0]],
        {"channels": 3, "noise": 0.15, "cutoff": 2000, **UNTIDY},
        {"channels": 3},
    ),
}


def macro_f1(truth, path):
    return np.mean(
        [2 * np.sum((truth == k) & (path == k)) / (np.sum(truth == k) + np.sum(path == k)) for k in np.unique(truth)]
    )


def heading(title, *columns):
    print(f"\n## {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def accuracy():
    heading("Ion channels: macro-F1 on the Deep-Channel recordings, default settings", "Recording", *CHANGES)
    if "JAXHMM_TEST_DATA" not in os.environ:
        return row("skipped: JAXHMM_TEST_DATA is not set")
    for name in RECORDINGS:
        path = Path(os.environ["JAXHMM_TEST_DATA"], f"ion/deepchannel_{name}.csv.gz")
        _, current, truth = np.loadtxt(path, delimiter=",", unpack=True)
        scores = [
            macro_f1(truth if scale > 0 else truth.max() - truth, ion.idealize(scale * current + offset, RATE).path)
            for scale, offset in CHANGES.values()
        ]
        row(name, *(f"{score:.4f}" for score in scores))


def coverage(seeds):
    """A run that finds other states than the true ones, or rejects their fit, counts as missing every rate."""
    columns = (
        "Simulation",
        "Macro-F1",
        "Right states that fit",
        "95% intervals that hold",
        "Largest bias",
        "Typical error",
    )
    heading(f"Ion channels: rates from {seeds} simulations of 5 s at 10 kHz", *columns)
    for name, (rates, recording, options) in SIMULATIONS.items():
        index, count = {"C": 0, "C1": 0, "C2": 1, "O": len(rates) - 1}, np.count_nonzero(rates)
        scores, misses, errors = [], [], []
        for seed in range(seeds):
            made = ion.simulate(50_000, RATE, rates, seed=1000 + seed, **recording)
            result = ion.idealize(made.current, RATE, closed="lowest", **options)
            scores.append(macro_f1(made.open_channels, result.path))
            if len((found := result.rates).moves) == count and not found.misfit:
                misses.append(np.log(found.value / [rates[index[a]][index[b]] for a, b in found.moves]))
                errors.append(found.error / found.value)
        held, bias = np.sum(np.abs(misses) < 1.96 * np.array(errors)), np.abs(np.mean(misses, 0)).max()
        cells = f"{len(misses)} of {seeds}", f"{held} of {seeds * count}", f"{bias:.1%}", f"{np.median(errors):.1%}"
        row(name, f"{np.mean(scores):.3f}", *cells)


def command(cache, *arguments, chunks=()):
    """The wall time of a whole command, and its peak memory in MB, as Linux gives it, after each of `chunks`."""
    start, peaks = time.perf_counter(), []
    with subprocess.Popen(
        [sys.executable, "-m", "jaxhmm", "ion", *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        env={**os.environ, "JAX_COMPILATION_CACHE_DIR": str(cache), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"},
    ) as process:
        for chunk in chunks:
            process.stdin.write(chunk)
            status = Path(f"/proc/{process.pid}/status")
            peak = int(status.read_text().split("VmHWM:")[1].split()[0]) / 1e3 if status.exists() else np.nan
            peaks.append((time.perf_counter() - start, peak))
    assert process.returncode == 0
    return time.perf_counter() - start, peaks


def speed(folder, full):
    heading("Ion channels: the whole `idealize` command", "Recording", "Samples", "Empty cache, s", "Again, s")
    one = {"rates": [[0, 100], [200, 0]], "cutoff": 2000, **UNTIDY}
    five = {"rates": [[0, 600], [900, 0]], "channels": 5, **UNTIDY}
    cases = [("5 channels, drift, hum", five, 10**5)]
    cases += [("1 channel, filter, drift, hum", one, 10**power) for power in ((5, 6, 7) if full else (6,))]
    for i, (name, options, length) in enumerate(cases):
        np.save(folder / "trace.npy", ion.simulate(length, RATE, **options).current)
        arguments = "idealize", folder / "trace.npy", "--sample-rate", RATE, "-o", folder / "results"
        row(name, f"{length:,}", *(f"{command(folder / f'cache{i}', *arguments)[0]:.1f}" for _ in range(2)))

    columns = "Samples", "Start, s", "Then, samples/s", "Peak MB after a fifth", "At the end"
    heading("Ion channels: `track` on a pipe, two levels with hum at 500 kHz", *columns)
    second = ion.simulate(500_000, 5e5, [[0, 100], [200, 0]], hum=0.3).current.astype("float32").tobytes()
    arguments, seconds = ("track", "-", "--dtype=float32", "--sample-rate=5e5", "-o", folder / "t"), 200 if full else 20
    peaks = command(folder / "cache", *arguments, chunks=[second] * seconds)[1]
    pace = 500_000 * (seconds - 3) / (peaks[-1][0] - peaks[2][0])
    memory = (f"{peaks[i][1]:.0f}" for i in (seconds // 5, -1))
    row(f"{500_000 * seconds:,}", f"{peaks[2][0]:.1f}", f"{pace:,.0f}", *memory)


def main(full: bool = False) -> None:
    accuracy()
    coverage(40 if full else 3)
    with tempfile.TemporaryDirectory() as folder:
        speed(Path(folder), full)


if __name__ == "__main__":
    main("--full" in sys.argv)
