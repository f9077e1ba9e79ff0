"""Online EM: the published algorithm, and what is built on it."""

import dataclasses
import json
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxhmm as jh
from jaxhmm.models.data import Batch
from tests.builders import FAMILIES, KINDS, E, assert_trees_close, draw, e_step, random_model, sticky, two_levels

pytestmark = pytest.mark.optimised

TRUTH = jh.HMM([0.5, 0.5], [[0.95, 0.05], [0.3, 0.7]], E.Gaussian([0.0, 1.0], 0.5))
START = jh.HMM([0.5, 0.5], [[0.7, 0.3], [0.5, 0.5]], E.Gaussian([-0.5, 0.5], 2.0))
PUBLISHED = {"average": False, "hold_unvisited": False}


def test_matches_the_published_matlab():
    reference = json.loads((Path(__file__).parent / "data/online_em.json").read_text())
    history = jh.fit_online(START, reference["y"], history=True, **PUBLISHED).history
    for point in reference["checkpoints"]:
        found = jax.tree.map(lambda x, t=point["after"] - 1: x[t], (history.transitions, history.emissions))
        assert_trees_close(
            found, [np.array(point[name]) for name in ("transitions", "mean", "variance")], rtol=0, atol=1e-8
        )


@pytest.mark.slow
def test_the_standard_experiment(float32):
    """Medians and interquartile ranges of q11, q22, mu2 and v over 100 streams, against those of a NumPy port."""
    start, truth = jax.tree.map(lambda x: np.asarray(x, np.float32), (START, TRUTH))
    y = np.asarray(
        jax.vmap(lambda key: truth.sample(key, 128_000).observations)(jax.random.split(jax.random.key(0), 100))
    )
    state, found = jh.online.init(start, 100, independent=True, average=8000, hold_unvisited=False), []
    for chunk in np.split(y, 16, axis=1):
        state, _ = jh.online.update(state, chunk)
        found = found or [state.latest]
    medians = [[0.936, 0.667, 0.971, 0.488], [0.950, 0.698, 0.999, 0.500], [0.949, 0.692, 0.995, 0.500]]
    ranges = [[0.023, 0.067, 0.127, 0.040], [0.007, 0.032, 0.063, 0.019], [0.003, 0.010, 0.019, 0.005]]
    for model, median, spread in zip([*found, state.latest, state.model], medians, np.array(ranges), strict=True):
        values = [
            model.transitions[:, 0, 0],
            model.transitions[:, 1, 1],
            model.emissions.mean[:, 1],
            model.emissions.variance,
        ]
        low, middle, high = np.quantile(values, [0.25, 0.5, 0.75], axis=1)
        # The standard errors of these differences are 0.13 and 0.17 ranges; the table has three decimals.
        assert (abs(middle - median) < 0.4 * spread + 5e-4).all()
        assert (abs(high - low - spread) < 0.5 * spread + 5e-4).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_without_an_m_step_it_is_the_batch_e_step(kind, rng):
    model = random_model(rng, kind, longest=3, zeros=0.2, empty=True, tail=True)
    y = draw(model, 64)
    y[20:23] = np.nan
    state, found = jh.online.update(jh.online.init(model, warmup=1000), y)
    log_prob, totals = jax.jit(e_step)(model, Batch(y[None]))
    ours = jax.tree.map(lambda x: x * len(y), state.totals)
    if kind == "hmm":  # the initial law is never re-estimated
        ours, totals = (x._replace(counts=x.counts.log_transitions) for x in (ours, totals))
    assert_trees_close(ours, totals, atol=1e-10)
    np.testing.assert_allclose(found.log_probs.sum(), log_prob[0])


@pytest.mark.slow
def test_an_hsmm_learns_its_durations(float32):
    law = np.array([[0, 0.0, 0.1, 0.5, 0.1, 0.0, 0.3], [0, 0.1, 0.1, 0.1, 0.2, 0.4, 0.1]])
    truth = jh.HSMM([0.5, 0.5], 1 - np.eye(2), jh.durations.Table(law), E.Gaussian([0.0, 2.0], [1.0, 1.0]))
    flat = jh.durations.Table(np.tile([0, *[1 / 6] * 6], (2, 1)))
    fit = jh.fit_online(
        jh.HSMM([0.5, 0.5], 1 - np.eye(2), flat, E.Gaussian([-1.0, 3.0], [2.0, 2.0])),
        draw(truth, 10**6),
        update_every=10,
    )
    assert_trees_close(fit.model, truth, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Categorical", "Product", "GaussianMixture", "Autoregressive"])
def test_other_families_and_a_stationary_start(name):
    truth = dataclasses.replace(sticky(FAMILIES[name]()), initial="stationary")
    y = draw(truth, 40_000)
    start = dataclasses.replace(truth, transitions=[[0.8, 0.2], [0.2, 0.8]])
    fit = jh.fit_online(start, y, update_every=10)
    assert fit.model.stationary
    np.testing.assert_allclose(fit.log_probs[:20], start.filter(y[:20]).log_probs, atol=1e-12)
    assert_trees_close(fit.model, truth, rtol=0.1, atol=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"block": 16}])
