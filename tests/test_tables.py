"""Tables in, and summaries, stationary distributions and forecasts out."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxhmm as jh
from jaxhmm.sklearn import HMMEstimator

KEY = jax.random.key(0)
MOVES = np.array([[0.9, 0.1], [0.3, 0.7]])
MODEL = jh.HMM([0.5, 0.5], MOVES, jh.emissions.Poisson([1.0, 9.0]))
TABLE = pd.DataFrame(
    {
        "ID": ["b", "a", "b", "a", "b"],
        "time": [3, 2, 1, 1, 2],
        "count": pd.array([9, 0, None, 12, 1], "Int64"),
        "x": [0.3, 2.0, 0.1, 1.0, 0.2],
        "site": pd.Categorical(["wood", "field", "wood", "marsh", "field"]),
    },
    index=[10, 11, 12, 12, 14],
)


def test_a_table_becomes_sequences_and_results_return_to_its_rows():
    data = jh.from_table(TABLE, "count", by="ID", order="time")
    assert data.ids == ["b", "a"]
    np.testing.assert_equal(data.y, [np.array([np.nan, 1, 9]), np.array([12, 0])])
    assert data.per_row(MODEL.viterbi(**data)).tolist() == [1, 0, 0, 1, 0]
    np.testing.assert_allclose(data.per_row(MODEL.posterior(**data))[[3, 1]], MODEL.posterior([12, 0]).states)
    with pytest.raises(ValueError, match=r"as \*\*data"):
        MODEL.log_prob(data)


def test_covariates():
    inputs = {"x": "x", "site": "site", "animal": "ID", "powers": TABLE[["time", "time"]].to_numpy() ** [1, 2]}
    data = jh.from_table(TABLE, ["count", "site"], by="ID", order="time", inputs=inputs, ahead="x")
    assert data.columns == {"x": [0], "site": [1, 2], "animal": [3, 4], "powers": [5, 6]}
    assert data.y[1].tolist() == [[12, 1], [0, 0]]
    assert data.inputs[0].tolist() == [[0.2, 0, 1, 1, 0, 1, 1], [0.3, 0, 0, 1, 0, 2, 4], [0.3, 0, 1, 1, 0, 3, 9]]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"by": "id"}, "no column named 'id'; its columns are 'ID', "),
        ({"ID": ["a", None, "a", "b", "b"]}, {}, "missing in the row labelled 11"),
        ({"time": 1}, {"order": "time"}, "sequence 'b' has two rows with time 1"),
        ({"time": list("abcde")}, {"order": "time"}, "must hold numbers or times"),
        ({"x": [0, 0, 0, 0, np.nan]}, {"inputs": "x"}, "'x' is missing or infinite in the row labelled 14"),
        ({"count": list("abcde")}, {}, "column 'count' must hold real numbers.*category"),
        ({}, {"inputs": {"z": np.zeros(4)}}, r"must have shape \(5,\)"),
        ({}, {"ahead": "x"}, "not among the inputs"),
    ],
)
def test_bad_tables(changes, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jh.from_table(TABLE.assign(**changes), "count", **{"by": "ID"} | options)


def test_a_summary_of_known_states_is_that_of_the_counts():
    states, y = map(np.asarray, MODEL.sample(KEY, 300))
    fit = jh.fit_em(MODEL, y, allowed=states, frozen="initial")
    summary = jh.summary(fit, y, allowed=states, level=0.9)
    table, z = pd.DataFrame(summary.table).set_index("name"), stats.norm.ppf([0.05, 0.95])
    assert not any(name.startswith("initial") for name in table.index)
    own, moves = y[states == 1], states[1:][states[:-1] == 0]
    expected = [own.mean(), (own.mean() / len(own)) ** 0.5, *own.mean() * np.exp(z / own.sum() ** 0.5)]
    np.testing.assert_allclose(table.loc["emissions.rate[1]"], expected, rtol=1e-5)
    p, n = moves.mean(), len(moves)
    expected = [p, (p * (1 - p) / n) ** 0.5, *special.expit(special.logit(p) + z / (n * p * (1 - p)) ** 0.5)]
    np.testing.assert_allclose(table.loc["transitions[0, 1]"], expected, rtol=1e-5)
    assert summary.aic == pytest.approx(8 - 2 * fit.log_probs[-1])
    assert "95%" in repr(summary).splitlines()[0]


def test_stationary_distributions():
    np.testing.assert_allclose(MODEL.stationary_distribution(), [0.75, 0.25])
    durations = jh.durations.Geometric([0.5, 0.125])
    semi = jh.HSMM([1, 0], [[0, 1], [1, 0]], durations, MODEL.emissions)
    np.testing.assert_allclose(semi.stationary_distribution(), [0.2, 0.8])
    varying = MODEL.replace(transitions=jh.transitions.Logistic([[0, -2], [-1, 0]], [[[0], [1.5]], [[0], [0]]]))
    x = np.array([-1.0, 0.0, 2.0])
    out, back = special.expit(-2 + 1.5 * x), special.expit(-1)
    np.testing.assert_allclose(varying.stationary_distribution(x[:, None])[:, 1], out / (out + back))
    continuous = MODEL.replace(transitions=jh.transitions.Rates([[0, 1e-15], [4e-15, 0]]))
    np.testing.assert_allclose(continuous.stationary_distribution(), [0.8, 0.2])
    for model, message in [
        (varying, "need inputs"),
        (MODEL.replace(transitions=np.eye(2)), "never lead to each other"),
        (MODEL.replace(transitions=[[0.5, 0.5], [0, 0]]), "the process ends"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.stationary_distribution()


def test_forecasts_have_the_right_moments():
    seen, rates, samples = MODEL.filter([0, 1, 12]), np.array([1.0, 9.0]), 4000
    futures = MODEL.forecast_observations(KEY, seen.state, 2, samples=samples)
    first = np.asarray(seen.states[-1]) @ MOVES
    expected = [first @ rates, first @ MOVES @ rates, (first * rates) @ MOVES @ rates]
    found = np.column_stack([futures, futures.prod(1)])
    assert (abs(found.mean(0) - expected) < 4 * stats.sem(found)).all()

    quiet, busy = MODEL.forecast_observations(KEY, [MODEL.filter([0, 1, 0]).state, seen.state], 1, samples=samples)
    assert [quiet.mean(), busy.mean()] == pytest.approx([MOVES[0] @ rates, expected[0]], abs=0.3)


def test_several_values_of_one_covariate_need_no_axis():
    values, slopes = np.array([-1.0, 0.0, 2.0]), [[[0], [1]], [[0], [0]]]
    shares = MODEL.replace(transitions=jh.transitions.Logistic(np.zeros((2, 2)), slopes)).stationary_distribution(
        values
    )
    np.testing.assert_allclose(shares[:, 0], 0.5 / (0.5 + special.expit(values)))
    family = jh.emissions.Linked(MODEL.emissions, {"rate": [[1.0], [0.0]]})
    np.testing.assert_allclose(family.at(values).rate[:, 0], np.exp(values))


@pytest.mark.parametrize(
    ("family", "y", "expected"),
    [
        (jh.emissions.Autoregressive([1.0], [[0.5, -0.25]], 1e-12), [0.0, 4.0, 8.0], [4, 1, 0.5]),
        (jh.emissions.Shared(jh.emissions.MarkovChain([np.roll(np.eye(3), 1, 1)]), [0]), [2, 0, 1], [2, 0, 1]),
    ],
)
def test_forecasts_go_on_from_the_last_observations(family, y, expected):
    model = jh.HMM([1.0], [[1.0]], family)
    state = model.filter(y).state
    np.testing.assert_allclose(model.forecast_observations(KEY, state, 3, samples=2), [expected] * 2, atol=1e-4)


@pytest.mark.slow
def test_reordering_renames_the_states(rng):
    e, d, order = jh.emissions, jh.durations, [2, 0, 1]
    emissions = e.Product(
        [
            e.Shared(e.Gaussian([0.0, 1.0], 2.0), [0, 1, 1]),
            e.Linked(e.Gaussian([0.0, 1.0, 2.0], 2.0), {"mean": rng.normal(size=(3, 1))}),
            e.Mixture(rng.dirichlet([1, 1], 3), e.Gaussian(rng.normal(size=6), 1.0)),
            e.MultivariateGaussian(rng.normal(size=(3, 3)), np.diag([1.0, 2.0, 3.0])),
        ]
    )
    durations = d.Mixed([d.Poisson([1.0, 2.0], max_duration=[3, 4]), d.Uniform([1], [2])])
    possible = [[0, 1, 1], [1, 0, 0], [1, 1, 1]]
    moves = jh.transitions.Logistic(rng.normal(size=(3, 3)), rng.normal(size=(3, 3, 1)), possible)
    y, inputs = rng.normal(size=(9, 6)), rng.normal(size=(9, 1))
    model = jh.HSMM([0.2, 0.3, 0.5], moves, durations, emissions, final=[1, 0, 2])
    before, after = (x.posterior(y, inputs=inputs) for x in (model, model.reordered(order)))
    assert after.log_prob == pytest.approx(before.log_prob)
    np.testing.assert_allclose(after.states, before.states[:, np.array(order)], atol=1e-12)
    np.testing.assert_allclose(MODEL.reordered([1, 0]).transitions, [[0.7, 0.3], [0.1, 0.9]])
    with pytest.raises(ValueError, match="each of the states 0 to 1 once"):
        MODEL.reordered([1, 1])


def test_automatic_fits_come_in_one_order():
    y = MODEL.sample(KEY, 300).observations
    template = jh.emissions.Poisson([3.0, 3.0])
    for seed in range(3):
        starts = jh.initialize(jax.random.key(seed), y, states=2, emissions=template, restarts=2)
        assert starts[0].emissions.rate[0] < starts[0].emissions.rate[1]
    starts[:] = [starts[0].reordered([1, 0])]
    fit, own = jh.fit_em(starts, y), jh.fit_em(list(starts), y)
    assert own.model.emissions.rate[0] > 5
    np.testing.assert_allclose(fit.model.transitions, own.model.transitions[::-1, ::-1])
    assert jh.fit_em(starts, y, frozen={"emissions.rate": np.array([True, False])}).model.emissions.rate[0] > 5


def test_the_estimator_takes_hmmlearns_arguments():
    states, y = map(np.asarray, MODEL.sample(KEY, 300))
    X, lengths = y[:, None], [100, 200]
    estimator = clone(HMMEstimator(emissions=jh.emissions.Poisson, random_state=0))
    with pytest.raises(NotFittedError):
        estimator.predict(X)
    model = estimator.fit(X, lengths).model_
    assert estimator.score(X, lengths=lengths) == pytest.approx(model.log_prob(y[:100]) + model.log_prob(y[100:]))
    assert estimator.score(X, lengths) == pytest.approx(estimator.fit_.log_probs[-1])
    assert estimator.score_samples(X, lengths).sum() == pytest.approx(estimator.score(X, lengths))
    assert estimator.bic(X, lengths) == pytest.approx(5 * np.log(300) - 2 * estimator.score(X, lengths))
    assert np.mean(estimator.predict_proba(X, lengths).argmax(1) == states) > 0.97
    assert estimator.sample(7)[0].shape == (7, 1)
    with pytest.raises(ValueError, match="must sum to the 300 rows"):
        estimator.predict(X, [100, 100])
    pipeline = make_pipeline(StandardScaler(), HMMEstimator(random_state=0)).fit(X, hmmestimator__lengths=lengths)
    assert np.mean(pipeline.predict(X) == states) > 0.9
