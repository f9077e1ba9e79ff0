"""Families of durations: the distribution of how long a state lasts."""

from jaxhmm.durations.base import Duration
from jaxhmm.durations.combined import Mixed, Tailed
from jaxhmm.durations.families import Gamma, LogNormal, NegativeBinomial, Poisson
from jaxhmm.durations.geometric import Geometric
from jaxhmm.durations.table import Table
from jaxhmm.durations.uniform import Fixed, Uniform

__all__ = [
    "Duration",
    "Fixed",
    "Gamma",
    "Geometric",
    "LogNormal",
    "Mixed",
    "NegativeBinomial",
    "Poisson",
    "Table",
    "Tailed",
    "Uniform",
]
