"""Filters, forecasts, draws, counts and special starts, against enumeration."""

import collections
import dataclasses

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxhmm as jh
from tests import oracles
from tests.builders import FAMILIES, KINDS, draw, laws, random_model, sticky


def enumerated(model, y, **options):
    return oracles.enumerate_segmentations(model, oracles.log_emissions(model.emissions, y), **options)


@pytest.fixture(params=KINDS)
def model(request, rng):
    return random_model(rng, request.param, longest=3, zeros=0.2, empty=True, tail=True)


def test_filter_smoother_and_forecast(model, rng):
    y = np.append(rng.normal(1, 1, 5), [np.nan, np.nan])
    prefixes = [enumerated(model, y[:stop]) for stop in range(8)]
    found = model.filter(y[:5])
    np.testing.assert_allclose(np.cumsum(found.log_probs), [x.log_prob for x in prefixes[1:6]])
    np.testing.assert_allclose(found.states, [x.states[-1] for x in prefixes[1:6]], atol=1e-12)
    np.testing.assert_allclose(found.predicted[3], enumerated(model, [*y[:3], np.nan]).states[-1], atol=1e-12)
    np.testing.assert_allclose(model.forecast(found.state, 2), prefixes[7].states[5:], atol=1e-12)
    np.testing.assert_allclose(
        model.smooth(y[:5], lag=2), [prefixes[min(t + 3, 5)].states[t] for t in range(5)], atol=1e-12
    )


@pytest.mark.parametrize("family", ["Gaussian", "Autoregressive"])
def test_a_filter_resumes_and_never_revises(family, rng):
    model = sticky(FAMILIES[family]())
    if family == "Gaussian":
        model = random_model(rng, "hsmm", longest=3, zeros=0.2, empty=True, tail=True)
    y = draw(model, 60)
    whole, state, parts = model.filter(y), None, []
    for chunk in np.split(y, [1, 1, 25]):
        parts.append(model.filter(chunk, state=state))
        state = parts[-1].state
    np.testing.assert_allclose(np.concatenate([part.states for part in parts]), whole.states, atol=1e-13)
    np.testing.assert_allclose(np.concatenate([part.log_probs for part in parts]), whole.log_probs, atol=1e-13)
    first = model.filter([y[:7], y[:40]])
    rest = model.filter([y[7:], y[40:]], state=[x.state for x in first])
    np.testing.assert_allclose(rest[0].states, whole.states[7:], atol=1e-13)
    np.testing.assert_allclose(rest[1].states, whole.states[40:], atol=1e-13)


def assert_frequencies(paths, ends, weights, total):
    counts = collections.Counter(zip(map(tuple, paths.tolist()), map(tuple, ends.tolist()), strict=True))
    assert set(counts) <= set(weights)
    expected = np.exp(np.array(list(weights.values())) - total) * len(paths)
    assert (abs(np.array([counts[key] for key in weights]) - expected) < 4.5 * np.sqrt(expected) + 2).all()


def test_paths_are_drawn_from_the_posterior(model, rng):
    model, y = dataclasses.replace(model, final=[1.0, 2.0, 0.5]), rng.normal(1, 1, 6)
    expected, drawn = enumerated(model, y), model.sample_path(jax.random.key(0), y, samples=20_000)
    assert_frequencies(np.asarray(drawn.path), np.asarray(drawn.ends), expected.weights, expected.log_prob)


def test_samples_follow_the_model(model):
    keys = jax.random.split(jax.random.key(0), 20_000)
    states = np.asarray(jax.vmap(lambda key: model.sample(key, 5).states)(keys))
    weights = collections.defaultdict(lambda: -np.inf)
    for (path, _), weight in enumerated(model, np.full(5, np.nan)).weights.items():
        weights[path, (0,)] = np.logaddexp(weights[path, (0,)], weight)
    assert_frequencies(states, np.zeros((len(states), 1), int), weights, 0)


def test_expected_counts_and_segments(rng):
    model, y = random_model(rng, "hsmm", censored=False), rng.normal(1, 1, 6)
    expected, moves, lasted = enumerated(model, y), np.zeros((3, 3)), np.zeros((3, 5))
    for (path, ends), weight in expected.weights.items():
        table = jh.segments(np.array(path), ends)
        assert np.repeat(table.state, table.stop - table.start).tolist() == list(path)
        np.add.at(moves, (table.state[:-1], table.state[1:]), np.exp(weight - expected.log_prob))
        np.add.at(lasted, (table.state, table.length), np.exp(weight - expected.log_prob))
    counts = model.expected_counts([y, y[:2]])[0]
    np.testing.assert_allclose(counts.transitions, moves, atol=1e-12)
    np.testing.assert_allclose(counts.durations, lasted, atol=1e-12)
    assert jh.segments([np.array([1, 1, -1]), np.array([]), np.array([0, 2])]).tolist() == [
        (0, 1, 0, 2, 2),
        (2, 0, 0, 1, 1),
        (2, 2, 1, 2, 1),
    ]


