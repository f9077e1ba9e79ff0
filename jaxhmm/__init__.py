"""Batched, differentiable hidden Markov and semi-Markov models in JAX."""

from typing import TYPE_CHECKING

from jaxhmm._utils import lazy

if TYPE_CHECKING:
    from jaxhmm import constraints as constraints
    from jaxhmm import durations as durations
    from jaxhmm import emissions as emissions
    from jaxhmm import engine as engine
    from jaxhmm import ion as ion
    from jaxhmm import plot as plot
    from jaxhmm import polya as polya
    from jaxhmm import store as store
    from jaxhmm import transitions as transitions
    from jaxhmm.engine import Filter as Filter
    from jaxhmm.engine import Path as Path
    from jaxhmm.engine import Posterior as Posterior
    from jaxhmm.engine import Viterbi as Viterbi
    from jaxhmm.fit import Batches as Batches
    from jaxhmm.fit import Fit as Fit
    from jaxhmm.fit import Prior as Prior
    from jaxhmm.fit import Spline as Spline
    from jaxhmm.fit import Summary as Summary
    from jaxhmm.fit import Variance as Variance
    from jaxhmm.fit import aic as aic
    from jaxhmm.fit import bic as bic
    from jaxhmm.fit import fit_em as fit_em
    from jaxhmm.fit import fit_gradient as fit_gradient
    from jaxhmm.fit import fit_laplace as fit_laplace
    from jaxhmm.fit import fit_online as fit_online
    from jaxhmm.fit import initialize as initialize
    from jaxhmm.fit import num_parameters as num_parameters
    from jaxhmm.fit import online as online
    from jaxhmm.fit import standard_errors as standard_errors
    from jaxhmm.fit import summary as summary
    from jaxhmm.models import HMM as HMM
    from jaxhmm.models import HSMM as HSMM
    from jaxhmm.models import Counts as Counts
    from jaxhmm.models import FilterState as FilterState
    from jaxhmm.models import Sample as Sample
    from jaxhmm.models import pad as pad
    from jaxhmm.models import segments as segments
    from jaxhmm.models.grouping import Sequences as Sequences
    from jaxhmm.models.grouping import from_table as from_table
    from jaxhmm.parameters import parameter as parameter
    from jaxhmm.store import load as load
    from jaxhmm.store import save as save

__version__ = "0.1.0"

# Names are imported on first use, so that the command line can show its help without loading JAX.
_HOMES = {
    "": ["constraints", "durations", "emissions", "engine", "ion", "plot", "polya", "store", "transitions"],
    "jaxhmm.engine": ["Filter", "Path", "Posterior", "Viterbi"],
    "jaxhmm.fit": [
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
    ],
    "jaxhmm.models": ["Counts", "FilterState", "HMM", "HSMM", "Sample", "pad", "segments"],
    "jaxhmm.models.grouping": ["Sequences", "from_table"],
    "jaxhmm.parameters": ["parameter"],
    "jaxhmm.store": ["load", "save"],
}
__all__ = [name for names in _HOMES.values() for name in names]

if not TYPE_CHECKING:
    __getattr__ = lazy.exports(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
