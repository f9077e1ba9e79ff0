"""Unconstrained coordinates around a model, free of the data's units."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxhmm import parameters
from jaxhmm.fit.steps import restore
from jaxhmm.models import Model


class Chart(eqx.Module):
    """Maps any offsets to a valid model. Zero offsets give `origin`; zeros and frozen values never move."""

    origin: Model
    free: Any
    spread: Array

    def zeros(self) -> Any:
        return jax.tree.map(jnp.zeros_like, eqx.filter(self.origin, eqx.is_inexact_array))

    def model(self, offsets: Any) -> tuple[Model, Array]:
        """The model at `offsets`, and which of its states are at their floor."""
        moved = parameters.map_parameters(
            lambda rule, unit, value, offset, free: rule.move(value, offset * unit, free),
            self.origin,
            eqx.combine(offsets, self.origin),
            self.free,
        )
        emissions, collapsed = moved.emissions.floored(self.spread)
        return restore(self.origin, moved.replace(emissions=emissions), self.free), collapsed
