"""The objective of gradient methods, in unconstrained coordinates that are free of the data's units."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import frames, parameters
from jaxhmm._utils import checks
from jaxhmm._utils.compiling import Effort, compiled
from jaxhmm.backends.transforms import cotangent
from jaxhmm.constraints import Constraint, Positive, PositiveDefinite
from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.engine.lattice import Expected, Lattice
from jaxhmm.fit.dataset import Dataset
from jaxhmm.fit.frozen import Frozen, entry_names, free_mask
from jaxhmm.fit.objective import Build, Objective, Penalty, Tree, require_finite_penalty
from jaxhmm.fit.prior import Prior
from jaxhmm.frames import Frame
from jaxhmm.models import Model, tasks
from jaxhmm.models.data import Batch

PROBES = 8  # random directions from which the units of built parameters are estimated


class Point(NamedTuple):
    offsets: Any
    log_probs: np.ndarray  # of each sequence
    total: float  # with the log-prior, and less the penalty
    gradient: Any
    weight: np.ndarray  # of each state

    @property
    def fault(self) -> str:
        """What is wrong with a point at which something is not finite."""
        by_penalty = np.isfinite(self.log_probs).all() and not np.isfinite(self.total)
        return f"the {'penalty' if by_penalty else 'gradient'} was not finite"


class Chart(eqx.Module):
    """Maps any offsets to a valid model. Zero offsets give `origin`; zeros and frozen values never move.

    Attributes:
        origin: A model, or the parameters that `build` takes.
        scale: For those parameters, the step in each that moves the model by about one natural unit.
        extents: The `frames` of the data, which give a built model's coefficients their units.
    """

    origin: Tree
    free: Any
    spread: Any
    prior: Prior | None
    build: Build | None = None
    penalty: Penalty | None = None
    scale: Any = None
    extents: Any = None

    @classmethod
    def around(cls, model: Model, dataset: Dataset, frozen: Frozen, prior: Prior | None) -> Chart:
        model = parameters.cast(model, dataset.dtype)
        origin, free = frames.anchor(model, free_mask(model, frozen), *dataset.frames)
        return cls(origin, free, dataset.spread, prior and prior.checked(model))

    @classmethod
    def of(cls, start: Tree, dataset: Dataset, objective: Objective) -> Chart:
        """Around a model, or around the parameters of a `pinned` objective's `build`."""
        frozen, prior, build, penalty = objective.frozen, objective.prior, objective.build, objective.penalty
        if build is None:
            chart = dataclasses.replace(cls.around(start, dataset, frozen, prior), penalty=penalty)
        else:
            origin = jax.device_get(parameters.cast(start, dataset.dtype))
            ones = jax.tree.map(np.ones_like, eqx.filter(origin, eqx.is_inexact_array))
            chart = cls(origin, free_mask(origin, frozen), dataset.spread, None, build, None, ones, dataset.frames)
            prior = prior and prior.checked(chart.at(chart.zeros())[0])
            chart = dataclasses.replace(chart, prior=prior, penalty=penalty)
            chart = dataclasses.replace(chart, scale=chart._natural_scale())
        if penalty is not None:
            value, slope = chart.prior_terms(chart.zeros())
            require_finite_penalty(-value, flatten(slope))
        return chart

    @property
    def dtype(self) -> np.dtype:
        return checks.float_type(*parameters.floats(self.origin))

    def zeros(self) -> Any:
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), eqx.filter(self.origin, eqx.is_inexact_array))

    def values(self, offsets: Any) -> Tree:
        """The parameters at `offsets`, as the user's functions take them."""
        return frames.release(self.model(offsets)[0]) if self.build is None else self._moved(offsets)

    def model(self, offsets: Any) -> tuple[Model, Array]:
        """The model at `offsets`, and which of its states are at their floor. A built one is not held there."""
        moved = self._moved(offsets)
        if self.build is not None:
            built = parameters.cast(self.build(moved), self.dtype)
            return built, built.emissions.floored(self.spread)[1]
        emissions, collapsed = moved.emissions.floored(self.spread)
        return parameters.restore(self.origin, moved.edit(emissions=emissions), self.free), collapsed

    def lattice(self, offsets: Any, batch: Batch) -> Lattice:
        model, batch = self.model(offsets)[0], parameters.cast(batch, self.dtype)
        return tasks.lattice(model, batch, tasks.dynamics_for(model, batch))

    def at(self, offsets: Any) -> tuple[Model, Array]:
        """`model`, compiled."""
        arrays, others = _model_at(self, offsets, effort=Effort.QUICK)
        return eqx.combine(arrays, others.value)

    def values_at(self, offsets: Any) -> Tree:
        """`values`, compiled."""
        if self.build is None:
            return frames.release(self.at(offsets)[0])
        return eqx.combine(_values_at(self, offsets, effort=Effort.LEAST), self.origin)

    def log_prior(self, offsets: Any) -> Array:
        """With the penalty subtracted."""
        total = jnp.zeros((), self.dtype) if self.prior is None else self.prior.log_density(self.model(offsets)[0])
        if self.penalty is None:
            return total
        nats = jnp.asarray(self.penalty(self.values(offsets)), self.dtype)
        if nats.size != 1:
            raise ValueError(f"penalty must return one number, in nats, got shape {nats.shape}; sum it")
        return total - nats.reshape(())

    def evaluate(self, offsets: Any, dataset: Dataset, runs: float = 0) -> Point:
        """`runs` is how many more evaluations are foreseen."""
        log_probs, (gradient, weight) = jax.device_get(
            dataset.expect(self.at(offsets)[0], differentiate, (self, offsets), runs)
        )
        log_prior, slope = self.prior_terms(offsets)
        return Point(offsets, log_probs, log_probs.sum() + log_prior, jax.tree.map(np.add, gradient, slope), weight)

    def prior_terms(self, offsets: Any) -> tuple[Any, Any]:
        if self.prior is None and self.penalty is None:
            return 0.0, self.zeros()
        return jax.device_get(_prior_terms(self, offsets, effort=Effort.QUICK))

    def sensitivities(self, count: int) -> np.ndarray:
        """(count, offsets) the gradients of random combinations of a built model's parameters, in natural units."""
        rng, like = np.random.default_rng(0), parameters.floats(self.at(self.zeros())[0])

        def probe(x: Array) -> np.ndarray:  # a large array, such as a matrix for each step, counts as 16 numbers
            return np.asarray(rng.standard_normal(x.shape) / max(x.size / 16, 1) ** 0.5, x.dtype)

        probes = (list(map(probe, like)) for _ in range(count))
        return np.stack([flatten(_sensitivity(self, self.zeros(), x, effort=Effort.LEAST)[0]) for x in probes])

    def _moved(self, offsets: Any) -> Tree:
        offsets = offsets if self.scale is None else jax.tree.map(jnp.multiply, offsets, self.scale)
        return parameters.map_with_units(
            lambda rule, unit, value, offset, free: rule.move(value, offset * unit, free),
            self.origin,
            eqx.combine(offsets, self.origin),
            self.free,
        )

    def _natural_scale(self) -> Any:
        """A parameter that barely moves the model here may move it much elsewhere, so its step is capped."""
        effects = np.sqrt(np.mean(self.sensitivities(PROBES) ** 2, 0))
        if not np.isfinite(effects).all():
            name = entry_names(self.origin)[np.isfinite(effects).argmin()]
            raise ValueError(f"build has no finite derivative by {name} at its starting value; start elsewhere")
        like = parameters.floats(self.at(self.zeros())[0])
        widest = float(_sensitivity(self, self.zeros(), like, effort=Effort.LEAST)[1])
        cap = np.maximum(abs(flatten(parameters.floats(self.origin))), max(widest, 1))
        return unflatten(1 / np.maximum(effects, 1 / cap), self.scale)


