"""What a fitter returns."""

from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jax import Array

from jaxhmm.fit.objective import Objective, Tree
from jaxhmm.models import Model


class Variance(NamedTuple):
    """The variance of a `random` parameter of `fit_laplace`.

    Attributes:
        estimate: (...) where its approximate likelihood is highest.
        lower: (...) the start of a 95% profile likelihood interval; 0 if the data need no such variation.
        upper: (...) its end.
    """

    estimate: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class Fit[Fitted: Model](eqx.Module):
    """A fitted model, and how the fit went.

    Attributes:
        model: The fitted model.
        log_probs: The data's total log-likelihood at the start of each iteration. For online EM,
            that of each observation given the earlier ones, in the shape of the data.
        converged: Whether the fit stopped because no more than its tolerance was left to gain.
        message: Why it stopped, and anything that should be known about the result.
        decreased: Whether an EM iteration lowered the likelihood by more than rounding can.
        unvisited: (K,) which states got next to no weight, so that the data say nothing of them.
        collapsed: (K,) which states' spread is held at its floor.
        num_parameters: How many were free, as `aic` and `bic` count them.
        restarts: The last log-likelihood from each starting model; -inf for one that failed.
        history: For online EM, on request: the parameters as a stack of models, over time.
        parameters: With `build`, the fitted parameters, in the structure of the start.
        undetermined: With `build`, the names of those that the data do not determine.
        variances: From `fit_laplace`, a `Variance` for the name of each random parameter.
        objective: What was frozen, and the prior, `build` and `penalty`, for `standard_errors` and `aic`.
    """

    model: Fitted
    log_probs: np.ndarray
    converged: bool = eqx.field(static=True)
    message: str = eqx.field(static=True)
    unvisited: np.ndarray | Array
    collapsed: np.ndarray | Array
    num_parameters: int | None = eqx.field(static=True)
    decreased: bool = eqx.field(default=False, static=True)
    history: Fitted | None = None
    restarts: np.ndarray | None = None
    parameters: Tree = None
    undetermined: tuple[str, ...] = eqx.field(default=(), static=True)
    variances: dict[str, Variance] | None = None
    objective: Objective | None = eqx.field(default=None, static=True)

    def __repr__(self) -> str:
        return f"Fit: {self.message}\n{self.model!r}"


def describe(reason: str, unvisited: Any, collapsed: Any) -> str:
    """`reason`, followed by the numbers of any degenerate states."""
    notes = [reason]
    for mask, note in ((unvisited, "states with next to no weight"), (collapsed, "states collapsed to their floor")):
        if states := sorted({int(k) for k in mask.nonzero()[-1]}):
            notes.append(f"{note}: {', '.join(map(str, states))}")
    return "; ".join(notes)
