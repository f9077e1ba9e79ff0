"""Batched, differentiable hidden Markov and semi-Markov models in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxhmm import durations as durations
    from jaxhmm import emissions as emissions
    from jaxhmm import engine as engine
    from jaxhmm.engine import Posterior as Posterior
    from jaxhmm.engine import Viterbi as Viterbi
    from jaxhmm.fit import Fit as Fit
    from jaxhmm.fit import fit_em as fit_em
    from jaxhmm.fit import fit_gradient as fit_gradient
    from jaxhmm.fit import fit_online as fit_online
    from jaxhmm.fit import online as online
    from jaxhmm.models import HMM as HMM
    from jaxhmm.models import HSMM as HSMM
    from jaxhmm.models import Sample as Sample
    from jaxhmm.models import pad as pad

__version__ = "0.1.0"

# Names are imported on first use, so that the command line can show its help without loading JAX.
_MODULES = ["durations", "emissions", "engine", "ion", "polya"]
_HOMES = {
    "engine": ["Posterior", "Viterbi"],
    "fit": ["Fit", "fit_em", "fit_gradient", "fit_online", "online"],
    "models": ["HMM", "HSMM", "Sample", "pad"],
}
__all__ = [*_MODULES, *(name for names in _HOMES.values() for name in names)]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"jaxhmm.{name}")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"jaxhmm.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'jaxhmm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
