"""Plots of one sequence and of fits. Each draws on `ax`, or on a new figure, and returns the axes."""

from typing import Any

import equinox as eqx
import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxhmm._utils import checks
from jaxhmm.fit import Fit
from jaxhmm.models import HSMM, Model, segments

MOST_IN_LEGEND = 10


def states(y: Any, path: Any, *, time: Any = None, ax: Axes | None = None) -> Axes:
    """The observations, on bands of colour for their states.

    Args:
        y: (T,) or (T, E).
        path: States (T,), or a result of `viterbi`.
        time: (T,) the positions along the horizontal axis.
        ax: Where to draw. The default is a new figure.

    Returns:
        The axes.

    Example:
        >>> axes = jh.plot.states([0.1, 0.3, 2.0], [0, 0, 1])
    """
    y, path = np.asarray(y), np.asarray(getattr(path, "path", path))
    checks.shape("path", path, y.shape[:1])
    ax, time, table = _axes(ax), _time(time, len(y)), segments(path)
    edges = np.interp(np.arange(len(y) + 1) - 0.5, np.arange(len(y)), time)
    for state in np.unique(table.state):
        own = table[table.state == state]
        spans = np.stack([edges[own.start], edges[own.stop] - edges[own.start]], 1).tolist()
        ax.broken_barh(
            spans,
            (0, 1),
            transform=ax.get_xaxis_transform(),
            color=f"C{state}",
            alpha=0.3,
            lw=0,
            label=f"state {state}",
        )
    ax.plot(time, y, color="0.15", linewidth=0.7)
    ax.set(xlabel="time", ylabel="observation", xmargin=0)
    return _legend(ax)


def posterior(probabilities: Any, *, time: Any = None, ax: Axes | None = None) -> Axes:
    """Stacked probabilities of the states.

    Args:
        probabilities: (T, K), or a result of `posterior` or `filter`.
        time: (T,) the positions along the horizontal axis.
        ax: Where to draw. The default is a new figure.

    Returns:
        The axes.

    Example:
        >>> axes = jh.plot.posterior([[0.9, 0.1], [0.4, 0.6]])
    """
    values = np.asarray(getattr(probabilities, "states", probabilities))
    checks.shape("probabilities", values, ("T", "K"))
    ax, own = _axes(ax), range(values.shape[1])
    ax.stackplot(
        _time(time, len(values)),
        values.T,
        labels=[f"state {k}" for k in own],
        colors=[f"C{k}" for k in own],
        step="mid",
        alpha=0.7,
        lw=0,
    )
    ax.set(xlabel="time", ylabel="probability", xmargin=0, ylim=(0, 1))
    return _legend(ax)


def durations(model: Model, path: Any = None, *, longest: int | None = None, ax: Axes | None = None) -> Axes:
    """Each state's distribution of durations as a line, over a histogram of complete segments.

    Args:
        model: An HSMM, or an HMM whose transitions do not vary.
        path: The segments to count, in any form that `segments` takes.
        longest: Where the horizontal axis ends.
        ax: Where to draw. The default is a new figure.

    Returns:
        The axes.

    Example:
        >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
        >>> axes = jh.plot.durations(model)
    """
    if not isinstance(model, HSMM) and model.varying:
        raise ValueError("an HMM whose transitions vary has no distribution of durations")
    table = None if path is None else segments(path)
    if table is not None:  # a sequence's first and last segments may be cut short
        table = table[(np.diff(table.sequence, prepend=-1) == 0) & (np.diff(table.sequence, append=-1) == 0)]
    seen = 0 if table is None else int(np.quantile(table.length, 0.995)) if len(table) else 0
    stay: Any = (
        None
        if isinstance(model, HSMM)
        else np.exp(np.diagonal(model.dynamics().log_transitions).astype(float))[:, None]
    )
    usual = model.durations.limits.max() if isinstance(model, HSMM) else 4 / max(1 - np.max(stay), 1e-3)
    steps = np.arange(1, (longest or max(seen or int(usual), 10)) + 1)
    if isinstance(model, HSMM):
        laws = np.asarray(model.durations.probabilities(len(steps)))
        laws = laws[:, 1:] / np.maximum(1 - laws[:, :1], 1e-30)
    else:
        laws = (1 - stay) * stay ** (steps - 1)
    ax = _axes(ax)
    for state, law in enumerate(laws):
        if table is not None and len(own := table.length[table.state == state]):
            counts = np.bincount(own, minlength=len(steps) + 1)[steps]
            ax.stairs(counts / len(own), np.append(steps, steps[-1] + 1) - 0.5, fill=True, color=f"C{state}", alpha=0.3)
        ax.plot(steps, law, color=f"C{state}", label=f"state {state}")
    ax.set(xlabel="duration", ylabel="probability", xmargin=0)
    return _legend(ax)


def history(fit: Fit, parameter: str | None = None, *, ax: Axes | None = None) -> Axes:
    """A fit's log-likelihood by iteration, or a parameter over the steps that `fit_online(history=)` kept.

    Args:
        fit: From any fitter.
        parameter: A dotted name, such as "emissions.mean".
        ax: Where to draw. The default is a new figure.

    Returns:
        The axes.

    Example:
        >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
        >>> axes = jh.plot.history(jh.fit_em(model, [0, 1, 8, 9]))
    """
    ax = _axes(ax)
    if parameter is None and fit.restarts is None and fit.history is not None:
        parameter = "transitions"
    if parameter is None:
        ax.plot(np.arange(1, np.shape(fit.log_probs)[-1] + 1), np.transpose(fit.log_probs), marker=".")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.set(xlabel="iteration", ylabel="log-likelihood")
        return ax
    leaves = jax.tree.leaves_with_path(eqx.filter(fit.history, eqx.is_array))
    kept = {jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(x) for path, x in leaves}
    if parameter not in kept:
        raise ValueError(
            f"the fit has no history of {parameter!r}; it has {', '.join(kept) or 'none: pass history= to fit_online'}"
        )
    rank = kept["transitions"].ndim - 2  # 2 if there is a model for each stream
    values = kept[parameter].reshape(-1, *kept[parameter].shape[rank - 1 :])
    for colour, index in enumerate(np.ndindex(values.shape[2:])):
        lines = ax.plot(values[(..., *index)].T, color=f"C{colour}", linewidth=1, alpha=max(len(values) ** -0.5, 0.1))
        lines[0].set_label(f"{parameter}{list(index) or ''}")
    ax.set(xlabel="step kept", ylabel=parameter)
    return _legend(ax)


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(figsize=(8, 2.8), layout="constrained")[1] if ax is None else ax


def _time(time: Any, length: int) -> np.ndarray:
    checks.shape("time", time := np.arange(length) if time is None else np.asarray(time), (length,))
    return time


def _legend(ax: Axes) -> Axes:
    if 0 < len(ax.get_legend_handles_labels()[1]) <= MOST_IN_LEGEND:
        for line in ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False).get_lines():
            line.set_alpha(1)
    return ax
