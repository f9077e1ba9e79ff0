"""The observed information at a fit: what the data determine, and how well."""

import dataclasses
import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm._utils import progress
from jaxhmm.fit.coordinates import Chart, flatten, unflatten
from jaxhmm.fit.dataset import Dataset, require_possible
from jaxhmm.fit.frozen import entry_names, independent
from jaxhmm.fit.objective import Tree

STEP = 1e-4  # of central differences, which leaves a relative error near 1e-8
FLAT = 1e-3  # a curvature below this is an error of over 30 natural units, such as log-odds
MOST_PARAMETERS = 10_000
MOST_NAMED = 12


@dataclasses.dataclass(frozen=True)
class Curvature:
    """Minus the Hessian of a fit's objective, in the n free coordinates of a float64 chart.

    Attributes:
        chosen: (n,) their places among the chart's flattened offsets.
        information: (n, n) that of the likelihood, the prior and the penalty together.
        imposed: (n, n) the part of it that the prior and the penalty bring.
    """

    chart: Chart
    chosen: np.ndarray
    information: np.ndarray
    imposed: np.ndarray

    @classmethod
    def at(cls, chart: Chart, dataset: Dataset, progress_bar: bool | None = None) -> Curvature:
        """At the chart's origin, by differences of the exact gradient: two passes over the data for each parameter."""
        zeros, chosen = chart.zeros(), np.flatnonzero(flatten(independent(chart.origin, chart.free)))
        count, size = len(chosen), len(flatten(zeros))
        if count > MOST_PARAMETERS:
            raise ValueError(f"standard errors take up to {MOST_PARAMETERS} free parameters, got {count}; freeze some")

        def gradients(index: np.integer, step: float) -> np.ndarray:
            offsets = unflatten(step * (np.arange(size) == index), zeros)
            point = chart.evaluate(offsets, dataset, 2 * count)
            require_possible(point.log_probs)
            return np.stack([flatten(point.gradient), flatten(chart.prior_terms(offsets)[1])])[:, chosen]

        rows = [
            gradients(i, -STEP) - gradients(i, STEP) for i in progress.track(chosen, count, "Hessian", progress_bar)
        ]
        both = np.reshape(rows, (count, 2, count)).swapaxes(0, 1) / (2 * STEP)
        if not np.isfinite(both).all():
            raise ValueError("the gradient is not finite beside these parameters, so they have no standard errors")
        information, imposed = (both + both.swapaxes(1, 2)) / 2
        if chart.build is not None:
            # Along a curved ridge, such as that of a product, what is left of the gradient would pass for curvature.
            effects = np.concatenate([chart.sensitivities(count + 8)[:, chosen], imposed * FLAT])
            _, sizes, directions = np.linalg.svd(effects, full_matrices=False)
            idle = directions[sizes <= 1e-9 * sizes.max(initial=0)]
            keep = np.eye(count) - idle.T @ idle
            information = keep @ information @ keep
        return cls(chart, chosen, information, imposed)

    @functools.cached_property
    def _spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        values, vectors = np.linalg.eigh(self.information)
        return values, vectors

    @property
    def is_maximum(self) -> bool:
        curvatures = self._spectrum[0]
        return bool(curvatures.min(initial=0) >= -max(10 * FLAT, 1e-7 * curvatures.max(initial=0)))

    @property
    def covariance(self) -> np.ndarray:
        """(n, n) the inverse of the information, within the directions that it bounds."""
        curvatures, directions = self._spectrum
        bounded = curvatures >= FLAT
        return directions[:, bounded] / curvatures[bounded] @ directions[:, bounded].T

    @property
    def effective_parameters(self) -> float:
        """n, less what the prior and the penalty take away: the trace of the covariance times their information."""
        return len(self.chosen) - float(np.sum(self.covariance * self.imposed))

    def whitening(self, information: np.ndarray) -> np.ndarray:
        """(offsets, n) steps along which this (n, n) information is 1, or less where it is next to none."""
        curvatures, directions = np.linalg.eigh(information)
        basis = np.zeros((len(flatten(self.chart.zeros())), len(self.chosen)))
        basis[self.chosen] = directions / np.sqrt(np.maximum(curvatures, FLAT))[None]
        return basis

    def undetermined(self) -> tuple[str, ...]:
        """The names of the parameters that can change, alone or together, with no change in the objective."""
        curvatures, directions = self._spectrum
        shares = (directions[:, abs(curvatures) < FLAT] ** 2).sum(1)
        names = entry_names(self.chart.origin)
        return tuple(names[i] for i in self.chosen[shares > 1e-4])

    def estimates(self, of: Callable[[Tree], Tree] | None = None) -> tuple[Tree, Tree]:
        """The parameters, or a function of them, and their standard errors by the delta method."""
        if not self.is_maximum:
            raise ValueError(
                "the model is not at a maximum of the likelihood, where standard errors are defined; fit it further"
            )
        (curvatures, directions), zeros = self._spectrum, self.chart.zeros()
        flat = curvatures < FLAT

        def quantities(free: Array) -> tuple[Tree, Tree]:
            values = self.chart.values(unflatten(jnp.asarray(flatten(zeros)).at[self.chosen].set(free), zeros))
            with jax.numpy_dtype_promotion("standard"):
                found = eqx.filter(values if of is None else of(values), eqx.is_inexact_array)
            return found, found

        def error(jacobian: np.ndarray) -> np.ndarray:
            squares = (jacobian @ directions) ** 2
            unbounded = squares[..., flat].sum(-1) > 1e-4 * squares.sum(-1)
            return np.where(unbounded, np.inf, np.sqrt((squares[..., ~flat] / curvatures[~flat]).sum(-1)))

        jacobians, values = jax.device_get(jax.jit(jax.jacfwd(quantities, has_aux=True))(np.zeros(len(self.chosen))))
        return values, jax.tree.map(error, jacobians)


def describe_undetermined(names: tuple[str, ...]) -> str:
    more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return (
        f"the data do not determine {', '.join(names[:MOST_NAMED])}{more}: other values fit as well, so the "
        "parametrisation is not identifiable there. Freeze, remove or penalise what is redundant"
    )
