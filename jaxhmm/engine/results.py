"""The results of inference. In the shapes, `...` stands for the batch's axes, T for positions and K for states."""

from typing import NamedTuple

from jax import Array


class Posterior(NamedTuple):
    """Probabilities given a whole sequence. They are 0 in padding, and for an impossible sequence.

    Attributes:
        log_prob: (...,) the log-likelihood.
        states: (..., T, K) that position t is in state k.
        ends: (..., T, K) that a segment of state k ends at t; for an HMM, that the state changes after t.
    """

    log_prob: Array
    states: Array
    ends: Array


class Viterbi(NamedTuple):
    """The most probable segmentation.

    Attributes:
        path: (..., T) the states; -1 in padding, and for an impossible sequence.
        ends: (..., T) whether a segment ends at t.
        log_prob: (...,) the log-probability of the segmentation together with the observations.
    """

    path: Array
    ends: Array
    log_prob: Array


class Path(NamedTuple):
    """A segmentation.

    Attributes:
        path: (..., T) the states; -1 in padding, and for an impossible sequence.
        ends: (..., T) whether a segment ends at t.
    """

    path: Array
    ends: Array


class Filter[State](NamedTuple):
    """What is known at each position, without the later ones. It is 0 in padding, and from an impossible position on.

    Attributes:
        log_probs: (..., T) each observation's log-probability given the earlier ones; -inf from an impossible one on.
        states: (..., T, K) the distribution of the state given the observations up to and including t.
        predicted: (..., T, K) the same given those before t.
        state: What the next call needs, to go on from here.
    """

    log_probs: Array
    states: Array
    predicted: Array
    state: State