def test_residuals(rng):
    model = random_model(rng, "hsmm", apart=3.0)
    y = draw(model, 4096)
    y[10] = np.nan
    found = np.asarray(model.residuals(y))
    ahead = enumerated(model, [*y[:3], np.nan]).states[-1]
    rank = ahead @ stats.norm.cdf(y[3], model.emissions.mean, np.sqrt(model.emissions.variance))
    assert found[3] == pytest.approx(stats.norm.ppf(rank))
    assert np.flatnonzero(np.isnan(found)).tolist() == [10]
    assert stats.kstest(found[11:], "norm").pvalue > 0.01


def test_a_stationary_start_is_the_limit_of_a_long_run(model, rng):
    y, stationary = rng.normal(1, 1, 8), dataclasses.replace(model, initial="stationary")
    late = oracles.recursion(model, oracles.log_emissions(model.emissions, np.append(np.full(300, np.nan), y)))
    posterior = stationary.posterior(y)
    np.testing.assert_allclose([posterior.log_prob, stationary.filter(y).log_probs.sum()], late.log_prob)
    np.testing.assert_allclose(posterior.states, late.states[300:], atol=1e-10)
    keys = jax.random.split(jax.random.key(0), 10_000)
    first = np.asarray(jax.vmap(lambda key: stationary.sample(key, 2).states)(keys))
    for t in range(2):
        np.testing.assert_allclose(np.bincount(first[:, t], minlength=3) / len(keys), late.states[200], atol=0.02)


@pytest.mark.slow
def test_transitions_that_vary(model, rng):
    y, inputs = rng.normal(1, 1, 6), rng.normal(size=(6, 2))
    if isinstance(model, jh.HSMM):
        model = random_model(rng, "hsmm")
    logistic = jh.transitions.Logistic(rng.normal(size=(3, 3)), rng.normal(size=(3, 3, 2)), laws(rng, (3, 3), 0.3) > 0)
    logits = np.where(
        logistic.possible,
        np.asarray(logistic.intercept) + np.einsum("ijp,tp->tij", logistic.coefficients, inputs),
        -np.inf,
    )
    moves = special.softmax(logits, -1)[:-1]
    expected, shorter = enumerated(model, y, moves=moves), enumerated(model, y[:4], moves=moves)
    by_inputs, by_time = (dataclasses.replace(model, transitions=x) for x in (logistic, moves))
    for found in (by_inputs.posterior([y, y[:4]], inputs=[inputs, inputs[:4]]), by_time.posterior([y, y[:4]])):
        np.testing.assert_allclose(found[0].states, expected.states, atol=1e-12)
        np.testing.assert_allclose(found[1].log_prob, shorter.log_prob)
    state = by_inputs.filter(y[:4], inputs=inputs[:4]).state
    np.testing.assert_allclose(
        by_inputs.filter(y[4:], inputs=inputs[4:], state=state).states[-1], expected.states[-1], atol=1e-12
    )
    with pytest.raises(ValueError, match="T - 1 = 4 matrices, got 5"):
        by_time.log_prob(y[:5])


def test_an_empty_first_chunk_does_not_settle_a_start_that_depends_on_covariates(rng):
    logistic = jh.transitions.Logistic(rng.normal(size=(3, 3)), rng.normal(size=(3, 3, 1)))
    model = random_model(rng, "hmm").replace(initial="stationary", transitions=logistic, final=None)
    y, inputs = rng.normal(size=(2, 5)), rng.normal(size=(2, 5, 1))
    state = model.filter(y, np.int32([5, 0]), inputs=inputs).state
    found = model.filter(y, inputs=inputs, state=state).log_probs
    np.testing.assert_allclose(found[1].sum(), model.log_prob(y[1], inputs=inputs[1]))
    twice = model.filter(np.tile(y[0], 2), inputs=np.tile(inputs[0], (2, 1))).log_probs
    np.testing.assert_allclose(found[0], twice[5:])
