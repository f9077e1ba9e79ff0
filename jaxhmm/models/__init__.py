"""Models: validation, batching, and the hand-over to the engine."""

from jaxhmm.models.base import Model
from jaxhmm.models.data import pad
from jaxhmm.models.hmm import HMM
from jaxhmm.models.hsmm import HSMM
from jaxhmm.models.results import Counts, FilterState, Sample
from jaxhmm.models.tables import segments

__all__ = ["HMM", "HSMM", "Counts", "FilterState", "Model", "Sample", "pad", "segments"]
