"""The exponentials that make up a scheme's dwell times (Colquhoun and Hawkes 1982)."""

from typing import NamedTuple

import numpy as np

from jaxhmm.ion.markov import equilibrium


class Components(NamedTuple):
    """The dwell times at a level, if none were missed, have the density Σ area / τ exp(-t / τ).

    Attributes:
        time_constant: τ for each of the level's states, in seconds and in rising order.
        area: These sum to 1. A scheme that is not reversible can have negative ones, or a pair that oscillates, of
            which the real parts are given.
    """

    time_constant: np.ndarray
    area: np.ndarray

    @classmethod
    def of(cls, generator: np.ndarray, inside: np.ndarray) -> Components:
        """For a (K, K) generator in 1/s, and the (K,) mask of a level's states."""
        entering = equilibrium(generator)[~inside] @ generator[np.ix_(~inside, inside)]
        values, vectors = np.linalg.eig(generator[np.ix_(inside, inside)])
        areas = (entering / entering.sum() @ vectors) * np.linalg.lstsq(vectors, np.ones(len(values)))[0]
        order = np.argsort(values.real)
        return cls(-1 / values.real[order], areas.real[order])
