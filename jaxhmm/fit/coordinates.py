"""The objective of gradient methods, in unconstrained coordinates that are free of the data's units."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import frames, parameters
from jaxhmm.backends.transforms import cotangent
from jaxhmm.compiling import Effort, compiled
from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.engine.lattice import Expected, Lattice
from jaxhmm.fit.dataset import Dataset
from jaxhmm.fit.frozen import Frozen, free_mask
from jaxhmm.fit.prior import Prior
from jaxhmm.models import Model, tasks
from jaxhmm.models.data import Batch


class Point(NamedTuple):
    offsets: Any
    log_probs: np.ndarray  # of each sequence
    total: float  # with the log-prior
    gradient: Any
    weight: np.ndarray  # of each state


class Chart(eqx.Module):
    """Maps any offsets to a valid model. Zero offsets give `origin`; zeros and frozen values never move."""

    origin: Model
    free: Any
    spread: Any
    prior: Prior | None

    @classmethod
    def around(cls, model: Model, dataset: Dataset, frozen: Frozen, prior: Prior | None) -> "Chart":
        model = parameters.cast(model, dataset.dtype)
        origin, free = frames.anchor(model, free_mask(model, frozen), *dataset.frames)
        return cls(origin, free, dataset.spread, prior and prior.checked(model))

    def zeros(self) -> Any:
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), eqx.filter(self.origin, eqx.is_inexact_array))

    def model(self, offsets: Any) -> tuple[Model, Array]:
        """The model at `offsets`, with its frames set, and which of its states are at their floor."""
        moved = parameters.map_with_units(
            lambda rule, unit, value, offset, free: rule.move(value, offset * unit, free),
            self.origin,
            eqx.combine(offsets, self.origin),
            self.free,
        )
        emissions, collapsed = moved.emissions.floored(self.spread)
        return parameters.restore(self.origin, moved.edit(emissions=emissions), self.free), collapsed

    def lattice(self, offsets: Any, batch: Batch) -> Lattice:
        model, batch = self.model(offsets)[0], parameters.cast(batch, self.origin.dtype)
        return tasks.lattice(model, batch, tasks.dynamics_for(model, batch))

    def at(self, offsets: Any) -> tuple[Model, Array]:
        """`model`, compiled."""
        return eqx.combine(_model_at(self, offsets, effort=Effort.QUICK), (self.origin, None))

    def log_prior(self, offsets: Any) -> Array:
        return (
            jnp.zeros((), self.origin.dtype) if self.prior is None else self.prior.log_density(self.model(offsets)[0])
        )

    def evaluate(self, offsets: Any, dataset: Dataset, runs: float = 0) -> Point:
        """`runs` is how many more evaluations are foreseen."""
        log_probs, (gradient, weight) = jax.device_get(
            dataset.expect(self.at(offsets)[0], differentiate, (self, offsets), runs)
        )
        log_prior, slope = self.prior_terms(offsets)
        return Point(offsets, log_probs, log_probs.sum() + log_prior, jax.tree.map(np.add, gradient, slope), weight)

    def prior_terms(self, offsets: Any) -> tuple[Any, Any]:
        return (0.0, self.zeros()) if self.prior is None else jax.device_get(_prior_terms(self, offsets))


def flatten(tree: Any) -> np.ndarray:
    """Offsets or a gradient, as one float64 vector."""
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)], dtype=float)


def unflatten(vector: Any, like: Any) -> Any:
    leaves, structure = jax.tree.flatten(like)
    edges = np.cumsum([0, *(x.size for x in leaves)])
    parts = (vector[edges[i] : edges[i + 1]].reshape(x.shape).astype(x.dtype) for i, x in enumerate(leaves))
    return jax.tree.unflatten(structure, parts)


@compiled
def differentiate(point: tuple[Chart, Any], batch: Batch, _: Dynamics, found: Expected) -> tuple[Any, Array]:
    """The gradient by the offsets, which is the expected counts pulled back, and each state's weight."""
    (chart, offsets), lengths = point, batch.lengths
    made, pull = jax.vjp(lambda offsets: chart.lattice(offsets, batch)[:2], offsets)
    weights, scores = cotangent(Lattice(*made, lengths), found)
    return pull((weights, scores))[0], scores.emissions.reshape(-1, chart.origin.num_states).sum(0)


@compiled
def _model_at(chart: Chart, offsets: Any) -> Any:
    return eqx.filter(chart.model(offsets), eqx.is_array)


@compiled
def _prior_terms(chart: Chart, offsets: Any) -> tuple[Array, Any]:
    return jax.value_and_grad(chart.log_prior)(offsets)
