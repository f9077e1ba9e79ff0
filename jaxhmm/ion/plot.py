"""One figure by which to judge an idealisation."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from scipy import special

from jaxhmm import HSMM
from jaxhmm.ion import likelihoods, sampling
from jaxhmm.ion.formats.source import PICOAMPERES
from jaxhmm.ion.gating import MOST_STEPS
from jaxhmm.ion.result import Idealization

DATA, SMOOTHED, FIT, BASELINE, ASIDE = "0.68", "0.25", "#c1272d", "#0b6aa8", "#e8a33d"
COLUMNS = 4
PIXELS = 1500
SHOWN = 40  # events in the close-up, at most
ZOOM = 150  # typical events of the briefer kind that would fill it, at most
BINS_PER_DECADE = 6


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
    drawing = Figure(figsize=(13, 5.2 + 2.6 * rows), layout="constrained")
    grid = drawing.add_gridspec(2 + rows, columns)
    whole, close = drawing.add_subplot(grid[0, :]), drawing.add_subplot(grid[1, :])
    panels = [drawing.add_subplot(grid[2 + i // columns, i % columns]) for i in range(len(levels) + 1)]
    drawing.suptitle(title, parse_math=False)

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
    axes.set(title="Amplitudes", ylabel="Samples", yscale="log", ylim=(0.5, 2 * max(counts.max(), 1)))


def _dwells(axes: Axes, result: Idealization, level: int) -> None:
    """Sigworth and Sine's axes, on which each exponential peaks at its time constant."""
    found, step = result.events, 1e3 / result.sample_rate
    lengths = found.length[(found.level == level) & found.complete]
    axes.set_title(f"Level {level}{', closed' if level == result.closed else ''}: {len(lengths)} events")
    if not len(lengths):
        axes.set(xticks=[], yticks=[])
        return
    # A bin holds whole lengths, so its count is scaled to the nominal width in the logarithm.
    decades = np.arange(np.log10(lengths.min()), np.log10(2.5 * lengths.max()), 1 / BINS_PER_DECADE)
    edges = np.unique(np.round(10**decades)).astype(int)
    widths = np.diff(np.log10(edges - 0.5)) * BINS_PER_DECADE
    axes.stairs(np.histogram(lengths, edges - 0.5)[0] / widths, step * (edges - 0.5), fill=True, color=DATA)
    if (surviving := _survival(result, level, edges - 1)) is not None:
        least = max(round(max(result.detection_limit, result.dead_time) * result.sample_rate), 1)
        first = min(int(np.searchsorted(edges, least)), len(edges) - 2)
        centres = np.sqrt((edges[1:] - 0.5) * (edges[:-1] - 0.5))
        # A long visit has fewer places in which it is complete.
        room = np.maximum(np.array([[len(x)] for x in result.episodes(result.path)]) - centres, 0).sum(0)
        expected = -np.diff(surviving) * room
        expected *= (lengths >= edges[first]).sum() / max(expected[first:].sum(), 1e-300)
        label = "model: does not fit" if not result.semi_markov and level in result.rates.misfit else "model"
        axes.plot(step * centres[first:], np.maximum(expected / widths, 0)[first:], color=FIT, label=label)
        axes.legend(frameon=False)
    axes.set_yscale("function", functions=(lambda x: np.sqrt(np.maximum(x, 0)), np.square))
    axes.set(xscale="log", xlabel="Dwell time, ms", ylabel="Events (square-root scale)", ylim=(0, None))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())


def _survival(result: Idealization, level: int, lengths: np.ndarray) -> np.ndarray | None:
    """The chance that a visit lasts more than each of `lengths`, allowing for the events that are missed."""
    if isinstance(result.model, HSMM):
        return np.exp(result.model.dynamics().duration_weights(max(lengths.max() + 1, 1024))[1][:, level])[lengths]
    if not result.rates.moves:
        return None
    dead = max(result.detection_limit + 0.5 / result.sample_rate, result.dead_time) * result.sample_rate
    stride = int(np.ceil(dead / MOST_STEPS))
    generator, coarse = (
        result.rates.generator * stride / result.sample_rate,
        np.unique([*lengths // stride, *lengths // stride + 1]),
    )
    surviving = likelihoods.survival(generator, result.rates.level, max(round(dead / stride), 1), coarse)[level]
    return np.interp(lengths / stride, coarse, surviving)
