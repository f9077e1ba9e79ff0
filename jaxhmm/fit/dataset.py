"""The data of a fit, cut into pieces once."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxhmm import checks, parameters
from jaxhmm.models import Model, data, pieces


class Dataset:
    """Checked observations, with the summaries that fitters need.

    Attributes:
        observed: The observations that are not missing, (N, *event).
        spread: Their variance, which sets the floor of a state's.
    """

    def __init__(self, model: Model, y: Any, lengths: Any, inputs: Any, allowed: Any):
        shape = model.shape
        given = data.read(model.emissions, y, lengths, inputs, allowed)
        if not checks.is_concrete(model, given):
            raise TypeError("this fitter decides when to stop, so it cannot be traced; fit_online can")
        self.pieces = pieces.split(given, shape)
        self.batches = [piece.batch for piece in self.pieces]
        self.observed = np.concatenate([_observed(model, batch) for batch in self.batches] or [np.zeros(0)])
        self.dtype = checks.float_type(self.observed, *parameters.floats(model))
        with np.errstate(invalid="ignore"):
            present = ~np.isnan(self.observed)
            count = np.maximum(present.sum(0), 1)
            mean = self.observed.sum(0, np.float64, where=present) / count
            self.spread = np.asarray(np.square(self.observed - mean).sum(0, where=present) / count, self.dtype)

    def total(self, function: Callable[..., tuple[Any, Any]], shared: Any) -> tuple[np.ndarray, Any]:
        """Run `function(shared, batch)`, which gives a value for each sequence and a pytree to be summed, on each piece."""
        results = jax.device_get(pieces.each(function, shared, self.batches))
        values = np.zeros(sum(len(piece.rows) for piece in self.pieces))
        for piece, (found, _) in zip(self.pieces, results, strict=True):
            values[piece.rows] = found[: len(piece.rows)]
        return values, jax.tree.map(
            lambda *x: np.sum(x, 0, np.float64).astype(self.dtype), *(tree for _, tree in results)
        )

    def require_observations(self) -> None:
        if not len(self.observed):
            raise ValueError("y holds no observations to fit: it is empty, or all missing")


def require_possible(log_probs: np.ndarray) -> None:
    """Raise an error that names the sequences whose log-likelihood is not finite."""
    if np.isnan(log_probs).any():
        raise ValueError(f"the model gives NaN for sequence {np.isnan(log_probs).argmax()}; are its parameters valid?")
    if (impossible := np.flatnonzero(log_probs == -math.inf)).size:
        more = f", and so are {len(impossible) - 1} more" if len(impossible) > 1 else ""
        raise ValueError(
            f"sequence {impossible[0]} is impossible under the model{more}: every path through it has probability 0"
        )


def _observed(model: Model, batch: data.Batch) -> np.ndarray:
    missing = model.emissions.is_missing(batch.y)
    keep = ~missing.all(tuple(range(2, missing.ndim))) & ~checks.in_padding(batch.lengths, batch.y.shape[1])
    return batch.y.reshape(keep.size, *batch.y.shape[2:]) if keep.all() else batch.y[keep]
