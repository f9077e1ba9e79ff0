"""The default start reaches the optimum that a start from the truth reaches."""

import jax
import numpy as np
import pytest

import jaxhmm as jh
from tests.builders import E, draw

pytestmark = pytest.mark.usefixtures("float32")
KEY, D = jax.random.key(1), jh.durations
SPARSE = [[0.995, 0.004, 0.001], [0.2, 0.8, 0], [0.1, 0, 0.9]]
REGIMES = {
    "rare": (SPARSE, E.Gaussian([0.0, -4.0, 9.0], np.ones(3)), 4000),
    "rare and long": (
        [[0.99, 0.00998, 2e-5], [0.01, 0.99, 0], [0.1, 0, 0.9]],
        E.Gaussian([0.0, 3, 9], np.ones(3)),
        10**5,
    ),
    "weak": ([[0.9995, 0.0005], [0.0005, 0.9995]], E.Gaussian([0.0, 0.35], np.ones(2)), 40_000),
    "spread": ([[0.97, 0.03], [0.03, 0.97]], E.Gaussian([0.0, 0.0], [1.0, 3.0]), 2000),
    "alternating": ([[0.05, 0.95], [0.95, 0.05]], E.Gaussian([0.0, 0.8], np.ones(2)), 2000),
    "cyclic": (0.9 * np.eye(3)[[2, 0, 1]] + 0.1 / 3, E.Categorical(0.4 * np.eye(3) + 0.2), 2000),
}


@pytest.mark.parametrize("regime", REGIMES)
def test_the_default_start_finds_the_optimum(regime):
    transitions, emissions, length = REGIMES[regime]
    truth = jh.HMM(np.full(len(transitions), 1 / len(transitions)), transitions, emissions)
    y = draw(truth, length)
    start = jh.initialize(KEY, y, states=truth.num_states, emissions=type(emissions))
    assert jh.fit_em(start, y, tolerance=0.01).log_probs[-1] > jh.fit_em(truth, y, tolerance=0.01).log_probs[-1] - 3


def test_restarts_differ_and_either_fitter_takes_them():
    y = draw(jh.HMM([1, 0, 0], SPARSE, REGIMES["rare"][1]), 2000)
    starts = jh.initialize(KEY, y, states=3, restarts=5)
    assert np.diff(np.sort([x.log_prob(y) for x in starts])).min() > 1
    assert (np.diff(starts[0].emissions.mean) > 0).all()
    fit = jh.fit_gradient(starts[2::-1], y, max_iterations=3)
    assert fit.restarts.argmax() == 2
    assert fit.model.log_prob(y) == pytest.approx(fit.restarts[2], abs=0.01)


@pytest.mark.slow
def test_a_start_rules_out_only_what_its_template_does(rng):
    y = rng.integers(2, size=150_000)
    y[17_000] = 2  # between the stretches that are raced on
    template = E.Categorical([[0.4, 0.4, 0.2, 0], [0.25] * 4])
    start = jh.initialize(KEY, y, states=2, emissions=template)
    assert np.array_equal(start.emissions.probs == 0, template.probs == 0)
    ones = np.arange(len(y)) != 17_000
    assert np.isfinite(jh.initialize(KEY, ones, states=2, emissions=E.Bernoulli).log_prob(ones))


@pytest.mark.slow
def test_max_duration_follows_the_data_and_grows_if_pressed(rng):
    y = rng.normal(4.0 * np.repeat(np.arange(40) % 2, rng.poisson(60, 40) + 1))
    start = jh.initialize(KEY, y, states=2, durations=D.Poisson)
    assert 70 < start.longest < 130
    short = start.replace(durations=start.durations.replace(max_duration=start.longest // 2))
    fitted = jh.fit_em(short, y).model
    assert fitted.longest == start.longest
    np.testing.assert_allclose(fitted.durations.rate, 60, atol=5)
    given = jh.initialize(KEY, y, states=2, durations=D.Poisson, max_duration=start.longest // 2)
    assert jh.fit_em(given, y, max_iterations=3).model.longest == start.longest // 2
    table = D.Table([[0, 0.2, 0.8]], [0.1], grows=True)
    np.testing.assert_allclose(table.grown(5).probabilities(9), table.probabilities(9), rtol=1e-5)
