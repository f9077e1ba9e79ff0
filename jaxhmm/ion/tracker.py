"""Online EM for a channel, one block at a time, with the baseline taken out of each block first."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import numpy as np
from scipy import linalg

import jaxhmm as jh
from jaxhmm import emissions
from jaxhmm.ion import baseline
from jaxhmm.ion.chain import backend
from jaxhmm.ion.idealization import idealize
from jaxhmm.ion.lookout import AWAY, Lookout
from jaxhmm.ion.markov import equilibrium
from jaxhmm.ion.record import MIN_SAMPLES
from jaxhmm.ion.search import MAX_LEVELS

UPDATE_EVERY = 64  # samples between M-steps
REACH = 5.0  # deviations beyond the outer levels at which a sample counts as missing
PASSES, SETTLED = 4, 0.1  # further fits of the drift in a block, until it moves by fewer deviations
UNKNOWN = -1  # the level of a sample that lies on none


class Baseline(NamedTuple):
    """What turns the recording into the model's observations: (current - offset - hum) / scale."""

    offset: float
    scale: float
    mains: float | None = None  # Hz
    harmonics: Sequence[int] = ()
    floor: Sequence[float] = ()


class Tracker(NamedTuple):
    """All that is remembered of a stream.

    Attributes:
        state: Online EM's, for an HMM with a Gaussian state for each of L levels.
        sample_rate: In Hz.
        baseline: The current's offset at the end of the last block, its scale, and the hum's lines.
        memory: The seconds over which old data fade.
        levels: How many there must be, or None if new ones are added.
        lookout: The evidence so far for a new level.
    """

    state: jh.online.State
    sample_rate: float
    baseline: Baseline
    memory: float = 5.0
    levels: int | None = None
    lookout: Lookout = Lookout()

    @classmethod
    def start(cls, y: np.ndarray, sample_rate: float, levels: int | None, memory: float) -> Tracker | None:
        """A tracker with the parameters of the first samples (T,), or None if they show just one level."""
        if np.count_nonzero(~np.isnan(y)) < MIN_SAMPLES:
            return None
        with jax.enable_x64(False):  # only the tracking needs float64
            found = idealize(y, sample_rate, levels)
        if (count := len(found.amplitudes)) == 1:
            return None
        path, drift = np.asarray(found.path), np.asarray(found.drift)
        moves = np.bincount(path[:-1] * count + path[1:], minlength=count**2).reshape(count, count) + 0.01
        centre, scale = found.amplitudes.mean(), np.ptp(found.amplitudes)
        state = _begin((found.amplitudes - centre) / scale, found.noise / scale, moves, memory * sample_rate)
        lines = baseline.find_mains([(y - drift - found.amplitudes[path]) / scale], sample_rate)
        hum = (lines.frequency, lines.harmonics.tolist(), lines.floor.tolist()) if lines else ()
        lookout = Lookout(max(4, round(1.5 * found.rise_time * sample_rate)))
        return cls(state, sample_rate, Baseline(float(centre + drift[0]), float(scale), *hum), memory, levels, lookout)

    def advance(self, block: np.ndarray, size: int) -> tuple[Tracker, np.ndarray]:
        """The tracker after up to `size` more samples (T,), and the (T,) levels that its filter gives them."""
        tracker, y, lost = self, np.full(size, np.nan), np.zeros(len(block), bool)
        if not np.isnan(block).all():
            tracker, y, lost = self._corrected(block, size, attempts=3)
        state, steps = jh.online.update(tracker.state, y, len(block))
        return tracker._replace(state=state), np.where(lost, UNKNOWN, np.asarray(steps.filter)[: len(block)].argmax(1))

    def columns(self) -> list[str]:
        """The names of `values`."""
        levels = range(len(self.state.latest.initial))
        names = [f"{name}_{k}" for name in ("amplitude", "noise", "occupancy") for k in levels]
        return names + [f"rate_{i}_{j}" for i in levels for j in levels if i != j]

    def values(self) -> np.ndarray:
        """Each level's present current, noise and occupancy, and then the apparent rates between levels, in 1/s."""
        (mean, deviation, transitions), (offset, scale, *_) = _parameters(self.state.latest), self.baseline
        rates = np.maximum(linalg.logm(transitions).real[~np.eye(len(mean), dtype=bool)] * self.sample_rate, 0)
        return np.concatenate([offset + scale * mean, scale * deviation, equilibrium(transitions), rates])

    def _corrected(self, block: np.ndarray, size: int, attempts: int) -> tuple[Tracker, np.ndarray, np.ndarray]:
        """The tracker with any new level and the new baseline, the block as observations, and which lie on no level."""
        offset, scale, frequency, harmonics, floor = self.baseline
        mains = baseline.Mains(frequency, np.array(harmonics), np.array(floor)) if frequency else None
        model = self.state.latest
        mean, deviation, _ = _parameters(model)
        y, reach = (block - offset) / scale, REACH * deviation.max()

        def plausible(y: np.ndarray) -> np.ndarray:
            """Padded, so that a last block compiles nothing. An artefact would otherwise capture a level."""
            y = np.where((y > mean.min() - reach) & (y < mean.max() + reach), y, np.nan)
            return np.pad(y, (0, size - len(y)), constant_values=np.nan)

        def leftover(guess: np.ndarray) -> np.ndarray:
            """What the levels leave, given a guess at the baseline. So one that goes unvisited drifts with the rest."""
            ideal = np.asarray(model.posterior(plausible(y - guess), backend=backend()).states)[: len(y)] @ mean
            return guess + np.clip(y - guess - ideal, -reach, reach)

        tame = np.clip(y, mean.min() - 2 * reach, mean.max() + 2 * reach)
        residual = leftover(baseline.hum(tame, self.sample_rate, mains))
        hum = baseline.hum(residual, self.sample_rate, mains)
        lookout, lost = self.lookout.scan(y - hum, mean, deviation)
        if lost.any():
            fresh = Lookout(lookout.size)
            if attempts and (shift := lookout.jump(y - hum, mean, deviation)) is not None:
                moved = self._replace(baseline=self.baseline._replace(offset=offset + scale * shift), lookout=fresh)
                return moved._corrected(block, size, attempts - 1)
            if attempts and (state := self._with_level(lookout.newcomer(deviation.max()), size)):
                return self._replace(state=state, lookout=fresh)._corrected(block, size, attempts - 1)
            # Brief visits to an unknown level are not among the lost, and must not drag the others either.
            stray = lost | (abs((y - hum - mean[:, None]) / deviation[:, None]).min(0) > AWAY)
            y[stray] = residual[stray] = np.nan
            hum = baseline.hum(residual, self.sample_rate, mains)
        drift, before = baseline.drift(residual - hum, self.sample_rate), np.zeros(len(y))
        for _ in range(PASSES):  # in noise, the levels account for part of any drift that the guess lacks
            if abs(drift - before).max() < SETTLED * deviation.min():
                break
            drift, before = baseline.drift(leftover(hum + drift) - hum, self.sample_rate), drift
        moved = self._replace(
            baseline=self.baseline._replace(offset=offset + scale * float(drift[-1])), lookout=lookout
        )
        return moved, plausible(y - hum - drift), lost

    def _with_level(self, current: float | None, size: int) -> jh.online.State | None:
        """Online EM started afresh with a level at `current`, or None if there is no such level or no room for it.

        It takes the next number. Where their number is set, it takes the place of one that is in another's noise.
        """
        if current is None:
            return None
        mean, deviation, transitions = _parameters(self.state.latest)
        if len(mean) < (self.levels or MAX_LEVELS):
            k, mean, deviation = len(mean), np.append(mean, 0), np.append(deviation, deviation.max())
            transitions = np.pad(transitions, (0, 1))
        else:
            occupancy = equilibrium(transitions)
            spare = ((abs(mean[:, None] - mean) < AWAY * deviation) & (occupancy[:, None] < occupancy)).any(1)
            if not spare.any():
                return None
            k = int(np.where(spare, occupancy, 1).argmin())
        leaving = 1 / (10 * self.lookout.size * len(mean))
        mean[k], transitions[k], transitions[:, k] = current, leaving, leaving / 10
        transitions[k, k] = 1
        return _begin(mean, deviation, transitions, self.memory * self.sample_rate, warmup=size)


def _begin(
    mean: np.ndarray, deviation: np.ndarray, moves: np.ndarray, memory: float, warmup: int | None = None
) -> jh.online.State:
    """Online EM's state for these levels, which forgets over `memory` samples."""
    initial, steps = np.full(len(mean), 1 / len(mean)), int(np.clip(memory, 100, 2**29))
    model = jh.HMM(initial, moves / moves.sum(1, keepdims=True), emissions.Gaussian(mean, deviation**2))
    warmup = min(warmup or steps, steps)
    return jh.online.init(model, step_sizes=1 / steps, warmup=warmup, average=False, update_every=UPDATE_EVERY)


def _parameters(model: jh.HMM) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Copies of the (L,) currents and deviations, and of the (L, L) transitions."""
    family = cast(emissions.Gaussian, model.emissions)
    return np.array(family.mean), np.sqrt(np.array(family.variance)), np.array(model.transitions)
