import itertools

import jax
import numpy as np
import pytest
from scipy import linalg

from jaxhmm import ion
from jaxhmm.ion import events
from jaxhmm.ion.kinetics import adequacy, likelihoods, missed
from jaxhmm.ion.kinetics.scheme import Scheme
from jaxhmm.ion.kinetics.visits import Visits
from tests.ion.conftest import FLAT, RATE, accuracy, simulate

BURSTING = np.array([[0, 100, 0], [300, 0, 1200], [0, 400, 0]])
GENERATOR = np.array([[-0.3, 0.3, 0], [0.2, -0.9, 0.7], [0, 0.5, -0.5]])
LEVEL = np.array([0, 0, 1])


def assert_covered(result, truth):
    """Each rate is within three errors of the truth, and those are small."""
    found = dict(zip(result.rates.moves, zip(result.rates.value, result.rates.error, strict=True), strict=True))
    assert found.keys() == truth.keys()
    for move, (value, error) in found.items():
        assert abs(value - truth[move]) < 3 * error < value


def test_likelihood_of_visits_equals_the_sum_over_hidden_paths():
    seen, least = np.array([0, 0, 1, 0, 1, 1, 0, 0, 0, 1]), 2
    step, shares = linalg.expm(GENERATOR), linalg.null_space(GENERATOR.T)[:, 0]

    def apparent(levels):
        shown = [levels[least - 1]]
        for t in range(least, len(levels)):
            shown.append(levels[t] if len(set(levels[t - least + 1 : t + 1])) == 1 else shown[-1])
        return shown

    # The record counts from the moment at which its first level appears, which is at its second sample.
    total = sum(
        shares[states[0]] / shares[:2].sum() * step[states[:-1], states[1:]].prod()
        for states in map(np.array, itertools.product((0, 1), *[range(3)] * (len(seen) - 2)))
        if apparent([0, *LEVEL[states]]) == apparent(seen)
    )
    scheme = Scheme.parse("C1-C2-O")
    likelihood = likelihoods.of_visits([Visits.of_paths([seen, seen], 1, least)], LEVEL, scheme.patch(1)[1][None])
    with jax.enable_x64(True):
        model = likelihood.model(GENERATOR[*scheme.moves.T])
        (found,) = model.log_prob(likelihood.y, inputs=likelihood.inputs)
    assert found == pytest.approx(2 * np.log(total), abs=1e-9)


def test_predicted_dwell_times_match_a_long_simulation():
    path = ion.simulate(400_000, 1, GENERATOR / 4, LEVEL).open_channels
    _, lengths, levels = events.runs(events.resolve(path, 3))
    times = np.array([0, 2, 3, 4, 8, 20, 60])
    observed = [(lengths[levels == k, None] > times).mean(0) for k in (0, 1)]
    assert missed.survival(GENERATOR / 4, missed.Partition.of(LEVEL, 3), times * 1.0) == pytest.approx(
        np.array(observed), abs=0.015
    )


@pytest.mark.slow
def test_errors_match_the_counts_when_nothing_is_missed():
    made = simulate([[0, 60], [90, 0]], noise=0.05)
    rates = ion.idealize(made.current, RATE, 2, **FLAT).rates
    counts = np.array([np.sum(np.diff(made.open_channels) == step) for step in (1, -1)])
    assert rates.moves == (("C", "O"), ("O", "C"))
    assert rates.value == pytest.approx(RATE * counts / np.bincount(made.open_channels), rel=0.015)
    assert rates.error == pytest.approx(rates.value / np.sqrt(counts), rel=0.02)


def test_rates_allow_for_events_that_the_filter_hides():
    result = ion.idealize(simulate([[0, 2500], [300, 0]], noise=0.1, cutoff=1500).current, RATE, 2, **FLAT)
    assert_covered(result, {("C", "O"): 2500, ("O", "C"): 300})
    assert RATE / result.events.length[result.events.level == 1].mean() < 230


@pytest.mark.slow
def test_scheme_with_two_closed_states_and_downward_openings():
    made = simulate(BURSTING, (0, 0, 1), noise=0.15, cutoff=2500)
    result = ion.idealize(-made.current, RATE, scheme="C1-C2-O", **FLAT)
    assert_covered(result, {("C1", "C2"): 100, ("C2", "C1"): 300, ("C2", "O"): 1200, ("O", "C2"): 400})
    assert result.rates.generator[0, 2] == result.rates.generator[2, 0] == 0
    assert result.model.emissions.level.tolist() == [1, 1, 0]
    assert accuracy(1 - result.path, made.open_channels) > 0.98
    assert {state for state, _ in ion.idealize(made.current, RATE, 2, **FLAT).rates.moves} == {"C1", "C2", "O"}


@pytest.mark.slow
def test_identical_channels_of_which_some_never_open_together():
    made = simulate([[0, 40], [500, 0]], channels=5)
    result = ion.idealize(made.current, RATE, channels=5, **FLAT)
    assert made.open_channels.max() < 5
    assert result.amplitudes == pytest.approx(np.arange(6), abs=0.05)
    assert np.diff(result.amplitudes, 2) == pytest.approx(0, abs=1e-9)
    assert result.open_probability == pytest.approx(made.open_channels.mean() / 5, abs=0.002)
    assert_covered(result, {("C", "O"): 40, ("O", "C"): 500})


