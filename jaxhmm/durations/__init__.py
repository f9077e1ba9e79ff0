"""Families of durations: the law of how long a state lasts."""

from jaxhmm.durations.base import Duration
from jaxhmm.durations.geometric import Geometric
from jaxhmm.durations.table import Table

__all__ = ["Duration", "Geometric", "Table"]
