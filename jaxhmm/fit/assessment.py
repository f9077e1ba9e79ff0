"""How sure a fit is, and how it compares with others."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import frames, parameters, progress
from jaxhmm.backends import Name
from jaxhmm.backends.scan import Backend
from jaxhmm.checks import Numbers
from jaxhmm.fit.coordinates import Chart, flatten, unflatten
from jaxhmm.fit.dataset import Batches, Dataset, require_possible
from jaxhmm.fit.frozen import Frozen, independent, num_parameters
from jaxhmm.fit.prior import Prior
from jaxhmm.fit.result import Fit
from jaxhmm.models import Model, running, sharding, tasks

STEP = 1e-4  # of central differences, which leaves a relative error near 1e-8
FLAT = 1e-3  # a curvature below this is an error of over 30 natural units, such as log-odds
MOST_PARAMETERS = 10_000


def standard_errors(
    model: Model,
    y: Numbers | Batches,
    lengths: Numbers | None = None,
    *,
    inputs: Numbers | None = None,
    allowed: Numbers | None = None,
    frozen: Frozen = (),
    prior: Prior | None = None,
    of: Callable[[Model], Any] | None = None,
    progress_bar: bool | None = None,
    backend: Name = "auto",
) -> Any:
    """The standard errors of a fitted model's parameters, in the model's structure, from the observed information.

    The Hessian is taken in float64, in the coordinates of `fit_gradient`, as differences of the exact gradient: two
    passes over the data for each free parameter. An error is 0 for what is frozen or structurally zero, and
    infinite for what the curvature does not bound, such as a probability that the fit drove to 0.

    Args:
        of: A differentiable function of the model, whose results' errors are returned instead.
        model, y, lengths, inputs, allowed, frozen, prior, progress_bar, backend: As they were for the fit.

    Returns:
        A model whose arrays are errors, or the errors of what `of` returns.

    Example:
        >>> y = [2, 1, 3, 20, 22, 18, 2, 2]
        >>> fit = jh.fit_em(jh.HMM([1, 0], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0])), y)
        >>> jh.standard_errors(fit.model, y).emissions.rate.round(1).tolist()
        [0.6, 2.6]
    """
    with jax.enable_x64(True):
        model = parameters.cast(model, np.float64)
        dataset = Dataset(model, y, lengths, inputs, allowed, backend)
        chart = Chart.around(model, dataset, frozen, prior)
        zeros = chart.zeros()
        zero = flatten(zeros)
        chosen = np.flatnonzero(flatten(independent(chart.origin, chart.free)))
        if len(chosen) > MOST_PARAMETERS:
            raise ValueError(
                f"standard errors take up to {MOST_PARAMETERS} free parameters, got {len(chosen)}; freeze some"
            )

        def gradient(index: Any, step: float) -> np.ndarray:
            point = chart.evaluate(unflatten(step * (np.arange(len(zero)) == index), zeros), dataset, 2 * len(chosen))
            require_possible(point.log_probs)
            return flatten(point.gradient)[chosen]

        def quantities(values: Array) -> Any:
            moved = frames.release(chart.model(unflatten(jnp.asarray(zero).at[chosen].set(values), zeros))[0])
            return eqx.filter(moved, eqx.is_inexact_array) if of is None else of(moved)

        rows = [
            gradient(i, -STEP) - gradient(i, STEP) for i in progress.track(chosen, len(chosen), "Hessian", progress_bar)
        ]
        information = np.reshape(rows, (len(chosen), len(chosen))) / (2 * STEP)
        jacobians = jax.device_get(jax.jit(jax.jacfwd(quantities))(zero[chosen]))

    curvatures, directions = np.linalg.eigh((information + information.T) / 2)
    if curvatures.min(initial=0) < -max(10 * FLAT, 1e-7 * curvatures.max(initial=0)):
        raise ValueError(
            "the model is not at a maximum of the likelihood, where standard errors are defined; fit it further"
        )
    flat = curvatures < FLAT

    def error(jacobian: np.ndarray) -> np.ndarray:
        squares = (jacobian @ directions) ** 2
        unbounded = squares[..., flat].sum(-1) > 1e-4 * squares.sum(-1)
        return np.where(unbounded, np.inf, np.sqrt((squares[..., ~flat] / curvatures[~flat]).sum(-1)))

    return jax.tree.map(error, jacobians)


def aic(
    fit: Fit[Any] | Model,
    y: Numbers | Batches,
    lengths: Numbers | None = None,
    *,
    inputs: Numbers | None = None,
    allowed: Numbers | None = None,
) -> float:
    """Akaike's criterion, 2 n - 2 log L, for n free parameters. Lower is better.

    Args:
        fit: A `Fit` knows which parameters were frozen, and which zeros were structural. For a model, all zeros are.
        y, lengths, inputs, allowed: As they were for the fit.

    Returns:
        The criterion.

    Example:
        >>> y = [2, 1, 3, 20, 22, 18, 2, 2]
        >>> fit = jh.fit_em(jh.HMM([1, 0], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0])), y)
        >>> round(jh.aic(fit, y))
        45
    """
    count, log_prob, _ = _measure(fit, y, lengths, inputs, allowed)
    return 2 * count - 2 * log_prob


def bic(
    fit: Fit[Any] | Model,
    y: Numbers | Batches,
    lengths: Numbers | None = None,
    *,
    inputs: Numbers | None = None,
    allowed: Numbers | None = None,
) -> float:
    """The Bayesian criterion, n log N - 2 log L, for N observations that are not missing.

    Args:
        fit, y, lengths, inputs, allowed: As for `aic`.

    Returns:
        The criterion.

    Example:
        >>> y = [2, 1, 3, 20, 22, 18, 2, 2]
        >>> fit = jh.fit_em(jh.HMM([1, 0], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0])), y)
        >>> round(jh.bic(fit, y))
        45
    """
    count, log_prob, observations = _measure(fit, y, lengths, inputs, allowed)
    return count * math.log(observations) - 2 * log_prob


def _measure(fit: Fit[Any] | Model, *arguments: Any) -> tuple[int, float, int]:
    model, count = (fit.model, fit.num_parameters) if isinstance(fit, Fit) else (fit, num_parameters(fit))
    dataset, total = Dataset(model, *arguments), 0.0
    for given in dataset.groups():
        log_probs = running.run(tasks.infer, model, given, "auto", Backend.log_prob)
        total += float(np.sum(sharding.to_host(log_probs), dtype=float))
    assert count is not None
    return count, total, dataset.count
