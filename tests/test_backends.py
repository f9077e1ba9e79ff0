"""The contract of a back end: each is held to enumeration, and to the inputs that break rescaled recursions."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxhmm as jh
from jaxhmm import backends
from jaxhmm.backends import Backend, Cpu, Gpu, tuning
from jaxhmm.backends.job import Job
from jaxhmm.engine import backward
from tests import oracles
from tests.builders import KINDS, E, assert_trees_close, build, laws, random_model

BACKENDS = {"scan": "scan", "cpu": "cpu", "cpu on logarithms": Cpu(hopeful=False), "gpu": "gpu"}
STEPS, KEY = 6, jax.random.key(0)
every_backend = pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
every_kind = pytest.mark.parametrize("kind", KINDS)


def padded(*sequences, rows=4, steps=64):
    """All data have one shape, so that each back end compiles once."""
    y, lengths = np.full((rows, steps), np.inf), np.zeros(rows, np.int32)
    for i, x in enumerate(sequences):
        y[i, : len(x)], lengths[i] = x, len(x)
    return y, lengths


def model_of(rng, kind, zeros=0.0, **options):
    return random_model(rng, kind, zeros=zeros, empty=True, tail=True, final=3 * laws(rng, 3, zeros), **options)


def assert_exact(model, sequences, backend, oracle, tolerance=1e-9):
    data = padded(*sequences)
    totals = model.log_prob(*data, backend=backend)
    posterior, best = jax.device_get((model.posterior(*data, backend=backend), model.viterbi(*data, backend=backend)))
    for i, y in enumerate(sequences):
        scores, inside = oracles.log_emissions(model.emissions, y), slice(len(y))
        expected = oracle(model, scores)
        np.testing.assert_allclose(
            [totals[i], posterior.log_prob[i]], expected.log_prob, rtol=tolerance, atol=tolerance
        )
        np.testing.assert_allclose(posterior.states[i, inside], expected.states, atol=10 * tolerance)
        if oracle is oracles.enumerate_segmentations:
            np.testing.assert_allclose(posterior.ends[i, inside], expected.ends, atol=10 * tolerance)
        np.testing.assert_allclose(best.log_prob[i], expected.best, rtol=tolerance, atol=tolerance)
        if len(y) and expected.best > -np.inf:
            weight = oracles.path_weight(model, scores, best.path[i, inside], best.ends[i, inside])
            np.testing.assert_allclose(weight, expected.best, rtol=tolerance)
        else:
            assert (best.path[i] == -1).all()
        assert not posterior.states[i, len(y) :].any()
        assert (best.path[i, len(y) :] == -1).all()


@every_backend
@every_kind
def test_inference_equals_enumeration(kind, backend, rng):
    for zeros in (0.0, 0.3, 0.3, 0.6, 0.6):
        sequences = [np.where(rng.random(n) < 0.2, np.nan, rng.normal(1, 2, n)) for n in (STEPS, 0, 1, 4)]
        assert_exact(model_of(rng, kind, zeros), sequences, backend, oracles.enumerate_segmentations)


@every_backend
@every_kind
def test_paths_that_fall_behind_outliers_and_impossible_sequences(kind, backend, rng):
    model = model_of(rng, kind, apart=40.0)
    apart = model.replace(initial=[0.5, 0.5, 0], transitions=np.eye(3), final=np.ones(3))
    overtaken, outlying = np.repeat([0.0, 40.0], [20, 22]), np.array([0.5, 39, 1e4, 80, -1])
    assert_exact(apart, [overtaken, outlying, np.zeros(64)], backend, oracles.recursion, 1e-7)
    assert_exact(model, [np.repeat(rng.uniform(0, 80, 4), 16), outlying], backend, oracles.recursion, 1e-7)
    stuck = model.replace(initial=[1, 0, 0], transitions=np.eye(3), final=[0, 1, 1])
    assert_exact(stuck, [overtaken], backend, oracles.recursion)


@every_backend
@every_kind
def test_gradients_are_finite_differences_of_enumeration(kind, backend, rng):
    model, sequences = model_of(rng, kind, 0.2), [rng.normal(1, 1, n) for n in (5, 0, 3)]
    gradient = jax.jit(jax.grad(lambda x: x.log_prob(*padded(*sequences), backend=backend).sum()))(model)

    def enumerated(direction, size):
        moved = jax.tree.map(lambda x, step: x + size * step, model, direction)
        return sum(
            oracles.enumerate_segmentations(moved, oracles.log_emissions(moved.emissions, y)).log_prob
            for y in sequences
        )

    for _ in range(2):
        direction = jax.tree.map(lambda x: np.asarray(x) * (x != 1) * rng.normal(size=x.shape), jax.device_get(model))
        slope = sum(np.vdot(*pair) for pair in zip(*map(jax.tree.leaves, (gradient, direction)), strict=True))
        assert slope == pytest.approx((enumerated(direction, 1e-6) - enumerated(direction, -1e-6)) / 2e-6, rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize("variant", ["hmm", "hmm with zeros", "hsmm", "stationary", "covariates"])
def test_filters_and_draws_are_those_of_the_plain_scan(variant, backend, rng):
    """The plain scan's are held to enumeration in test_filtering.py."""
    model, inputs = model_of(rng, "hmm" if variant.startswith("hmm") else "hsmm", 0.3 * variant.endswith("zeros")), None
    if variant == "stationary":
        model = model.replace(initial="stationary")
    if variant == "covariates":
        logistic = jh.transitions.Logistic(rng.normal(size=(3, 3)), rng.normal(size=(3, 3, 1)))
        model, inputs = model.replace(transitions=logistic), rng.normal(size=(4, 64, 1))
    data = padded(*(rng.normal(1, 1, n) for n in (64, 0, 1, 30)))

    def results(**options):
        counts = model.expected_counts(*data, **options) if variant == "covariates" else None
        return model.filter(*data, **options), model.sample_path(KEY, *data, samples=2, **options), counts

    assert_trees_close(results(inputs=inputs, backend=backend), results(inputs=inputs, backend="scan"), atol=1e-10)


