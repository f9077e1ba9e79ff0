"""The poly(A) commands as whole processes, against the textbook gradient for each base."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax

import jaxhmm as jh
from benchmarks import textbook, workloads
from benchmarks.timing import measure

TEXTBOOK = 64, 2000, 11, 101  # B, T, K, D
RECORDS, RECORD_LENGTH = 1_000_000, 200
LONG = 540_000_000  # bases, as in a chromosome of wheat or barley

# A child's peak memory starts from its parent's, so a small process stands between.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "jaxhmm", "polya", *sys.argv[1:]], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def textbook_seconds_per_base() -> float:
    model = workloads.hsmm(*TEXTBOOK[2:], apart=1)
    y = workloads.observations(model, *TEXTBOOK[:2])
    gradient = jax.jit(jax.grad(lambda *x: textbook.log_prob(*x).sum()))
    return measure(lambda: gradient(model, y)).seconds / y.size


def run(arguments: list, cache: Path) -> tuple[float, int]:
    """The seconds and the peak bytes of one command."""
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache), "XDG_CACHE_HOME": str(cache)}
    start = time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-c", LAUNCHER, *map(str, arguments)], env=environment)
    return time.perf_counter() - start, int(peak)


def main() -> None:
    print("\n## Poly(A), whole processes, both strands\n")
    if "JAXHMM_TEST_DATA" not in os.environ:
        print("skipped: JAXHMM_TEST_DATA does not name the folder of public data")
        return
    data = Path(os.environ["JAXHMM_TEST_DATA"], "polya")
    genome = data / "arabidopsis_chr1.fna.gz"
    (chromosome,) = (record.sequence for record in jh.polya.read_records(genome))
    baseline, bases = textbook_seconds_per_base(), 2 * len(chromosome)
    print(f"The textbook gradient at (B, T, K, D) = {TEXTBOOK} takes {baseline * 1e9:.0f} ns a base.\n")
    print(f"| Work | s | ns a base and strand | Peak memory, MB | Times faster than the textbook |\n|{' --- |' * 5}")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def row(work: str, arguments: list, bases: int | None, repeats: int = 1) -> None:
            times, peaks = zip(*(run(arguments, folder / "cache") for _ in range(repeats)), strict=True)
            seconds = statistics.median(times)
            rate, ratio = (f"{seconds / bases * 1e9:.0f}", f"{baseline * bases / seconds:.0f}") if bases else ("", "")
            print(f"| {work} | {seconds:.1f} | {rate} | {max(peaks) / 1e6:.0f} | {ratio} |", flush=True)

        scan = ["scan", genome, "-o", folder / "sites.bed"]
        row("`scan` of chromosome 1, first run", scan, bases)
        row("the same, with compiled code cached", scan, bases, repeats=3)
        row("with `--elements`", [*scan, "--elements", folder / "elements.tsv"], bases)
        row("with `--bedgraph`", [*scan, "--bedgraph", folder / "scores"], bases)
        for path in folder.glob("*.bedgraph"):
            path.unlink()
        row("with `--model arabidopsis-neural`", [*scan, "--model", "arabidopsis-neural"], bases)

        annotate = ["annotate", genome, data / "arabidopsis_chr1.gff3.gz", "-o", folder / "ends.bed"]
        row("`annotate` of chromosome 1", annotate, None, repeats=3)
        row("with `--model arabidopsis-neural`", [*annotate, "--model", "arabidopsis-neural"], None)

        with open(folder / "long.fa", "w") as file:
            file.writelines([">long\n", *[f"{chromosome[: LONG // 18]}\n"] * 18])
        (folder / "region.bed").write_text(f"long\t{LONG // 2}\t{LONG // 2 + 3000}\n")
        region = ["scan", folder / "long.fa", "--regions", folder / "region.bed"]
        row(f"`scan` of 3 kb of a {LONG // 10**6} Mb record with no index", region, None)
        (folder / "long.fa").unlink()

        with open(folder / "short.fa", "w") as file:
            step = (len(chromosome) - RECORD_LENGTH) // RECORDS
            file.writelines(f">r{i}\n{chromosome[i * step : i * step + RECORD_LENGTH]}\n" for i in range(RECORDS))
        short = ["scan", folder / "short.fa", "-o", folder / "sites.bed"]
        row(f"`scan` of {RECORDS:,} records of {RECORD_LENGTH} nt", short, 2 * RECORDS * RECORD_LENGTH)

        windows = data / "arabidopsis_train_600nt.fa.gz", data / "arabidopsis_chr2to5_170nt.fa.gz"
        labels = "--at", 150, "--controls", "cds|intron|utr5"
        row("`fit` of `arabidopsis`", ["fit", *windows, *labels, "-o", folder / "model"], None)
        known = data / "arabidopsis_chr1.gff3.gz", data / "arabidopsis_train_sites.bed"
        row("`calibrate` of `arabidopsis`", ["calibrate", genome, *known, "-o", folder / "model"], None)


if __name__ == "__main__":
    main()
