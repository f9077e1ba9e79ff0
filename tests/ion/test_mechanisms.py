"""Schemes that are fitted to idealised records: constraints, concentrations and bursts."""

import itertools

import numpy as np
import pytest

from benchmarks import mechanism as receptor
from jaxhmm import ion
from jaxhmm.ion.kinetics import bursts, starts
from jaxhmm.ion.kinetics.constraints import Mechanism
from jaxhmm.ion.kinetics.scheme import Scheme
from jaxhmm.ion.kinetics.visits import Visits

SCHEME, TRUTH = "C0-C1-O", {"C0>C1": 2e7, "C1>C0": 1500, "C1>O": 6000, "O>C1": 800}
OPTIONS = {"dead_time": 5e-5, "concentrations": [1e-6, 3e-5], "binding": "C0>C1"}
FEW = ion.Intervals(np.arange(9) % 2, np.arange(1, 10) / 1e3)


def simulate(concentration, count, rng):
    binding, unbinding, opening, closing = TRUTH.values()
    rates = np.array([[0, closing, 0], [opening, 0, unbinding], [0, binding * concentration, 0]])
    return receptor.simulate(rates - np.diag(rates.sum(1)), [1, 0, 0], count, rng)


def misses(rates, truth):
    """In standard errors of the logarithm, for each move."""
    moves = map(">".join, rates.moves)
    return {x: np.log(v / truth[x]) * v / e for x, v, e in zip(moves, rates.value, rates.error, strict=True)}


@pytest.fixture(scope="module")
def records():
    rng = np.random.default_rng(0)
    return [simulate(molar, 2000, rng) for molar in OPTIONS["concentrations"]]


@pytest.fixture(scope="module")
def fitted(records):
    return ion.fit_rates(records, SCHEME, **OPTIONS)


@pytest.mark.slow
@pytest.mark.optimised
def test_the_five_state_receptor_from_automatic_starts():
    options = {"concentrations": receptor.CONCENTRATIONS, "binding": receptor.BINDING}
    rates = ion.fit_rates(receptor.records(0), receptor.SCHEME, dead_time=receptor.DEAD_TIME, **options)
    found = dict(zip(map(">".join, rates.moves), rates.value, strict=True))
    assert max(map(abs, misses(rates, receptor.RATES).values())) < 3
    for move in "C2>O2", "O2>C2", "C2>C1":
        assert found[move] == pytest.approx(receptor.RATES[move], rel=0.05)
    cycle = ["C1", "C2", "O2", "O1", "C1"]
    one_way, back = (np.prod([found[">".join(x)] for x in itertools.pairwise(way)]) for way in (cycle, cycle[::-1]))
    assert one_way == pytest.approx(back)
    assert (rates.num_parameters, rates.cycles, rates.misfit, rates.converged) == (9, 1, [], True)

    # If no event is missed, there is one burst for each closure of the slowest component.
    (record,), critical = receptor.records(1, [1e-7]), rates.records[0].bursts.critical_time
    assert 2e-3 < critical < 5e-3
    expected = 1 / ion.Components.of(receptor.generator(1e-7), np.arange(5) > 1).area[-1]
    assert bursts.find(Visits.of_intervals(record, 0), 0, critical).openings.mean() == pytest.approx(expected, rel=0.05)


@pytest.mark.slow
def test_binding_rates_scale_with_the_concentration(fitted):
    assert max(map(abs, misses(fitted, TRUTH).values())) < 3
    assert (fitted.error < 0.15 * fitted.value).all()
    assert [x.generator[0, 1] for x in fitted.records] == pytest.approx(fitted.value[0] * np.array([1e-6, 3e-5]))
    assert (fitted.misfit, fitted.undetermined) == ([], [])


