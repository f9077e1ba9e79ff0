"""Random effects and smooths, against closed forms and simulations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import jaxhmm as jh

GROUPS, SIZE = 8, 12
WHICH = np.tile(np.eye(GROUPS)[:, None], (1, SIZE, 1))
START = {"mean": [0.0], "levels": np.zeros((1, GROUPS))}


def one_way(p):
    return jh.HMM([1.0], [[1.0]], jh.emissions.Regression(p["mean"], p["levels"], 4.0))


@pytest.mark.slow
def test_a_linear_model_gets_its_restricted_likelihood(rng):
    """With a known noise, the groups' means are a normal sample of variance v + noise / SIZE."""
    y = rng.normal(rng.normal(50, 3, (GROUPS, 1)), 2, (GROUPS, SIZE))
    means, noise = y.mean(1), 4 / SIZE
    fit = jh.fit_laplace(
        [START, START | {"mean": [9]}], y, inputs=WHICH, build=one_way, random="levels", tolerance=1e-7
    )
    total = means.var(ddof=1)

    def deviance(v):
        return (GROUPS - 1) * (np.log((v + noise) / total) + total / (v + noise) - 1) - stats.chi2.ppf(0.95, 1)

    expected = [total - noise, optimize.brentq(deviance, 0, total), optimize.brentq(deviance, total, 1e4)]
    assert fit.converged
    np.testing.assert_allclose(np.ravel(fit.variances["levels"]), expected, rtol=3e-3)
    shrinkage = 1 - noise / total
    np.testing.assert_allclose(fit.parameters["levels"][0], shrinkage * (means - means.mean()), atol=1e-3)
    summary = jh.summary(fit, y, inputs=WHICH)
    assert summary.num_parameters == pytest.approx(1 + (GROUPS - 1) * shrinkage, abs=1e-3)
    assert summary.table.error[-1] == pytest.approx((total / GROUPS) ** 0.5, rel=2e-3)
    assert "the variance of levels[0] is" in repr(summary)


def test_groups_that_do_not_differ_have_a_variance_of_zero(rng):
    y = rng.normal(0, 2, (GROUPS, SIZE))
    fit = jh.fit_laplace(START, y - y.mean(1, keepdims=True), inputs=WHICH, build=one_way, random=["levels"])
    estimate, lower, upper = np.ravel(fit.variances["levels"])
    assert fit.converged
    assert lower == 0
    assert estimate < 1e-4
    assert upper == pytest.approx(4 / SIZE * np.expm1(stats.chi2.ppf(0.95, 1) / (GROUPS - 1)), rel=0.01)


@pytest.mark.slow
def test_a_random_effect_and_a_smooth_in_a_hidden_chain_are_recovered(rng):
    animals, length, deviation = 12, 250, 0.7
    hour = np.tile(np.arange(length) % 24.0, (animals, 1))
    spline, grid = jh.Spline(hour, size=5, period=24), np.arange(24.0)
    inputs = np.concatenate([spline(hour), np.tile(np.eye(animals)[:, None], (1, length, 1))], -1)

    def curve(hour):
        return 1.2 * np.sin(2 * np.pi * hour / 24)

    effects, states = deviation * stats.zscore(rng.normal(size=animals), ddof=1), np.zeros((animals, length), int)
    for t in range(length - 1):
        leaving = np.where(states[:, t] == 0, -1.5 + curve(hour[:, t]) + effects, -1.0)
        states[:, t + 1] = states[:, t] ^ (rng.random(animals) < 1 / (1 + np.exp(-leaving)))
    y = rng.poisson(np.array([1.0, 7.0])[states])

    def build(p):
        slopes = jnp.zeros((2, 2, inputs.shape[-1])).at[0, 1].set(jnp.concatenate([p["hour"], p["animal"]]))
        moves = jh.transitions.Logistic(p["leave"][:, None] * (1 - np.eye(2)), slopes)
        return jh.HMM([1.0, 0.0], moves, p["counts"])

    start = {
        "leave": [-1, -1],
        "hour": np.zeros(5),
        "animal": np.zeros(animals),
        "counts": jh.emissions.Poisson([2, 5]),
    }
    fit = jh.fit_laplace(
        start, y, inputs=inputs, build=build, random={"animal": None, "hour": spline.penalty}, tolerance=0.01
    )
    variance = fit.variances["animal"]
    assert fit.converged
    assert 0.1 < variance.lower < deviation**2 < variance.upper < 2
    band = jh.summary(fit, y, inputs=inputs, of=lambda p: spline(grid) @ p["hour"]).table
    truth = curve(grid) - curve(hour).mean()
    assert np.mean((band.lower < truth) & (truth < band.upper)) >= 0.8
    assert band.error.max() < 0.2


def test_splines(rng):
    x = rng.uniform(2, 5, 200)
    spline, beyond = jh.Spline(x, size=6), np.array([-3.0, 9.0])
    np.testing.assert_allclose(spline(x).mean(0), 0, atol=1e-12)
    line = np.linalg.lstsq(spline(x), x - x.mean())[0]
    np.testing.assert_allclose(spline(beyond) @ line, beyond - x.mean())
    assert line @ spline.penalty @ line == pytest.approx(0, abs=1e-12)
    assert np.linalg.matrix_rank(spline.penalty) == 5
    cyclic = jh.Spline(x, size=6, period=3)
    np.testing.assert_allclose(cyclic(3 - 1e-9), cyclic(-6 + 1e-9), atol=1e-7)
    assert np.linalg.matrix_rank(cyclic.penalty) == 6
    with pytest.raises(ValueError, match="at least two values"):
        jh.Spline([1, 1, np.nan])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"random": "level"}, "random names 'level', but the parameters are levels, mean"),
        ({"random": []}, "random names no parameter"),
        ({"random": {"levels": np.eye(3)}}, r"must have shape \(8, 8\)"),
        ({"random": {"levels": -np.eye(8)}}, "positive semi-definite"),
        ({"random": {"levels": np.eye(8) * np.nan}}, "must be finite"),
        ({"random": "levels", "frozen": "levels"}, "cannot be frozen"),
    ],
)
def test_bad_random_parameters(options, message):
    with pytest.raises(ValueError, match=message):
        jh.fit_laplace(
            START, jax.random.normal(jax.random.key(0), (GROUPS, SIZE)), inputs=WHICH, build=one_way, **options
        )
