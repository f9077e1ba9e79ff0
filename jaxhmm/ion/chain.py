"""The model of a recording as NumPy arrays, which are cheap to take apart, and its hand-over to the library."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, cast

import jax
import numpy as np
from scipy import special

import jaxhmm as jh
from jaxhmm._utils.linear import product
from jaxhmm.backends.scan import Backend, Vouched
from jaxhmm.engine.lattice import Lattice
from jaxhmm.ion import events, starts
from jaxhmm.ion.emission import Levels, previous
from jaxhmm.ion.markov import SLOTS, equilibrium
from jaxhmm.models import running, tasks

SHORT = 2**19  # samples, beyond which that padding costs more than compiling
ITERATIONS = 4
EDGE = 0.6  # rise times on either side of a transition, after which a step is within 2% of its end
SKEWED = 0.85  # the spread on a level's far side, relative to its deviation, below which it is skewed
SKEW_SAMPLES = 100  # independent ones, with fewer of which that cannot be told
PER_LEVEL = ("mean", "deviation", "correlation")


class Chain(NamedTuple):
    """L levels with the fields of `Levels`, and K states that lie on them."""

    mean: np.ndarray  # (L,)
    deviation: np.ndarray  # (L,)
    correlation: np.ndarray  # (L,)
    transit: float
    width: float
    level: np.ndarray  # (K,) of each state
    transitions: np.ndarray  # (K, K)
    rise: float = 1.0  # the samples that a step takes

    @property
    def members(self) -> np.ndarray:
        """(K, L), 1 where a state lies on a level."""
        return np.eye(len(self.mean))[self.level]

    @property
    def occupancy(self) -> np.ndarray:
        """(L,) the levels' probabilities at equilibrium."""
        return equilibrium(self.transitions) @ self.members

    @property
    def edge(self) -> int:
        """The samples on either side of a transition that the filter keeps off their level."""
        return round(EDGE * self.rise) if self.rise > starts.FILTERED else 0

    @property
    def memory(self) -> np.ndarray:
        """(L,) the samples that hold as much as one independent sample of the noise."""
        memory = (1 + self.correlation) / (1 - self.correlation)
        return np.minimum(memory, self.rise) if self.rise > starts.FILTERED else memory

    def mirrored(self) -> Chain:
        """The chain of the negated current."""
        return self._replace(mean=-self.mean).take(np.arange(len(self.mean))[::-1])

    def stretched(self, size: int) -> Chain:
        """The chain of the samples, given this one of their means over blocks of `size`.

        It takes the noise as uncorrelated, so that a level is judged by its current.
        """
        if size == 1:
            return self
        stay = np.eye(len(self.level))
        return self._replace(
            correlation=np.zeros(len(self.mean)),
            transitions=stay + (self.transitions - stay) / size,
            rise=size * np.sqrt(max(self.rise**2 - 1, 1)),  # averaging over a block takes one block
        )

    def model(self, slots: int = 1) -> jh.HMM:
        """The HMM, started at equilibrium, with unreachable states added up to a multiple of `slots`."""
        extra = -len(self.level) % slots
        level = np.pad(self.level, (0, extra), "edge")
        mean, deviation, correlation = (getattr(self, name)[level] for name in PER_LEVEL)
        emissions = Levels(mean, deviation, correlation, self.transit, self.width, level.astype(np.int32))
        initial = equilibrium(self.transitions)
        return jh.HMM(np.pad(initial, (0, extra)), np.pad(self.transitions, (0, extra)), emissions)

    def _model_for(self, episodes: Sequence[np.ndarray]) -> jh.HMM:
        return self.model(SLOTS if sum(map(len, episodes)) <= SHORT else 1)

    def log_prob(self, episodes: Sequence[np.ndarray]) -> float:
        """The log-likelihood of all the episodes."""
        return sum(float(total) for total, _ in self._infer(episodes))

    def posterior(self, episodes: Sequence[np.ndarray]) -> np.ndarray:
        """The (T, L) probabilities of the levels, with the episodes end to end."""
        return np.concatenate([levels[:, : len(self.mean)] for _, levels in self._infer(episodes)])

    def _infer(self, episodes: Sequence[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
        """The states are summed inside the library's pieces. That bounds the memory, if an episode's stretches join."""
        model = self._model_for(episodes)
        levels = model.num_states if sum(map(len, episodes)) <= SHORT else len(self.mean)  # so that shapes are shared
        members = np.zeros((model.num_states, levels), np.float32)
        members[: len(self.level), : len(self.mean)] = self.members
        episodes = [y.astype(model.initial.dtype) for y in episodes]
        given = model.read(episodes, inputs=[previous(y) for y in episodes])
        return running.run(tasks.infer, model, given, backend(), jax.tree_util.Partial(_by_level, members))

    def expected(self, episodes: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The (T,) expected current and most probable level, with the episodes end to end."""
        posterior = self.posterior(episodes)
        return posterior @ self.mean.astype(posterior.dtype), posterior.argmax(1)

    def decode(self, episodes: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The most probable level of each sample."""
        if len(self.mean) == 1:
            return [np.zeros(len(y), int) for y in episodes]
        return np.split(self.posterior(episodes).argmax(1), np.cumsum([len(y) for y in episodes[:-1]], dtype=int))

    def refit(self, episodes: Sequence[np.ndarray], paths: Sequence[np.ndarray], rise: float) -> Chain:
        """The chain after a few iterations of EM, with its levels in rising order.

        Steps take `rise` samples, or more if those of `paths` do. The samples on their edges are kept from the
        estimates of current and noise: with them, the likeliest fit to brief openings is a level of half
        their height and enormous noise.
        """
        path = events.without_transits(np.concatenate(paths), round(2 * rise) if rise > starts.FILTERED else 0)
        rise = max(rise, events.step_time(np.concatenate(episodes), path, self.mean))
        gap = np.median(np.diff(self.mean)) if len(self.mean) > 1 else 0
        start = self._replace(rise=rise, width=np.hypot(1.5 * np.median(self.deviation), gap / 6))
        inputs = [previous(y, events.interior(path, start.edge)) for y, path in zip(episodes, paths, strict=True)]
        model = start._model_for(episodes)
        # Leaving out the edges can lower the likelihood, which a longer fit would take for a loss of precision.
        for _ in range(ITERATIONS):
            model = jh.fit_em(
                model,
                list(episodes),
                inputs=inputs,
                max_iterations=1,
                tolerance=None,
                frozen="initial",
                backend=backend(),
            ).model
        transitions = np.asarray(model.transitions, float)[: len(self.level), : len(self.level)]
        busiest = (self.members * equilibrium(transitions)[:, None] + self.members).argmax(0)
        fitted = start._replace(
            **{name: np.asarray(getattr(model.emissions, name), float)[busiest] for name in PER_LEVEL},
            transit=float(cast(Levels, model.emissions).transit),
            transitions=transitions,
        )
        return fitted.take(np.argsort(fitted.mean))

    def at_peaks(self, y: np.ndarray, path: np.ndarray) -> Chain:
        """The chain with each level moved to the peak of its samples, where unresolved events have skewed them.

        Events too brief for the filter only ever pull the current toward another level. They shift a level's mean and
        widen its noise, but leave its peak, and the side of the peak that faces away from them.
        """
        mean, deviation = self.mean.copy(), self.deviation.copy()
        if self.rise <= starts.FILTERED or len(mean) == 1:
            return self
        settled = events.interior(events.nearest(y, mean), self.edge) & ~np.isnan(y)
        for k in range(len(mean)):
            x = y[settled & (path == k)]
            if len(x) < SKEW_SAMPLES * self.rise:
                continue
            x = x[:: 1 + len(x) // 2**15]
            peak, spread = np.median(x), deviation[k]
            outward = -1 if k == 0 else 1 if k == len(mean) - 1 else np.sign(peak - x.mean()) or 1
            for _ in range(20):  # mean shift, with a window that narrows to the noise
                weights = np.exp(-0.5 * np.minimum((1.5 * (x - peak) / spread) ** 2, 100))
                peak = weights @ x / weights.sum()
                spread = max(np.median(abs(x - peak)[outward * (x - peak) >= 0]) / special.ndtri(0.75), starts.QUIETEST)
            if spread < SKEWED * deviation[k] and (outward * (peak - mean[k]) > 0):
                mean[k], deviation[k] = peak, spread
        return self._replace(mean=mean, deviation=deviation).take(np.argsort(mean))

    def take(self, levels: Sequence[int] | np.ndarray) -> Chain:
        """These levels alone, in this order. Every move between levels stays possible."""
        states = np.concatenate([np.flatnonzero(self.level == k) for k in levels])
        level = self.members[np.ix_(states, np.array(levels))].argmax(1)
        transitions = self.transitions[np.ix_(states, states)] + 1e-9 * (level[:, None] != level)
        transitions += 1e-9 * np.eye(len(level))
        return self._replace(
            **{name: getattr(self, name)[levels] for name in PER_LEVEL},
            level=level,
            transitions=transitions / transitions.sum(1, keepdims=True),
        )

    def merged(self, levels: Sequence[int] | np.ndarray) -> Chain:
        """The chain with one state on each of these levels, and the same flux at equilibrium."""
        names = np.where(np.isin(self.level, levels), -1, np.arange(len(self.level)))
        kept, index = np.unique(np.stack([self.level, names], 1), axis=0, return_inverse=True)
        groups = np.eye(len(kept))[index]
        flux = groups.T @ (equilibrium(self.transitions)[:, None] * self.transitions) @ groups
        return self._replace(level=kept[:, 0], transitions=flux / flux.sum(1, keepdims=True))

    def simplest(self, episodes: Sequence[np.ndarray]) -> Chain:
        """The chain without the second state of any level where BIC does not support it."""
        chain, log_prob = self, self.log_prob(episodes)
        price = len(self.mean) * np.log(sum(map(len, episodes)))
        for k in np.flatnonzero(self.members.sum(0) > 1):
            simpler = chain.merged([int(k)])
            if (found := simpler.log_prob(episodes)) > log_prob - price:
                chain, log_prob = simpler, found
        return chain


def _by_level(members: jax.Array, backend: Backend, lattice: Lattice) -> Vouched[tuple[jax.Array, jax.Array]]:
    found, exact = backend.posterior(lattice)
    assert found.states is not None
    return (found.log_prob, product("btk,kl->btl", found.states, members.astype(found.states.dtype))), exact


def backend() -> Literal["cpu", "auto"]:
    """An analysis makes a hundred passes over the data, so the CPU's tuned code is worth compiling at once."""
    return "cpu" if jax.default_backend() == "cpu" else "auto"
