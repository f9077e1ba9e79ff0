"""The likelihood of a record in continuous time, against other ways to the same numbers.

The figures for the receptor of Colquhoun and Hawkes (1982) at 100 nM are from the tests of their group's programs,
SCALCS and HJCFIT (github.com/DCPROGS).
"""

import jax
import numpy as np
import pytest
from scipy import linalg

from benchmarks import mechanism as receptor
from jaxhmm import ion
from jaxhmm.ion.kinetics import likelihoods, missed
from jaxhmm.ion.kinetics.visits import Visits

GENERATOR, LEVEL = receptor.generator(1e-7), np.array([1, 1, 0, 0, 0])


def log_likelihood(generator, level, record, dead_time):
    visits = Visits.of_intervals(record, dead_time)
    likelihood = likelihoods.of_visits([visits], level, generator[None, None])
    with jax.enable_x64(True):
        return float(likelihood.model(np.ones(1)).log_prob(likelihood.y, inputs=likelihood.inputs)[0])


def by_inclusion_and_exclusion(generator, level, record, dead_time):
    """The exact series of Hawkes, Jalali and Colquhoun (1990), in the number of long stays on other levels."""
    size, shares = len(level), linalg.null_space(generator.T)[:, 0] * (level == record.level[0])
    weights, lasting = shares / shares.sum(), linalg.expm(dead_time * generator * (level[:, None] == level))
    for k, following, duration in zip(record.level, [*record.level[1:], None], record.duration, strict=True):
        leaving, time = generator * (level[:, None] != level) * (level != k) @ lasting, duration - dead_time
        # The block m above the diagonal of exp(chain t) convolves m such stays with the time around them.
        terms = int(time / dead_time) + 1
        chain = np.kron(np.eye(terms), generator) - np.kron(np.eye(terms, k=1), leaving)
        blocks = (linalg.expm(chain * (time - m * dead_time))[:size, m * size :][:, :size] for m in range(terms))
        weights = weights @ sum(blocks)
        if following is not None:
            weights = weights @ leaving * (level == following)
    return np.log(weights.sum())


def test_time_constants_and_areas_are_the_published_ones():
    closed, opened = (ion.Components.of(GENERATOR, k == LEVEL) for k in (0, 1))
    assert 1e3 * closed.time_constant == pytest.approx([0.052598906, 0.48474655, 3789.38053], rel=1e-5)
    assert 1 / opened.time_constant == pytest.approx([3050.01307531, 500.65359469], rel=1e-6)
    assert opened.area == pytest.approx([0.07238351, 0.92761649], rel=1e-5)


def test_long_apparent_visits_decay_at_the_published_rates():
    unit = 1e-4 / missed.STEPS
    surviving = missed.survival(GENERATOR * unit, missed.Partition.of(LEVEL, 0), np.array([0.01, 0.05, 1, 30]) / unit)
    assert np.log(surviving[1, 0] / surviving[1, 1]) / 0.04 == pytest.approx(162.929465, rel=1e-6)
    assert np.log(surviving[0, 2] / surviving[0, 3]) / 29 == pytest.approx(0.24356535, rel=1e-6)


@pytest.mark.slow
def test_a_burst_starts_in_the_published_states():
    unit = 1e-4 / missed.STEPS
    with jax.enable_x64(True):
        after = jax.jit(lambda x: missed.Partition.of(LEVEL, 0).table(x, tails=True).after((4e-3 - 1e-4) / unit))
        assert np.asarray(after(GENERATOR * unit))[1, :2] == pytest.approx([0.220418, 0.779582], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("dead_time", "error"), [(25e-6, 1e-6), (1e-4, 1e-5), (3e-4, 1e-2)])
@pytest.mark.parametrize("level", [LEVEL, np.array([1, 2, 0, 0, 0])], ids=["two levels", "a sublevel"])
def test_likelihood_equals_the_exact_series(level, dead_time, error, rng):
    """The fastest state is left 0.5, 2 and 6 times in a dead time."""
    visited = np.cumsum(rng.integers(1, level.max() + 1, 20)) % (level.max() + 1)
    record = ion.Intervals(visited, dead_time * rng.uniform(1, 12, 20))
    arguments = receptor.generator(1e-6), level, record, dead_time
    assert log_likelihood(*arguments) == pytest.approx(by_inclusion_and_exclusion(*arguments), abs=error)


@pytest.mark.slow
def test_without_a_dead_time_the_likelihood_is_a_product_of_exponentials():
    """Closures of seconds beside ones of microseconds, and more visits than the scan has steps."""
    (record,) = receptor.records(0, [1e-6], 5000)
    generator, total = receptor.generator(1e-6), 0.0
    weights = linalg.null_space(generator.T)[:, 0] * (LEVEL == 0)
    weights, within = weights / weights.sum(), generator * (LEVEL[:, None] == LEVEL)
    for i, duration in enumerate(record.duration):
        weights = (weights @ (generator - within) if i else weights) @ linalg.expm(within * duration)
        weights, total = weights / weights.sum(), total + np.log(weights.sum())
    assert log_likelihood(generator, LEVEL, record, 1e-9) == pytest.approx(total, abs=0.1)


def test_predicted_dwell_times_match_a_long_simulation():
    (record,), dead_time = receptor.records(0, [1e-7], 60_000), 1e-4
    visits, times = Visits.of_intervals(record, dead_time), np.array([1.5e-4, 2.5e-4, 1e-3, 1e-2, 3])
    observed = np.array([(visits.duration[visits.level == k, None] > times).mean(0) for k in (0, 1)])
    predicted = missed.survival(GENERATOR * visits.unit, missed.Partition.of(LEVEL, 0), times / visits.unit)
    assert predicted == pytest.approx(observed, abs=0.012)


def test_brief_visits_join_the_one_before_within_their_segment():
    level, segment = [1, 0, 1, 0, 1, 0, 1, 0], [0, 0, 0, 0, 0, 1, 1, 1]
    visits = Visits.of_intervals(ion.Intervals(level, [0.5, 3, 0.25, 4, 2, 0.5, 7.1, 0.5], segment), 1.0)
    assert (visits.level.tolist(), visits.first.tolist()) == ([0, 1, 1], [True, False, True])
    assert visits.duration == pytest.approx([7.25, 2, 7.6])


def test_a_long_record_keeps_its_dead_time():
    (record,) = receptor.records(0, [1e-8], 4000)
    assert record.duration.sum() > 2**31 * 25e-6
    assert Visits.of_intervals(record, 25e-6).dead_time == 25e-6


def test_the_dead_time_of_sampled_durations_falls_between_two_lengths(rng):
    record = ion.Intervals(np.arange(500) % 2, rng.integers(2, 40, 500) * 2e-5)
    found = [Visits.of_intervals(record, asked).dead_time for asked in (None, 6e-5, 6.5e-5)]
    assert found == pytest.approx([3e-5, 5e-5, 7e-5])
