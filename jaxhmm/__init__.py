"""Batched, differentiable hidden Markov and semi-Markov models in JAX."""

from jaxhmm import durations, emissions, engine
from jaxhmm.engine import Posterior, Viterbi
from jaxhmm.fit import Fit, fit_em, fit_gradient, fit_online, online
from jaxhmm.models import HMM, HSMM, Sample, pad

__all__ = ["HMM", "HSMM", "Fit", "Posterior", "Sample", "Viterbi", "durations", "emissions", "engine", "fit_em", "fit_gradient", "fit_online", "online", "pad"]
