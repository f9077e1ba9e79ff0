"""Online EM against the published algorithm as a numba loop."""

import importlib.util

import numpy as np

import jaxhmm as jh
from benchmarks import workloads
from benchmarks.timing import Table, measure

SHAPES = [(1, 1_000_000), (256, 10_000)]


def published(y, sizes, moves, mean, variance):
    """Cappé's recursion in scalar loops that allocate nothing. It updates `moves` and `mean` in place."""
    states = len(mean)
    columns = states * states + 3 * states  # transitions, then moments 0, 1 and 2
    sums, carried, totals = np.zeros((states, columns)), np.zeros((states, columns)), np.zeros(columns)
    now, back, density = np.full(states, 1 / states), np.zeros((states, states)), np.zeros(states)
    for t in range(len(y)):
        size, evidence = sizes[t], 0.0
        for k in range(states):
            predicted = 0.0
            for i in range(states):
                back[i, k] = now[i] * (moves[i, k] if t else 1)
                predicted += back[i, k]
            for i in range(states):
                back[i, k] /= predicted
            density[k] = predicted * np.exp(-0.5 * (y[t] - mean[k]) ** 2 / variance)
            evidence += density[k]
        for k in range(states):
            now[k] = density[k] / evidence
            for c in range(columns):
                mixed = 0.0
                for i in range(states):
                    mixed += sums[i, c] * back[i, k]
                carried[k, c] = (1 - size) * mixed
            for i in range(states if t else 0):
                carried[k, i * states + k] += size * back[i, k]
            carried[k, states * states + k] += size
            carried[k, states * states + states + k] += size * y[t]
            carried[k, states * states + 2 * states + k] += size * y[t] ** 2
        sums, carried = carried, sums
        if t >= 19:
            for c in range(columns):
                total = 0.0
                for k in range(states):
                    total += sums[k, c] * now[k]
                totals[c] = total
            squares = weight = 0.0
            for i in range(states):
                leaving = 0.0
                for k in range(states):
                    leaving += totals[i * states + k]
                for k in range(states):
                    moves[i, k] = totals[i * states + k] / leaving
                count = totals[states * states + i]
                mean[i] = totals[states * states + states + i] / count
                squares += totals[states * states + 2 * states + i] - count * mean[i] ** 2
                weight += count
            variance = squares / weight
    return variance


def main() -> None:
    table = Table("Online EM, (streams, T), K = 2")
    loop = None
    if importlib.util.find_spec("numba"):
        import numba

        loop = numba.njit(published, error_model="numpy")
    else:
        print("| skipped: numba is not installed | | | | |")
    truth = jh.HMM([0.5, 0.5], [[0.95, 0.05], [0.3, 0.7]], jh.emissions.Gaussian([0.0, 1.0], 0.5))
    start = jh.HMM([0.5, 0.5], [[0.7, 0.3], [0.5, 0.5]], jh.emissions.Gaussian([-0.5, 0.5], 2.0))
    for shape in SHAPES:
        y = workloads.observations(truth, *shape)
        t = np.arange(1.0, shape[1] + 1)
        sizes, streams = np.where(t <= 20, 1 / t, t**-0.6), np.asarray(y, float)

        def peer(sizes=sizes, streams=streams):
            return [loop(x, sizes, np.array(start.transitions, float), np.array([-0.5, 0.5]), 2.0) for x in streams]

        theirs = measure(peer) if loop else None
        peers = {"numba": theirs.seconds} if theirs else {}
        plain = measure(lambda y=y: jh.fit_online(start, y, independent=True, average=False, hold_unvisited=False))
        if theirs:
            assert np.nanmedian(abs(plain.result.model.emissions.variance - np.array(theirs.result))) < 1e-3
        table.add(f"as published, {shape[0]} streams", str(shape), plain, peers)
        table.add(
            f"defaults, {shape[0]} streams",
            str(shape),
            measure(lambda y=y: jh.fit_online(start, y, independent=True)),
            peers,
        )
