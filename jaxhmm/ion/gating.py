"""From an idealised recording to its rate constants: which likelihood to use, and at what resolution."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import numpy as np
from numpy.typing import ArrayLike

from jaxhmm.ion import events, sampling, starts
from jaxhmm.ion.chain import Chain
from jaxhmm.ion.emission import Levels, previous
from jaxhmm.ion.kinetics import adequacy, likelihoods
from jaxhmm.ion.kinetics.constraints import Mechanism
from jaxhmm.ion.kinetics.fitting import ONE_START, USUAL, Problem
from jaxhmm.ion.kinetics.likelihoods import Likelihood
from jaxhmm.ion.kinetics.result import Rates, RecordFit
from jaxhmm.ion.kinetics.starts import suggest
from jaxhmm.ion.kinetics.visits import Visits

MOST_STEPS = 6  # in a dead time: the likelihood's cost grows with their square
HALF_AMPLITUDE = 0.54  # the pulse that just reaches it, in rise times of a Gaussian filter
POOLED = 5  # steps of the likelihood in a brief visit, at least
RARE = 0.1  # the share of the transitions that may be harder to see than the detection limit says


class Question(NamedTuple):
    """What `idealize` was told that bears on the rates."""

    sample_rate: float
    mechanism: Mechanism | None
    channels: int
    closed: int | None
    dead: int  # samples
    concentration: float | None
    critical_time: float | None


class Gating(NamedTuple):
    """A standardised recording without its baseline, and what was found in it."""

    episodes: list[np.ndarray]
    paths: list[np.ndarray]  # before any dead time
    chain: Chain
    limit: float  # the samples that a visit must last to be found half the time, against the filter and the noise

    @classmethod
    def of(cls, episodes: list[np.ndarray], chain: Chain) -> Gating:
        found = cls(episodes, chain.decode(episodes), chain, 0.0)
        levels = events.runs(np.concatenate(found.paths))[2]
        gaps = abs(np.diff(chain.mean[levels])) / np.maximum(chain.deviation[levels[1:]], chain.deviation[levels[:-1]])
        # A visit is found when its evidence, gap**2 / 2 for each independent sample, pays for two transitions.
        needed = 4 * np.log(found.dwell + 1) / max(np.quantile(gaps, RARE), 0.1) ** 2 if len(gaps) else 0
        noise = needed + max(needed - 1, 0) * (chain.memory @ chain.occupancy - 1)
        return found._replace(limit=float(np.hypot(HALF_AMPLITUDE * chain.rise, noise)))

    def on_samples(self, y: np.ndarray, blocks: sampling.Blocks) -> Gating:
        """The gating of the (T,) samples `y`, given this one of their means over `blocks`."""
        chain, cuts = self.chain.stretched(blocks.size), np.cumsum(blocks.lengths[:-1])
        episodes, paths = np.split(y, cuts), np.split(blocks.repeat(np.concatenate(self.paths)), cuts)
        if chain.rise > starts.FILTERED:
            smooth = (sampling.running_mean(x, blocks.size // 2 | 1) for x in episodes)
            paths = [
                sampling.at_half_amplitude(*x, chain.mean, chain.deviation, chain.rise)
                for x in zip(paths, smooth, strict=True)
            ]
            paths = [events.without_transits(path, chain.edge) for path in paths]
        return Gating(episodes, paths, chain, self.limit * blocks.size)

    @property
    def dwell(self) -> float:
        """The mean length of a visit, in samples."""
        return sum(map(len, self.paths)) / (1 + sum(np.count_nonzero(np.diff(path)) for path in self.paths))

    def noise(self) -> tuple[np.ndarray, np.ndarray]:
        """The (L,) deviation and lag-1 autocorrelation of the samples that have settled on each level."""
        chain, path = self.chain, np.concatenate(self.paths)
        left = np.concatenate(self.episodes) - chain.mean[path]
        settled = events.interior(path, chain.edge) & ~np.isnan(left)
        pairs = np.flatnonzero(settled[1:] & settled[:-1])
        terms = None, (left[pairs] ** 2 + left[pairs + 1] ** 2) / 2, left[pairs] * left[pairs + 1]
        count, squares, products = (np.bincount(path[pairs], x, len(chain.mean)) for x in terms)
        squares = squares + chain.deviation**2  # one more sample, for a level on which none settles
        return np.sqrt(squares / (count + 1)), products / squares

    def with_gaps(self, paths: list[np.ndarray]) -> list[np.ndarray]:
        """`paths`, broken wherever enough samples are missing to hide a visit that could otherwise be seen."""
        bridged = int(np.ceil(self.limit))
        return [events.with_gaps(path, np.isnan(y), bridged) for path, y in zip(paths, self.episodes, strict=True)]

    def stretches(self, stride: int) -> list[np.ndarray]:
        """The level of every `stride`-th sample, from each gap to the next."""
        return [x[::stride] for path in self.with_gaps(self.paths) for x in events.stretches(path)]

    def visits(self, stride: int, least: int, sample_rate: float = 1.0) -> Visits:
        return Visits.of_paths(self.stretches(stride), stride / sample_rate, least)

    def rates(self, asked: Question) -> Rates:
        """Fit the samples if nothing blurs them; and otherwise the visits, allowing for those that are missed."""
        count, resolved, rate = len(self.chain.mean), self._resolution(asked.dead), asked.sample_rate
        stride, least = (self._pooled(), 1) if self.chain.rise <= starts.FILTERED and asked.dead <= 1 else resolved
        visits = self.visits(stride, least, rate)
        if visits.last.all():
            return Rates((), np.zeros(0), np.zeros(0), np.arange(count), (RecordFit(0.0, 0, np.zeros((count, count))),))
        mechanism = asked.mechanism or Mechanism.of(suggest(visits, count, asked.closed), reversible=False)
        problem = Problem(mechanism, asked.channels, [visits], [asked.concentration])
        likelihood = self._likelihood(problem, stride)
        found = problem.solve(likelihood, USUAL if asked.mechanism else ONE_START)
        errors = problem.errors(likelihood, found)
        if asked.mechanism is None and not (kept := problem.needed(found.logs, errors)).all():
            scheme = mechanism.scheme._replace(moves=mechanism.scheme.moves[kept])
            problem = problem._replace(mechanism=Mechanism.of(scheme, reversible=False))
            likelihood = self._likelihood(problem, stride)
            found = problem.maximise(likelihood, found.logs[kept])
            errors = problem.errors(likelihood, found)

        generator, level = problem.generators(found.logs)[0], problem.level
        dwells = adequacy.check(self.visits(*resolved, rate), generator, level)
        crowded = adequacy.outnumbered(self.stretches(1), generator, level, 1 / rate)
        dwells = [x._replace(fits=False) if more else x for x, more in zip(dwells, crowded, strict=True)]
        lone = asked.channels == 1 and (count == 2 or asked.mechanism or asked.critical_time)
        every, closed = self.visits(1, asked.dead, rate), asked.closed if lone else None
        fit = RecordFit.of(every, generator, level, dwells, closed, asked.critical_time)._replace(
            dead_time=visits.dead_time if least > 1 else 0.0,
            visits=len(visits.level),
            concentration=asked.concentration,
        )
        return Rates.of(problem, found, errors, [fit])

    def _likelihood(self, problem: Problem, stride: int) -> Likelihood:
        if (visits := problem.records[0]).least > 1:
            return likelihoods.of_visits([visits], problem.level, problem.basis)
        emissions = self.chain.merged(range(len(self.chain.mean))).model().emissions
        scores = (np.asarray(_scores(emissions, y, previous(y))) for y in self.episodes)
        pooled = [np.add.reduceat(x, np.arange(0, len(x), stride)) for x in scores]
        return likelihoods.of_samples(pooled, problem.level, problem.basis[0] * visits.step)

    def _pooled(self) -> int:
        """The samples that can share one state, where noise hides all but visits many times as long."""
        lengths = events.runs(np.concatenate(self.paths))[1]
        return max(int(min(self.limit, np.quantile(lengths, RARE)) / POOLED), 1)

    def _resolution(self, dead: int) -> tuple[int, int]:
        """The stride at which to read the path, and the steps that a visit must last.

        Sampling misses a visit of u < stride samples with chance 1 - u / stride: as many in all as the
        idealisation misses, if the stride is twice its limit. Visits of two such steps are all found.
        """
        stride = max(round(2 * self.limit), -(-dead // MOST_STEPS), 1)
        return stride, max(2, -(-dead // stride))


_scores: Callable[..., ArrayLike] = eqx.filter_jit(Levels.scores)
