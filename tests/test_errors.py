"""Bad input is refused by name, or gives NaN under tracing."""

import jax
import numpy as np
import pytest

import jaxhmm as jh
from tests.builders import FAMILIES, E, sticky, two_levels

D = jh.durations
HALF, EYE, NORMAL = [0.5, 0.5], np.eye(2), E.Gaussian([0.0, 1.0], 1.0)
MODEL = jh.HMM(HALF, EYE, NORMAL)
Y = np.zeros(4)


def scored(family, y, **options):
    return lambda: sticky(FAMILIES[family]()).log_prob(y, **options)


CASES = {
    r"initial must .* sum to 1": lambda: jh.HMM([0.5, 0.4], EYE, NORMAL),
    r"initial must hold real numbers": lambda: jh.HMM("steady", EYE, NORMAL),
    r"transitions\[1\] is": lambda: jh.HMM(HALF, [[1, 0], [0.5, 0.6]], NORMAL),
    r"transitions must have shape": lambda: jh.HMM(HALF, np.eye(3), NORMAL),
    r"emissions has 3 states": lambda: jh.HMM(HALF, EYE, E.Poisson([1, 2, 3])),
    r"emissions must be a family": lambda: jh.HMM(HALF, EYE, EYE),
    r"durations has 1 states": lambda: jh.HSMM(HALF, EYE, D.Fixed([1]), NORMAL),
    r"no zero row": lambda: jh.HMM("stationary", [[0, 1], [0, 0]], NORMAL),
    r"variance\[1\] is -1": lambda: E.Gaussian([0, 1], [1, -1]),
    r"mean\[0\] is nan": lambda: E.Gaussian([np.nan, 1], 1),
    r"covariance must be symmetric and positive": lambda: E.MultivariateGaussian(EYE, [[1, 2], [2, 1]]),
    r"index must be below": lambda: E.Shared(NORMAL, [0, 2]),
    r"probs must .* sum to 1": lambda: D.Table([[0, 0.5, 0.3]]),
    r"max_duration must be from 1 to 100000": lambda: D.Poisson([1.0], 10**7),
    r"shape must have shape": lambda: D.Gamma([1.0, 2.0], [1.0], 5),
    r"y must be symbols from 0 to 2.* y\[1\] is 3": scored("Categorical", [0, 3]),
    r"y\[1\] must be counts.* is -1": scored("Poisson", [[0], [-1, 2]]),
    r"y must be counts.* is 0.5": scored("Poisson", [0.5]),
    r"y must be positive": scored("Gamma", [1.0, 0.0]),
    r"radians": scored("Product", [[1.0, 90.0]]),
    r"y must be finite": scored("Gaussian", [np.inf]),
    r"y must have shape \(\.\.\., T, 2\)": scored("DiagonalGaussian", np.zeros((4, 3))),
    r"Regression needs inputs": scored("Regression", Y),
    r"inputs must be finite": scored("Regression", Y, inputs=np.full((4, 2), np.nan)),
    r"Linked needs inputs of shape \(\.\.\., T, 2\), got shape \(4, 3\)": scored(
        "Linked Bernoulli", Y, inputs=np.ones((4, 3))
    ),
    r"needs the name of a parameter": lambda: E.Linked.of(E.Poisson),
    r"pass ZeroInflated.of": lambda: jh.initialize(jax.random.key(0), Y, states=2, emissions=E.ZeroInflated),
    r"allowed must be states": scored("Gaussian", Y, allowed=[0, 1, 2, 0]),
    r"lengths must be whole numbers from 0": lambda: MODEL.log_prob(np.zeros((2, 4)), [4, 5]),
    r"not an iterator": lambda: jh.fit_em(MODEL, iter([Y])),
    r"one sequence of vectors or a batch": lambda: jh.initialize(jax.random.key(0), np.ones((9, 2)), states=2),
    r"no observations": lambda: jh.fit_em(MODEL, Y * np.nan),
    r"frozen names 'means'": lambda: jh.fit_em(MODEL, Y, frozen="means"),
    r"same families and shapes": lambda: jh.fit_em([MODEL, two_levels("hsmm")], Y),
    r"prior.transitions must be finite and not negative": lambda: jh.fit_em(MODEL, Y, prior=jh.Prior(transitions=-1)),
    r"optax optimiser": lambda: jh.fit_gradient(MODEL, Y, optimizer="adam"),
    r"step_sizes must lie between": lambda: jh.fit_online(MODEL, Y, step_sizes=2.0),
    r"one entry for each of the 4 steps": lambda: jh.fit_online(MODEL, Y, step_sizes=[0.1]),
    r"states x longest duration": lambda: jh.online.init(jh.HSMM(HALF, EYE, D.Fixed([3000, 1]), NORMAL)),
    r"log_emissions must be finite or -inf": lambda: jh.engine.log_prob(MODEL.dynamics(), np.full((3, 2), np.nan)),
}


@pytest.mark.parametrize("message", CASES)
def test_the_error_names_the_cause(message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        CASES[message]()


def test_under_tracing_only_the_bad_sequence_is_nan():
    model = sticky(FAMILIES["Categorical"]())
    y, lengths = np.array([[0, 1], [0, 3], [0, -2], [0, 1]]), np.array([2, 2, 2, 3])
    log_prob, best = jax.jit(lambda *x: (model.log_prob(*x), model.viterbi(*x)))(y, lengths)
    assert np.isnan(log_prob).tolist() == np.isnan(best.log_prob).tolist() == [False, True, True, True]
    assert (best.path[1:] == -1).all()
    assert np.isnan(jax.jit(lambda x: jh.HMM(x, EYE, NORMAL).log_prob(Y))(np.array([0.5, 0.499])))
