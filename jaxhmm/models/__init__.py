"""Models: validation, batching, and the hand-over to the engine."""

from jaxhmm.models.base import Model, Sample
from jaxhmm.models.data import pad
from jaxhmm.models.hmm import HMM
from jaxhmm.models.hsmm import HSMM

__all__ = ["HMM", "HSMM", "Model", "Sample", "pad"]
