"""Families of transitions, and the sharing of covariates between the parts of a model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg

import jaxhmm as jh
from jaxhmm.emissions import Gaussian, Regression
from jaxhmm.transitions import Logistic, Rates, Stationary, Transition
from tests.builders import build

RATES = np.array([[0, 0.5, 0], [0.3, 0, 0.4], [0, 0.8, 0]])
LEVELS = Gaussian([0.0, 2.0, 4.0], 0.5)
UNIFORM = np.full(3, 1 / 3)
LENGTH = 400


class Sticky(Transition):
    stay: jax.Array = jh.parameter(jh.constraints.PROBABILITY)
    num_states, num_inputs = 3, 0

    def log_matrices(self, inputs):
        matrix = jnp.where(np.eye(3, dtype=bool), self.stay, (1 - self.stay) / 2)
        return jnp.tile(jnp.log(matrix), (len(inputs), 1, 1))


def test_rates_give_the_matrix_exponential(tolerance):
    times = np.array([0, 1e-7, 0.3, 1.25, 2.5, 40, 1e3, 1e5])
    found = np.exp(Rates(RATES).log_matrices(times[:, None]))
    wanted = [linalg.expm((RATES - np.diag(RATES.sum(1))) * min(t, 100)) for t in times]
    np.testing.assert_allclose(found, wanted, rtol=tolerance)
    alone = [np.exp(Rates(RATES).log_matrices(np.array([[t]]))[0]) for t in times]
    np.testing.assert_allclose(alone, wanted, rtol=tolerance)

    # A chain that only moves on keeps its zeros, and the chance of not having moved, however small.
    found = Rates(np.triu(RATES)).log_matrices(times[:, None])
    assert (np.asarray(found)[:, *np.tril_indices(3, -1)] == -np.inf).all()
    np.testing.assert_allclose(found[:, 0, 0], -0.5 * times, rtol=tolerance, atol=tolerance)


def test_rates_take_a_generator_and_refuse_what_is_negative():
    np.testing.assert_array_equal(Rates(Rates(RATES).generator).rates, RATES)
    with pytest.raises(ValueError, match=r"rates\[0, 1\] is -0.5"):
        Rates(-RATES)
    model = jh.HMM(UNIFORM, Rates(RATES, column=1), LEVELS)
    with pytest.raises(ValueError, match=r"time .* cannot be negative, but inputs\[1\]\[0, 1\] is -2"):
        model.log_prob([[0.0, 1.0], [1.0]], inputs=[[[-1, 1], [-1, 1]], [[0, -2]]])
    with pytest.raises(ValueError, match="Rates reads column 1"):
        model.log_prob([0.0, 1.0], inputs=[1, 1])


@pytest.mark.slow
def test_em_and_gradient_ascent_agree_on_rates(rng, tmp_path):
    times, truth = rng.exponential(size=LENGTH), jh.HMM(UNIFORM, Rates(RATES), LEVELS)
    y = truth.sample(jax.random.key(0), LENGTH, inputs=times).observations
    start = truth.replace(transitions=Rates((RATES > 0) / 100))
    em, ascent = (fit(start, y, inputs=times, frozen="initial") for fit in (jh.fit_em, jh.fit_gradient))
    assert em.converged
    assert em.log_probs[-1] == pytest.approx(ascent.log_probs.max(), abs=1e-3)
    np.testing.assert_allclose(em.model.transitions.rates, RATES, rtol=0.6)
    jh.save(tmp_path / "rates", em.model)
    assert jh.load(tmp_path / "rates").log_prob(y, inputs=times) == pytest.approx(em.log_probs[-1])


def test_a_family_of_your_own_is_fitted_by_em():
    states = np.asarray(jh.HMM(UNIFORM, Sticky(0.8), LEVELS).sample(jax.random.key(0), LENGTH).states)
    fit = jh.fit_em(jh.HMM(UNIFORM, Sticky(0.01), LEVELS), np.full(LENGTH, 1.0), allowed=states, frozen="emissions")
    assert fit.model.transitions.stay == pytest.approx(np.mean(np.diff(states) == 0), abs=1e-4)


def test_a_family_whose_rows_do_not_sum_to_1_is_refused():
    class Careless(Sticky):
        def log_matrices(self, inputs):
            return super().log_matrices(inputs) + 1

    with pytest.raises(ValueError, match=r"Careless\.log_matrices.* sum to 1"):
        jh.HMM(UNIFORM, Careless(0.5), LEVELS)


@pytest.mark.slow
def test_each_part_reads_its_own_columns(rng):
    inputs, slopes = rng.normal([5, 0, -5], size=(LENGTH, 3)), 0.3 * rng.normal(size=(2, 2, 1))
    own = jh.HMM(
        [0.5, 0.5], Logistic(2 * np.eye(2), slopes, columns=[1]), Regression([0, 3], np.eye(2), 1, columns=[2, 0])
    )
    padded = jh.HMM([0.5, 0.5], Logistic(2 * np.eye(2), slopes * [0, 1, 0]), Regression([0, 3], np.eye(3)[[2, 0]], 1))
    y = own.sample(jax.random.key(0), LENGTH, inputs=inputs).observations
    held = {
        "transitions.coefficients": np.tile([True, False, True], (2, 2, 1)),
        "emissions.coefficients": np.tile([False, True, False], (2, 1)),
    }
    fits = jh.fit_em(own, y, inputs=inputs), jh.fit_em(padded, y, inputs=inputs, frozen=held)
    np.testing.assert_allclose(*(x.log_probs[[0, -1]] for x in fits), atol=1e-3)
    with pytest.raises(ValueError, match=r"Regression reads column 2 .* shape \(400, 2\)"):
        own.log_prob(y, inputs=inputs[:, :2])
    with pytest.raises(ValueError, match="columns names 2 covariates, but there are coefficients for 1"):
        Logistic(np.eye(2), slopes, columns=[0, 1])


def left_eigenvector(matrix):
    vector = linalg.null_space(matrix.T - np.eye(len(matrix)))[:, 0]
    return vector / vector.sum()


@pytest.mark.parametrize(("kind", "period"), [("hmm", 1), ("hmm", 3), ("hsmm", 1)])
def test_each_sequence_starts_in_the_equilibrium_of_its_own_covariates(kind, period, rng):
    family = Logistic(rng.normal(size=(3, 3)), rng.normal(size=(3, 3, 1)))
    y, inputs = rng.normal(2, 2, (2, 4)), rng.normal(size=(2, 4, 1))
    if kind == "hsmm":  # it equals the model whose transitions are always those at the first covariates
        inputs[:] = inputs[:, :1]
    model, wanted = build(kind, UNIFORM, family, LEVELS).replace(initial=Stationary(period)), []
    for one, x, matrices in zip(y, inputs, np.exp(family.log_matrices(inputs)), strict=True):
        if kind == "hsmm":
            wanted.append(model.replace(transitions=matrices[0]).log_prob(one))
        else:
            start = left_eigenvector(np.linalg.multi_dot([np.eye(3), *matrices[:period]]))
            wanted.append(model.replace(initial=start).log_prob(one, inputs=x))
    np.testing.assert_allclose(model.log_prob(y, inputs=inputs), wanted)
    if period > 1:
        with pytest.raises(ValueError, match=r"whole period of 3 steps, but a sequence in inputs has 2"):
            model.log_prob(y, [4, 2], inputs=inputs)


def test_rates_start_in_equilibrium_even_if_no_time_passes():
    start = left_eigenvector(linalg.expm(Rates(RATES).generator))
    dynamics = jh.HMM("stationary", Rates(RATES), LEVELS).dynamics(np.zeros((2, 1)))
    np.testing.assert_allclose(np.exp(dynamics.log_initial), start)


def test_em_fits_a_periodic_start(rng):
    """The sequences are short, so their first states say much of the transitions."""
    inputs = np.sin(np.pi / 2 * (np.arange(4) + rng.integers(4, size=(64, 1))))[..., None]
    y, family = rng.normal(2 * (inputs[..., 0] + rng.normal(size=(64, 4)) > 0), 0.5), Logistic.like(2, inputs)
    start = jh.HMM(Stationary(4), family, Gaussian([0.0, 2.0], 0.25))
    em = jh.fit_em(start, y, inputs=inputs, tolerance=1e-6)
    assert em.converged
    assert jh.fit_gradient(em.model, y, inputs=inputs).log_probs.max() == pytest.approx(em.log_probs[-1], abs=1e-4)


@pytest.mark.slow
def test_a_start_numbers_its_states_to_suit_a_scheme_of_rates(rng):
    """The stages only go forward, and their levels are in no order."""
    scheme, levels = Rates([[0, 0.1, 0], [0, 0, 0.1], [0, 0, 0]]), np.array([4.0, 8.0, 0.0])
    y, times = rng.normal(np.tile(np.repeat(levels, 10), (12, 1))), np.ones((12, 30, 1))
    start = jh.initialize(jax.random.key(0), y, inputs=times, states=3, emissions=Gaussian, transitions=scheme)
    np.testing.assert_allclose(start.emissions.mean, levels, atol=0.3)
    np.testing.assert_array_equal(start.transitions.rates > 0, scheme.rates > 0)


@pytest.mark.slow
def test_a_start_gives_each_part_its_own_columns(rng):
    inputs, waking = rng.normal(size=(2000, 2)), Logistic([[0, -2], [-2, 0]], [[[0], [1.5]], [[0], [0]]], columns=[1])
    counts = jh.emissions.Linked(jh.emissions.Poisson([1.0, 9.0]), {"rate": [[0.5], [-0.2]]}, columns=[0])
    y = jh.HMM([1, 0], waking, counts).sample(jax.random.key(0), 2000, inputs=inputs).observations
    kinds = {"emissions": counts.of(jh.emissions.Poisson, "rate", columns=[0]), "transitions": Logistic.of(columns=[1])}
    model = jh.fit_em(jh.initialize(jax.random.key(1), y, inputs=inputs, states=2, **kinds), y, inputs=inputs).model
    np.testing.assert_allclose(model.transitions.coefficients, waking.coefficients, atol=0.3)
    np.testing.assert_allclose(model.emissions.coefficients["rate"], counts.coefficients["rate"], atol=0.1)


class Restless(Transition):
    """It has no derivative at a covariate of 0."""

    decay: jax.Array = jh.parameter(jh.constraints.POSITIVE)
    num_states, num_inputs = 2, 1

    def log_matrices(self, inputs):
        log_stay = -self.decay * inputs[:, :, None]
        return jnp.where(np.eye(2, dtype=bool)[None], log_stay, jnp.log(-jnp.expm1(log_stay)))


@pytest.mark.slow
def test_a_family_of_your_own_sees_only_covariates_that_occur(rng):
    """The sequences are padded, and so is their number."""
    states, inputs = (rng.random((19, 30)) < 0.1).cumsum(1) % 2, np.full((19, 30), 2.0)
    model = jh.HMM([0.5, 0.5], Restless(0.5), Gaussian([0.0, 1.0], 1.0))
    options = {"allowed": states, "frozen": "emissions"}
    fit = jh.fit_gradient(model, states, inputs=inputs, **options)
    assert np.exp(-2 * fit.model.transitions.decay) == pytest.approx(np.mean(np.diff(states) == 0), abs=1e-4)
    with pytest.raises(ValueError, match="no finite gradient at the starting parameters"):
        jh.fit_gradient(model, states, inputs=np.where(np.arange(30) == 29, 0, inputs), **options)
