"""Fitters."""

from jaxhmm.fit import online
from jaxhmm.fit.assessment import aic, bic, standard_errors
from jaxhmm.fit.dataset import Batches
from jaxhmm.fit.em import fit_em
from jaxhmm.fit.frozen import num_parameters
from jaxhmm.fit.gradient import fit_gradient
from jaxhmm.fit.online.driver import fit_online
from jaxhmm.fit.prior import Prior
from jaxhmm.fit.result import Fit
from jaxhmm.fit.starts import initialize

__all__ = [
    "Batches",
    "Fit",
    "Prior",
    "aic",
    "bic",
    "fit_em",
    "fit_gradient",
    "fit_online",
    "initialize",
    "num_parameters",
    "online",
    "standard_errors",
]
