"""Inference on plain arrays, for scores that come from anywhere, such as a neural network."""

from jaxhmm.engine.chain import Chain
from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.engine.filtering import Filter, filter, smooth
from jaxhmm.engine.inference import Posterior, Viterbi, log_prob, posterior, viterbi
from jaxhmm.engine.paths import Path, sample_path
from jaxhmm.engine.sampling import sample
from jaxhmm.engine.stationary import stationary

__all__ = [
    "Chain",
    "Dynamics",
    "Filter",
    "Path",
    "Posterior",
    "Viterbi",
    "filter",
    "log_prob",
    "posterior",
    "sample",
    "sample_path",
    "smooth",
    "stationary",
    "viterbi",
]
