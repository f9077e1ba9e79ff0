"""One sequence on which candidate starts race by EM, with the programs that the fit will need anyway."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxhmm import frames, parameters, scoring
from jaxhmm._utils import checks
from jaxhmm.backends import Name
from jaxhmm.backends.transforms import exactly
from jaxhmm.emissions import Mixture, probing
from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.engine.lattice import Expected, Lattice
from jaxhmm.fit import restarts, steps
from jaxhmm.fit.coordinates import Chart
from jaxhmm.fit.dataset import Dataset, Impossible
from jaxhmm.fit.em import Climb
from jaxhmm.fit.frozen import free_mask
from jaxhmm.fit.starts import clusters
from jaxhmm.fit.starts.candidates import Guess, Guesser
from jaxhmm.models import Model, running
from jaxhmm.models.data import Batch

WORK = 4e9  # multiplications that a race may take, within these bounds on its iterations:
FEWEST_ITERATIONS, MOST_ITERATIONS = 12, 240
HORIZON = 20  # the most iterations for which a candidate is credited with its present gain
DOUBT = 2  # by this it may outdo what its shrinking gains promise
CLOSE = 0.3  # nats that are not worth racing for
DISTINCT = 0.1  # nats for each observation, by which states that an excerpt can tell apart beat identical ones
LONG_STAY = 64  # steps, beyond which an excerpt holds too few visits
SURPRISES = 1, 16, 256  # lengths of the stretches in which the rest of the data are compared with the excerpt
JITTER = 0.5  # natural units, by which parameters are moved at random
LEAST_PROBABILITY = 1e-4  # below which a start does not put one that its template has higher


class Course:
    """One sequence to race on. Use it inside its dataset's scope."""

    def __init__(self, template: Model, data: Batch, rng: np.random.Generator, backend: Name, dtype: Any = None):
        self.template, self.data, self.rng = template, data, rng
        family, states = template.emissions, template.num_states
        self.latent = not probing.is_built_in(family) or any(isinstance(x, Mixture) for x in parameters.parts(family))
        work = len(data.y) * (sum(x.size for x in parameters.floats(template)) + 32 * states)
        self.iterations = int(np.clip(WORK // (16 * work), FEWEST_ITERATIONS, MOST_ITERATIONS))

        dataset = dataset_of(template, data, backend)
        pooled, collapsed = self._set(dataset.in_float64 if dtype == np.float64 else dataset)
        if dtype is None and restarts.is_strained(pooled, collapsed, self.dataset):
            self._set(dataset.in_float64)
        values = clusters.standardise(np.where(family.is_missing(data.y), np.nan, data.y).reshape(len(data.y), -1))
        with self.dataset.scope():
            contrasts = self._contrasts()
        self.first = values[:, 0]
        self.guesser = Guesser(values if family.clustered else contrasts, contrasts, states, data.allowed, rng)

    def race(self, guesses: Iterable[Guess], leader: Climb | None = None, hopeless: float = math.inf) -> Climb:
        """Always iterate the candidate that could end highest, until none could pass the leader or time is up."""
        field = [] if leader is None else [leader]
        for guess in itertools.islice(guesses, self.iterations // 4):
            field.append(self.enter(self.fitted(guess)))
        for _ in range(self.iterations):
            sound, best = max(map(_standing, field))
            trailing = best - hopeless * self.dataset.count - HORIZON
            field = [x for x in field if _standing(x)[1] >= trailing and _prospect(x) >= (sound, best)]
            hopeful = max(field, key=_prospect)
            if len(field) == 1 or _prospect(hopeful) < (sound, best + CLOSE):
                break
            _advance(hopeful)
        winner = max(field, key=_standing)
        if not winner.watch.log_probs:
            winner.iterate(0)  # which says why the data are impossible
        return winner

    def enter(self, model: Model) -> Climb:
        """A climb that has taken its first iteration."""
        model = frames.release(parameters.cast(model, self.dataset.dtype))
        climb = Climb(*frames.anchor(model, self._free, *self.dataset.frames), self.dataset, None, None)
        _advance(climb)
        return climb

    def fitted(self, guess: Guess, softened: bool = True) -> Model:
        """The M-step from a guess. Softened, each state gets a little of all the data, and each move some chance."""
        return self._maximise(guess, softened)[0]

    def look(self, model: Model) -> tuple[np.ndarray, np.ndarray]:
        """The (N, K) posteriors and scores under a model."""
        lattice, _, found = self._counts(model)
        return self._crop(found.states), self._crop(lattice.scores.emissions)

    def doubts(self, leader: Climb, data: Batch) -> list[int] | None:
        """None if this excerpt speaks for all the `data`. Otherwise, any places that the leader explains far worse.

        It cannot speak for states that barely differ, nor for stays that are long beside its stretches.
        """
        gain = (_standing(leader)[1] - self._pooled_log_prob) / self.dataset.count
        slow = np.diagonal(leader.model.transitions).max() > 1 - 1 / LONG_STAY
        own, everywhere = (self._best_scores(leader.model, x) for x in (self.data, data))
        places = []
        for width in SURPRISES:
            usual, blocks = (x[: len(x) // width * width].reshape(-1, width).mean(1) for x in (own, everywhere))
            if blocks.min() < usual.min() - (np.median(usual) - usual.min()) - 3 * usual.std():
                places.append(int(blocks.argmin()) * width)
        return places if places or slow or gain < DISTINCT else None

    def finished(self, model: Model) -> Model:
        """The model for the user. The race saw only some data, so it must not rule out what the template allows."""

        def keep(rule: Any, old: np.ndarray, new: np.ndarray) -> np.ndarray:
            return rule.keep_possible(old, new, min(LEAST_PROBABILITY, 1 / len(self.data.y)), True)

        return frames.release(parameters.map_parameters(keep, *jax.device_get((self._base.model, model))))

    def _set(self, dataset: Dataset) -> tuple[Model, np.ndarray]:
        """Take up a dataset. Returns the identical states that fit it, and whether they are at their floor."""
        self.dataset, states = dataset, self.template.num_states
        with dataset.scope():
            start = parameters.cast(self.template, dataset.dtype)
            self._free = free_mask(start, ())
            self._base = Climb(*frames.anchor(start, self._free, *dataset.frames), dataset, None, None)
            self._base.rehearse()
            _, self._backend, (piece,) = dataset.plan(start, next(dataset.groups()))
            self._batch = piece.batch
            job = start.job(*piece.batch.y.shape[:2])
            self._effort, dataset.effort = self._backend.effort(job), running.parameter_effort(self._backend, job)
            lattice, self._dynamics, self._found = self._counts(self._base.model)
            self._possible = self._crop(lattice.scores.emissions) > -np.inf
            pooled, collapsed = self._maximise(
                Guess(np.ones((len(self.data.y), states)), np.ones((states, states))), False
            )
            self._pooled_log_prob = self._scores(pooled).max(1).sum()
            return frames.release(pooled), collapsed

    def _maximise(self, guess: Guess, softened: bool) -> tuple[Model, np.ndarray]:
        """The guess takes the place of what a back end would find, so the fit's own programs do the work."""
        weights, moves = guess
        if softened:
            weights, moves = weights + (0.01 * weights.sum(0) + 0.5) / len(weights), moves + 1 / len(moves)
        states: Any = np.zeros_like(self._found.states)
        states[0, : len(weights), : len(moves)] = np.where(self._possible, weights, 0)
        climb = Climb(self._base.model, self._base.free, self.dataset, None, None)
        if self.latent:  # a mixture's components must be set apart, and then settle
            climb.model = jittered(self.template, self.dataset, self.rng)
        for _ in range(5 if self.latent or scoring.may_overshoot(climb.model) else 1):
            totals = steps.totals(
                climb.model, self._batch, self._dynamics, self._found._replace(states=states), effort=self._effort
            )
            own = np.ones(len(moves), states.dtype), moves.astype(states.dtype)
            counts = eqx.tree_at(lambda x: (x.log_initial, x.log_transitions), totals.counts, own)
            climb.model, collapsed, _, _ = climb.maximise(totals._replace(counts=counts))
        return climb.model, collapsed

    def _contrasts(self) -> np.ndarray:
        """Scores under states that are fitted to short stretches, less their mean. Any difference shows in those."""
        length, states, found = len(self.data.y), self.template.num_states, []
        width = int(np.clip(8 * sum(x.size for x in parameters.floats(self.template.emissions)) // states, 1, length))
        for _ in range(-(-6 // states)):
            weights = np.zeros((length, states))
            for state, start in enumerate(self.rng.integers(length - width + 1, size=states)):
                weights[start : start + width, state] = 1
            model = self.fitted(Guess(weights + width / length / 4, np.ones((states, states))), softened=False)
            scores = self._scores(model)
            found.append(np.where(np.isfinite(scores), scores, 0))
        scores = np.hstack(found)[:, :8]
        return clusters.standardise(clusters.ranks(scores - scores.mean(1, keepdims=True)))

    def _counts(self, model: Model) -> tuple[Lattice, Dynamics, Expected]:
        job = model.job(*self._batch.y.shape[:2])
        return exactly(lambda backend: running.counts(backend, model, self._batch), self._backend, job)

    def _scores(self, model: Model) -> np.ndarray:
        return self._crop(running.prepare(self._backend, model, self._batch)[0].scores.emissions)

    def _best_scores(self, model: Model, data: Batch) -> np.ndarray:
        """(N,) the score of the state that suits each position best, in pieces of the shape that is compiled."""
        size, found = self._batch.y.shape[1], []
        for first in range(0, len(data.y), size):
            part = parameters.cast(
                jax.tree.map(operator.itemgetter((None, slice(first, first + size))), data), self.dataset.dtype
            )
            count = part.y.shape[1]
            part = part.map_positions(lambda x: checks.grow(x, 1, size))._replace(lengths=np.array([count], np.int32))
            scores = np.asarray(running.prepare(self._backend, model, part)[0].scores.emissions)[0, :count]
            found.append(functools.reduce(np.maximum, scores.T))
        best = np.concatenate(found).clip(-1e6)
        return np.where(best == 0, np.median(best[:size]), best)  # a missing observation scores 0

    def _crop(self, x: Any) -> np.ndarray:
        return np.asarray(x)[0, : len(self.data.y), : self.template.num_states]


def _advance(climb: Climb) -> None:
    try:
        climb.iterate(0)
    except Impossible:
        climb.watch.log_probs.clear()


def _standing(climb: Climb) -> tuple[bool, float]:
    """As among fits, one in which no state has collapsed is ahead of any in which one has."""
    return (not climb.collapsed.any(), climb.watch.log_probs[-1]) if climb.watch.log_probs else (False, -math.inf)


def _prospect(climb: Climb) -> tuple[bool, float]:
    sound, reached = _standing(climb)
    log_probs = climb.watch.log_probs
    if len(log_probs) < 3:
        return sound, math.inf if log_probs else reached
    before, gain = max(log_probs[-2] - log_probs[-3], 0), max(log_probs[-1] - log_probs[-2], 0)
    more = gain / (before - gain) if before > gain else math.inf  # gains to come, if they go on shrinking like that
    return sound, reached + gain * min(DOUBT * more, HORIZON)


def jittered(model: Model, dataset: Dataset, rng: np.random.Generator) -> Model:
    chart = Chart.around(model, dataset, (), None)
    offsets = jax.tree.map(lambda x: (JITTER * rng.standard_normal(x.shape)).astype(x.dtype), chart.zeros())
    return chart.origin.edit(emissions=chart.at(offsets)[0].emissions)


def dataset_of(template: Model, data: Batch, backend: Name) -> Dataset:
    return Dataset(template, data.y, None, data.inputs, data.allowed, backend)
