"""A sequence of weight n counts as n copies of itself."""

import jax
import numpy as np
import optax
import pytest

import jaxhmm as jh

EMISSIONS = jh.emissions.Poisson([2.0, 7.0])
HMM = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], EMISSIONS)
HSMM = jh.HSMM("stationary", [[0, 1], [1, 0]], jh.durations.Poisson([4.0, 3.0], max_duration=8), EMISSIONS)
Y = np.random.default_rng(0).poisson(np.tile(np.repeat([1.0, 9.0, 1.0, 9.0], [6, 5, 9, 4]), (3, 1)))
WEIGHTS = [3, 0, 1]
COPIES = np.repeat(Y, WEIGHTS, 0)


def assert_same(fit, expected):
    np.testing.assert_allclose(fit.log_probs, expected.log_probs, rtol=1e-8)
    for a, b in zip(jax.tree.leaves(fit.model), jax.tree.leaves(expected.model), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(("model", "backend"), [(HMM, "scan"), (HMM, "cpu"), (HSMM, "scan")])
def test_em(model, backend):
    expected = jh.fit_em(model, COPIES, max_iterations=3)
    assert_same(jh.fit_em(model, Y, weights=WEIGHTS, max_iterations=3, backend=backend), expected)


def test_lists_and_batches():
    expected = jh.fit_em(HMM, COPIES, max_iterations=3)
    assert_same(jh.fit_em(HMM, [Y[0], Y[1, :5], Y[2]], weights=WEIGHTS, max_iterations=3), expected)
    batches = jh.Batches([{"y": Y[0], "weights": 3}, Y[2]])
    assert_same(jh.fit_em(HMM, batches, max_iterations=3), expected)


@pytest.mark.parametrize("optimizer", [None, optax.sgd(0.5)])
def test_gradient(optimizer):
    options = {"optimizer": optimizer, "max_iterations": 4}
    assert_same(jh.fit_gradient(HMM, Y, weights=WEIGHTS, **options), jh.fit_gradient(HMM, COPIES, **options))


def test_errors_and_criteria():
    fit = jh.fit_em(HMM, COPIES, frozen="initial")
    assert jh.bic(fit, Y, weights=WEIGHTS) == pytest.approx(jh.bic(fit, COPIES))
    weighted, copied = jh.standard_errors(fit, Y, weights=WEIGHTS), jh.standard_errors(fit, COPIES)
    np.testing.assert_allclose(weighted.transitions, copied.transitions, rtol=1e-6)


def test_an_impossible_sequence_of_no_weight_is_ignored():
    silent = HMM.replace(emissions=jh.emissions.Poisson([0.0, 0.0]))
    assert jh.fit_em(silent, Y * np.array([[0], [1], [0]]), weights=WEIGHTS).log_probs[-1] == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, np.nan, 1], r"weights must be finite and not negative, but weights\[1\] is nan"),
        ([1, 1, np.inf], "weights must be finite"),
        ([1, -1, 1], "not negative"),
        ([1, 1], r"one entry for each sequence, shape \(3,\)"),
        ([0, 0, 0], "of weight 0"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        jh.fit_em(HMM, Y, weights=weights)
