"""Plots of a poly(A) model, and of its scores along a sequence."""

import itertools

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Patch, PathPatch
from matplotlib.textpath import TextPath
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox, BboxTransform

from jaxhmm.polya import bases, tails
from jaxhmm.polya.model import SiteModel
from jaxhmm.polya.peaks import RADIUS, find_peaks

LONGEST = 100_000  # bases in a track
MOST_DRAWN = 6  # sites whose elements are drawn
COLOURS = {"A": "#009e73", "C": "#0072b2", "G": "#e69f00", "T": "#d55e00"}


def track(
    model: SiteModel,
    sequence: bases.Text,
    start: int = 0,
    stop: int | None = None,
    *,
    strand: str = "+",
    threshold: float | None = None,
) -> Figure:
    """The scores of one strand from `start` to `stop`, with the called sites, and the elements of the best few.

    Args:
        model: From `load`, `fit` or `calibrate`.
        sequence: A record's bases.
        start, stop: 0-based, with `stop` excluded; by default the whole record.
        strand: "+" or "-".
        threshold: The least score of a site; by default the model's own.

    Returns:
        A new figure.

    Example:
        >>> (record,) = jh.polya.read_records("examples/arabidopsis_excerpt.fa")
        >>> jh.polya.plot.track(jh.polya.load("arabidopsis"), record.sequence, 5700, 6050).savefig("site.png")
    """
    sequence = sequence if isinstance(sequence, bases.Lazy) else bases.clean(sequence, "sequence")
    threshold = model.checked_threshold(threshold)
    stop = len(sequence) if stop is None else stop
    if not 0 <= start < stop <= min(len(sequence), start + LONGEST):
        raise ValueError(f"a track shows 1 to {LONGEST:,} of the {len(sequence):,} bases, not {start} to {stop}")
    if strand not in ("+", "-"):
        raise ValueError(f"strand must be '+' or '-', got {strand!r}")
    flank = max(model.scorer.context) + RADIUS
    codes = bases.window(tails.masked(sequence), start - flank, stop + flank, strand)
    places = np.arange(start - flank, stop + flank)[:: 1 if strand == "+" else -1]
    text = bases.to_text(codes)
    scores = model.score_codes(codes)
    sites = find_peaks(scores, codes, threshold)
    sites = sites[(start <= places[sites]) & (places[sites] < stop)]
    best = sites[np.argsort(-scores[sites])[:MOST_DRAWN]]

    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(10, 4), height_ratios=(2, 1), layout="constrained")
    top.plot(places[flank:-flank], scores[flank:-flank], color="0.3", linewidth=0.6)
    top.axhline(threshold, color="0.5", linestyle="--", linewidth=0.8, label="threshold")
    top.plot(places[sites], scores[sites], "v", color="C3", label="called site")
    top.set(ylabel="log-odds of a site", xlim=(start - 0.5, stop - 0.5))
    for row, elements in enumerate(model.elements(text, best)):
        bottom.plot(places[[elements[0].start, elements[-1].stop - 1]], [row, row], color="0.6", lw=0.8, zorder=0)
        spans = [(places[first:last].min() - 0.5, last - first) for _, first, last in elements]
        bottom.broken_barh(spans, (row - 0.35, 0.7), color=[f"C{m}" for m in range(len(spans))], linewidth=0)
    bottom.set_yticks(range(len(best)), [str(place) for place in places[best]])
    bottom.set(xlabel=f"position, {strand} strand", ylabel="site", ylim=(max(len(best), 1) - 0.3, -0.7))
    bottom.ticklabel_format(axis="x", style="plain", useOffset=False)
    signals = [Patch(color=f"C{m}", label=name) for m, name in enumerate(model.names)]
    figure.legend(handles=top.get_legend_handles_labels()[0] + signals, loc="outside upper center", ncols=7)
    return figure


def learned(model: SiteModel) -> Figure:
    """A logo of each signal, and the distribution of each gap's length. These leave out any network.

    Args:
        model: From `load`, `fit` or `calibrate`.

    Returns:
        A new figure.

    Example:
        >>> jh.polya.plot.learned(jh.polya.load("maize")).savefig("maize.png")
    """
    figure = plt.figure(figsize=(12, 4.5), layout="constrained")
    upper, lower = figure.subfigures(2, squeeze=False)[:, 0]
    profiles = signal_profiles(model)
    logos = upper.subplots(1, len(profiles), sharey=True, width_ratios=[len(x) + 1 for x in profiles])
    for ax, name, profile in zip(logos, model.names, profiles, strict=True):
        logo(profile, ax).set(title=name, xticks=[])
    logos[0].set_ylabel("bits")
    panels = lower.subplots(1, len(profiles) - 1, squeeze=False)[0]
    for ax, names, gap in zip(panels, itertools.pairwise(model.names), model.weights.gaps, strict=True):
        ax.stairs(np.exp(gap), np.arange(len(gap) + 1) - 0.5, fill=True, color="0.5")
        ax.set(title=" to ".join(names), xlabel="bases in the gap", xmargin=0)
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    panels[0].set_ylabel("probability")
    return figure


def signal_profiles(model: SiteModel) -> list[np.ndarray]:
    """The bases that each signal emits, if a long stretch of the state before leads into it.

    Args:
        model: From `load`, `fit` or `calibrate`.

    Returns:
        For each signal (width, 4): the probabilities of A, C, G and T.

    Example:
        >>> jh.polya.plot.signal_profiles(jh.polya.load("arabidopsis"))[3].shape
        (2, 4)
    """
    weights, profiles = model.weights, []
    for before, signal in zip([weights.background, *weights.spacers], weights.signals, strict=True):
        contexts, rows = np.full(len(before), 1 / len(before)), []
        for table in [*[before] * 100, *signal]:
            words = contexts[:, None] * np.exp(table)
            contexts = words.reshape(4, -1).sum(0)
            rows.append(words.sum(0))
        profiles.append(np.array(rows[-len(signal) :]))
    return profiles


def logo(probs: np.ndarray, ax: Axes | None = None) -> Axes:
    """Stacks of letters, as high as each position's information in bits.

    Args:
        probs: (width, 4) probabilities of A, C, G and T.
        ax: Where to draw; by default a new figure.

    Returns:
        The axes.

    Example:
        >>> ax = jh.polya.plot.logo(np.array([[0, 0.5, 0, 0.5], [1, 0, 0, 0]]))
    """
    ax = ax or plt.subplots()[1]
    heights = probs * (2 + (probs * np.log2(np.where(probs > 0, probs, 1))).sum(1, keepdims=True))
    shapes = [TextPath((0, 0), letter, prop=FontProperties(weight="bold")) for letter in bases.LETTERS]
    for place, column in enumerate(heights):
        order = np.argsort(column)
        for base, top in zip(order, np.cumsum(column[order]), strict=True):
            box = Bbox([[place - 0.47, top - column[base]], [place + 0.47, top]])
            shape = shapes[base].transformed(BboxTransform(shapes[base].get_extents(), box))
            ax.add_patch(PathPatch(shape, color=COLOURS[bases.LETTERS[base]], linewidth=0))
    ax.margins(0, 0.03)
    ax.autoscale_view()
    return ax
