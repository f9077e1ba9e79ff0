"""Random effects and penalised splines: Gaussian penalties whose variances the data choose."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import parameters
from jaxhmm._utils import checks, progress
from jaxhmm._utils.checks import Numbers
from jaxhmm.backends import Name
from jaxhmm.fit import gradient, lbfgs, restarts, stopping
from jaxhmm.fit.coordinates import Chart, flatten
from jaxhmm.fit.curvature import Curvature
from jaxhmm.fit.dataset import Batches, Dataset
from jaxhmm.fit.frozen import Frozen, leaf_names
from jaxhmm.fit.marginal import Block, Marginal
from jaxhmm.fit.objective import Objective, Penalty, Tree, read_starts
from jaxhmm.fit.record import Record
from jaxhmm.fit.result import Fit, Variance
from jaxhmm.models import Model

INNER_ITERATIONS = 1000
USUAL_PASSES = 500  # over the data in all the rounds, which is how much compiling the fit is worth
STRIDE = 4.0  # the most that the logarithm of a variance moves in one round


def fit_laplace[Fitted: Model](
    start: Tree,
    y: Numbers | Batches,
    lengths: Numbers | None = None,
    *,
    build: Callable[[Tree], Fitted],
    random: str | Iterable[str] | Mapping[str, Numbers | None],
    inputs: Numbers | None = None,
    allowed: Numbers | None = None,
    weights: Numbers | None = None,
    penalty: Penalty | None = None,
    max_iterations: int = 30,
    tolerance: float = 1e-4,
    frozen: Frozen = (),
    progress_bar: bool | None = None,
    backend: Name = "auto",
) -> Fit[Fitted]:
    """Fit parameters of which some are Gaussian, such as random effects or a spline's, and estimate their variances.

    Each round fits the parameters with the variances held, takes a Hessian, and moves the variances towards the
    maximum of the Laplace approximation to their likelihood. So a round takes two passes for each parameter.

    Args:
        start: The parameters for `build`, or a list of such starts.
        random: The names of the Gaussian parameters, each an array (..., m). The m entries along the last axis are
            independent, with mean 0 and one variance v. Or a mapping from each name to None for that, or to a matrix S
            (m, m), such as a `Spline.penalty`, for the penalty b S b / 2v. Other axes have a v for each index.
        max_iterations: The most rounds.
        tolerance: Stop when about this many nats are left to gain.
        y, lengths, build, inputs, allowed, weights, penalty, frozen, progress_bar, backend: As for `fit_gradient`.

    Returns:
        A fit like that of `fit_gradient` with `build`, and `.variances`: each name's estimate and 95% interval.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> y = rng.normal(rng.normal(5, 2, (12, 1)), 1, (12, 30))  # each sequence has its own level
        >>> which = np.tile(np.eye(12)[:, None], (1, 30, 1))
        >>> def build(p):
        ...     return jh.HMM([1], [[1]], jh.emissions.Regression(p["mean"], p["levels"], 1.0))
        >>> start = {"mean": [0.0], "levels": np.zeros((1, 12))}
        >>> variance = jh.fit_laplace(start, y, inputs=which, build=build, random="levels").variances["levels"]
        >>> bool(variance.lower[0] < 4 < variance.upper[0])
        True
    """
    stopping.check(max_iterations, tolerance)
    if tolerance is None:
        raise ValueError("tolerance must be a number of nats, since each round fits until it converges")
    starts = read_starts(start)
    objective = Objective(frozen, None, build, penalty).pinned(starts[0])
    data = Dataset(objective.model(starts[0]), y, lengths, inputs, allowed, backend, weights)
    terms, wide = _read_terms(random, starts[0]), data.in_float64

    def climb(start: Tree, dataset: Dataset) -> Fit[Fitted]:
        chart = Chart.of(start, dataset, objective)
        units, logs, basis = _Units(terms, chart), np.zeros(sum(term.count for term in terms)), None
        for _ in progress.track(range(max_iterations), max_iterations, "variances", progress_bar):
            penalised = dataclasses.replace(objective, penalty=units.penalty(logs, objective.penalty))
            chart = dataclasses.replace(chart, penalty=penalised.penalty)
            record = Record(dataset, INNER_ITERATIONS, tolerance, False, later=USUAL_PASSES)
            lbfgs.ascend(chart, dataset, record, basis)
            fit = gradient.concluded(chart, record, penalised)
            chart = dataclasses.replace(chart, origin=fit.parameters)
            curvature = Curvature.at(chart, dataset, False)
            slope = flatten(chart.evaluate(chart.zeros(), dataset).gradient)[curvature.chosen]
            marginal = Marginal(units.blocks(curvature), logs, slope, curvature.information)
            logs, gain = marginal.best(logs - STRIDE, logs + STRIDE)
            if settled := gain <= tolerance:
                break
            basis = curvature.whitening(marginal.penalised(logs) / dataset.count)
        if not settled:
            message = f"stopped at max_iterations={max_iterations} before the variances settled"
        else:
            message = f"the variances settled, and the last round {fit.message}"
        fit = dataclasses.replace(fit, converged=settled and fit.converged, message=message)
        return gradient.examined(dataclasses.replace(fit, variances=units.variances(marginal)), curvature)

    if len(starts) > 1:  # fits with differing variances cannot be ranked, so the starts race with the first ones
        with wide.scope():
            units = _Units(terms, Chart.of(starts[0], wide, objective))
            first = units.penalty(np.zeros(sum(term.count for term in terms)), objective.penalty)
        racing = dataclasses.replace(objective, penalty=first)
        starts = [
            restarts.best_fit(gradient.climber(racing, INNER_ITERATIONS, tolerance), starts, wide, racing).parameters
        ]
    return restarts.best_fit(climb, starts, data, objective, in_float64=True)


@dataclasses.dataclass(frozen=True)
class _Term:
    """One of the `random` parameters."""

    name: str
    shape: tuple[int, ...]  # of its variances
    structure: np.ndarray
    rank: int

    @property
    def count(self) -> int:
        return int(np.prod(self.shape))

    def rows(self, tree: Tree) -> np.ndarray:
        """(count, m) its entries in a tree that is shaped like the parameters."""
        return _by_name(tree)[self.name].reshape(self.count, -1)


class _Gaussian(eqx.Module):
    """The penalty of the random parameters, with that of the user."""

    precisions: dict[str, np.ndarray]  # (count, m, m)
    other: Penalty | None

    def __call__(self, values: Tree) -> Array:
        total, arrays = jnp.asarray(0.0 if self.other is None else self.other(values)), _by_name(values)
        for name, precision in self.precisions.items():
            rows = arrays[name].reshape(precision.shape[:2])
            total += (rows[:, :, None] * precision * rows[:, None]).sum() / 2
        return total


class _Units:
    """Converts between the user's parameters and a chart's coordinates, in which `Marginal` works.

    There, a log-precision of 0 gives the coefficients a variance of about one natural unit.
    """

    def __init__(self, terms: list[_Term], chart: Chart):
        self.terms, self.edges = terms, np.cumsum([term.count for term in terms])[:-1]
        for term in terms:
            if _by_name(chart.free)[term.name] is not True:
                raise ValueError(f"{term.name} is random, so it cannot be frozen")
        self.natural = np.concatenate([(x.rows(chart.scale) ** 2 * x.structure.diagonal()).mean(1) for x in terms])

    def penalty(self, logs: np.ndarray, other: Penalty | None) -> _Gaussian:
        each = zip(self.terms, np.split(np.exp(logs) / self.natural, self.edges), strict=True)
        return _Gaussian({term.name: np.multiply.outer(x, term.structure) for term, x in each}, other)

    def blocks(self, curvature: Curvature) -> list[Block]:
        chart, blocks = curvature.chart, []
        leaves, structure = jax.tree.flatten(chart.zeros())
        firsts = np.cumsum([0, *(x.size for x in leaves)])
        numbered = jax.tree.unflatten(structure, [firsts[i] + np.arange(x.size) for i, x in enumerate(leaves)])
        for term, natural in zip(self.terms, np.split(self.natural, self.edges), strict=True):
            for numbers, values, scale, unit in zip(
                *map(term.rows, (numbered, chart.origin, chart.scale)), natural, strict=True
            ):
                places = np.searchsorted(curvature.chosen, numbers)
                blocks.append(Block(places, values / scale, term.structure * np.outer(scale, scale) / unit, term.rank))
        return blocks

    def variances(self, marginal: Marginal) -> dict[str, Variance]:
        logs = np.array([[x, marginal.limit(j, 1), marginal.limit(j, -1)] for j, x in enumerate(marginal.at)])
        each = zip(self.terms, np.split(self.natural[:, None] * np.exp(-logs), self.edges), strict=True)
        return {term.name: Variance(*(x.reshape(term.shape) for x in found.T)) for term, found in each}


def _read_terms(random: str | Iterable[str] | Mapping[str, Numbers | None], start: Tree) -> list[_Term]:
    given = random if isinstance(random, Mapping) else dict.fromkeys([random] if isinstance(random, str) else random)
    if not given:
        raise ValueError("random names no parameter; without any, use fit_gradient")
    arrays = {name: x for name, x in _by_name(start).items() if eqx.is_inexact_array(x)}
    within_parts = {id(x) for part in parameters.parts(start) for x in jax.tree.leaves(part)}
    terms = []
    for name, matrix in given.items():
        if name not in arrays:
            raise ValueError(f"random names {name!r}, but the parameters are {', '.join(arrays)}")
        if id(arrays[name]) in within_parts or not arrays[name].ndim or not arrays[name].size:
            raise ValueError(
                f"{name} is random, so it must be an array with at least one axis, outside any model or family"
            )
        *shape, size = arrays[name].shape
        label = f"random[{name!r}]"
        structure = np.eye(size) if matrix is None else np.asarray(checks.numbers(label, matrix), float)
        checks.shape(label, structure, (size, size))
        checks.require(label, structure, np.isfinite(structure), "be finite")
        slack = 1e-6 * abs(structure).max()
        if not slack or abs(structure - structure.T).max() > slack or np.linalg.eigvalsh(structure)[0] < -slack:
            raise ValueError(f"{label} must be symmetric and positive semi-definite, and not all 0")
        sizes, directions = np.linalg.eigh(structure)
        kept = sizes > 1e-7 * sizes[-1]  # what rounding leaves of a 0 would count, once the variance is small
        exact = directions[:, kept] * sizes[kept] @ directions[:, kept].T
        terms.append(_Term(name, tuple(shape), exact, int(kept.sum())))
    return terms


def _by_name(tree: Tree) -> dict[str, Tree]:
    return dict(zip(leaf_names(tree), jax.tree.leaves(tree), strict=True))
