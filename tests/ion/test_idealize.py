import numpy as np
import pytest
from scipy import ndimage, signal

from jaxhmm import ion
from jaxhmm.ion import chain, levels, plot, semimarkov
from tests.ion.conftest import FLAT, LENGTH, RATE, accuracy, simulate


def test_levels_drift_and_hum_are_found_together(untidy):
    made, result = untidy
    assert accuracy(result.path, made.open_channels) > 0.98
    assert np.diff(result.amplitudes) == pytest.approx([1], abs=0.02)
    assert result.noise == pytest.approx(0.12, rel=0.1)
    assert result.mains == pytest.approx(60, abs=0.1)
    true = made.current - simulate(noise=0.12, cutoff=2000).current
    assert np.std(result.drift + result.hum - true) < 0.03
    assert result.open_probability == pytest.approx(made.open_channels.mean(), abs=0.005)


@pytest.mark.parametrize(("scale", "offset"), [(-1e-12, 0), (1, 1e4)])
def test_units_polarity_and_offset_do_not_matter(untidy, scale, offset):
    made, expected = untidy
    result = ion.idealize(scale * made.current + offset, RATE)
    assert np.mean(result.path == (expected.path if scale > 0 else 1 - expected.path)) > 0.9995
    assert np.sort((result.amplitudes - offset) / scale) == pytest.approx(expected.amplitudes, abs=1e-3)
    assert result.closed == (None if offset else scale < 0)
    assert np.sort(result.rates.value) == pytest.approx(np.sort(expected.rates.value), rel=0.01)


NOISES = {
    "white": lambda x: x,
    "autoregressive": lambda x: signal.lfilter([1], [1, -0.96], x),
    "filtered": lambda x: ndimage.gaussian_filter1d(x, 3),
    "skewed": lambda x: np.exp(x / 4),
    "hum and drift": lambda x: x + 4 * np.sin(2 * np.pi * 50 * np.arange(LENGTH) / RATE) + np.arange(LENGTH) / 4000,
    "constant": lambda x: 0 * x + 3e-12,
}


@pytest.mark.parametrize("kind", NOISES)
def test_noise_has_one_level(rng, kind):
    result = ion.idealize(NOISES[kind](rng.normal(size=LENGTH)), RATE)
    assert len(result.amplitudes) == 1
    assert not result.path.any()
    assert result.rates.moves == ()


@pytest.mark.parametrize(
    ("rates", "options", "least"),
    [
        ([[0, 150], [200, 0]], {"channels": 4, "cutoff": 2000, "noise": 0.15}, 0.93),
        ([[0, 3000], [200, 0]], {"cutoff": 1500, "noise": 0.08}, 0.85),
        ([[0, 30], [40, 0]], {"noise": 0.9}, 0.97),
        ([[0, 100], [200, 0]], {"noise": 0.2, "correlation": 0.9}, 0.99),
        ([[0, 6], [400, 0]], {"noise": 0.15, "drift": 1.0}, 0.97),
        ([[0, 4], [1000, 0]], {"noise": 0.01}, 0.99),
    ],
    ids=["four channels", "flicker", "buried in noise", "correlated", "rare with quick drift", "rare and huge"],
)
def test_hard_recordings(rates, options, least):
    made = simulate(rates, **options)
    result = ion.idealize(made.current, RATE, hum=False)
    assert np.diff(result.amplitudes) == pytest.approx(np.ones(options.get("channels", 1)), abs=0.08)
    assert accuracy(result.path, made.open_channels) > least


def test_hum_under_gating_of_its_own_frequency():
    made = ion.simulate(LENGTH, 2.5 * RATE, [[0, 100], [200, 0]], noise=0.05, hum=0.3)
    result = ion.idealize(made.current, 2.5 * RATE)
    assert result.amplitudes == pytest.approx([0, 1], abs=0.02)
    assert result.hum.std() == pytest.approx(0.224, abs=0.01)


def test_sublevel_with_unequal_noise(rng):
    truth = simulate([[0, 60, 30], [100, 0, 100], [40, 60, 0]], (0, 1, 2)).open_channels
    amplitudes, noise = np.array([-4.0, -1.2, 0.0]), np.array([0.5, 0.25, 0.15])
    result = ion.idealize(amplitudes[truth] + noise[truth] * rng.normal(size=LENGTH), RATE, **FLAT)
    assert result.amplitudes == pytest.approx(amplitudes, abs=0.03)
    assert result.noise == pytest.approx(noise, rel=0.05)
    assert (result.closed, result.closed_reason) == (2, "it lies near zero current")
    assert result.open_probability == pytest.approx(np.mean(truth < 2), abs=0.002)


def test_artefacts_and_gaps_are_not_levels_or_events():
    made = simulate()
    y = made.current.copy()
    y[[100, 9000]], y[3000:3020], y[5000:7000], y[::97] = -60, 40, np.nan, np.nan
    result, seen = ion.idealize(y, RATE, **FLAT), ~np.isnan(y)
    assert len(result.amplitudes) == 2
    assert accuracy(result.path[seen], made.open_channels[seen]) > 0.99
    found = result.events
    aside = np.array([stretch[1:3] for stretch in result.set_aside]) * RATE
    assert aside == pytest.approx(np.array([[100, 101], [3000, 3020], [9000, 9001]]), abs=3.01)
    assert found.length.sum() == LENGTH - 2000 - round(np.ptp(aside[1]))
    assert result.artefacts == np.sum(np.diff(aside).round()) - np.isnan(y[2990:3030]).sum()
    assert np.flatnonzero(~found.complete).tolist() == [
        0,
        *(np.searchsorted(found.start, [[3010], [6000]]) + np.arange(-1, 1)).ravel(),
        len(found.start) - 1,
    ]


