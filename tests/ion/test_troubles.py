"""What real patches do: flicker under a filter, jumps, faults, transients, and no sign of which level is closed."""

import numpy as np
import pytest
from scipy import signal

from jaxhmm import ion
from jaxhmm.ion import baseline, events, plot, sampling, sweeps
from tests.ion.conftest import FLAT, LENGTH, RATE, accuracy, simulate

FILTERED = {"noise": 0.1, "cutoff": 2000}
TIME = np.arange(LENGTH)


@pytest.fixture(scope="module")
def tidy():
    return simulate(**FILTERED)


def slow_noise(rng, length, memory):
    x = signal.lfilter([1], [1, -memory], rng.normal(size=length))
    return x / x.std()


def test_flicker_is_found_as_by_a_threshold_at_any_sample_rate(rng):
    """Closures of 40 us behind a 3 kHz filter, with slow noise on the open level, at 20 and 5 times the corner."""
    rates = [[0, 40, 0, 0], [50, 0, 6000, 300], [0, 25_000, 0, 0], [0, 3000, 0, 0]]
    clean, noisy = (ion.simulate(4 * LENGTH, 6e4, rates, (0, 1, 0, 0), cutoff=3000, noise=x).current for x in (0, 0.08))
    y = noisy + 0.1 * clean * slow_noise(rng, len(clean), 0.995) - 0.4
    for stride in (1, 4):
        result, truth = ion.idealize(y[::stride], 6e4 / stride, hum=False), clean[::stride]
        assert result.amplitudes == pytest.approx([-0.4, np.median(truth[truth > 0.5]) - 0.4], abs=0.03)
        assert np.ptp(result.drift) < 0.03
        assert result.open_probability == pytest.approx(np.mean(truth > 0.5), rel=0.05)
        starts = events.runs(result.path)[0]
        assert np.mean(np.minimum.reduceat(abs(truth - result.path), starts) > 0.75) < 0.002
        starts = events.runs(truth > 0.5)[0]
        full = np.minimum.reduceat(abs(truth - (truth > 0.5)), starts) < 0.15
        assert np.logical_or.reduceat(result.path == (truth > 0.5), starts)[full].mean() > 0.995
        assert result.noise[0] == pytest.approx(0.08, rel=0.1)
        assert full.sum() > 500


@pytest.mark.parametrize("times", [4, 10, 20, 40])
def test_blocks_follow_the_bandwidth(rng, times):
    y = signal.sosfilt(signal.bessel(8, 1, fs=times, norm="mag", output="sos"), rng.normal(size=50_000))
    assert sampling.block_size(y) == pytest.approx(times / 5, abs=0.5 + times / 40)
    assert sampling.block_size(slow_noise(rng, 50_000, 1 - 1 / times)) == 1


@pytest.mark.parametrize(
    ("offset", "noisier", "closed"),
    [(0, None, 0), (-1, None, 1), (3, None, None), (3, 1, 0), (3, 0, None), (-1, 1, None)],
    ids=["at zero", "upper at zero", "no evidence", "quieter", "a noisy block", "zero against noise"],
)
def test_the_closed_level_needs_evidence(tidy, rng, offset, noisier, closed):
    y = tidy.current + offset + 0.12 * (tidy.open_channels == noisier) * rng.normal(size=LENGTH)
    result = ion.idealize(y, RATE, 2, **FLAT)
    assert result.closed == closed
    assert (result.open_probability is None) == (closed is None)
    assert result.occupancy[1] == pytest.approx(tidy.open_channels.mean(), abs=0.01)


def test_without_a_closed_level_rates_join_levels_and_a_scheme_is_refused(tidy):
    result = ion.idealize(tidy.current + 3, RATE, channels=1, **FLAT)
    assert result.rates.moves == (("L0", "L1"), ("L1", "L0"))
    assert result.rates.value == pytest.approx([200, 400], rel=0.15)
    report = ion.summary(result)
    assert "--closed" in report
    assert "Open probability" not in report
    with pytest.raises(ValueError, match="--closed lowest or"):
        ion.idealize(tidy.current + 3, RATE, scheme="C-O", **FLAT)


@pytest.mark.parametrize(("size", "levels"), [(1, None), (-0.5, 2), (0.2, 2)])
def test_a_jump_of_the_baseline_adds_no_level(tidy, size, levels):
    result = ion.idealize(tidy.current + size * (TIME >= 9000), RATE, levels, hum=False)
    assert result.amplitudes == pytest.approx([0, 1], abs=0.02)
    assert np.array(result.jumps) == pytest.approx(np.array([[0, 0.9, size]]), abs=0.02)
    assert accuracy(result.path, tidy.open_channels) > 0.97


