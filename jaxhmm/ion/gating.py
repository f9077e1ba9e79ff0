"""From an idealised recording to its rate constants: which likelihood to use, and at what resolution."""

from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from jaxhmm.ion import events, kinetics, likelihoods, starts
from jaxhmm.ion.chain import Chain
from jaxhmm.ion.emission import Levels, previous
from jaxhmm.ion.kinetics import Rates
from jaxhmm.ion.scheme import Scheme

MOST_STEPS = 6  # in a dead time: the likelihood's cost grows with their square
HALF_AMPLITUDE = 0.54  # the pulse that just reaches it, in rise times of a Gaussian filter


class Gating(NamedTuple):
    """A standardised recording without its baseline, and what was found in it."""

    episodes: list[np.ndarray]
    paths: list[np.ndarray]  # before any dead time
    chain: Chain

    @property
    def dwell(self) -> float:
        """The mean length of a visit, in samples."""
        return sum(map(len, self.paths)) / (1 + sum(np.count_nonzero(np.diff(path)) for path in self.paths))

    @property
    def limit(self) -> float:
        """The samples that a visit must last to be found half the time, against the filter and the noise."""
        chain = self.chain
        gaps = np.diff(chain.mean) / np.maximum(chain.deviation[1:], chain.deviation[:-1])
        # A visit is found when its evidence, gap**2 / 2 for each independent sample, pays for two transitions.
        needed = 4 * np.log(self.dwell + 1) / max(gaps.min(initial=np.inf), 0.1) ** 2
        noise = needed + max(needed - 1, 0) * (chain.memory @ chain.occupancy - 1)
        return float(np.hypot(HALF_AMPLITUDE * chain.rise, noise))

    def with_gaps(self, paths: list[np.ndarray]) -> list[np.ndarray]:
        """`paths`, broken wherever enough samples are missing to hide a visit that could otherwise be seen."""
        bridged = int(np.ceil(self.limit))
        return [events.with_gaps(path, np.isnan(y), bridged) for path, y in zip(paths, self.episodes, strict=True)]

    def rates(self, sample_rate: float, scheme: Scheme | None, channels: int, closed: int, dead: int) -> Rates:
        """Fit the samples if nothing blurs them; and otherwise the visits, allowing for those that are missed."""
        count = len(self.chain.mean)
        stride, least = self._resolution(dead)
        paths = [x[::stride] for path in self.with_gaps(self.paths) for x in events.stretches(path)]
        visits = kinetics.Visits.of(paths, count, least)
        nothing = Rates((), np.zeros(0), np.zeros(0), np.zeros((count, count)), np.arange(count), 0.0)
        if not visits.jumps.any():
            return nothing
        chosen = scheme or kinetics.suggest(visits, closed, least)
        level = chosen.patch(channels)[0]
        if least > 1:
            likelihood = likelihoods.of_visits(paths, level, least)
        else:
            emissions = self.chain.merged(range(count)).model().emissions
            likelihood = likelihoods.of_samples([_scores(emissions, y, previous(y)) for y in self.episodes], level)
        if likelihood is None:
            return nothing
        chosen, value, errors = kinetics.fit(likelihood, chosen, channels, visits, given=scheme is not None)
        value = value * sample_rate / stride
        moves = tuple((chosen.names[i], chosen.names[j]) for i, j in chosen.moves)
        generator = np.tensordot(value, chosen.patch(channels)[1], 1)
        dead_time = (least - 0.5) * stride / sample_rate if least > 1 else 0.0
        return Rates(moves, value, value * errors, generator, level, dead_time)

    def _resolution(self, dead: int) -> tuple[int, int]:
        """The stride at which to read the path, and the steps that a visit must last.

        Sampling misses a visit of u < stride samples with chance 1 - u / stride: as many in all as the
        idealisation misses, if the stride is twice its limit. Visits of two such steps are all found.
        """
        if self.chain.rise <= starts.FILTERED and dead <= 1:
            return 1, 1
        stride = max(round(2 * self.limit), -(-dead // MOST_STEPS), 1)
        return stride, max(2, -(-dead // stride))


_scores: Any = eqx.filter_jit(Levels.scores)
