"""Timing one call, and printing rows of results."""

import contextlib
import math
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax


class Timing(NamedTuple):
    seconds: float  # the median of the warm runs
    compilation: float  # how much longer the first run took
    result: Any
    megabytes: float = math.nan  # by which a warm run raised the peak memory

    def per(self, count: int) -> Timing:
        return self._replace(seconds=self.seconds / count)


def measure(call: Callable[[], Any], budget: float = 0.5) -> Timing:
    """Run `call` once cold, then 3 to 25 times for about `budget` seconds. A slow call gets one warm run."""

    def run() -> tuple[float, Any]:
        start = time.perf_counter()
        result = jax.block_until_ready(call())
        return time.perf_counter() - start, result

    cold, result = run()
    before = _memory("VmRSS")
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    warm = [run()[0]]
    while len(warm) < 3 * (warm[0] < 4 * budget) or (sum(warm) < budget and len(warm) < 25):
        warm.append(run()[0])
    median = statistics.median(warm)
    return Timing(median, max(cold - median, 0), result, max(_memory("VmHWM") - before, 0))


def _memory(field: str) -> float:
    """In MB, for this process on Linux."""
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) / 1e3 if found and jax.default_backend() == "cpu" else math.nan


def describe_machine() -> str:
    devices = jax.devices()
    return f"Python {platform.python_version()}, jax {jax.__version__}, {len(devices)} x {devices[0].device_kind}"


class Table:
    """Prints Markdown rows as they are measured, then the geometric mean of each kind of ratio."""

    def __init__(self, title: str):
        self.ratios: dict[tuple[str, str], list[float]] = {}
        print(f"\n## {title}\n\n| Work | Case | ms | Compilation, s | MB | Times faster than |\n|{' --- |' * 6}")

    def add(self, work: str, case: str, ours: Timing, peers: dict[str, float], best_only: bool = False) -> None:
        """With `best_only`, the summary has just the ratio to the fastest peer of each case."""
        ratios = {peer: seconds / ours.seconds for peer, seconds in peers.items()}
        for peer, ratio in ({"the best peer": min(ratios.values())} if best_only and ratios else ratios).items():
            self.ratios.setdefault((work, peer), []).append(ratio)
        against = ", ".join(f"{peer} {ratio:.1f}" for peer, ratio in ratios.items())
        figures = f"{ours.seconds * 1e3:.4g} | {ours.compilation:.1f} | {ours.megabytes:.0f}"
        print(f"| {work} | {case} | {figures} | {against} |", flush=True)

    def summarise(self) -> None:
        print("\n| Work | Against | Geometric mean | Worst case |\n| --- | --- | --- | --- |")
        for (work, peer), ratios in self.ratios.items():
            print(f"| {work} | {peer} | {statistics.geometric_mean(ratios):.1f} | {min(ratios):.1f} |")