@pytest.mark.slow
def test_a_scheme_that_the_data_cannot_determine_says_so():
    made = simulate(BURSTING, (0, 0, 1), noise=0.15, cutoff=2500)
    assert np.isinf(ion.idealize(made.current, RATE, scheme="C1-C2-O-C1", **FLAT).rates.error).any()


@pytest.mark.slow
def test_idealize_takes_constraints_and_finds_bursts():
    made = simulate(BURSTING, (0, 0, 1), noise=0.15, cutoff=2500)
    known = {"binding": "C1>C2", "concentration": 1e-6, "fixed": {"C1>C2": 1e8}, "tied": {"C2>O": (4, "C2>C1")}}
    rates = ion.idealize(made.current, RATE, scheme="C1-C2-O", critical_time=2e-3, **known, **FLAT).rates
    assert rates.value == pytest.approx([1e8, 300, 1200, 400], rel=0.25)
    assert (rates.generator[0, 1], rates.value[2] / rates.value[1], rates.num_parameters) == pytest.approx((100, 4, 2))
    _, lengths, levels = events.runs(made.open_channels)
    assert len(rates.records[0].bursts.duration) == pytest.approx(np.sum(lengths[levels == 0] > 20), rel=0.1)
    with pytest.raises(ValueError, match="need a scheme"):
        ion.idealize(made.current, RATE, fixed={"C>O": 100})


def test_a_scheme_that_does_not_fit_gets_no_intervals():
    result = ion.idealize(simulate(BURSTING, (0, 0, 1), noise=0.15, cutoff=2500).current, RATE, scheme="C-O", **FLAT)
    assert result.rates.misfit == [0]
    assert np.isnan(result.rates.interval).all()
    assert "does not fit the dwell times at level 0" in ion.summary(result)


@pytest.mark.slow
def test_double_openings_leave_each_level_the_states_that_it_needs():
    made = simulate([[0, 20, 0], [300, 0, 1200], [0, 800, 0]], (0, 0, 1), channels=2, noise=0.1, cutoff=2500)
    rates = ion.idealize(made.current, RATE, 3, **FLAT).rates
    assert 0 < np.mean(made.open_channels == 2) < 0.02
    assert np.sum(rates.level == 0) == 2
    assert rates.misfit == []


@pytest.mark.parametrize("length", [100, 100_000], ids=["short episodes", "long"])
def test_the_test_of_fit_passes_the_true_rates_alone(length):
    paths = list(ion.simulate(100_000, 1, GENERATOR / 10, LEVEL).open_channels.reshape(-1, length))
    true = adequacy.check(Visits.of_paths(paths, 1, 2), GENERATOR / 10, LEVEL)
    assert [(dwells.fits, dwells.excess) for dwells in true] == [(True, 1)] * 2
    for dwells in true:
        assert dwells.observed == pytest.approx(dwells.expected, abs=3 * np.sqrt(dwells.expected.max()))
    slower = GENERATOR / 10 * np.array([[1], [1], [0.7]])
    assert not adequacy.check(Visits.of_paths(paths, 1, 2), slower, LEVEL)[1].fits


def test_brief_visits_that_a_scheme_lacks_are_noticed():
    two, level = np.array([[-0.01, 0.01], [0.02, -0.02]]), np.arange(2)
    path = ion.simulate(50_000, 1, two).open_channels
    assert not adequacy.outnumbered([path], two, level, 1.0).any()
    path[::40] = 0
    assert all(dwells.fits for dwells in adequacy.check(Visits.of_paths([path], 1, 3), two, level))
    assert adequacy.outnumbered([path], two, level, 1.0).all()


def test_channels_combine_as_a_kronecker_sum():
    scheme = Scheme.parse("c1 - c2 - o")
    level, basis = scheme.patch(2)
    generator = np.tensordot(GENERATOR[tuple(scheme.moves.T)], basis, 1)
    pairs = linalg.expm(np.kron(GENERATOR, np.eye(3)) + np.kron(np.eye(3), GENERATOR))
    expected = np.bincount(np.add.outer(LEVEL, LEVEL).ravel(), pairs[0])
    assert np.bincount(level, linalg.expm(generator)[0]) == pytest.approx(expected)


def test_one_way_moves_and_sublevels():
    scheme = Scheme.parse("C>O>S>C")
    assert (scheme.level.tolist(), scheme.moves.tolist()) == ([0, 2, 1], [[0, 1], [1, 2], [2, 0]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("C", "cannot read"),
        ("C--O", "cannot read"),
        ("C-C-O", "itself"),
        ("C1-C2", "an open one"),
        ("C>O", "reachable"),
    ],
)
def test_bad_schemes(text, message):
    with pytest.raises(ValueError, match=message):
        Scheme.parse(text)


def test_brief_visits_and_transits():
    assert events.resolve(np.array([1, 0, 0, 1, 0, 1, 1, 2]), 2).tolist() == [0, 0, 0, 0, 0, 1, 1, 1]
    assert events.without_transits(np.array([0, 0, 1, 1, 2, 2, 1, 2]), 2).tolist() == [0, 0, 0, 2, 2, 2, 1, 2]