@pytest.mark.slow
def test_errors_equal_those_from_differences_of_the_likelihood(records, fitted):
    def at(shift):
        fixed = dict(zip(TRUTH, fitted.value * np.exp(shift), strict=True))
        return ion.fit_rates(records, SCHEME, fixed=fixed, **OPTIONS).log_likelihood

    steps = 0.003 * np.eye(len(TRUTH))
    assert at(0) == pytest.approx(fitted.log_likelihood, abs=1e-6)
    assert max(at(x) for x in (*steps, *-steps)) < fitted.log_likelihood
    information = np.array([[at(a - b) - at(a + b) for a in steps] for b in steps])
    information += np.array([[at(b - a) - at(-a - b) for a in steps] for b in steps])
    errors = 2 * 0.003 * np.sqrt(np.linalg.inv(information).diagonal())
    assert fitted.error / fitted.value == pytest.approx(errors, rel=2e-3)


@pytest.mark.slow
def test_fixed_and_tied_rates_hold_and_are_not_counted(records, fitted):
    known = {"fixed": {"c0 -> c1": 2e7}, "tied": {"C1>O": (4, "C1>C0")}, "start": {"O>C1": 10}}
    rates = ion.fit_rates(records, SCHEME, **known, **OPTIONS)
    assert (rates.value[0], rates.error[0]) == pytest.approx((2e7, 0))
    assert rates.value[2] == pytest.approx(4 * rates.value[1])
    assert rates.value[1:] == pytest.approx([1500, 6000, 800], rel=0.1)
    assert 0 < fitted.log_likelihood - rates.log_likelihood < 5
    assert rates.aic == pytest.approx(2 * 2 - 2 * rates.log_likelihood)
    assert "fixed" in ion.summary(rates)


@pytest.mark.slow
def test_a_scheme_with_too_few_states_is_rejected(records, fitted):
    rates = ion.fit_rates(records, "C-O", **OPTIONS | {"binding": "C>O"})
    assert 0 in rates.misfit
    assert np.isnan(rates.error).all()
    assert rates.aic > fitted.aic + 1000


@pytest.mark.slow
def test_bursts_alone_give_one_channels_rates_in_a_patch_of_three(rng):
    """Each change of one channel's level is a step of the patch's."""
    channels = [simulate(2e-8, 3000, rng) for _ in range(3)]
    times = np.concatenate([x.duration.cumsum()[:-1] for x in channels])
    steps = np.concatenate([np.diff(x.level) for x in channels])
    order = np.argsort(times)[: np.sum(times < min(x.duration.sum() for x in channels))]
    patch = ion.Intervals(np.append(0, steps[order].cumsum()[:-1]), np.diff(times[order], prepend=0))
    assert patch.level.max() == 2
    with pytest.raises(ValueError, match="--channels or --bursts-only"):
        ion.fit_rates(patch, SCHEME, dead_time=5e-5)
    rates = ion.fit_rates(patch, SCHEME, dead_time=5e-5, bursts_only=True)
    found = misses(rates, TRUTH)
    assert max(abs(found[move]) for move in ("C1>C0", "C1>O", "O>C1")) < 3
    assert (rates.error[1:] < 0.05 * rates.value[1:]).all()
    assert rates.undetermined == [("C0", "C1")]


def test_every_cycle_is_reversible_whatever_the_free_rates(rng):
    scheme = Scheme.parse("C1-C2-C3-O3-O2-O1-C1,C2-O2")
    mechanism = Mechanism.of(scheme, fixed={"C1>O1": 7.0}, tied={"C3>C2": (2, "C2>C1")})
    assert (mechanism.cycles, mechanism.directions.shape) == (2, (14, 10))
    rates = np.zeros((6, 6))
    rates[*scheme.moves.T] = np.exp(mechanism.offset + mechanism.directions @ rng.normal(size=10))
    flux = np.linalg.matrix_power(np.eye(6) + (rates - np.diag(rates.sum(1))) / 1e3, 2**20)[0, :, None] * rates
    assert flux == pytest.approx(flux.T)
    assert (rates[0, 5], rates[2, 1]) == pytest.approx((7, 2 * rates[1, 0]))
    assert Mechanism.of(scheme, reversible=False).directions.shape == (14, 14)
    assert Mechanism.of(Scheme.parse("C1-C2-O-C1,O>C3>C1")).directions.shape == (8, 8)


