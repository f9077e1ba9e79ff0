"""How often default online EM finds every state's mean stay within 25% of what batch EM finds."""

import numpy as np

import jaxhmm as jh
from benchmarks.starts import sticky

CASES = [
    (2, 2, 200),
    (2, 2, 5000),
    (2, 10, 400),
    (2, 100, 4000),
    (2, 2000, 80_000),
    (3, 500, 30_000),
    (3, 2000, 120_000),
]
GAPS, STREAMS, FEWEST_VISITS = (8, 3, 1.5), 24, 15


def paths(states: int, stay: int, length: int, rng: np.random.Generator) -> np.ndarray:
    found: list[np.ndarray] = []
    while len(found) < STREAMS:
        visits = 2 * length // stay + 50
        path = np.repeat(rng.integers(1, states, visits).cumsum() % states, rng.geometric(1 / stay, visits))[:length]
        if np.bincount(jh.segments(path).state, minlength=states).min() >= FEWEST_VISITS:
            found.append(path)
    return np.array(found)


def stays(model: jh.HMM) -> np.ndarray:
    return 1 / (1 - np.diagonal(np.asarray(model.transitions, float), 0, -2, -1))


def main() -> None:
    rng = np.random.default_rng(1)
    print(f"\n## Streams of {STREAMS} that agree, from the truth and from a rough start\n")
    print(f"| K | Stay | T | {' | '.join(f'{gap} sd' for gap in GAPS)} |\n|{' --- |' * (3 + len(GAPS))}")
    for states, stay, length in CASES:
        cells, initial, steps = [], np.full(states, 1 / states), np.arange(states)
        for gap in GAPS:
            y = rng.normal(gap * paths(states, stay, length, rng))
            truth = jh.HMM(initial, sticky(states, stay), jh.emissions.Gaussian(gap * steps, np.ones(states)))
            guessed = jh.emissions.Gaussian(gap * (0.8 * steps + 0.1 * states), np.full(states, 2.0))
            batch = np.array([stays(jh.fit_em(truth, x, tolerance=0.01).model) for x in y])
            ratios = (
                stays(jh.fit_online(x, y, independent=True).model) / batch
                for x in (truth, jh.HMM(initial, sticky(states, 10), guessed))
            )
            cells.append(", ".join(str((abs(x - 1) < 0.25).all(1).sum()) for x in ratios))
        print(f"| {states} | {stay:,} | {length:,} | {' | '.join(cells)} |", flush=True)