@pytest.mark.slow
def test_episodes_have_their_own_baselines_and_keep_their_shape():
    made = simulate()
    rows = made.current.reshape(2, -1) + np.array([[0], [2.4]])
    result = ion.idealize([rows[0], rows[1, :-7]], RATE, 2, hum=False)
    assert [len(path) for path in result.path] == [LENGTH // 2, LENGTH // 2 - 7]
    assert accuracy(np.concatenate(result.path), made.open_channels[:-7]) > 0.99
    assert np.bincount(result.events.episode, result.events.length).tolist() == [LENGTH // 2, LENGTH // 2 - 7]
    assert (~result.events.complete).sum() == 4


def test_the_excerpt_of_a_long_recording_holds_its_rare_extremes(rng):
    y = rng.normal(size=10**6)
    y[123_456:123_486], y[-30:] = 8, -8
    chosen = np.concatenate([y[span] for span in levels._excerpt(y, np.array([500_001]), 16)])
    assert (len(chosen), chosen.min(), chosen.max()) == (16 * levels.PIECE, -8, 8)


@pytest.mark.slow
def test_a_long_episode_remembers_what_no_overlap_would_hold():
    """Only its first samples say at which level the channel is stuck."""
    y = np.append(np.ones(20), np.full(chain.SHORT + 1000, 0.5))
    model = chain.Chain(np.arange(2.0), np.full(2, 0.5), np.zeros(2), 0.0, 1.0, np.arange(2), np.eye(2))
    assert model.posterior([y])[:, 1].min() > 0.999


def test_dead_time_and_choice_of_the_closed_level(untidy):
    made, plain = untidy
    result = ion.idealize(made.current, RATE, 2, dead_time=5e-4, closed="highest")
    assert plain.events.length.min() < 5 == result.events.length.min()
    assert (result.closed, result.closed_reason) == (1, "you chose it")
    assert result.open_probability == pytest.approx(1 - plain.open_probability, abs=0.02)
    assert result.rates.dead_time >= 4.5e-4


def test_parametric_dwells_start_near_their_distributions(rng):
    gamma = semimarkov._durations([np.ceil(rng.gamma(4, 10, 5000))], "gamma")
    assert np.ravel([gamma.mean, gamma.shape]) == pytest.approx([40, 4], rel=0.06)
    lognormal = semimarkov._durations([np.ceil(rng.lognormal(3, 0.5, 5000))], "lognormal")
    assert np.ravel([lognormal.mean, lognormal.variance]) == pytest.approx([3, 0.25], rel=0.1)


@pytest.mark.slow
def test_semi_markov_dwells_help_where_they_are_regular(rng):
    lengths = np.ceil(rng.gamma(25, np.tile([30, 12], 500) / 25)).astype(int)
    truth = np.repeat(np.arange(1000) % 2, lengths)[:LENGTH]
    y = truth + 0.8 * rng.normal(size=LENGTH)
    markov, result = (ion.idealize(y, RATE, 2, dwells=dwells, **FLAT) for dwells in ("markov", "table"))
    assert np.mean(result.path != truth) < 0.9 * np.mean(markov.path != truth)
    table = np.exp(result.model.durations.log_table()[0])
    assert table @ np.arange(table.shape[1]) == pytest.approx([30.5, 12.5], rel=0.06)
    (curve,) = plot.figure(result).axes[3].lines
    assert curve.get_xdata()[np.argmax(curve.get_ydata())] == pytest.approx(3, rel=0.3)  # in ms


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"current": np.zeros(10)}, "at least 50 samples"),
        ({"current": np.full(100, np.nan)}, "not missing"),
        ({"current": np.r_[np.zeros(99), np.inf]}, r"current\[99\] is inf"),
        ({"current": np.zeros((1000, 2))}, "pick a column"),
        ({"sample_rate": 0}, "sample_rate"),
        ({"levels": 0}, "levels"),
        ({"levels": 17}, "at most 16"),
        ({"levels": 3, "channels": 3}, "channels make 4"),
        ({"scheme": "C-S-O", "channels": 2}, "only closed and open"),
        ({"scheme": "C-O", "dwells": "gamma"}, "cannot go with"),
        ({"dwells": "weibull"}, "dwells must be"),
        ({"dead_time": 2}, "in seconds"),
        ({"closed": "middle"}, "closed must be"),
        ({"window": (0.005, 0.001)}, "start < stop"),
        ({"window": (2, 3)}, "window is in seconds"),
        ({"window": (0, 0.002)}, "at least 50 samples"),
        ({"exclude": (0, 0.002)}, "each range of exclude must be a pair"),
        ({"current": [np.zeros(500), np.zeros(90)], "window": (0.01, None)}, "episode 2 ends at 0.009 s"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        ion.idealize(**{"current": np.zeros(100), "sample_rate": RATE, **arguments})


def test_real_recordings(data_folder):
    cluster = ion.read(data_folder / "ion/sctrace_cluster.abf")
    result = ion.idealize(cluster.episodes, cluster.sample_rate)
    assert (result.amplitudes, result.closed) == (pytest.approx([-1.2, 4.8], abs=0.05), 0)
    assert len(result.events.level) == pytest.approx(np.count_nonzero(np.diff(cluster.episodes[0] > 1.8)), abs=5)
    patch = ion.read(data_folder / "ion/deepchannel_patch.csv.gz")
    assert np.diff(ion.idealize(patch.episodes, patch.sample_rate).amplitudes) == pytest.approx([2, 2], abs=0.1)