def test_a_second_channel_is_not_a_jump():
    first, second = (simulate([[0, 2000], [300, 0]], seed=seed, **FILTERED).open_channels for seed in (0, 1))
    truth = first * (TIME > 5000) + second * (abs(TIME - 11_000) < 1500)
    result = ion.idealize(truth + 0.1 * np.random.default_rng(0).normal(size=LENGTH), RATE, hum=False)
    assert (result.jumps, result.set_aside) == ((), ())
    assert accuracy(result.path, truth) > 0.99


@pytest.mark.parametrize(
    ("centre", "spread", "length"), [(3, 1.6, 300), (-60, 20, 3000), (-0.6, 0.1, 2000)], ids=["seal", "lost", "clog"]
)
def test_a_fault_is_set_aside_and_spoils_nothing(tidy, rng, centre, spread, length):
    y = tidy.current.copy()
    y[7000 : 7000 + length] = centre + spread * slow_noise(rng, length, 0.6)
    result, sound = ion.idealize(y, RATE, **FLAT), (TIME < 7000) | (7000 + length <= TIME)
    assert result.amplitudes == pytest.approx([0, 1], abs=0.02)
    assert np.array(result.set_aside) == pytest.approx(np.array([[0, 0.7, 0.7 + length / RATE, 0]]), abs=0.002)
    assert result.open_probability == pytest.approx(tidy.open_channels[sound].mean(), abs=0.005)
    assert result.rates.dead_time < 5e-4
    assert f"{result.set_aside[0].start:g} to" in ion.summary(result)


@pytest.mark.slow
def test_a_leak_and_transient_that_sweeps_share_are_subtracted(tidy):
    t = np.arange(LENGTH // 16)
    waveform = (t >= 200) * (1 + 20 * np.exp(-abs(t - 200) / 15))  # the leak is exactly one step
    result = ion.idealize(tidy.current.reshape(16, -1) + waveform, RATE, 2, hum=False)
    assert accuracy(result.path.ravel(), tidy.open_channels) > 0.97
    assert np.std(result.drift - waveform) < 0.03
    assert result.transient == pytest.approx(21, abs=0.1)


@pytest.mark.parametrize("noise", [0.05, 0.35])
def test_a_response_that_sweeps_share_is_not(rng, noise):
    t = np.arange(1000)
    opens, lasts = 200 + rng.exponential(20, (40, 1)), rng.exponential(300, (40, 1)) * (rng.random((40, 1)) < 0.7)
    y = ((t > opens) & (t < opens + lasts)) + noise * rng.normal(size=(40, 1000))
    assert np.ptp(y.mean(0)) > 0.4
    assert not sweeps.first_estimate(y.ravel(), 1000 * np.arange(1, 40)).any()


def test_drift_heeds_the_weights_and_invents_nothing(rng):
    wave, noisy = np.sin(TIME / 3000), TIME // 1000 % 2 == 1
    noise = np.where(noisy, 3 * slow_noise(rng, LENGTH, 0.99), 0.1 * rng.normal(size=LENGTH))
    weights = np.where(noisy, 1e-5, 1)
    assert np.std(baseline.drift(wave + noise, RATE, weights) - wave) < 0.02
    assert np.ptp(baseline.drift(noise, RATE, weights)) == 0


def test_window_and_excluded_ranges(tidy, tmp_path):
    y = np.r_[np.full(5000, 40.0), tidy.current, np.full(100, -9.0)]
    y[9000:10_000] += 0.5
    result = ion.idealize(y, RATE, 2, **FLAT, window=(0.5, 0.5 + LENGTH / RATE), exclude=[(0.9, 1.0)])
    assert (result.start, result.set_aside) == (0.5, ((0, 0.9, 1.0, True),))
    np.testing.assert_array_equal(result.current, y[5000:-100])
    assert result.events.length.sum() == LENGTH - 1000
    assert accuracy(result.path[5000:], tidy.open_channels[5000:]) > 0.97
    ion.write(result, tmp_path)
    assert np.loadtxt(tmp_path / "events.csv", delimiter=",", skiprows=1)[0, 1] == 0.5
    assert (tmp_path / "baseline.csv").read_text().splitlines()[1:] == ["1,0.9,1,excluded,"]


def test_the_close_up_shows_sparse_events():
    result = ion.idealize(simulate([[0, 4], [1500, 0]], noise=0.05).current, RATE, 2, **FLAT)
    shown = result.path[plot._close_up(result, np.array([0, LENGTH]))]
    assert shown.sum() > len(shown) / 300
    assert len(shown) < LENGTH / 10
