"""Recordings with known gating, for trying the method out."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

OVERSAMPLING = 4  # so that transitions fall between samples before they are filtered


class Simulation(NamedTuple):
    """A simulated recording.

    Attributes:
        current: (T,).
        open_channels: (T,) the true number, delayed as the filter delays the current.
    """

    current: np.ndarray
    open_channels: np.ndarray


def simulate(
    length: int,
    sample_rate: float,
    rates: ArrayLike,
    conducting: ArrayLike = (0, 1),
    *,
    channels: int = 1,
    noise: float = 0.2,
    cutoff: float | None = None,
    correlation: float = 0.0,
    drift: float = 0.0,
    hum: float = 0.0,
    mains: float = 50.0,
    seed: int = 0,
) -> Simulation:
    """Independent channels of unit current that gate in continuous time.

    Args:
        length, sample_rate: The number of samples, and how many are taken a second.
        rates: (K, K) rate constants in 1/s. The diagonal is ignored.
        conducting: (K,) each state's current, in whole units.
        channels: How many there are.
        noise: Its standard deviation, after filtering.
        cutoff: The -3 dB frequency of a 4-pole Bessel filter on both gating and noise, in Hz.
        correlation: The lag-1 autocorrelation of the noise alone, before that filter.
        drift: The size of a ramp and of a slow wave.
        hum, mains: The amplitude and frequency of hum, which has a third harmonic.
        seed: Of the random numbers.

    Returns:
        The `.current`, and the true number of `.open_channels`.

    Example:
        >>> jh.ion.simulate(1000, 1e4, [[0, 200], [400, 0]], cutoff=2000).current.shape
        (1000,)
    """
    from scipy import signal  # slow to import

    random, fine = np.random.default_rng(seed), OVERSAMPLING if cutoff else 1
    times = np.arange(length * fine) / (sample_rate * fine)
    count = np.sum([np.take(conducting, _gate(np.array(rates, float), times, random)) for _ in range(channels)], 0)
    clean, fuzz = np.asarray(count, float), random.normal(size=len(times))
    fuzz = signal.lfilter([1], [1, -(correlation ** (1 / fine))], fuzz)
    if cutoff:
        sections = signal.bessel(4, cutoff, norm="mag", output="sos", fs=sample_rate * fine)
        clean, fuzz = clean[0] + signal.sosfilt(sections, clean - clean[0]), signal.sosfilt(sections, fuzz)
        delay = np.searchsorted(signal.sosfilt(sections, np.ones(len(times[:10_000]))) > 0.5, True)
        count = np.pad(count, (int(delay), 0), "edge")[: len(times)]
    phase, share = 2 * np.pi * mains * times[::fine], np.arange(length) / length
    baseline = drift * (share + np.sin(4 * np.pi * share) / 2) + hum * (np.sin(phase + 1) + np.sin(3 * phase) / 3)
    return Simulation(clean[::fine] + noise * fuzz[::fine] / fuzz.std() + baseline, count[::fine])


def _gate(rates: np.ndarray, times: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """One channel's state at each of `times`, after a run-in of 20 sojourns."""
    np.fill_diagonal(rates, 0)
    leaving = rates.sum(1)
    thresholds = np.cumsum(rates / leaving[:, None], 1)
    states, ends = [0], [random.exponential(1 / leaving[0]) - 20 / leaving.min()]
    while ends[-1] <= times[-1]:
        states.append(int(np.searchsorted(thresholds[states[-1]], random.random())))
        ends.append(ends[-1] + random.exponential(1 / leaving[states[-1]]))
    return np.array(states)[np.searchsorted(ends, times)]
