"""Families of transitions: matrices that are functions of parameters, and of covariates."""

from jaxhmm.transitions.base import Transition
from jaxhmm.transitions.logistic import Logistic
from jaxhmm.transitions.rates import Rates
from jaxhmm.transitions.stationary import Stationary

__all__ = ["Logistic", "Rates", "Stationary", "Transition"]
