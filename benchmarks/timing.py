"""Timing one call, and printing rows of results."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax


class Timing(NamedTuple):
    seconds: float  # the median of the warm runs
    compilation: float  # how much longer the first run took
    result: Any


def measure(call: Callable[[], Any], budget: float = 1.0) -> Timing:
    """Run `call` once cold, then 3 to 25 times for about `budget` seconds."""

    def run() -> tuple[float, Any]:
        start = time.perf_counter()
        result = jax.block_until_ready(call())
        return time.perf_counter() - start, result

    cold, result = run()
    warm: list[float] = []
    while len(warm) < 3 or (sum(warm) < budget and len(warm) < 25):
        warm.append(run()[0])
    return Timing(statistics.median(warm), max(cold - statistics.median(warm), 0), result)


class Table:
    """Prints Markdown rows as they are measured, then the geometric mean of each kind of ratio."""

    def __init__(self, title: str):
        self.ratios: dict[tuple[str, str], list[float]] = {}
        print(f"\n## {title}\n\n| Work | Case | ms | Compilation, s | Times faster than |\n|{' --- |' * 5}")

    def add(self, work: str, case: str, ours: Timing, peers: dict[str, float]) -> None:
        ratios = {peer: seconds / ours.seconds for peer, seconds in peers.items()}
        for peer, ratio in ratios.items():
            self.ratios.setdefault((work, peer), []).append(ratio)
        against = ", ".join(f"{peer} {ratio:.1f}" for peer, ratio in ratios.items())
        print(f"| {work} | {case} | {ours.seconds * 1e3:.3g} | {ours.compilation:.1f} | {against} |", flush=True)

    def summarise(self) -> None:
        print("\n| Work | Against | Geometric mean | Worst case |\n| --- | --- | --- | --- |")
        for (work, peer), ratios in self.ratios.items():
            mean = math.exp(statistics.fmean(map(math.log, ratios)))
            print(f"| {work} | {peer} | {mean:.1f} | {min(ratios):.1f} |")
