"""Fits of whatever a function can build, against closed forms and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, stats

import jaxhmm as jh

Y = np.random.default_rng(0).normal(np.tile(np.repeat([-2.0, 2.0], 20), 5))
N = len(Y)


def single(mean, variance=1.0):
    """One state, so that the observations are independent."""
    return jh.HMM([1.0], [[1.0]], jh.emissions.Gaussian(jnp.reshape(mean, (1,)), variance))


def mirrored(p):
    stay = jax.nn.sigmoid(p["stay"])
    emissions = jh.emissions.Gaussian(jnp.stack([-p["level"], p["level"]]), 1.0)
    return jh.HMM([0.5, 0.5], [[stay, 1 - stay], [1 - stay, stay]], emissions)


def mirrored_loss(vector):
    level, stay = vector[0], 1 / (1 + np.exp(-vector[1]))
    alpha, total = np.full(2, 0.5), 0.0
    for densities in stats.norm.pdf(Y[:, None], [-level, level]):
        total += np.log(alpha @ densities)
        alpha = (alpha * densities / (alpha @ densities)) @ [[stay, 1 - stay], [1 - stay, stay]]
    return -total


def test_tied_parameters_with_restarts_errors_and_aic(float32):
    fit = jh.fit_gradient([{"level": 0, "stay": 0}, {"level": 1, "stay": 1}], Y, build=mirrored)
    best = optimize.minimize(mirrored_loss, [1.0, 1.0], method="Nelder-Mead", options={"xatol": 1e-6, "fatol": 1e-9})
    assert fit.converged
    assert not fit.undetermined
    assert fit.restarts[0] < fit.restarts[1] == pytest.approx(-best.fun, abs=1e-4)
    np.testing.assert_allclose([fit.parameters["level"], fit.parameters["stay"]], best.x, atol=1e-3)
    assert fit.model.log_prob(Y) == pytest.approx(-best.fun, abs=1e-3)
    assert jh.aic(fit, Y) == pytest.approx(4 + 2 * best.fun, abs=1e-2)

    steps = 1e-3 * np.eye(2)
    corners = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    hessian = [[sum(s * t * mirrored_loss(best.x + s * a + t * b) for s, t in corners) for a in steps] for b in steps]
    expected = np.sqrt(np.linalg.inv(np.array(hessian) / 4e-6).diagonal())
    for errors in (jh.standard_errors(fit, Y), jh.standard_errors(fit.parameters, Y, build=mirrored)):
        np.testing.assert_allclose([errors["level"], errors["stay"]], expected, rtol=1e-3)

    stuck = jh.fit_gradient({"level": 0, "stay": 0}, Y, build=mirrored)
    assert not stuck.converged
    assert "saddle" in stuck.message
    held = jh.fit_gradient({"level": 1, "stay": 1}, Y, build=mirrored, frozen="stay")
    assert (held.parameters["stay"], held.num_parameters) == (1, 1)


def test_ridge_follows_a_changed_constant_and_compiles_once_for_each(compilations):
    strength = 0.0

    def penalty(mean):
        return strength * mean**2 / 2

    for strength in (50.0, 600.0):
        fit = jh.fit_gradient(0.0, Y + 3, build=single, penalty=penalty)
        assert fit.parameters == pytest.approx((Y + 3).sum() / (N + strength), abs=1e-5)
    compilations.clear()
    jh.fit_gradient(1.0, Y + 2, build=single, penalty=penalty)
    assert not compilations
    assert jh.standard_errors(fit, Y + 3) == pytest.approx((N + strength) ** -0.5)
    log_prob = stats.norm.logpdf(Y + 3, fit.parameters).sum()
    assert fit.log_probs[-1] == pytest.approx(log_prob - penalty(fit.parameters))
    assert jh.aic(fit, Y + 3) == pytest.approx(2 * N / (N + strength) - 2 * log_prob)


def test_a_penalty_on_a_model_with_optax():
    options = {"frozen": "emissions.variance", "optimizer": optax.adam(0.1)}
    fit = jh.fit_gradient(single(0.0), Y + 3, penalty=lambda model: N * model.emissions.mean**2 / 2, **options)
    assert fit.model.emissions.mean[0] == pytest.approx((Y + 3).mean() / 2, abs=1e-3)


def free_normal(p):
    return single(p[0], p[1] ** 2)


@pytest.mark.parametrize("unit", [1e-12, 1e9])
def test_the_units_of_the_parameters_do_not_matter(unit, float32):
    fit = jh.fit_gradient([0.0, unit], (Y + 3) * unit, build=free_normal)
    assert fit.converged
    assert not fit.undetermined
    np.testing.assert_allclose(np.asarray(fit.parameters) / unit, [Y.mean() + 3, Y.std()], rtol=1e-4)
    errors = jh.standard_errors(fit, (Y + 3) * unit)
    np.testing.assert_allclose(errors / unit, Y.std() / np.sqrt([N, 2 * N]), rtol=1e-3)


def test_an_unidentifiable_parametrisation_is_named():
    start = {"a": 1.0, "b": [2.0, 5.0], "spread": 0.0}
    fit = jh.fit_gradient(start, Y + 3, build=lambda p: single(p["a"] * p["b"][0], jnp.exp(p["spread"])))
    assert fit.undetermined == ("a", "b[0]", "b[1]")
    assert "the data do not determine a, b[0], b[1]" in fit.message
    with pytest.warns(UserWarning, match="not identifiable"):
        product, a = jh.standard_errors(fit, Y + 3, of=lambda p: (p["a"] * p["b"][0], p["a"]))
    assert product == pytest.approx(Y.std() / N**0.5, rel=1e-3)
    assert a == np.inf


@pytest.mark.parametrize(
    ("start", "options", "message"),
    [
        (0.0, {"penalty": jnp.log}, "penalty must be finite, but at the starting parameters it is -inf"),
        (0.0, {"penalty": lambda p: np.nan}, "penalty must be finite"),
        (0.0, {"penalty": jnp.sqrt}, "penalty must have a finite gradient"),
        (0.0, {"penalty": lambda p: p * np.ones(2)}, "penalty must return one number"),
        (0.0, {"penalty": 0.1}, "penalty must be a function"),
        (0.0, {"build": lambda p: single(np.exp(p))}, "build must be differentiable by JAX"),
        (0.0, {"build": lambda p: single(p).emissions}, "build must return an HMM"),
        (0.0, {"build": lambda p: single(jnp.sqrt(p))}, "no finite derivative by parameters"),
        (-1.0, {"build": lambda p: single(0.0, p)}, "variance must be positive"),
        ({"a": [0, np.nan]}, {}, r"a\[1\] is nan"),
        ([np.zeros(1), np.zeros(2)], {}, "use a dict or a tuple"),
        (0.0, {"build": None}, "need fit_gradient and build="),
    ],
)
def test_bad_parametrisations(start, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jh.fit_gradient(start, Y, **{"build": single} | options)


def test_a_penalty_that_stops_being_finite_is_named():
    fit = jh.fit_gradient(0.0, Y + 3, build=single, penalty=lambda p: jnp.where(p > 1, jnp.inf, 0))
    assert not fit.converged
    assert "the penalty was not finite" in fit.message
