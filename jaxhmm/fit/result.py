"""What a fitter returns."""

from typing import Any

import equinox as eqx


class Fit(eqx.Module):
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
        restarts: For EM: the last log-likelihood from each starting model; -inf for one that failed.
        history: For online EM, on request: the parameters as a stack of models, over time.
    """

    model: Any
    log_probs: Any
    converged: bool = eqx.field(static=True)
    message: str = eqx.field(static=True)
    unvisited: Any
    collapsed: Any
    num_parameters: int | None = eqx.field(static=True)
    decreased: bool = eqx.field(default=False, static=True)
    history: Any = None
    restarts: Any = None

    def __repr__(self) -> str:
        return f"Fit: {self.message}\n{self.model!r}"


def describe(reason: str, unvisited: Any, collapsed: Any) -> str:
    """`reason`, followed by the numbers of any degenerate states."""
    notes = [reason]
    for mask, note in ((unvisited, "states with next to no weight"), (collapsed, "states collapsed to their floor")):
        if states := sorted({int(k) for k in mask.nonzero()[-1]}):
            notes.append(f"{note}: {', '.join(map(str, states))}")
    return "; ".join(notes)
