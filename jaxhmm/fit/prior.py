"""Conjugate priors, as imagined data."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import parameters
from jaxhmm._utils import checks
from jaxhmm.emissions import probing
from jaxhmm.engine import Dynamics
from jaxhmm.fit import process, steps
from jaxhmm.models import Model, data, positions, reading
from jaxhmm.transitions import Transition


class Prior(eqx.Module):
    """Data that a fit is to count beside the real ones, which makes it a maximum a posteriori estimate.

    A count c on each probability of a distribution is a Dirichlet prior with concentration c + 1. Imagined observations
    are the conjugate prior of any exponential family. Structural zeros get no counts.

    Attributes:
        initial: Counts of the first state: a number, or (K,).
        transitions: Counts of moves: a number, or (K, K).
        durations: Counts of visits of 0, ..., D steps: a number, or (K, D + 1).
        observations: (N, *event) or None.
        weights: How much each of those counts for each state: a number, or (N, K).
        inputs: (N, P) their covariates, if the emissions need any.

    Example:
        >>> start = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
        >>> fit = jh.fit_em(start, [2, 1, 3, 20, 22, 18], prior=jh.Prior(transitions=1.0))
        >>> bool((fit.model.transitions > 0.1).all())
        True
    """

    initial: Any = 0.0
    transitions: Any = 0.0
    durations: Any = 0.0
    observations: Any = None
    weights: Any = 1.0
    inputs: Any = None

    def checked(self, model: Model) -> Prior:
        """This prior, as arrays that fit `model`."""
        states, y, inputs = model.num_states, None, None
        if self.observations is not None:
            own = data.Batch(checks.numbers("prior.observations", self.observations)[None])
            if self.inputs is not None:
                own = own._replace(inputs=checks.numbers("prior.inputs", self.inputs)[None])
            y, inputs = reading.read(model.emissions, own)[:2]
        elif self.inputs is not None or np.any(np.not_equal(self.weights, 1)):
            raise ValueError("prior.inputs and prior.weights go with prior.observations, but there are none")
        if inputs is not None and not probing.reads_inputs(model.emissions, inputs.shape[-1]):
            raise ValueError(
                f"prior.inputs were given, but {type(model.emissions).__name__} emissions use no covariates"
            )
        table = (states, model.longest + 1) if model.longest else ()
        shapes = {
            "initial": (states,),
            "transitions": (states, states),
            "durations": table,
            "weights": (0 if y is None else y.shape[1], states),
        }
        counts = {name: checks.numbers(f"prior.{name}", getattr(self, name)) for name in shapes}
        for name, value in counts.items():
            checks.shape(f"prior.{name}", value, (), shapes[name])
            checks.require(f"prior.{name}", value, (value >= 0) & (value < np.inf), "be finite and not negative")
        if counts["durations"].any() and not table:
            raise ValueError("prior.durations needs an HSMM")
        if counts["transitions"].any() and isinstance(model.transitions, Transition):
            raise ValueError(f"prior.transitions does not apply to {type(model.transitions).__name__} transitions")
        if counts["initial"].any() and model.stationary and isinstance(model.transitions, Transition):
            raise ValueError("prior.initial does not apply to the stationary start of a family of transitions")
        if y is not None and inputs is None and model.emissions.num_inputs:
            raise ValueError("prior.observations need prior.inputs, since the emissions do")
        arrays = {name: np.broadcast_to(value, shapes[name]).astype(float) for name, value in counts.items()}
        return parameters.cast(Prior(**arrays, observations=y, inputs=inputs), model.dtype)

    def log_density(self, model: Model) -> Array:
        """Up to a constant. The prior must be `checked`."""
        dynamics = self._dynamics(model)
        total = process.inner(self._counts(dynamics), dynamics)
        if self.observations is None:
            return total
        scores = positions.flat_scores(model.emissions, self._flat(model))
        return total + process.inner(jnp.where(scores == -jnp.inf, 0, self.weights), scores)

    def add_to(self, model: Model, totals: steps.Totals) -> steps.Totals:
        """The data's `totals` and the imagined data's together."""
        counts = self._counts(self._dynamics(model))
        totals = totals._replace(counts=jax.tree.map(lambda x, y: x + y.reshape(x.shape), totals.counts, counts))
        if self.observations is None:
            return totals
        flat = self._flat(model)
        weights = jnp.where(positions.flat_scores(model.emissions, flat) == -jnp.inf, 0, self.weights)
        weight, statistics = jax.tree.map(jnp.add, totals[1:3], steps.emission_totals(model.emissions, flat, weights))
        return totals._replace(weight=weight, statistics=statistics)

    def _flat(self, model: Model) -> data.Batch:
        return positions.flatten(model.emissions, data.Batch(self.observations, self.inputs))

    @staticmethod
    def _dynamics(model: Model) -> Dynamics:
        return model.dynamics(jnp.zeros((1, getattr(model.transitions, "num_inputs", 0)), model.dtype))

    def _counts(self, dynamics: Dynamics) -> Dynamics:
        given = {"log_initial": self.initial, "log_transitions": self.transitions, "log_durations": self.durations}

        def count(path: Any, log_weights: Array) -> Array:
            counts = jnp.broadcast_to(given.get(path[0].name, 0), log_weights.shape).astype(log_weights.dtype)
            return jnp.where(log_weights == -jnp.inf, 0, counts)

        return jax.tree.map_with_path(count, dynamics)
