"""Fitters."""

from jaxhmm.fit import online
from jaxhmm.fit.em import fit_em
from jaxhmm.fit.gradient import fit_gradient
from jaxhmm.fit.online.driver import fit_online
from jaxhmm.fit.result import Fit

__all__ = ["Fit", "fit_em", "fit_gradient", "fit_online", "online"]
