"""Draw the table of comparisons in docs/performance.md: python -m benchmarks.chart"""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

PAGE = Path(__file__).parents[1] / "docs/performance.md"

if __name__ == "__main__":
    lines = itertools.dropwhile(lambda line: not line.startswith("| Work"), PAGE.read_text().splitlines())
    _, _, *rows = (
        [cell.strip() for cell in line.replace("`", "").split("|")[1:-1]] for line in itertools.takewhile(bool, lines)
    )
    _, ax = plt.subplots(figsize=(8, 0.3 * len(rows) + 1), layout="constrained")
    for column, label, marker in ((2, "geometric mean", "o"), (3, "worst case", "x")):
        ax.scatter([float(row[column] or "nan") for row in rows], np.arange(len(rows)), label=label, marker=marker)
    ax.axvline(1, color="0.7", zorder=0)
    ax.set_yticks(range(len(rows)), [f"{row[0]}, against {row[1]}" for row in rows])
    ax.set(xscale="log", xlabel="times faster, on 2 CPU cores", ylim=(len(rows) - 0.5, -0.5))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.grid(axis="y", color="0.93")
    ax.set_axisbelow(True)
    ax.legend()
    plt.savefig(PAGE.with_suffix(".png"), dpi=100)