@pytest.mark.slow
@every_kind
def test_the_plain_scan_replays_what_it_cannot_store(kind, rng, monkeypatch):
    model, y = model_of(rng, kind), rng.normal(1, 1, 150)
    whole = model.expected_counts(y, backend="scan"), model.posterior(y, backend="scan")
    monkeypatch.setattr(backward, "MOST_STORED", 100)
    jax.clear_caches()
    assert_trees_close(
        (model.expected_counts(y, backend="scan"), model.posterior(y, backend="scan")), whole, atol=1e-11
    )
    jax.clear_caches()


@pytest.mark.optimised
@pytest.mark.parametrize(("kind", "rows", "states"), [("hmm", 300, 4), ("hsmm", 40, 3), ("hmm", 1, 32)])
def test_the_plain_scan_takes_wide_batches_and_many_states(kind, rows, states, float32, rng):
    model, y = random_model(rng, kind, states, tail=True), rng.normal(1, 1, (rows, 12))
    found, filtered, best = (x(y, backend="scan") for x in (model.posterior, model.filter, model.viterbi))
    expected = oracles.recursion(model, oracles.log_emissions(model.emissions, y[-1]))
    np.testing.assert_allclose(found.states[-1], expected.states, atol=1e-5)
    np.testing.assert_allclose(
        [filtered.log_probs[-1].sum(), best.log_prob[-1]], [expected.log_prob, expected.best], rtol=1e-5
    )


def test_a_fixed_lag_is_smoothed_across_chunks(rng):
    model, y = model_of(rng, "hsmm").replace(final=None), rng.normal(1, 1, 600)
    found = model.smooth(y, lag=7)
    for t in (0, 250, 255, 256, 595):
        expected = oracles.recursion(model, oracles.log_emissions(model.emissions, y[: t + 8])).states[t]
        np.testing.assert_allclose(found[t], expected, atol=1e-10)


def test_the_choice_follows_the_size_the_device_and_the_work_done():
    here, small = backends.request("auto"), Job(1, 2000, 3, 0)
    assert type(backends.choose(here, small, "a task")) is Backend
    for large in (Job(1, 10**6, 4, 0), Job(256, 1000, 4, 0), Job(1, 10**5, 4, 50)):
        assert backends.choose(here, large, "a task") == backends.choose(here, large) == Cpu()
    assert backends.choose(here._replace(on_cpu=False), small, "a task") == Gpu()
    assert backends.choose(backends.request("gpu"), small, "a task") == Gpu()
    repeated = [backends.choose(here, small, "a repeated task") == Cpu() for _ in range(20_000)]
    assert 1000 < repeated.index(True) == repeated.count(False)
    with pytest.raises(ValueError, match="backend must be"):
        build("hmm", [1], [[1]], E.Poisson([1.0])).log_prob([1], backend="tpu")


@pytest.mark.slow
def test_a_small_analysis_shares_its_programs(float32, compilations, rng):
    def analyse(length, states):
        y = rng.normal(3.0 * (np.arange(length) // 10 % states))
        model = jh.fit_em(jh.initialize(KEY, y, states=states), y, max_iterations=5).model
        model.viterbi(y), model.posterior(y), model.log_prob(y)
        return model, y

    jax.clear_caches()
    model, y = analyse(300, 3)
    assert len(compilations) <= 5
    jh.fit_online(model, y, backend="scan")
    jh.engine.log_prob(dynamics := model.dynamics(), np.zeros((300, 3)))
    compilations.clear()
    for length in (77, 301, 1234, 4000):
        jh.fit_online(*analyse(length, 3), backend="scan")
    jh.engine.log_prob(dynamics, np.zeros((411, 3)))
    assert not compilations
    analyse(500, 4)
    assert len(compilations) <= 3  # the scans are those of 3 states


def test_fits_on_the_users_threads_all_finish(rng):
    def fit(states):
        model = random_model(np.random.default_rng(states), "hmm", states)
        return jh.fit_em(model, y, max_iterations=2, tolerance=None).log_probs[0], model.log_prob(y).sum()

    y = rng.normal(1, 1, (3, 20))  # in pieces, which share the pool of threads with the compiler
    with ThreadPoolExecutor(3) as pool:
        for reported, expected in pool.map(fit, (2, 3, 4), timeout=300):
            assert reported == pytest.approx(expected)


def test_a_batch_that_is_cut_up_for_spans_gets_them(rng):
    spanned = 0
    for rows, length, states in np.exp(rng.uniform([1, 8, 1], [6, 12, 3], (300, 3))).astype(int).tolist():
        job = Job(rows, length, states, 0)
        if tuning.span_passes(job):
            spanned += 1
            assert tuning.span_passes(job._replace(rows=Cpu().plan(job, 1)[0])), job
    assert spanned > 50


def test_large_batches_of_many_shapes_come_to_share_programs(monkeypatch):
    monkeypatch.setattr(backends, "_exact", set())
    shapes = {
        backends.plan(Cpu(), Job(rows, length, 4, 0), 2) for rows in range(300, 500, 7) for length in range(600, 999, 9)
    }
    assert len(shapes) <= 5
