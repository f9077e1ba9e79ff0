"""Inputs on which HMM libraries are known to give wrong answers, in both precisions and for both kinds of model."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxhmm as jh
from jaxhmm.models.data import Batch
from tests import oracles
from tests.builders import KINDS, E, assert_trees_close, build, draw, e_step, random_model, two_levels

pytestmark = pytest.mark.parametrize("kind", KINDS)

# Most models here have two Gaussian states and most data 64 steps or fewer, so that they share compiled code.
DECAYING = optax.adamw(0.05, weight_decay=0.5)
FITTERS = {
    "em": jh.fit_em,
    "gradient": lambda *data, **options: jh.fit_gradient(*data, optimizer=DECAYING, max_iterations=30, **options),
    "online": jh.fit_online,
}


@jax.jit
def gradient(model, y, lengths):
    return jax.grad(lambda model, y: model.log_prob(y, lengths).sum(), (0, 1))(model, y)


def padded(*sequences, fill=np.nan):
    y = np.full((3, 16), fill)
    for row, x in zip(y, sequences, strict=False):
        row[: len(x)] = x
    return y, np.array([*map(len, sequences), 0, 0][:3])


def test_a_path_that_falls_far_behind_and_wins(kind, tolerance):
    model = build(kind, [0.5, 0.5], np.eye(2), E.Gaussian([0.0, 10.0], [1.0, 1.0]))
    y = np.repeat([0.0, 10.0], [20, 21])
    assert oracles.assert_inference(model, y, tolerance).states[:, 1].min() > 0.999
    assert model.filter(y).states[-1, 1] > 0.999


def test_the_best_segment_is_ended_by_its_longest_duration(kind, tolerance):
    model = build(kind, [0.5, 0.5], 1 - np.eye(2), E.Gaussian([0.0, 20.0], [1.0, 1.0]))
    oracles.assert_inference(model, np.zeros(11), 10 * tolerance)


def test_impossible_observations_and_sequences(kind, tolerance):
    model = build(kind, [1.0, 0.0], [[0.5, 0.5], [0.0, 1.0]], E.Categorical([[0.5, 0.5, 0], [0, 0.5, 0.5]]))
    possible, impossible = [0, 1, 1, 2, 1], [0, 2, 0]
    expected = oracles.assert_inference(model, possible, tolerance, oracles.enumerate_segmentations)
    assert oracles.assert_inference(model, impossible, tolerance).log_prob == -np.inf
    y, lengths = padded(possible, impossible, fill=99)
    np.testing.assert_allclose(model.log_prob(y, lengths), [expected.log_prob, -np.inf, 0], rtol=tolerance)
    with pytest.raises(ValueError, match="sequence 1 is impossible"):
        jh.fit_em(model, y, lengths)


def test_outliers_and_huge_densities(kind, tolerance):
    model = two_levels(kind, (0.0, 3e-9), (1e-18, 1e-18))
    y = 1e-9 * np.array([0.5, 2.0, 1e4, 1.0, -1.0])
    expected = oracles.assert_inference(model, y, tolerance, oracles.enumerate_segmentations)
    by_model, by_y = gradient(model, *padded(y))
    # The enumeration adds weights of 5e7 nats, so it is itself good only to 1e-8.
    pulls = expected.states * (y[:, None] - [0, 3e-9]) / 1e-18
    np.testing.assert_allclose(by_y[0, :5], -pulls.sum(1), rtol=30 * tolerance + 1e-7)
    np.testing.assert_allclose(by_model.emissions.mean, pulls.sum(0), rtol=30 * tolerance + 1e-7)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(by_model))


def test_ragged_batches_with_missing_values(kind, tolerance, rng):
    model, sequences = two_levels(kind), [rng.normal(1, 2, n) for n in (11, 5, 1)]
    sequences[0][[0, 4, 10]] = np.nan
    together, slopes = model.posterior(*padded(*sequences)), gradient(model, *padded(*sequences))
    alone = [gradient(model, *padded(x, fill=0.0)) for x in sequences]
    assert_trees_close(
        slopes[0],
        jax.tree.map(lambda *x: sum(x), *(x[0] for x in alone)),
        rtol=10 * tolerance,
        atol=10 * tolerance,
        equal_nan=False,
    )
    for i, x in enumerate(sequences):
        expected = oracles.assert_inference(model, x, tolerance)
        np.testing.assert_allclose(
            together.states[i], np.pad(expected.states, ((0, 16 - len(x)), (0, 0))), atol=tolerance
        )
        np.testing.assert_allclose(slopes[1][i], alone[i][1][0], atol=10 * tolerance, equal_nan=False)


def test_the_shortest_sequences_and_absorbing_ends(kind, tolerance):
    for length in (0, 1, 3):
        oracles.assert_inference(two_levels(kind), np.ones(length), tolerance, oracles.enumerate_segmentations)
    ending = build(kind, [1, 0], [[0.5, 0.5], [0, 0]], two_levels(kind).emissions, final=[0, 1])
    single = build(kind, [1], [[1]], E.Gaussian([0.0], [1.0]))
    for model in (ending, single):
        expected = oracles.enumerate_segmentations(model, oracles.log_emissions(model.emissions, np.ones(5)))
        assert model.log_prob(np.ones(5)) == pytest.approx(expected.log_prob, rel=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("fitter", FITTERS)
def test_units_offsets_zeros_and_frozen_values(kind, fitter, tolerance):
    y, fits = draw(two_levels(kind), 64), []
    for scale, offset in [(1, 0), (1e-12, 0), (1, 1000)]:
        emissions = E.Gaussian(scale * np.array([0.5, 2.5]) + offset, [2.0 * scale**2] * 2)
        start = build(kind, [1.0, 0.0], [[0.6, 0.4], [1.0, 0.0]], emissions)
        model = FITTERS[fitter](start, scale * y + offset, frozen={"emissions.mean": np.array([True, False])}).model
        assert model.emissions.mean[0] == emissions.mean[0]
        assert model.emissions.mean[1] != emissions.mean[1]
        for before, after in zip(jax.tree.leaves(start), jax.tree.leaves(model), strict=True):
            assert not np.asarray(after)[before == 0].any()
        fits.append([model.transitions, (model.emissions.mean - offset) / scale, model.emissions.variance / scale**2])
    for other in fits[1:]:
        assert_trees_close(other, fits[0], atol=max(200 * tolerance, 1e-6))


def test_states_that_starve_or_collapse(kind, tolerance, rng):
    y = rng.normal(size=64)
    fit = jh.fit_em(two_levels(kind, (0.0, 1e3)), y)
    assert fit.unvisited.tolist() == [False, True]
    assert "next to no weight: 1" in fit.message
    assert fit.model.emissions.mean[1] == 1e3
    for scale in (1, 1e-12):
        fit = jh.fit_em(
            two_levels(kind, (0.0, 5 * scale), (scale**2,) * 2), scale * np.append(y[:40], np.full(24, 5.0))
        )
        assert fit.collapsed.tolist() == [False, True]
        assert 1e-11 < fit.model.emissions.variance[1] / scale**2 < 1e-8
    constant = jh.fit_em(two_levels(kind), np.zeros(64))
    assert constant.collapsed.any()
    assert np.isfinite(constant.log_probs).all()


def test_a_falling_likelihood_is_reported(kind, rng):
    class Wrong(E.Gaussian):
        def m_step(self, weight, statistics, free):
            return self.replace(mean=self.mean + 1)

    fit = jh.fit_em(two_levels(kind).replace(emissions=Wrong([0.0, 3.0], [1.0, 1.0])), rng.normal(size=64))
    assert fit.decreased
    assert not fit.converged
    assert "fell" in fit.message


@pytest.mark.slow
def test_few_compilations(kind, compilations, rng):
    model = two_levels(kind)
    for fitter in FITTERS.values():
        fitter(model, rng.normal(size=64))
    compilations.clear()
    for fitter in FITTERS.values():
        fitter(two_levels(kind, (1.0, 2.0)), rng.normal(size=64))
    assert not compilations
    sequences = [rng.normal(size=n) for n in rng.permutation(1000 if kind == "hmm" else 128)]
    found = model.log_prob(sequences)
    assert 0 < len(compilations) <= 6
    assert found[7] == pytest.approx(
        oracles.recursion(model, oracles.log_emissions(model.emissions, sequences[7])).log_prob
    )


@pytest.mark.slow
def test_many_states_need_no_array_of_pairs(kind, float32, rng):
    model, y = random_model(rng, kind, states=500, longest=100), jnp.zeros((1, 60_000))
    memory = jax.jit(e_step).lower(model, Batch(y)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 16 * (60_000 * 500 * 4)
