"""One figure by which to judge an idealisation."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from scipy import ndimage, special

from jaxhmm.ion import likelihoods
from jaxhmm.ion.formats.source import PICOAMPERES
from jaxhmm.ion.gating import MOST_STEPS
from jaxhmm.ion.idealization import Idealization
from jaxhmm.models import HSMM

DATA, SMOOTHED, FIT, BASELINE = "0.68", "0.25", "#c1272d", "#0b6aa8"
COLUMNS = 4
PIXELS = 1500
SHOWN = 40  # events in the close-up
BINS_PER_DECADE = 6


def figure(result: Idealization, *, unit: str = "", title: str = "") -> Figure:
    """The whole trace, a close-up with its idealisation, the amplitude histogram, and each level's dwell times."""
    scale, unit = (PICOAMPERES["A"], "pA") if unit == "A" else (1.0, unit)
    label = f"Current, {unit}" if unit else "Current"
    raw, drift, hum, path = (
        np.concatenate(result.episodes(x)) for x in (result.current, result.drift, result.hum, result.path)
    )
    raw, drift, corrected = scale * raw, scale * drift, scale * (raw - drift - hum)
    amplitudes = scale * result.amplitudes
    levels = range(len(amplitudes) if len(amplitudes) > 1 else 0)
    rows = -(-(len(levels) + 1) // COLUMNS)
    columns = max(-(-(len(levels) + 1) // rows), 2)
    drawing = Figure(figsize=(13, 5.2 + 2.6 * rows), layout="constrained")
    grid = drawing.add_gridspec(2 + rows, columns)
    whole, close = drawing.add_subplot(grid[0, :]), drawing.add_subplot(grid[1, :])
    panels = [drawing.add_subplot(grid[2 + i // columns, i % columns]) for i in range(len(levels) + 1)]
    drawing.suptitle(title, parse_math=False)

    span, rate = _close_up(result), result.sample_rate
    _trace(whole, raw, 0, rate, color=DATA, label="recording")
    stride = max(len(raw) // PIXELS, 1)
    lines = whole.plot(
        np.arange(0, len(raw), stride) / rate, drift[::stride, None] + amplitudes, color=BASELINE, lw=0.9
    )
    lines[0].set_label("levels, with the drift")
    whole.axvspan(span.start / rate, span.stop / rate, color=FIT, alpha=0.25, label="close-up")
    _trace(close, corrected[span], span.start, rate, color=DATA, label="less drift and hum")
    if (width := round(result.detection_limit * rate / 4)) > 2 * result.rise_time * rate:
        smooth = ndimage.uniform_filter1d(np.where(np.isnan(corrected), amplitudes[path], corrected)[span], width)
        _trace(close, smooth, span.start, rate, color=SMOOTHED, label=f"mean of {width} samples")
    ideal = np.where(np.isnan(raw[span]), np.nan, amplitudes[path[span]])
    _trace(close, ideal, span.start, rate, color=FIT, label="idealisation", drawstyle="steps-mid", zorder=3)
    for axes in whole, close:
        axes.set_ylabel(label, parse_math=False)
        axes.set_xlabel("Time, s" + (", episodes end to end" if result.events.episode.any() else ""))
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderaxespad=0)

    _amplitudes(panels[0], corrected[~np.isnan(corrected)], amplitudes, scale * result.noise, result.occupancy)
    panels[0].set_xlabel(label, parse_math=False)
    for k in levels:
        _dwells(panels[k + 1], result, k)
    return drawing


def _close_up(result: Idealization) -> slice:
    """A run of events of typical length, around a rare level if there is one."""
    found, lengths = result.events, [len(path) for path in result.episodes(result.path)]
    starts = np.append(np.cumsum([0, *lengths])[found.episode] + found.start, sum(lengths))
    count = min(SHOWN, len(found.level))
    spans = starts[count:] - starts[:-count]
    seen = np.cumsum(
        np.vstack([np.zeros(len(result.noise), bool), found.level[:, None] == np.arange(len(result.noise))]), 0
    )
    variety = (seen[count:] > seen[:-count]).sum(1)
    first = np.lexsort((abs(spans - np.quantile(spans, 0.4)), -variety))[0]
    return slice(starts[first], starts[first + count])


def _trace(axes: Any, y: np.ndarray, start: int, rate: float, **style: Any) -> None:
    """A long trace is drawn as the extremes within each pixel, which looks the same."""
    times, size = (start + np.arange(len(y))) / rate, len(y) // PIXELS
    if size > 2:
        edges = np.arange(0, len(y), size)
        times, y = times[edges].repeat(2), np.stack([f.reduceat(y, edges) for f in (np.fmin, np.fmax)], 1).ravel()
    axes.plot(times, y, lw=0.9, **style)
    axes.margins(x=0)


def _amplitudes(axes: Any, y: np.ndarray, mean: np.ndarray, noise: np.ndarray, occupancy: np.ndarray) -> None:
    counts, edges = np.histogram(y, 120, ((mean - 4.5 * noise).min(), (mean + 4.5 * noise).max()))
    parts = len(y) * occupancy * np.diff(special.ndtr((edges[:, None] - mean) / noise), axis=0)
    axes.stairs(counts, edges, fill=True, color=DATA)
    axes.plot((edges[1:] + edges[:-1]) / 2, parts, color=BASELINE, lw=0.7)
    axes.plot((edges[1:] + edges[:-1]) / 2, parts.sum(1), color=FIT)
    axes.set(title="Amplitudes", ylabel="Samples", yscale="log", ylim=(0.5, 2 * max(counts.max(), 1)))


def _dwells(axes: Any, result: Idealization, level: int) -> None:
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
        axes.plot(step * centres[first:], np.maximum(expected / widths, 0)[first:], color=FIT, label="model")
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
