"""Online EM for a channel, one block at a time, with the baseline taken out of each block first."""

from typing import Any, NamedTuple

import numpy as np

from jaxhmm.emissions import Gaussian
from jaxhmm.fit import online
from jaxhmm.ion import baseline
from jaxhmm.ion.chain import equilibrium
from jaxhmm.ion.idealization import idealize
from jaxhmm.ion.record import MIN_SAMPLES
from jaxhmm.models import HMM

UPDATE_EVERY = 64  # samples between M-steps
REACH = 6.0  # deviations beyond the outer levels at which a sample counts as missing


class Baseline(NamedTuple):
    """What turns the recording into the model's observations: (current - offset - hum) / scale."""

    offset: float
    scale: float
    mains: float | None = None  # Hz
    harmonics: Any = ()
    floor: Any = ()


class Tracker(NamedTuple):
    """All that is remembered of a stream.

    Attributes:
        state: Online EM's, for an HMM with a Gaussian state for each of L levels.
        sample_rate: In Hz.
        baseline: The current's offset at the end of the last block, its scale, and the hum's lines.
    """

    state: online.State
    sample_rate: float
    baseline: Baseline

    @classmethod
    def start(cls, y: np.ndarray, sample_rate: float, levels: int | None, memory: float) -> "Tracker | None":
        """A tracker with the parameters of the first samples (T,), or None if they show just one level."""
        if np.count_nonzero(~np.isnan(y)) < MIN_SAMPLES:
            return None
        found = idealize(y, sample_rate, levels)
        if (count := len(found.amplitudes)) == 1:
            return None
        moves = np.bincount(found.path[:-1] * count + found.path[1:], minlength=count**2).reshape(count, count) + 0.01
        centre, scale = found.amplitudes.mean(), np.ptp(found.amplitudes)
        emissions = Gaussian((found.amplitudes - centre) / scale, (found.noise / scale) ** 2)
        model = HMM(np.full(count, 1 / count), moves / moves.sum(1, keepdims=True), emissions)
        steps = int(np.clip(memory * sample_rate, 100, 2**29))
        state = online.init(model, step_sizes=1 / steps, warmup=steps, average=False, update_every=UPDATE_EVERY)
        lines = baseline.find_mains([(y - found.drift - found.amplitudes[found.path]) / scale], sample_rate)
        hum = (lines.frequency, lines.harmonics.tolist(), lines.floor.tolist()) if lines else ()
        return cls(state, sample_rate, Baseline(float(centre + found.drift[0]), float(scale), *hum))

    def advance(self, block: np.ndarray, size: int) -> tuple["Tracker", np.ndarray]:
        """The tracker after up to `size` more samples (T,), and the (T,) levels that its filter gives them."""
        offset, scale, frequency, harmonics, floor = self.baseline
        mains = baseline.Mains(frequency, np.array(harmonics), np.array(floor)) if frequency else None
        model = self.state.latest
        mean, reach = np.asarray(model.emissions.mean), REACH * float(np.sqrt(np.max(model.emissions.variance)))

        def plausible(y: np.ndarray) -> np.ndarray:
            """Padded, so that a last block compiles nothing. An artefact would otherwise capture a level."""
            y = np.where((y > mean.min() - reach) & (y < mean.max() + reach), y, np.nan)
            return np.pad(y, (0, size - len(y)), constant_values=np.nan)

        # The baseline is fitted to what a first pass leaves, so a level that goes unvisited drifts with the others.
        y = (block - offset) / scale
        if not np.isnan(y).all():
            guess = baseline.hum(np.clip(y, mean.min() - 2 * reach, mean.max() + 2 * reach), self.sample_rate, mains)
            residual = y - np.asarray(model.posterior(plausible(y - guess)).states)[: len(y)] @ mean
            residual = guess + np.clip(residual - guess, -reach, reach)
            hum = baseline.hum(residual, self.sample_rate, mains)
            drift = baseline.drift(residual - hum, self.sample_rate)
            y, offset = y - hum - drift, offset + scale * float(drift[-1])
        state, steps = online.update(self.state, plausible(y), len(y))
        levels = np.asarray(steps.filter)[: len(y)].argmax(1)
        return Tracker(state, self.sample_rate, self.baseline._replace(offset=offset)), levels

    def columns(self) -> list[str]:
        """The names of `values`."""
        levels = range(len(self.state.latest.initial))
        names = [f"{name}_{k}" for name in ("amplitude", "noise", "occupancy") for k in levels]
        return names + [f"rate_{i}_{j}" for i in levels for j in levels if i != j]

    def values(self) -> np.ndarray:
        """Each level's present current, noise and occupancy, and then the apparent rates between levels, in 1/s."""
        model, (offset, scale, *_) = self.state.latest, self.baseline
        transitions = np.asarray(model.transitions)
        roots, vectors = np.linalg.eig(transitions)
        generator = (vectors * np.log(roots + 1e-300j) @ np.linalg.pinv(vectors)).real * self.sample_rate
        mean, variance = np.asarray(model.emissions.mean), np.asarray(model.emissions.variance)
        rates = np.maximum(generator[~np.eye(len(mean), dtype=bool)], 0)
        occupancy = equilibrium(transitions - np.eye(len(mean)))
        return np.concatenate([offset + scale * mean, scale * np.sqrt(variance), occupancy, rates])
