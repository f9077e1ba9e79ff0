"""The mathematics: scans over the positions of one sequence, in logarithms. Start with `forward.py`.

This package also exports the functions that run those scans on a batch of plain arrays, for scores that come from
anywhere, such as a neural network. They are built on the back ends, which are built on this, so they load on first use.
"""

from typing import TYPE_CHECKING

from jaxhmm._utils import lazy
from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.engine.equilibrium import stationary
from jaxhmm.engine.results import Filter, Path, Posterior, Viterbi
from jaxhmm.engine.sampling import sample

if TYPE_CHECKING:
    from jaxhmm.engine.chain import Chain
    from jaxhmm.inference import best_paths, entropy, filter, log_prob, posterior, sample_path, smooth, viterbi
else:
    _ON_BATCHES = ["best_paths", "entropy", "filter", "log_prob", "posterior", "sample_path", "smooth", "viterbi"]
    __getattr__ = lazy.exports(__name__, {"jaxhmm.engine.chain": ["Chain"], "jaxhmm.inference": _ON_BATCHES})

__all__ = [
    "Chain",
    "Dynamics",
    "Filter",
    "Path",
    "Posterior",
    "Viterbi",
    "best_paths",
    "entropy",
    "filter",
    "log_prob",
    "posterior",
    "sample",
    "sample_path",
    "smooth",
    "stationary",
    "viterbi",
]


def __dir__() -> list[str]:
    return __all__
