"""EM and gradient fitting."""

import dataclasses

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import jaxhmm as jh
from tests import oracles
from tests.builders import FAMILIES, KINDS, E, assert_trees_close, draw, sticky, two_levels

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def y():
    return np.stack([draw(two_levels("hmm"), 256, seed) for seed in range(8)])


@pytest.fixture(scope="module")
def start():
    return two_levels("hmm", (1.0, 2.0), (2.0, 2.0))


@pytest.fixture(scope="module")
def best(start, y):
    return jh.fit_em(start, y, tolerance=1e-9)


def test_one_iteration_is_baum_welch(start, y):
    weights = np.concatenate([oracles.recursion(start, oracles.log_emissions(start.emissions, x)).states for x in y])
    mean = y.ravel() @ weights / weights.sum(0)
    fit = jh.fit_em(start, y, max_iterations=1)
    np.testing.assert_allclose(fit.model.emissions.mean, mean)
    np.testing.assert_allclose(
        fit.model.emissions.variance, (weights * (y.reshape(-1, 1) - mean) ** 2).sum(0) / weights.sum(0)
    )
    np.testing.assert_allclose(fit.model.initial, weights[::256].mean(0))
    assert not fit.converged
    assert "max_iterations=1 without converging" in fit.message


def test_em_and_gradient_ascent_reach_the_same_optimum(start, y, best):
    assert best.converged
    assert np.diff(best.log_probs).min() > -1e-9
    assert_trees_close(
        (best.model.transitions, best.model.emissions), (start.transitions, two_levels("hmm").emissions), atol=0.1
    )
    ascent = jh.fit_gradient(start, y, tolerance=1e-7)
    assert ascent.converged
    assert_trees_close(ascent.model, best.model, atol=1e-4)
    assert jh.fit_em(start, y).log_probs[-1] == pytest.approx(best.log_probs[-1], abs=3e-4)


def test_lists_and_batches_give_the_same_fit(start, y, best):
    batches = jh.Batches(lambda: ({"y": x, "lengths": np.full(4, 256)} for x in np.split(y, 2)))
    for data in (list(y), batches):
        assert_trees_close(jh.fit_em(start, data, tolerance=1e-9).model, best.model, atol=1e-7)
    with pytest.raises(TypeError, match="only once"):
        jh.Batches(iter(y))


@pytest.mark.slow
def test_minibatches(start, y, best):
    for data, size in ((y, 4), (jh.Batches(np.split(y, 2)), None)):
        fit = jh.fit_gradient(start, data, batch_size=size, max_iterations=150)
        assert fit.log_probs.max() == pytest.approx(best.log_probs[-1], abs=0.1)


@pytest.mark.slow
def test_a_prior_is_imagined_data(start, y):
    prior = jh.Prior(
        initial=2, transitions=[[50, 0], [0, 300]], observations=[-4.0, 1.0], weights=[[100, 0], [100, 20]]
    )
    states = (y > 1.5).astype(int)
    fit = jh.fit_em(start, y, allowed=states, prior=prior)
    moves = np.histogram2d(states[:, :-1].ravel(), states[:, 1:].ravel(), 2)[0] + prior.transitions
    np.testing.assert_allclose(fit.model.transitions, moves / moves.sum(1, keepdims=True))
    np.testing.assert_allclose(fit.model.emissions.mean[0], (y[states == 0].sum() - 300) / ((states == 0).sum() + 200))
    ascent = jh.fit_gradient(start, y, allowed=states, prior=prior, optimizer=optax.lbfgs(), tolerance=1e-7)
    assert_trees_close(ascent.model, fit.model, atol=1e-4)
    assert ascent.log_probs.max() == pytest.approx(fit.log_probs[-1])


def test_restarts_run_as_one_batch(start, y, best):
    stuck = two_levels("hmm", (1.0, 1.0), (2.0, 2.0))
    collapsing = two_levels("hmm", (1.0, y[0, 0]), (2.0, 1e-12))
    fit = jh.fit_em([stuck, collapsing, start], y, tolerance=1e-9)
    assert_trees_close(fit.model, best.model, atol=1e-9)
    alone = [jh.fit_em(model, y, tolerance=1e-9) for model in (stuck, collapsing)]
    np.testing.assert_allclose(fit.restarts[:2], [x.log_probs[-1] for x in alone])
    assert alone[1].collapsed.tolist() == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Categorical", "GaussianMixture", "Autoregressive", "Product"])
def test_automatic_starts_find_the_truth(name):
    truth = sticky(FAMILIES[name]())
    y = draw(truth, 2048)
    kind = {"Product": [E.Gamma, E.VonMises], "Autoregressive": E.Autoregressive.like(y, 2, order=2)}.get(
        name
    ) or getattr(E, name)
    fit = jh.fit_em(jh.initialize(KEY, y, states=2, emissions=kind, restarts=4), y)
    assert not fit.decreased
    assert (
        fit.log_probs[-1]
        > oracles.recursion(truth, np.asarray(truth.scores(jh.models.data.Batch(1.0 * y[None])))[0]).log_prob
    )


