"""Without x64, calls and fits give the float64 answer wherever float32 would spoil it."""

import jax
import numpy as np
import optax
import pytest
from scipy import stats

import jaxhmm as jh
from tests import oracles
from tests.builders import KINDS, E, assert_trees_close, build, draw, sticky, two_levels

pytestmark = pytest.mark.usefixtures("float32")
KEY, OFFSET = jax.random.key(0), 3e9


@pytest.fixture
def y(rng):
    return rng.normal(3.0 * (np.arange(600) // 15 % 2))


def stays(model):
    return np.sort(1 / (1 - np.diag(model.transitions)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_an_offset_changes_no_result(kind, y, tmp_path):
    near, far = two_levels(kind), two_levels(kind, (OFFSET, OFFSET + 3))
    jh.save(tmp_path / "model", far)
    for method in ("log_prob", "posterior", "filter", "expected_counts"):
        found = getattr(jh.load(tmp_path / "model"), method)(y + OFFSET)
        assert_trees_close(found, getattr(near, method)(y), rtol=1e-3, atol=1e-4)
    assert far.log_prob(*jh.pad([y + OFFSET, y[:9] + OFFSET]))[0] == pytest.approx(float(near.log_prob(y)), abs=1e-3)
    assert 1 < far.sample(KEY, 600).observations.std() < 3
    assert near.log_prob(y).dtype == near.emissions.mean.dtype == np.float32
    assert not jax.enable_x64.value
    with pytest.raises(ValueError, match="turn on jax_enable_x64"):
        jax.grad(lambda model: model.log_prob(y + OFFSET))(far)


@pytest.mark.parametrize("fitter", [jh.fit_em, jh.fit_gradient, jh.fit_online])
def test_an_offset_changes_no_fit(fitter, y):
    near, far = (fitter(two_levels("hmm", (x + 0.5, x + 2)), y + x).model for x in (0.0, OFFSET))
    np.testing.assert_allclose(far.emissions.mean - OFFSET, near.emissions.mean, atol=2e-3)
    np.testing.assert_allclose(far.transitions, near.transitions, atol=2e-3)
    assert isinstance(near.emissions.mean, jax.Array)
    assert near.emissions.mean.dtype == np.float32


def test_a_stream_with_an_offset_goes_on_from_a_file(y, tmp_path):
    start = two_levels("hmm", (OFFSET + 0.5, OFFSET + 2))
    jh.save(tmp_path / "state", jh.online.update(jh.online.init(start), y[:300] + OFFSET)[0])
    resumed = jh.online.update(jh.load(tmp_path / "state"), y[300:] + OFFSET)[0]
    assert_trees_close(resumed.model, jh.fit_online(start, y + OFFSET).model, rtol=1e-6)


def test_values_beyond_the_range_of_float32():
    cases = [
        (E.Gamma([1e-50, 1e-45], [2.0, 2.0]), [2e-50, 1e-45], lambda x, m: stats.gamma.logpdf(x, 2, scale=m.mean / 2)),
        (E.Gaussian([0.0, 3e25], 1e50), [1e25, 4e25], lambda x, m: stats.norm.logpdf(x, m.mean, 1e25)),
        (E.Poisson([1e10, 1e10 + 2e5]), [10**10 + 99_999, 10**10], lambda x, m: stats.poisson.logpmf(x, m.rate)),
        (E.Bernoulli([1 - 1e-12, 1 - 1e-10]), [0, 1], lambda x, m: stats.bernoulli.logpmf(x, m.probs)),
    ]
    for family, values, density in cases:
        model = sticky(family)
        expected = oracles.recursion(jax.device_get(model), density(np.array(values)[:, None], family)).log_prob
        assert model.log_prob(values) == pytest.approx(expected, abs=1e-3)
    rare = build("hmm", [1, 0], [[1, 1e-60], [0, 1]], E.Gaussian([0.0, 30.0], 1.0))
    assert rare.posterior([0.0, 30.0]).states[1, 1] == pytest.approx(1)


def test_scores_with_an_offset(rng):
    dynamics, scores = two_levels("hmm").dynamics(), rng.normal(size=(20, 2))
    assert_trees_close(*(jh.engine.posterior(dynamics, scores - x).states for x in (0, 1e9)), atol=1e-5)


def test_times_as_covariates_of_the_transitions(y):
    seconds, logistic = np.arange(len(y)) / 100, jh.transitions.Logistic(2 * np.eye(2) - 2, np.zeros((2, 2, 1)))
    start = two_levels("hmm").replace(transitions=logistic)
    near, far = (jh.fit_em(start, y, inputs=seconds + x) for x in (0, OFFSET))
    assert far.model.log_prob(y, inputs=seconds + OFFSET) == pytest.approx(near.log_probs[-1], abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["MultivariateGaussian", "DiagonalGaussian", "Autoregressive"])
def test_em_never_falls_with_a_redundant_column(family, y):
    kind = getattr(E, family)
    alone = jh.fit_em(jh.initialize(KEY, y[:, None], states=2, emissions=kind), y[:, None])
    for extra in (np.full(len(y), 7.0), 32 - 1.8 * y)[: 1 if kind is E.DiagonalGaussian else 2]:
        both = [np.c_[y, extra].astype(np.float32 if extra.std() == 0 else float)]
        fit = jh.fit_em(jh.initialize(KEY, both, states=2, emissions=kind), both)
        assert fit.converged
        assert np.diff(fit.log_probs).min() > -1e-2
        assert fit.model.log_prob(both)[0] == pytest.approx(fit.log_probs[-1], abs=0.01)
        np.testing.assert_allclose(stays(fit.model), stays(alone.model), rtol=0.02)


def test_em_never_falls_from_a_start_below_the_floor(y):
    y[:100] = 5.0
    fit = jh.fit_em(two_levels("hmm", (1.0, 5.0), (2.0, 1e-20)), y)
    assert fit.collapsed.tolist() == [False, True]
    assert np.diff(fit.log_probs).min() > -1e-6


@pytest.mark.slow
@pytest.mark.optimised
def test_converged_means_that_little_is_left():
    """The states barely differ, so that float32 cannot resolve the likelihood's slope."""
    truth = jh.HMM([0.5, 0.5], [[0.998, 0.002], [0.002, 0.998]], E.Gaussian([0.0, 0.3], [1.0, 1.0]))
    y, start = draw(truth, 30_000), truth.replace(transitions=[[0.99, 0.01], [0.01, 0.99]])
    fits = [fitter(start, y, frozen="initial") for fitter in (jh.fit_em, jh.fit_gradient)]
    crawling = jh.fit_gradient(
        fits[0].model.replace(transitions=[[0.9975, 0.0025], [0.0025, 0.9975]]),
        y,
        optimizer=optax.sgd(1.0),
        max_iterations=40,
        frozen="initial",
    )
    with jax.enable_x64(True):
        best = jh.fit_em(fits[0].model, y.astype(float), frozen="initial", tolerance=1e-8).log_probs[-1]
        left = [best - float(fit.model.log_prob(y.astype(float))) for fit in (*fits, crawling)]
    assert [fit.converged for fit in (*fits, crawling)] == [True, True, False]
    assert max(left[:2]) < 5e-4 < left[2]


def test_em_converges_with_a_covariate_given_twice(y, rng):
    x = rng.normal(size=(len(y), 1))
    once, twice = (
        jh.fit_em(sticky(E.Regression([0.5, 2.0], np.zeros((2, z.shape[1])), [1.0, 1.0])), y + x[:, 0], inputs=z)
        for z in (x, x * [1, 3])
    )
    assert twice.converged
    assert twice.log_probs[-1] == pytest.approx(once.log_probs[-1], abs=0.01)
