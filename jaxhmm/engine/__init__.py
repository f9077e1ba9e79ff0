"""Inference on plain arrays, for scores that come from anywhere, such as a neural network."""

from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.engine.inference import Posterior, Viterbi, log_prob, posterior, viterbi
from jaxhmm.engine.sampling import sample

__all__ = ["Dynamics", "Posterior", "Viterbi", "log_prob", "posterior", "sample", "viterbi"]
