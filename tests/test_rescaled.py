"""The scans of plain weights vouch only for exact results, however the weights are spread."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxhmm as jh
from jaxhmm._utils.compiling import compiled
from jaxhmm.backends import Backend, Cpu, tuning
from jaxhmm.engine.lattice import Scores
from tests import oracles
from tests.builders import KINDS, E, assert_trees_close, build, draw, laws, random_model

pytestmark = pytest.mark.optimised  # the proof is about machine code as users get it

SEQUENCES, STEPS, LONGEST = 8, 40, 6


@compiled
def infer(backend, dynamics, scores, lengths):
    lattice = dynamics.lattice(
        Scores(jnp.where(jnp.arange(STEPS, dtype=np.int32)[None, :, None] < lengths[:, None, None], scores, 0)), lengths
    )
    (found, exact), (counted, also) = backend.posterior(lattice), backend.counts(lattice)
    return (*found[:3], counted.counts), exact & also


def wild(rng, states, semi_markov):
    """Log-weights up to 100 nats from 0, many of them -inf, and scores that favour one state after another."""

    def weights(*shape):
        values = rng.normal(size=shape) * rng.choice([1, 10, 30]) + rng.choice([0, 0, 30, -30])
        return np.where(rng.random(shape) < rng.choice([0, 0.2, 0.5]), -np.inf, values)

    durations = np.pad(weights(states, LONGEST), ((0, 0), (1, 0)), constant_values=-np.inf) if semi_markov else None
    tail = weights(states, 2) if semi_markov else None
    dynamics = jh.engine.Dynamics(weights(states), weights(states, states), durations, tail, weights(states))
    heaviest = rng.choice([0, 0, 9, 100])
    dynamics = jax.tree.map(lambda x: x - max(x.max() - heaviest, 0), dynamics)
    spreads = rng.choice([0.3, 3, 10, 40], (SEQUENCES, 1, 1))
    scores = spreads * rng.normal(size=(SEQUENCES, STEPS // 5, states)).repeat(5, 1)
    scores[rng.random(scores.shape) < 0.01] = -np.inf
    return jax.tree.map(lambda x: x.astype(np.float32), (dynamics, scores))


@pytest.mark.parametrize(("states", "semi_markov"), [(3, False), (32, False), (3, True)])
def test_a_proven_result_is_exact(states, semi_markov, rng):
    proven = []
    for _ in range(300):
        arguments, lengths = wild(rng, states, semi_markov), rng.integers(1, STEPS + 1, SEQUENCES, np.int32)
        found, sure = jax.device_get(infer(Cpu(), *arguments, lengths))
        exact, _ = jax.device_get(infer(Backend(), *jax.tree.map(lambda x: x.astype(float), arguments), lengths))
        found, exact = jax.tree.map(lambda x, sure=sure: x[sure], (found, exact))
        np.testing.assert_allclose(found[0], exact[0], rtol=1e-5, atol=2e-4)
        assert_trees_close(found[1:3], exact[1:3], atol=2e-4, equal_nan=False)
        assert_trees_close(found[3], exact[3], atol=2e-3, equal_nan=False)
        proven += sure.tolist()
    assert 0.2 < np.mean(proven) < 0.98


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_traced_call_falls_back_as_an_eager_one_does(kind, float32):
    model = build(kind, [0.5, 0.5], np.eye(2), E.Gaussian([0.0, 10.0], [1.0, 1.0]))
    y = np.stack([np.zeros(41), np.repeat([0.0, 10.0], [20, 21])])
    expected = [oracles.recursion(model, oracles.log_emissions(model.emissions, x)).log_prob for x in y]
    scores = Scores(model.emissions.log_prob(y.ravel()).reshape(2, 41, 2))
    assert jax.jit(lambda: Cpu().log_prob(model.dynamics().lattice(scores, None))[1])().tolist() == [True, False]
    for found in (model.log_prob(y, backend="cpu"), jax.jit(lambda: model.log_prob(y, backend="cpu"))()):
        np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.slow
def test_a_traced_batch_goes_through_in_pieces(rng, monkeypatch):
    model = random_model(rng, "hmm")
    y, lengths = np.stack([draw(model, 50, seed) for seed in range(7)]), rng.integers(0, 51, 7)

    def program():
        return jax.jit(jax.value_and_grad(lambda *x: jnp.arange(7.0) @ jh.HMM.log_prob(*x), (0, 1)))

    whole = program()(model, y, lengths)
    jax.clear_caches()
    monkeypatch.setattr(tuning, "CPU_PIECE", 2 * 50 * 3)
    assert "tensor<4x2x50xf64>" in program().lower(model, y, lengths).as_text()
    assert_trees_close(program()(model, y, lengths), whole, atol=1e-10, equal_nan=False)


@pytest.mark.parametrize("states", [2, 32])
def test_padding_is_not_scored_as_an_observation(states, rng):
    emissions = E.Gamma(np.linspace(1, 5, states), np.full(states, 2.0))
    model, y = jh.HMM(laws(rng, states), laws(rng, (states, states)), emissions), rng.gamma(2, size=(4, 10))
    y[1, 7:] = 0
    found = model.posterior(y, np.array([10, 7, 5, 0]), backend="cpu")
    expected = oracles.recursion(model, stats.gamma.logpdf(y[1, :7, None], 2, scale=emissions.mean / 2))
    np.testing.assert_allclose(found.states[1], np.pad(expected.states, ((0, 3), (0, 0))), atol=1e-12)


def test_a_filter_of_many_states_takes_ragged_and_impossible_rows_and_goes_on(rng):
    probs = np.pad(laws(rng, (32, 4)), ((0, 0), (0, 1)))  # no state gives a 4
    model, y = jh.HMM(laws(rng, 32), laws(rng, (32, 32)), E.Categorical(probs)), rng.integers(0, 4, (4, 10))
    y[2, 3], lengths, found = 4, np.array([10, 7, 10, 0]), {}
    for backend in ("cpu", "scan"):
        first = model.filter(y, lengths, backend=backend)
        found[backend] = first[:3], model.filter(y, lengths[::-1], state=first.state, backend=backend)[:3]
    assert_trees_close(found["cpu"], found["scan"], atol=1e-12, equal_nan=False)
    expected = oracles.recursion(model, np.log(probs.T[np.r_[y[1, :7], y[1]]]))
    assert sum(x[0][1].sum() for x in found["cpu"]) == pytest.approx(expected.log_prob, rel=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [jax.disable_jit, lambda: jax.debug_nans(True), jax.checking_leaks])
def test_debugging_modes_see_no_fault_in_a_retry(mode, float32):
    model, y = jh.HMM([0.5, 0.5], np.eye(2), E.Gaussian([0.0, 30.0], [1.0, 1.0])), np.array([[0.0, 30, 30]])
    expected = oracles.recursion(model, oracles.log_emissions(model.emissions, y[0])).log_prob
    with mode():
        assert model.log_prob(y, backend="cpu")[0] == pytest.approx(expected)


def test_scores_may_be_wider_than_the_model():
    class Promoting(E.Gaussian):
        def log_prob(self, y, inputs=None):
            return super().log_prob(y).astype(float) + 1

    model = jh.HMM(*jax.tree.map(np.float32, (np.ones(1), np.ones((1, 1)), Promoting([0.0], [1.0]))))
    assert model.log_prob(np.zeros(3, np.float32)) == pytest.approx(3 - 1.5 * np.log(2 * np.pi))
