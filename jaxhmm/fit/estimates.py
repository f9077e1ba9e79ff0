"""A fit as a table of estimates, with their errors and intervals."""

import dataclasses
import math
import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxhmm import constraints, parameters
from jaxhmm._utils.checks import Numbers
from jaxhmm.backends import Name
from jaxhmm.constraints import Constraint
from jaxhmm.fit import assessment
from jaxhmm.fit.curvature import describe_undetermined
from jaxhmm.fit.dataset import Batches
from jaxhmm.fit.frozen import entry_names
from jaxhmm.fit.objective import Objective, Tree
from jaxhmm.fit.result import Fit
from jaxhmm.models import Model

COLUMNS = ["estimate", "error", "lower", "upper"]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """What `summary` returns. It prints as a table.

    Attributes:
        table: A record array of `name`, `estimate`, `error`, `lower` and `upper`, which `pandas.DataFrame` takes.
        level: The coverage of the intervals.
        log_prob: The log-likelihood, without any prior or penalty.
        num_parameters: The number that `aic` and `bic` count.
        aic: Akaike's criterion.
        bic: The Bayesian criterion.
        notes: How the fit ended, and what the data do not determine.
    """

    table: np.recarray
    level: float
    log_prob: float
    num_parameters: float
    aic: float
    bic: float
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        width = max(map(len, self.table.name), default=0)
        heads = "estimate", "error", f"{50 - 50 * self.level:g}%", f"{50 + 50 * self.level:g}%"
        rows = [f"{name:{width}}" + "".join(f"{x:12.4g}" for x in values) for name, *values in self.table.tolist()]
        scores = (
            f"log-likelihood {self.log_prob:.3f}, {round(self.num_parameters, 1):g} parameters, "
            f"AIC {self.aic:.2f}, BIC {self.bic:.2f}"
        )
        return "\n".join([" " * width + "".join(f"{x:>12}" for x in heads), *rows, "", scores, *self.notes])


def summary(
    fit: Fit[Any] | Model,
    y: Numbers | Batches,
    lengths: Numbers | None = None,
    *,
    inputs: Numbers | None = None,
    allowed: Numbers | None = None,
    weights: Numbers | None = None,
    of: Callable[[Tree], Tree] | None = None,
    level: float = 0.95,
    progress_bar: bool | None = None,
    backend: Name = "auto",
) -> Summary:
    """The estimates of a fit, with their standard errors and Wald intervals, and its AIC and BIC.

    A positive parameter's interval is symmetric in its logarithm, and a probability's in its log-odds, so they stay
    in range. What is frozen or structurally zero is left out.

    Args:
        fit: A `Fit`, or a fitted model in which nothing was frozen.
        of: As for `standard_errors`. Its results are listed instead, in order or by the keys of a dict, with
            symmetric intervals.
        level: The coverage of the intervals.
        y, lengths, inputs, allowed, weights, progress_bar, backend: As they were for the fit.

    Returns:
        A `Summary`.

    Example:
        >>> y = [2, 1, 3, 20, 22, 18, 2, 2]
        >>> fit = jh.fit_em(jh.HMM([1, 0], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0])), y)
        >>> name, *numbers = jh.summary(fit, y).table[-1].tolist()
        >>> name, [round(x, 1) for x in numbers]
        ('emissions.rate[1]', [20.0, 2.6, 15.5, 25.8])
    """
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, got {level!r}")
    values, objective = assessment.fitted(fit, Objective())
    data, quantile = (y, lengths, inputs, allowed, backend, weights), statistics.NormalDist().inv_cdf((1 + level) / 2)
    with jax.enable_x64(True):
        curvature = assessment.curvature_of(values, objective, data, progress_bar)
        estimates, errors = curvature.estimates(of)
    rules = jax.tree.leaves(parameters.map_parameters(lambda rule, _: rule, estimates))
    each = zip(rules, jax.tree.leaves(estimates), jax.tree.leaves(errors), strict=True)
    numbers = np.concatenate([np.reshape([x, e, *_interval(rule, x, quantile * e)], (4, -1)) for rule, x, e in each], 1)
    names = np.array(entry_names(estimates, "parameters" if of is None else "value"))
    table = np.rec.fromarrays([names, *numbers], [("name", names.dtype), *((x, float) for x in COLUMNS)])
    table = table[(table.error > 0) | (of is not None)].view(np.recarray)

    notes = [fit.message] if isinstance(fit, Fit) else []
    if (unknown := curvature.undetermined()) and not getattr(fit, "undetermined", ()):
        notes.append(describe_undetermined(unknown))
    if (at_bounds := (getattr(fit, "num_parameters", None) or 0) - len(curvature.chosen)) > 0:
        notes.append(f"parameters that were fitted to exactly 0 or 1 have no error, and are not listed: {at_bounds}")
    for name, variance in (getattr(fit, "variances", None) or {}).items():
        for label, *found in zip(entry_names({name: variance.estimate}), *map(np.ravel, variance), strict=True):
            notes.append(
                "the variance of {} is {:.4g}, with a 95% interval from {:.4g} to {:.4g}".format(label, *found)
            )
    count, log_prob, observations = assessment.measure(fit, data, curvature)
    aic, bic = (cost * count - 2 * log_prob for cost in (2, math.log(observations)))
    return Summary(table, level, log_prob, count, aic, bic, tuple(notes))


def _interval(rule: Constraint, value: np.ndarray, reach: np.ndarray) -> list[np.ndarray]:
    """The ends of `value` ± `reach`, taken on a scale that has no bounds."""
    with np.errstate(all="ignore"):
        if isinstance(rule, constraints.Probability | constraints.Simplex):
            factors = [np.exp(sign * reach / (value * (1 - value))) for sign in (1, -1)]
            ends = [value / (value + (1 - value) * factor) for factor in factors]
            return [np.where(np.isnan(end), bound, end) for bound, end in enumerate(ends)]
        is_matrix = isinstance(rule, constraints.PositiveDefinite)
        positive = np.eye(value.shape[-1], dtype=bool) if is_matrix else isinstance(rule, constraints.Positive)
        return [np.where(positive, value * np.exp(sign * reach / value), value + sign * reach) for sign in (-1, 1)]
