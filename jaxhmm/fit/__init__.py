"""Fitters. Each loads on first use, so that a small job does not wait for the others."""

from typing import TYPE_CHECKING

from jaxhmm._utils import lazy

if TYPE_CHECKING:
    from jaxhmm.fit import online
    from jaxhmm.fit.assessment import aic, bic, standard_errors
    from jaxhmm.fit.dataset import Batches
    from jaxhmm.fit.em import fit_em
    from jaxhmm.fit.estimates import Summary, summary
    from jaxhmm.fit.frozen import num_parameters
    from jaxhmm.fit.gradient import fit_gradient
    from jaxhmm.fit.laplace import fit_laplace
    from jaxhmm.fit.online.driver import fit_online
    from jaxhmm.fit.prior import Prior
    from jaxhmm.fit.result import Fit, Variance
    from jaxhmm.fit.splines import Spline
    from jaxhmm.fit.starts import initialize
else:
    _HOMES = {
        "": ["online"],
        "jaxhmm.fit.assessment": ["aic", "bic", "standard_errors"],
        "jaxhmm.fit.dataset": ["Batches"],
        "jaxhmm.fit.em": ["fit_em"],
        "jaxhmm.fit.estimates": ["Summary", "summary"],
        "jaxhmm.fit.frozen": ["num_parameters"],
        "jaxhmm.fit.gradient": ["fit_gradient"],
        "jaxhmm.fit.laplace": ["fit_laplace"],
        "jaxhmm.fit.online.driver": ["fit_online"],
        "jaxhmm.fit.prior": ["Prior"],
        "jaxhmm.fit.result": ["Fit", "Variance"],
        "jaxhmm.fit.splines": ["Spline"],
        "jaxhmm.fit.starts": ["initialize"],
    }
    __getattr__ = lazy.exports(__name__, _HOMES)

__all__ = [
    "Batches",
    "Fit",
    "Prior",
    "Spline",
    "Summary",
    "Variance",
    "aic",
    "bic",
    "fit_em",
    "fit_gradient",
    "fit_laplace",
    "fit_online",
    "initialize",
    "num_parameters",
    "online",
    "standard_errors",
    "summary",
]
