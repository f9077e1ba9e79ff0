"""Likelihoods, posteriors and Viterbi paths against enumeration, a plain recursion and R's mhsmm."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxhmm as jh
from jaxhmm.backends.tuning import LANES, lanes_for
from tests import oracles
from tests.builders import KINDS, draw, laws, random_model, two_levels

seeds = st.integers(0, 2**32 - 1)
sparsity = st.sampled_from([0.0, 0.3, 0.6])


@pytest.mark.parametrize(("kind", "options"), [("hmm", {}), ("hsmm", {}), ("hsmm", {"tail": True, "censored": False})])
@given(seed=seeds, length=st.integers(0, 6), zeros=sparsity, empty=st.booleans())
def test_equals_enumeration(kind, options, seed, length, zeros, empty):
    rng = np.random.default_rng(seed)
    model = random_model(rng, kind, zeros=zeros, empty=empty, final=3 * laws(rng, 3, zeros), **options)
    y = np.where(rng.random(length) < 0.2, np.nan, rng.normal(1, 2, length))
    oracles.assert_inference(model, y, 1e-10, oracles.enumerate_segmentations)


@pytest.mark.parametrize("kind", KINDS)
@given(seed=seeds, zeros=sparsity, apart=st.sampled_from([1.0, 10.0, 40.0]), length=st.integers(65, 128))
def test_equals_the_plain_recursion_beyond_one_window(kind, tolerance, seed, zeros, apart, length):
    rng = np.random.default_rng(seed)
    model = random_model(rng, kind, 5, longest=13, zeros=zeros, empty=True, tail=True, apart=apart)
    oracles.assert_inference(model, draw(model, 128, seed)[:length], tolerance)


@given(seed=seeds, zeros=sparsity)
def test_data_that_the_model_did_not_make(seed, zeros):
    rng = np.random.default_rng(seed)
    model = random_model(rng, "hsmm", 5, longest=13, zeros=zeros, empty=True, tail=True, apart=40.0)
    oracles.assert_inference(model, np.repeat(rng.uniform(0, 160, 6), 20), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_layout_gives_the_same(kind, rng):
    model = random_model(rng, kind, longest=9, zeros=0.3, empty=True, tail=True, apart=20.0)
    y = np.stack([draw(model, 200, seed) for seed in range(126)])
    lengths = rng.integers(1, 201, len(y))
    assert lanes_for(len(y), 3, kind == "hsmm") == LANES
    posterior, best = jax.jit(lambda y: [x(y, lengths, backend="cpu") for x in (model.posterior, model.viterbi)])(y)
    for i in range(0, len(y), 9):
        expected = oracles.recursion(model, oracles.log_emissions(model.emissions, y[i, : lengths[i]]))
        np.testing.assert_allclose([posterior.log_prob[i], best.log_prob[i]], [expected.log_prob, expected.best])
        np.testing.assert_allclose(posterior.states[i, : lengths[i]], expected.states, atol=1e-10)
        np.testing.assert_array_equal(best.path[i, : lengths[i]], model.viterbi(y[i, : lengths[i]]).path)


@pytest.mark.parametrize("leaving", [0.1, 0.0])
def test_geometric_durations_make_an_hmm(leaving, rng):
    rate, emissions = np.array([leaving, 0.4]), jh.emissions.Poisson([1.0, 4.0])
    semi = jh.HSMM([0.3, 0.7], 1 - np.eye(2), jh.durations.Geometric(rate), emissions)
    plain = jh.HMM([0.3, 0.7], [[1 - leaving, leaving], [0.4, 0.6]], emissions)
    y = rng.poisson(2.0, 60)
    oracles.assert_inference(semi, y, 1e-10)
    for ours, theirs in zip(
        (*semi.posterior(y), *semi.viterbi(y)), (*plain.posterior(y), *plain.viterbi(y)), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


def test_matches_mhsmm():
    reference = json.loads((Path(__file__).parent / "data/hsmm.json").read_text())
    emissions = jh.emissions.Gaussian(reference["mean"], reference["variance"])
    model = jh.HSMM(
        reference["initial"], reference["transitions"], jh.durations.Table(reference["durations"]), emissions
    )
    posterior, best = model.posterior(reference["y"]), model.viterbi(reference["y"])
    assert model.log_prob(reference["y"]) == pytest.approx(reference["log_prob"], abs=1e-8)
    np.testing.assert_allclose(posterior.states, reference["states"], rtol=0, atol=1e-8)
    assert best.log_prob == pytest.approx(reference["viterbi_log_prob"], abs=1e-8)
    np.testing.assert_array_equal(best.path, reference["viterbi_path"])


@pytest.mark.slow
def test_scores_at_segment_ends(rng):
    model = random_model(rng, "hsmm", empty=True, tail=True)
    scores, end_scores = rng.normal(size=(2, 6, 3))
    end_scores[2, 1] = -np.inf
    expected = oracles.enumerate_segmentations(model, scores, end_scores)
    arguments, options = (model.dynamics(), scores), {"log_segment_ends": end_scores}
    posterior, best = jh.engine.posterior(*arguments, **options), jh.engine.viterbi(*arguments, **options)
    np.testing.assert_allclose(posterior.log_prob, expected.log_prob)
    np.testing.assert_allclose(posterior.ends, expected.ends, atol=1e-12)
    assert expected.weights[tuple(best.path.tolist()), tuple(best.ends.tolist())] == expected.best
    np.testing.assert_allclose(best.log_prob, expected.best)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_different_transition_matrix_at_each_step(kind, rng):
    model, moves, scores = random_model(rng, kind), laws(rng, (5, 3, 3), 0.2), rng.normal(size=(6, 3))
    dynamics = dataclasses.replace(model.dynamics(), log_transitions=oracles.log(moves))
    expected = oracles.enumerate_segmentations(model, scores, moves=moves)
    posterior = jh.engine.posterior(dynamics, scores)
    np.testing.assert_allclose(posterior.log_prob, expected.log_prob)
    np.testing.assert_allclose(posterior.states, expected.states, atol=1e-12)
    np.testing.assert_allclose(jh.engine.viterbi(dynamics, scores).log_prob, expected.best)

    counts = jax.grad(jh.engine.log_prob)(dynamics, scores).log_transitions
    direction = rng.normal(size=moves.shape)
    up, down = (
        oracles.enumerate_segmentations(model, scores, moves=moves * np.exp(h * direction)) for h in (1e-6, -1e-6)
    )
    np.testing.assert_allclose((counts * direction).sum(), (up.log_prob - down.log_prob) / 2e-6, rtol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_known_states(kind, rng):
    model, y, labels = random_model(rng, kind), rng.normal(size=6), np.array([-1, 2, -1, -1, 0, -1])
    mask = (labels[:, None] == np.arange(3)) | (labels[:, None] == -1)
    expected = oracles.enumerate_segmentations(model, oracles.log_emissions(model.emissions, y) + oracles.log(mask))
    for allowed in (labels, mask):
        posterior = model.posterior(y, allowed=allowed)
        np.testing.assert_allclose(posterior.log_prob, expected.log_prob)
        np.testing.assert_allclose(posterior.states, expected.states, atol=1e-12)


@pytest.mark.parametrize("backend", ["scan", "cpu"])
@pytest.mark.parametrize("kind", KINDS)
def test_padding_may_allow_no_state(kind, backend, rng):
    model, y, lengths = random_model(rng, kind), rng.normal(size=(2, 6)), np.array([6, 3])
    allowed = np.repeat((np.arange(6) < lengths[:, None])[..., None], 3, -1)
    expected = [
        oracles.enumerate_segmentations(model, oracles.log_emissions(model.emissions, row[:length])).log_prob
        for row, length in zip(y, lengths, strict=True)
    ]
    np.testing.assert_allclose(model.log_prob(y, lengths, allowed=allowed, backend=backend), expected)


@pytest.mark.parametrize("rare", [1e-12, 1e-14, 1e-100])
def test_rare_moves_on_either_side_of_the_linear_scan(rare, tolerance, rng):
    emissions = jh.emissions.Gaussian([0.0, 8.0, 30.0], np.ones(3))
    rare = max(rare, 1e-30) if tolerance > 1e-6 else rare
    model = jh.HMM([1, 0, 0], np.eye(3) + rare, emissions, final=[0, 1, 0])
    oracles.assert_inference(
        model, np.repeat([30.0, 0, 8, 4, 30, 1e3, 0], 5) + rng.normal(size=35), 10 * tolerance, backend="cpu"
    )


@pytest.mark.slow
def test_many_states_in_a_batch(rng):
    model = random_model(rng, "hmm", states=33, apart=0.3, final=laws(rng, 33, 0.5))
    y, lengths = rng.normal(5, 3, (8, 70)), np.array([70, 0, 1, 41, 70, 70, 70, 70])
    found, slope = jax.jit(
        lambda y: (
            model.posterior(y, lengths, backend="cpu"),
            jax.grad(lambda x: x.log_prob(y, lengths, backend="cpu").sum())(model),
        )
    )(y)
    expected = [
        oracles.recursion(model, oracles.log_emissions(model.emissions, x[:n]))
        for x, n in zip(y, lengths, strict=True)
        if n
    ]
    np.testing.assert_allclose(found.log_prob[lengths > 0], [x.log_prob for x in expected])
    np.testing.assert_allclose(found.states[3], np.pad(expected[2].states, ((0, 29), (0, 0))), atol=1e-12)
    moves = slope.transitions * model.transitions
    np.testing.assert_allclose(moves.sum(1), sum(x.states[:-1].sum(0) for x in expected))
    np.testing.assert_allclose(moves.diagonal(), (found.states - found.ends).sum((0, 1)), atol=1e-12)
    np.testing.assert_allclose(slope.final * model.final, sum(x.states[-1] for x in expected), atol=1e-12)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("kind", KINDS)
def test_a_million_steps_in_float32(kind):
    with jax.enable_x64(False):
        model = two_levels(kind, (0.0, 1.0))
        y = draw(model, 10**6)
        results = [model.posterior(y, backend=backend) for backend in ("scan", "cpu")]
    wide = model.posterior(y.astype(float))
    for narrow in results:
        assert (narrow.states.dtype, wide.states.dtype) == (np.float32, np.float64)
        assert float(narrow.log_prob) == pytest.approx(float(wide.log_prob), rel=1e-6)
        np.testing.assert_allclose(narrow.states, wide.states, atol=1e-4)
