"""Families of emissions: the law of an observation given the state."""

from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.categorical import Categorical
from jaxhmm.emissions.gaussian import Gaussian
from jaxhmm.emissions.poisson import Poisson

__all__ = ["Categorical", "Emission", "Gaussian", "Poisson"]
