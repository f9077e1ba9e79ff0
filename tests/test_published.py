"""Fits that others have published."""

import jax
import numpy as np
import pytest

import jaxhmm as jh

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("states", "stationary", "published"),
    [(2, False, 341.8787), (3, False, 328.5275), (2, True, 342.3183), (3, True, 329.4603)],
)
def test_earthquakes(states, stationary, published, data_folder):
    y = np.loadtxt(data_folder / "classic/earthquakes.txt")
    fit = jh.fit_em(jh.initialize(KEY, y, states=states, emissions=jh.emissions.Poisson, stationary=stationary), y)
    assert -fit.log_probs[-1] == pytest.approx(published, abs=1e-3)


def test_fetal_lamb(data_folder):
    y = np.loadtxt(data_folder / "classic/fetal_lamb.txt")
    starts = jh.initialize(KEY, y, states=2, emissions=jh.emissions.Poisson, stationary=True, restarts=4)
    fit = jh.fit_em(starts, y, tolerance=1e-6)
    low, high = np.argsort(fit.model.emissions.rate)

    def reported(model):
        return [
            *model.emissions.rate[np.array([low, high])],
            model.transitions[low, high],
            model.transitions[high, low],
        ]

    assert fit.log_probs[-1] == pytest.approx(-177.5188, abs=1e-3)
    np.testing.assert_allclose(reported(fit.model), [0.256365, 3.114754, 0.011279, 0.310339], rtol=0.01)
    errors = jh.standard_errors(fit.model, y, of=reported)
    np.testing.assert_allclose(errors, [0.040164, 1.021312, 0.010636, 0.184686], rtol=0.01)


@pytest.mark.slow
def test_muskox(data_folder):
    """The durations' shapes were not published, so they are taken from the fit."""
    y = np.genfromtxt(data_folder / "classic/muskox_step.csv", skip_header=1, max_rows=1000)
    mean, deviation = np.array([4.408, 55.516, 306.505]), np.array([3.148, 50.337, 331.539])
    model = jh.HSMM(
        "stationary",
        [[0, 0.6866, 0.3134], [1, 0, 0], [0.8211, 0.1789, 0]],
        jh.durations.NegativeBinomial([2.545, 2.660, 5.542], [1.0, 1.0, 1.0], max_duration=[11, 11, 14]),
        jh.emissions.Gamma(mean, (mean / deviation) ** 2),
    )
    broad = model.durations.replace(mean=np.full(3, 3.0))
    fit = jh.fit_em(jh.initialize(KEY, y, states=3, emissions=jh.emissions.Gamma, durations=broad, stationary=True), y)
    assert -fit.log_probs[-1] <= 4654.764 + 0.0005  # the published figure has three decimals
    published = model.replace(durations=model.durations.replace(shape=fit.model.durations.shape))
    assert -jh.fit_em(published, y, max_iterations=1).log_probs[0] == pytest.approx(4654.764, abs=0.05)