def test_starts_try_each_order_of_the_states_that_lie_equally_deep(rng):
    scheme = Scheme.parse(receptor.SCHEME)
    found = ["".join(scheme.names[k] for k in order) for order in starts.orders(scheme, 8, 1.0, rng)]
    assert found[0] == "C1C2C0O2O1"
    assert sorted(found) == ["C1C2C0O1O2", "C1C2C0O2O1", "C2C1C0O1O2", "C2C1C0O2O1"]


def test_bursts_of_a_record_that_can_be_counted_by_hand():
    duration, segment = [1, 20, 2, 1, 3, 0.5, 4, 30, 5, 9, 6, 2, 2, 50, 7, 11], [0] * 11 + [1] * 5
    found = bursts.find(Visits.of_intervals(ion.Intervals(1 - np.arange(16) % 2, duration, segment), 0.1), 0, 8.0)
    assert found.duration.tolist() == [1, 10.5, 5, 6, 2, 7]
    assert found.open_time.tolist() == [1, 9, 5, 6, 2, 7]
    assert found.openings.tolist() == [1, 3, 1, 1, 1, 1]
    assert found.complete.tolist() == [False, True, True, False, False, True]
    assert found.open_probability == pytest.approx(30 / 31.5)


def test_the_critical_time_misplaces_equal_shares_of_two_components():
    time = bursts.critical_time(ion.Components(np.array([1.0, 4.0, 400.0]), np.array([0.5, 0.3, 0.2])))
    assert np.exp(-time / 4) == pytest.approx(1 - np.exp(-time / 400))
    assert bursts.critical_time(ion.Components(np.array([1.0, 3.0]), np.array([0.5, 0.5]))) is None


CYCLE = "C1-C2-O-C1"
AROUND = {"C1>C2": 1, "C2>O": 1, "O>C1": 1, "C2>C1": 1, "O>C2": 1, "C1>O": 3}


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("C1-O,C2>C1", {}, "C2 is not reachable from C1"),
        ("C1-O1,C2-O2", {}, "C2 is not reachable from C1"),
        (CYCLE, {"fixed": AROUND}, "contradict each other, by a factor of 3: C1>O = 3 .* microscopic reversibility"),
        ("C-O", {"fixed": {"C>O": 1, "O>C": 5}, "tied": {"O>C": (2, "C>O")}}, r"contradict .* O>C = 2 \* C>O"),
        ("C-O", {"tied": {"O>C": (2, "C>O"), "C>O": (2, "O>C")}}, "contradict each other, by a factor of 4"),
        ("C-O", {"tied": {"O>C": (2, "O>C")}}, "tied to itself"),
        ("C-O", {"fixed": {"C>O": 1}, "start": {"C>O": 2}}, "constraints fix it"),
        ("C-O", {"fixed": {"C>O": -1}}, "fixed rate of C>O must be a positive number"),
        ("C-O", {"fixed": {"C>S": 1}}, "no move 'C>S'; its moves are C>O, O>C"),
        ("C-O", {"binding": "C>O", "concentrations": [1e-6]}, "one value for each record, but has 1 for 2"),
        ("C-O", {"binding": "C>O", "concentrations": [1e-6, np.nan]}, "finite and not negative"),
        ("C-O", {"binding": "C>O", "concentrations": [1e-6, 0]}, "at a concentration of 0"),
        ("C-O", {"binding": "C>O"}, "need the concentration"),
        ("C-O", {"concentrations": [1e-6, 1e-5]}, "no move binds"),
        (CYCLE, {"binding": "C1>C2", "concentrations": [1e-6, 1e-5]}, "binds more often in one direction"),
        ("C-O", {"dead_time": [1e-5] * 3}, "has 3 for 2"),
        ("C-O", {"dead_time": 25}, "record 1: .* dead time of 2[45]"),
        ("C-O", {"dead_time": 1e-3, "critical_time": 1e-4}, "more seconds than the dead time"),
        ("C-S-O", {}, "no record visits O's level 2"),
        ("C-O", {"channels": 2, "bursts_only": True}, "unknown number of channels"),
    ],
)
def test_mistakes_are_named(scheme, options, message):
    with pytest.raises(ValueError, match=message):
        ion.fit_rates([FEW, FEW], scheme, **options)