def test_chunks_and_files_make_no_difference(options, tmp_path):
    start = sticky(E.Autoregressive([0.0, 1.0], [[0.1], [0.0]], 1.0)) if options else START
    y = np.stack([draw(TRUTH, 256, seed) for seed in range(2)])
    whole, expected = jh.online.update(jh.online.init(start, 2, **options), y)
    state, parts = jh.online.init(start, 2, **options), []
    for chunk in np.split(y, [130], axis=1) if options else np.split(y, [3, 3, 140], axis=1):
        jh.save(tmp_path / "state", state)
        state, found = jh.online.update(jh.load(tmp_path / "state"), chunk)
        parts.append(found)
    assert state.steps == 256
    assert_trees_close(state.model, whole.model, atol=1e-11)
    np.testing.assert_allclose(np.concatenate([part.filter for part in parts], 1), expected.filter, atol=1e-11)


@pytest.mark.slow
def test_blocks_learn_many_states(rng):
    truth = random_model(rng, "hmm", states=12, apart=5.0)
    start = jh.HMM(truth.initial, np.full((12, 12), 1 / 12), E.Gaussian(truth.emissions.mean + 0.5, np.full(12, 2.0)))
    y = draw(truth, 100_000)
    fit = jh.fit_online(start, y, block=500)
    assert_trees_close(fit.model, truth, rtol=0.07, atol=0.02)
    first = jh.fit_online(start, y[:500], block=500, warmup=500, **PUBLISHED).model
    assert_trees_close(first, jh.fit_em(start, y[:500], max_iterations=1, frozen="initial").model, atol=1e-10)


def test_a_constant_step_size_tracks_a_change():
    before, after = (draw(two_levels("hmm", (0.0, top)), 8192, seed) for seed, top in enumerate((4.0, 6.0)))
    fit = jh.fit_online(two_levels("hmm"), np.append(before, after), step_sizes=2e-3, average=False, history=8192)
    np.testing.assert_allclose(fit.history.emissions.mean[:, 1], [4, 6], atol=0.2)


@pytest.mark.slow
def test_it_is_differentiable_by_its_start_and_its_step_sizes():
    y = draw(TRUTH, 64)

    @jax.jit
    def result(point):
        start = eqx.tree_at(lambda model: model.emissions.mean, START, point[:2])
        return jh.fit_online(start, y, step_sizes=lambda t: t ** -point[2]).model.emissions.mean[1]

    point = jnp.array([-0.5, 0.5, 0.6])
    expected = [(result(point + step) - result(point - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(jax.grad(result)(point), expected, rtol=1e-6)


def test_a_closure_far_longer_than_its_memory(tolerance, rng):
    truth = two_levels("hmm", (0.0, 5.2))
    y = np.append(draw(truth, 4000), rng.normal(size=20_000))
    fit = jh.fit_online(truth, y, average=False)
    assert fit.model.emissions.mean[1] == pytest.approx(5.2, abs=0.5)
    assert fit.unvisited.tolist() == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("taken", [2**24, 2**31 - 100, 2**33])
def test_very_long_streams_in_float32(taken, float32):
    truth = two_levels("hmm")
    y = draw(truth, 2 * 4096)
    state, _ = jh.online.update(jh.online.init(truth, average="parameters"), y[:4096], history=True)
    high, low = divmod(taken, 2**30)
    state = dataclasses.replace(state, clock=state.clock._replace(high=np.int32([high]), low=np.int32([low])))
    after, found = jh.online.update(state, y[4096:], history=True)
    assert after.steps == taken + 4096

    def average(state):
        return sum(np.asarray(x.emissions.mean[0], float) for x in state.learners.average)

    expected, t = average(state), taken + 1.0 + np.arange(4096)
    for share, mean in zip(2 / (t + 1), np.asarray(found.history.emissions.mean, float), strict=True):
        expected = expected + share * (mean - expected)
    np.testing.assert_allclose(average(after) - average(state), expected - average(state), rtol=1e-2)
    plan = state.schedule.plan(state.clock, jnp.array([[4096]]), True, None, np.float32)
    np.testing.assert_allclose(plan.step_size, t[-1] ** -0.6, rtol=1e-5)


def test_one_pass_over_a_real_amplifier(float32, data_folder):
    _, current, truth = np.loadtxt(data_folder / "ion/deepchannel_10.csv.gz", delimiter=",", unpack=True)
    rough = jh.HMM([0.5, 0.5], [[0.7, 0.3], [0.3, 0.7]], E.Gaussian(np.quantile(current, [0.1, 0.9]), np.var(current)))
    path = np.asarray(jh.fit_online(rough, current).model.viterbi(current).path)
    scores = [2 * ((path == k) & (truth == k)).sum() / ((path == k).sum() + (truth == k).sum()) for k in range(2)]
    assert np.mean(scores) >= 0.99


@pytest.mark.slow
@pytest.mark.parametrize(("stay", "apart"), [(2, 3.0), (50, 3.0), (1500, 3.0), (1500, 1.5)])
def test_stays_of_any_length_agree_with_batch_em(stay, apart, float32, rng):
    visits = 120_000 // stay
    y = rng.normal(apart * np.repeat(np.arange(visits) % 2, rng.geometric(1 / stay, visits))[:60_000])
    rough = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], E.Gaussian([0.2 * apart, apart], [2.0, 2.0]))
    online, batch = (1 / (1 - np.diag(fitter(rough, y).model.transitions)) for fitter in (jh.fit_online, jh.fit_em))
    np.testing.assert_allclose(online, batch, rtol=0.25)