def test_automatic_starts_ignore_units_and_heed_labels(y):
    one, other = (jh.initialize(KEY, x, states=2, restarts=3) for x in (y, 1e-12 * y + 1e-9))
    for a, b in zip(one, other, strict=True):
        np.testing.assert_allclose(b.emissions.mean, 1e-12 * a.emissions.mean + 1e-9, rtol=1e-9)
        np.testing.assert_allclose(b.transitions, a.transitions)
    labels = np.where(y > 4, 0, -1)
    assert np.diff(jh.initialize(KEY, y, states=2, allowed=labels).emissions.mean) < -2


@pytest.mark.slow
def test_automatic_start_of_an_hsmm():
    truth = jh.HSMM(
        [0.5, 0.5], 1 - np.eye(2), jh.durations.Poisson([4.0, 12.0], 30), E.Gaussian([0.0, 2.0], [1.0, 1.0])
    )
    y = draw(truth, 4096)
    fit = jh.fit_em(jh.initialize(KEY, y, states=2, durations=jh.durations.Poisson), y)
    np.testing.assert_allclose(fit.model.durations.rate, [4, 12], rtol=0.1)


@pytest.mark.slow
def test_covariates_in_awkward_units(float32, rng):
    """Years drive both the transitions and the emissions, which are in amperes."""
    years = 2000 + rng.uniform(-1, 1, (4096, 1))
    slopes = np.array([[0.0, 1.5], [-1.0, 0.0]])
    logistic = jh.transitions.Logistic(2 * np.eye(2) - 2 - 2000 * slopes, slopes[..., None])
    truth = jh.HMM([0.5, 0.5], logistic, E.Regression([-2000e-12, 4e-12], [[1e-12], [0.0]], [1e-24, 1e-24]))
    y = truth.sample(KEY, len(years), inputs=years).observations
    flat = jh.transitions.Logistic(np.eye(2) - 1, np.zeros((2, 2, 1)))
    start = jh.HMM([0.5, 0.5], flat, E.Regression([1e-12, 3e-12], np.zeros((2, 1)), [4e-24, 4e-24]))
    fits = [fitter(start, y, inputs=years, frozen="initial") for fitter in (jh.fit_em, jh.fit_gradient)]
    for fit in fits:
        assert fit.converged
        assert fit.num_parameters == 4 + 6
        np.testing.assert_allclose(fit.model.transitions.coefficients[..., 0], slopes, atol=0.3)
        np.testing.assert_allclose(fit.model.emissions.coefficients, [[1e-12], [0]], atol=1e-13)
        assert fit.model.log_prob(y, inputs=years) == pytest.approx(fits[0].log_probs[-1], abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_stationary_em_on_many_short_sequences(kind):
    truth = dataclasses.replace(two_levels(kind), initial="stationary")
    if kind == "hsmm":
        truth = dataclasses.replace(truth, transitions=1 - np.eye(2))
    y = jax.vmap(lambda key: truth.sample(key, 6).observations)(jax.random.split(KEY, 200))
    fit = jh.fit_em(truth, y, tolerance=1e-8, max_iterations=3000)
    assert fit.converged
    assert np.diff(fit.log_probs).min() > -1e-9
    slope = jh.fit_gradient(fit.model, y, optimizer=optax.sgd(0.1), max_iterations=20, tolerance=None)
    assert np.ptp(slope.log_probs) < 1e-6


def test_standard_errors_of_known_states(start, y):
    states = (y > 1.5).astype(int)
    fit = jh.fit_em(start, y, allowed=states, frozen="initial")
    errors = jh.standard_errors(fit.model, y, allowed=states, frozen="initial")
    counts, leaving = np.bincount(states.ravel()), np.bincount(states[:, :-1].ravel())[:, None]
    moves, variance = np.asarray(fit.model.transitions), np.asarray(fit.model.emissions.variance)
    expected = eqx.tree_at(
        jax.tree.leaves,
        start,
        [
            np.zeros(2),
            np.sqrt(moves * (1 - moves) / leaving),
            np.sqrt(variance / counts),
            variance * np.sqrt(2 / counts),
        ],
    )
    assert_trees_close(errors, expected, rtol=1e-5)
    total = fit.log_probs[-1]
    assert jh.aic(fit, y, allowed=states) == pytest.approx(2 * 6 - 2 * total)
    assert jh.bic(fit.model, y, allowed=states) == pytest.approx(7 * np.log(y.size) - 2 * total)


def test_free_parameters_are_counted():
    ring = [[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]]
    durations = jh.durations.Mixed(
        [jh.durations.Fixed([2]), jh.durations.Table([[0, 0.5, 0.5]]), jh.durations.Gamma([2.0], [1.0], 9)]
    )
    model = jh.HSMM([1, 0, 0], ring, durations, E.MultivariateGaussian(np.zeros((3, 4)), np.eye(4)))
    assert jh.num_parameters(model) == 0 + 2 + (0 + 1 + 2) + 12 + 10
    assert jh.num_parameters(model, {"emissions.mean": np.array([True, False, False])}) == 23
