"""The figures by which to judge an idealisation, and a scheme that was fitted to several records."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from scipy import special

import jaxhmm as jh
from jaxhmm.ion import sampling
from jaxhmm.ion.formats.source import PICOAMPERES
from jaxhmm.ion.kinetics import adequacy
from jaxhmm.ion.kinetics.adequacy import Dwells
from jaxhmm.ion.kinetics.result import Rates
from jaxhmm.ion.result import Idealization

DATA, SMOOTHED, FIT, BASELINE, ASIDE = "0.68", "0.25", "#c1272d", "#0b6aa8", "#e8a33d"
COLUMNS = 4
PIXELS = 1500
SHOWN = 40  # events in the close-up, at most
ZOOM = 150  # typical events of the briefer kind that would fill it, at most


def figure(result: Idealization, *, unit: str = "", title: str = "") -> Figure:
    """The whole trace, a close-up with its idealisation, the amplitude histogram, and each level's dwell times."""
    scale, unit = (PICOAMPERES["A"], "pA") if unit == "A" else (1.0, unit)
    label = f"Current, {unit}" if unit else "Current"
    raw, drift, hum, path = (
        np.concatenate(result.episodes(x)) for x in (result.current, result.drift, result.hum, result.path)
    )
    raw, drift, corrected = scale * raw, scale * drift, scale * (raw - drift - hum)
    amplitudes, rate = scale * result.amplitudes, result.sample_rate
    firsts = np.cumsum([0, *map(len, result.episodes(result.path))])
    aside = [
        [firsts[x.episode] + round((t - result.start) * rate) for t in (x.start, x.stop)] for x in result.set_aside
    ]
    for start, stop in aside:
        corrected[start:stop] = np.nan
    levels = range(len(amplitudes) if len(amplitudes) > 1 else 0)
    rows = -(-(len(levels) + 1) // COLUMNS)
    columns = max(-(-(len(levels) + 1) // rows), 2)
    # Margins are fixed, since a layout engine draws the figure twice.
    drawing = Figure(figsize=(13, height := 5.6 + 2.7 * rows))
    margins = {"left": 0.06, "right": 0.985, "bottom": 0.55 / height, "top": 1 - 0.7 / height}
    grid = drawing.add_gridspec(2 + rows, columns, hspace=0.45, wspace=0.07 * columns, **margins)
    whole, close = drawing.add_subplot(grid[0, :]), drawing.add_subplot(grid[1, :])
    panels = [drawing.add_subplot(grid[2 + i // columns, i % columns]) for i in range(len(levels) + 1)]
    drawing.suptitle(title, y=1 - 0.1 / height, parse_math=False)

    times, span = result.start + np.arange(len(raw)) / rate, _close_up(result, firsts)
    _trace(whole, times, raw, DATA, "recording")
    stride = max(len(raw) // PIXELS, 1)
    lines = whole.plot(times[::stride], drift[::stride, None] + amplitudes, color=BASELINE, lw=0.9)
    lines[0].set_label("levels, with the drift")
    whole.axvspan(*times[span][[0, -1]], color=FIT, alpha=0.25, label="close-up")
    if aside:
        ranges = [(times[start], (stop - start) / rate) for start, stop in aside]
        whole.broken_barh(
            ranges, (0, 1), transform=whole.get_xaxis_transform(), color=ASIDE, alpha=0.4, label="set aside"
        )
        # A fault may be a hundred times the size of the events.
        kept = np.append(raw[~np.isnan(corrected)], amplitudes)
        whole.set_ylim(kept.min() - np.ptp(kept) / 3, kept.max() + np.ptp(kept) / 3)
    _trace(close, times[span], corrected[span], DATA, "less drift and hum")
    if (width := round(result.detection_limit * rate / 4)) > 2 * result.rise_time * rate:
        _trace(close, times[span], sampling.running_mean(corrected[span], width), SMOOTHED, f"mean of {width} samples")
    ideal = np.where(np.isnan(corrected[span]), np.nan, amplitudes[path[span]])
    _trace(close, times[span], ideal, FIT, "idealisation", drawstyle="steps-mid")
    for axes in whole, close:
        axes.set_ylabel(label, parse_math=False)
        axes.set_xlabel("Time, s" + (", episodes end to end" if result.events.episode.any() else ""))
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=4, frameon=False, borderaxespad=0)

    _amplitudes(panels[0], corrected[~np.isnan(corrected)], amplitudes, scale * result.noise, result.occupancy)
    panels[0].set_xlabel(label, parse_math=False)
    for k in levels:
        _dwells(panels[k + 1], result, k)
    return drawing


def records(rates: Rates, *, title: str = "") -> Figure:
    """A row for each record: the dwell times at each level under the fitted curve, and the lengths of any bursts."""
    rows, columns = len(rates.records), len(rates.dwells) + any(x.bursts for x in rates.records)
    drawing = Figure(figsize=(width := 4.3 * columns, height := 0.6 + 3 * rows))
    margins = {"left": 0.8 / width, "right": 0.985, "bottom": 0.55 / height, "top": 1 - 0.9 / height}
    grid = drawing.add_gridspec(rows, columns, hspace=0.55, wspace=0.25, **margins)
    drawing.suptitle(title, y=1 - 0.1 / height, parse_math=False)
    for row, record in enumerate(rates.records):
        name = f"Record {row + 1}" + ("" if record.concentration is None else f", {record.concentration:g} M")
        for level, dwells in enumerate(record.dwells):
            axes = drawing.add_subplot(grid[row, level])
            axes.set_title(f"{name}\nLevel {level}{'' if level else ', closed'}: {dwells.observed.sum()} events")
            _against_the_scheme(axes, dwells, DATA, fill=True)
            _as_dwell_times(axes, "Dwell time, ms")
        if record.bursts and len(lengths := 1e3 * record.bursts.duration[record.bursts.complete]):
            axes = drawing.add_subplot(grid[row, -1])
            axes.set_title(f"{name}\n{len(lengths)} bursts, parted by over {1e3 * record.bursts.critical_time:.3g} ms")
            edges = 1e3 * adequacy.edges_for(lengths / 1e3, record.dead_time, 0.0)
            _histogram(axes, edges, np.histogram(lengths, edges)[0], DATA, "complete")
            _as_dwell_times(axes, "Burst length, ms")
    return drawing


def _close_up(result: Idealization, firsts: np.ndarray) -> slice:
    """A stretch short enough for its events to show, with as many levels as any, and a typical number of events."""
    found, count, total = result.events, len(result.amplitudes), int(firsts[-1])
    starts = firsts[found.episode] + found.start
    briefer = np.median(np.minimum(found.length[1:], found.length[:-1])) if len(starts) > 1 else total
    width = int(min(ZOOM * briefer, SHOWN * found.length.mean(), total))
    lefts = np.clip(starts - width // 10, 0, total - width)
    first, last = np.searchsorted(starts, lefts, "right") - 1, np.searchsorted(starts, lefts + width)
    seen = np.cumsum(np.vstack([np.zeros(count, bool), found.level[:, None] == np.arange(count)]), 0)
    variety, events = (seen[last] > seen[np.maximum(first, 0)]).sum(1), last - first
    left = lefts[np.lexsort((abs(events - np.quantile(events, 0.7)), -variety))[0]]
    return slice(left, left + width)


def _trace(axes: Axes, times: np.ndarray, y: np.ndarray, color: str, label: str, drawstyle: str = "default") -> None:
    """A long trace is drawn as the extremes within each pixel, which looks the same."""
    if (size := len(y) // PIXELS) > 2:
        edges = np.arange(0, len(y), size)
        times, y = times[edges].repeat(2), np.stack([f.reduceat(y, edges) for f in (np.fmin, np.fmax)], 1).ravel()
    axes.plot(times, y, lw=0.9, color=color, label=label, drawstyle=drawstyle)
    axes.margins(x=0)


def _amplitudes(axes: Axes, y: np.ndarray, mean: np.ndarray, noise: np.ndarray, occupancy: np.ndarray) -> None:
    counts, edges = np.histogram(y, 120, ((mean - 4.5 * noise).min(), (mean + 4.5 * noise).max()))
    parts = len(y) * occupancy * np.diff(special.ndtr((edges[:, None] - mean) / noise), axis=0)
    axes.stairs(counts, edges, fill=True, color=DATA)
    axes.plot((edges[1:] + edges[:-1]) / 2, parts, color=BASELINE, lw=0.7)
    axes.plot((edges[1:] + edges[:-1]) / 2, parts.sum(1), color=FIT)
    axes.set(title="Amplitudes", ylabel="Samples", yscale="log", ylim=(0.5, 2 * counts.max(initial=1)))


def _dwells(axes: Axes, result: Idealization, level: int) -> None:
    found, step = result.events, 1e3 / result.sample_rate
    lengths = found.length[(found.level == level) & found.complete]
    axes.set_title(f"Level {level}{', closed' if level == result.closed else ''}: {len(lengths)} events")
    if not len(lengths):
        axes.set(xticks=[], yticks=[])
        return
    edges = adequacy.log_bins(lengths.min(), lengths.max()) - 0.5
    _histogram(axes, step * edges, np.histogram(lengths, edges)[0], DATA, "all")
    if isinstance(result.model, jh.HSMM):
        chances = np.asarray(result.model.durations.probabilities(int(edges[-1])), float)[level]
        ending = np.diff(chances.cumsum()[edges.astype(int)])
        _curve(axes, step * edges, ending * len(lengths) / ending.sum(), "model")
    elif result.rates.dwells:
        # The scheme is judged on the events that are certain to be found, each with any briefer ones inside it.
        _against_the_scheme(axes, result.rates.dwells[level], SMOOTHED, fill=False)
    _as_dwell_times(axes, "Dwell time, ms")


def _against_the_scheme(axes: Axes, dwells: Dwells, color: str, fill: bool) -> None:
    bins = np.flatnonzero(dwells.observed).max(initial=0) + 3
    edges = 1e3 * dwells.edges[: bins + 1]
    _histogram(axes, edges, dwells.observed[:bins], color, "resolved", fill)
    _curve(axes, edges, dwells.expected[:bins], "model" if dwells.fits else "model: no fit")


def _as_dwell_times(axes: Axes, label: str) -> None:
    """Sigworth and Sine's axes, on which each exponential peaks at its time constant."""
    axes.legend(frameon=False, fontsize="small", handlelength=1, loc="upper right")
    axes.set_yscale("function", functions=(lambda x: np.sqrt(np.maximum(x, 0)), np.square))
    axes.set(xscale="log", xlabel=label, ylabel="Events (square-root scale)", ylim=(0, 1.5 * axes.dataLim.y1 or 1))
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}" if 1e-3 < x < 1e4 else f"1e{np.log10(x):.0f}")
    axes.xaxis.set_minor_formatter(NullFormatter())


def _histogram(axes: Axes, edges: np.ndarray, counts: np.ndarray, color: str, label: str, fill: bool = True) -> None:
    axes.stairs(_per_bin(edges, counts), edges, fill=fill, color=color, label=label)


def _curve(axes: Axes, edges: np.ndarray, counts: np.ndarray, label: str) -> None:
    axes.plot(np.sqrt(edges[1:] * edges[:-1]), _per_bin(edges, counts), color=FIT, label=label)


def _per_bin(edges: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A bin holds whole lengths, so its count is scaled to the nominal width in the logarithm."""
    return counts / (np.diff(np.log10(edges)) * adequacy.BINS_PER_DECADE)
