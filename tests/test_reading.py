"""Data as people hold them give the result of the clean array, or an error with the cure."""

import jax
import numpy as np
import pandas as pd
import pytest

import jaxhmm as jh
from tests.builders import FAMILIES, KINDS, E, draw, sticky, two_levels

KEY = jax.random.key(0)
CLEAN = np.array([[0.5, 1], [np.nan, 0], [3.0, np.nan], [2.5, 1]])
MASKED = np.ma.masked_equal(np.nan_to_num(CLEAN, nan=-99), -99)
PAIRS = E.Product([E.Gaussian([0.0, 3.0], 1.0), E.Bernoulli([0.2, 0.8])])
FORMS = {
    "masked": MASKED,
    "masked rows": list(MASKED),
    "masked entries": [list(row) for row in MASKED],
    "None": [[0.5, True], [None, False], [3, None], [2.5, True]],
    "nullable": pd.DataFrame({"a": pd.array([0.5, None, 3, 2.5], "Float64"), "b": pd.array([True, False, None, True])}),
    "objects": pd.DataFrame({"a": [0.5, pd.NA, 3, 2.5], "b": pd.Categorical([1, 0, None, 1])}, index=[9, 7, 5, 3]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_mark_of_a_missing_value(form):
    model, y = sticky(PAIRS), FORMS[form]
    expected = float(model.log_prob(CLEAN))
    assert model.log_prob(y) == expected
    assert model.log_prob([y, CLEAN[:1]])[0] == pytest.approx(expected, rel=1e-12)
    assert model.log_prob(*jh.pad([y]))[0] == pytest.approx(expected, rel=1e-12)


def test_series_as_observations_covariates_and_labels():
    model, index = sticky(E.Regression([0.0, 3.0], [[1.0], [-1.0]], 1.0)), [5, 1, 3]
    y, x, labels = (
        pd.Series(v, index, t) for v, t in [([1, None, 3], "Int64"), ([1, 0, 2], int), ([0, None, 1], "Int8")]
    )
    assert model.log_prob(y, inputs=x, allowed=labels) == model.log_prob(
        [1, np.nan, 3], inputs=[[1], [0], [2]], allowed=[0, -1, 1]
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_column_is_never_a_batch(kind):
    model, column = two_levels(kind), np.arange(5.0)[:, None]
    calls = [model.log_prob, model.filter, model.residuals, lambda y: jh.standard_errors(model, y)]
    calls += [lambda y, f=f: f(model, y) for f in (jh.fit_em, jh.fit_gradient, jh.fit_online, jh.aic)]
    calls += [lambda y: jh.fit_em(model, jh.Batches([y])), lambda y: jax.jit(model.log_prob)(np.asarray(y))]
    for call in calls:
        for y in (column, column.tolist(), list(column), pd.DataFrame(column), column[None]):
            with pytest.raises(ValueError, match=r"ravel.*lengths="):
                call(y)
    first = model.filter(column, np.ones(5, int))
    assert model.filter(column, state=first.state).states.shape == model.forecast(first.state, 1).shape == (5, 1, 2)


@pytest.mark.parametrize("name", ["Gaussian", "Poisson", "Gamma"])
def test_a_start_takes_a_column_as_it_is(name):
    y, kind = draw(sticky(FAMILIES[name]()), 400), getattr(E, name)
    flat, column = (jh.fit_em(jh.initialize(KEY, x, states=2, emissions=kind), x) for x in (y, pd.DataFrame(y)))
    assert column.log_probs[-1] == pytest.approx(flat.log_probs[-1], abs=0.01)


MODEL, Y = two_levels("hmm"), np.arange(6.0)
VARYING = MODEL.replace(transitions=np.full((5, 2, 2), 0.5))


class Deaf(E.Gaussian):
    """A user's family that takes covariates, as all do, and ignores them."""


REFUSED = {
    "table of 2 columns": lambda: MODEL.log_prob(pd.DataFrame(CLEAN)),
    "holds a str": lambda: sticky(PAIRS).log_prob(pd.DataFrame({"a": [1.0], "b": ["x"]})),
    "holds a Timestamp": lambda: sticky(PAIRS).log_prob(pd.DataFrame({"a": [1.0], "b": pd.to_datetime(["2020"])})),
    "pass a list of them": lambda: MODEL.log_prob(pd.Series([Y, Y[1:]])),
    "one sequence of vectors or a batch": lambda: jh.initialize(KEY, list(CLEAN), states=2),
    "nor Gaussian emissions use": lambda: MODEL.sample(KEY, 6, inputs=Y),
    "nor Deaf emissions use": lambda: sticky(Deaf([0.0, 1.0], 1.0)).viterbi(Y, inputs=Y),
    "inputs were given": lambda: jh.initialize(KEY, Y, states=2, inputs=Y),
    "num_inputs was given": lambda: jh.online.init(MODEL, num_inputs=2),
    "max_duration goes with": lambda: jh.initialize(KEY, Y, states=2, max_duration=9),
    "key shuffles": lambda: jh.fit_gradient(MODEL, Y, key=KEY),
    "go with prior.observations": lambda: jh.fit_em(MODEL, Y, prior=jh.Prior(weights=3)),
    "only 1 of the sequences take step 0": lambda: jh.fit_em(VARYING, Y),
    "only 3 of the sequences take step 2": lambda: jh.fit_gradient(VARYING, [Y, Y, Y, Y[:3]]),
    r"transitions\[0\] is": lambda: MODEL.replace(transitions=[[0.9, 0.2], [0.5, 0.5]]),
    "emissions has 1 states": lambda: MODEL.replace(emissions=E.Poisson([1.0])),
    r"variance\[1\] is -1": lambda: MODEL.emissions.replace(variance=[1, -1]),
    "no field 'means'": lambda: MODEL.emissions.replace(means=[1, 2]),
    "pass block=": lambda: jh.fit_online(jh.HMM(np.eye(65)[0], np.eye(65), E.Poisson(np.ones(65))), Y),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_ambiguous_or_unused_is_refused(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message]()


def test_a_matrix_for_each_step_is_fitted_to_many_sequences(rng):
    states = rng.integers(2, size=(40, 6))
    fitted = jh.fit_em(VARYING, 3.0 * states + rng.normal(size=states.shape), allowed=states).model
    assert fitted.transitions[2, 0, 1] == pytest.approx(states[states[:, 2] == 0, 3].mean())