class _Static(eqx.Module):
    """Carries what is not an array out of a compiled function."""

    value: Any = eqx.field(static=True)


def flatten(tree: Any) -> np.ndarray:
    """Offsets or a gradient, as one float64 vector."""
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)], dtype=float)


def unflatten(vector: Any, like: Any) -> Any:
    leaves, structure = jax.tree.flatten(like)
    edges = np.cumsum([0, *(x.size for x in leaves)])
    parts = (vector[edges[i] : edges[i + 1]].reshape(x.shape).astype(x.dtype) for i, x in enumerate(leaves))
    return jax.tree.unflatten(structure, parts)


@compiled
def differentiate(point: tuple[Chart, Any], batch: Batch, dynamics: Dynamics, found: Expected) -> tuple[Any, Array]:
    """The gradient by the offsets, which is the expected counts pulled back, and each state's weight."""
    (chart, offsets), lengths = point, batch.lengths
    made, pull = jax.vjp(lambda offsets: chart.lattice(offsets, batch)[:2], offsets)
    weights, scores = cotangent(Lattice(*made, lengths), found)
    return pull((weights, scores))[0], scores.emissions.reshape(-1, len(dynamics.log_initial)).sum(0)


@compiled
def _model_at(chart: Chart, offsets: Any) -> Any:
    arrays, others = eqx.partition(chart.model(offsets), eqx.is_array)
    return arrays, _Static(others)


@compiled
def _values_at(chart: Chart, offsets: Any) -> Tree:
    return eqx.filter(chart.values(offsets), eqx.is_array)


@compiled
def _sensitivity(chart: Chart, offsets: Any, probe: list[Array]) -> tuple[Any, Array]:
    """The gradient of `probe` times the built model's parameters in natural units, and the largest plain unit."""
    plain = [jnp.ones((), chart.dtype)]

    def framed(offsets: Any) -> Model:
        model = chart.model(offsets)[0]
        return frames.anchor(model, free_mask(model, ()), *chart.extents)[0]

    def arrays(model: Model) -> list[Array]:
        leaves = jax.tree.leaves(model, is_leaf=lambda x: isinstance(x, Frame))
        return [jnp.asarray(x) for x in leaves if eqx.is_inexact_array(x)]

    def natural_step(rule: Constraint, unit: Any, value: Array) -> Array:
        if isinstance(rule, PositiveDefinite):
            deviation = value.diagonal(0, -2, -1) ** 0.5
            return deviation[..., None] * deviation[..., None, :]
        if isinstance(rule, Positive):
            return unit * jnp.asarray(value)
        plain.append(jnp.max(jnp.asarray(unit, chart.dtype), initial=0))
        return unit * jnp.ones_like(value)

    steps, least = arrays(parameters.map_with_units(natural_step, framed(offsets))), jnp.finfo(chart.dtype).tiny ** 0.9
    weights = [jnp.where(step > least, x / step, 0) for x, step in zip(probe, steps, strict=True)]
    return jax.vjp(lambda offsets: arrays(framed(offsets)), offsets)[1](weights)[0], jnp.stack(plain).max()


@compiled
def _prior_terms(chart: Chart, offsets: Any) -> tuple[Array, Any]:
    return jax.value_and_grad(chart.log_prior)(offsets)
