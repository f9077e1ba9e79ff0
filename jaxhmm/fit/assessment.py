"""How sure a fit is, and how it compares with others."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxhmm import parameters
from jaxhmm._utils.checks import Numbers
from jaxhmm.backends import Name
from jaxhmm.backends.scan import Backend
from jaxhmm.fit.coordinates import Chart
from jaxhmm.fit.curvature import Curvature, describe_undetermined
from jaxhmm.fit.dataset import Batches, Dataset
from jaxhmm.fit.frozen import Frozen, num_parameters
from jaxhmm.fit.objective import Build, Objective, Penalty, Tree, read_parameters
from jaxhmm.fit.prior import Prior
from jaxhmm.fit.result import Fit
from jaxhmm.models import Model, running, sharding, tasks


def standard_errors(
    model: Fit[Any] | Model | Tree,
    y: Numbers | Batches,
    lengths: Numbers | None = None,
    *,
    inputs: Numbers | None = None,
    allowed: Numbers | None = None,
    weights: Numbers | None = None,
    frozen: Frozen = (),
    prior: Prior | None = None,
    build: Build | None = None,
    penalty: Penalty | None = None,
    of: Callable[[Tree], Tree] | None = None,
    progress_bar: bool | None = None,
    backend: Name = "auto",
) -> Tree:
    """The standard errors of fitted parameters, in their own structure, from the observed information.

    The Hessian is taken in float64, in the coordinates of `fit_gradient`, as differences of the exact gradient: two
    passes over the data for each free parameter. An error is 0 for what is frozen or structurally zero, and
    infinite for what the curvature does not bound, such as a probability that the fit drove to 0.

    Args:
        model: A `Fit`, which knows its `frozen`, `prior`, `build` and `penalty`; or a model; or parameters for `build`.
        of: A differentiable function of the model, or of the parameters for `build`. Its errors are returned instead.
        y, lengths, inputs, allowed, weights, frozen, prior, build, penalty, progress_bar, backend: As for the fit.

    Returns:
        A model or parameters whose arrays are errors, or the errors of what `of` returns.

    Example:
        >>> y = [2, 1, 3, 20, 22, 18, 2, 2]
        >>> fit = jh.fit_em(jh.HMM([1, 0], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0])), y)
        >>> jh.standard_errors(fit, y).emissions.rate.round(1).tolist()
        [0.6, 2.6]
    """
    values, objective = fitted(model, Objective(frozen, prior, build, penalty))
    with jax.enable_x64(True):
        curvature = curvature_of(values, objective, (y, lengths, inputs, allowed, backend, weights), progress_bar)
        _, errors = curvature.estimates(of)
    if objective.build is not None and (names := curvature.undetermined()):
        warnings.warn(describe_undetermined(names), stacklevel=2)
    return errors


def fitted(fit: Fit[Any] | Model | Tree, given: Objective) -> tuple[Tree, Objective]:
    """The parameters and their objective. What is `given` replaces what a `Fit` remembers."""
    if isinstance(fit, Fit):
        changes = {name: x for name, x in vars(given).items() if x is not None and not (isinstance(x, tuple) and not x)}
        given = dataclasses.replace(fit.objective or Objective(), **changes)
        fit = fit.model if fit.parameters is None else fit.parameters
    if given.build is None and not isinstance(fit, Model):
        raise TypeError(f"expected a Fit or a model, got {type(fit).__name__}; other parameters need their build=")
    return (fit if given.build is None else read_parameters(fit)), given


def curvature_of(values: Tree, objective: Objective, data: tuple[Any, ...], progress_bar: bool | None) -> Curvature:
    """Call this with x64 on. `data` are the arguments of a `Dataset`."""
    values, objective = parameters.cast(values, np.float64), objective.pinned(values)
    dataset = Dataset(objective.model(values), *data)
    return Curvature.at(Chart.of(values, dataset, objective), dataset, progress_bar)


def aic(
    fit: Fit[Any] | Model,
    y: Numbers | Batches,
    lengths: Numbers | None = None,
    *,
    inputs: Numbers | None = None,
    allowed: Numbers | None = None,
    weights: Numbers | None = None,
) -> float:
    """Akaike's criterion, 2 n - 2 log L, for n free parameters. Lower is better.

    If the fit had a `penalty`, n is the effective number of parameters, which takes a Hessian to find.

    Args:
        fit: A `Fit` knows which parameters were frozen, and which zeros were structural. For a model, all zeros are.
        y, lengths, inputs, allowed, weights: As they were for the fit.

    Returns:
        The criterion.

    Example:
        >>> y = [2, 1, 3, 20, 22, 18, 2, 2]
        >>> fit = jh.fit_em(jh.HMM([1, 0], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0])), y)
        >>> round(jh.aic(fit, y))
        45
    """
    count, log_prob, _ = measure(fit, (y, lengths, inputs, allowed, "auto", weights))
    return 2 * count - 2 * log_prob


def bic(
    fit: Fit[Any] | Model,
    y: Numbers | Batches,
    lengths: Numbers | None = None,
    *,
    inputs: Numbers | None = None,
    allowed: Numbers | None = None,
    weights: Numbers | None = None,
) -> float:
    """The Bayesian criterion, n log N - 2 log L, for N observations that are not missing.

    Args:
        fit, y, lengths, inputs, allowed, weights: As for `aic`.

    Returns:
        The criterion.

    Example:
        >>> y = [2, 1, 3, 20, 22, 18, 2, 2]
        >>> fit = jh.fit_em(jh.HMM([1, 0], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0])), y)
        >>> round(jh.bic(fit, y))
        45
    """
    count, log_prob, observations = measure(fit, (y, lengths, inputs, allowed, "auto", weights))
    return count * math.log(observations) - 2 * log_prob


def measure(
    fit: Fit[Any] | Model, data: tuple[Any, ...], curvature: Curvature | None = None
) -> tuple[float, float, float]:
    """The number of parameters, the log-likelihood, and the number of observations."""
    model, count = (fit.model, fit.num_parameters) if isinstance(fit, Fit) else (fit, num_parameters(fit))
    dataset, total = Dataset(model, *data), 0.0
    for given in dataset.groups():
        log_probs = np.ravel(sharding.to_host(running.run(tasks.infer, model, given, "auto", Backend.log_prob)))
        each = given if isinstance(given, list) else [given]
        weights = np.ravel([1 if x.weights is None else x.weights for x in each]).astype(float)
        total += float(np.sum(weights * np.where(weights > 0, log_probs, 0)))
    if isinstance(fit, Fit) and fit.objective is not None and fit.objective.penalty is not None:
        with jax.enable_x64(True):
            curvature = curvature or curvature_of(*fitted(fit, Objective()), data, None)
        return curvature.effective_parameters, total, dataset.count
    assert count is not None
    return count, total, dataset.count
