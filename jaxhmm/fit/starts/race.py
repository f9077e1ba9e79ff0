"""A short race of EM between candidate starts, on the programs that the fit will need anyway."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxhmm import checks, frames, parameters
from jaxhmm.backends import Name
from jaxhmm.emissions import Mixture, probing
from jaxhmm.fit import restarts, steps
from jaxhmm.fit.coordinates import Chart
from jaxhmm.fit.dataset import Dataset, Impossible
from jaxhmm.fit.em import Climb
from jaxhmm.fit.frozen import free_mask
from jaxhmm.fit.starts import clusters
from jaxhmm.fit.starts.candidates import Guess, Guesser
from jaxhmm.models import Model, running, sharding
from jaxhmm.models.data import Batch

HEAT, FINAL = 2**12, 2**17  # positions on which all the candidates race, and then the best
PER_PARAMETER = 20  # positions that a heat needs
STRETCHES = 8  # into which an excerpt is spread over the data
WORK = 4e9  # multiplications that a race may take, within these bounds on its iterations:
FEWEST_ITERATIONS, MOST_ITERATIONS = 12, 240
HORIZON = 20  # iterations for which a candidate is credited with its present gain
CLOSE = 0.3  # nats that are not worth racing for
HOPELESS = 0.02  # nats for each observation, by which a late entrant may trail the leader
JITTER = 0.5  # natural units, by which parameters are moved at random
LEAST_PROBABILITY = 1e-4  # below which a start does not put one that its template has higher


def joined(template: Model, given: Batch | list[Batch]) -> Batch:
    """All the data as one sequence on the host."""
    if not isinstance(given, list):
        given = sharding.to_host(given)
        rank = given.y.ndim - len(template.emissions.event_shape)
        within = np.broadcast_to(~checks.in_padding(given.lengths, given.y.shape[rank - 1]), given.y.shape[:rank])
        given = [given.map_positions(lambda x: x[within])._replace(lengths=None)]
    if not any(len(x.y) for x in given):
        raise ValueError("y holds no observations to fit: it is empty")
    return jax.tree.map(lambda *x: np.concatenate(x), *given)


def run(
    template: Model, data: Batch, rng: np.random.Generator, count: int, ordered: bool, backend: Name
) -> tuple[list[Model], np.ndarray]:
    """The winner and `count - 1` other candidates, and the winner's likeliest state at each position of an excerpt.

    If `ordered`, the winner's states are numbered by the mean of the first coordinate.
    """
    size = max(HEAT, PER_PARAMETER * sum(x.size for x in parameters.floats(template)))
    try:
        final = heat = Course(template, _excerpt(data, FINAL), rng, backend)
    except NotImplementedError:  # a family without an M-step
        dataset = _dataset(template, _excerpt(data, HEAT), backend)
        sticky = template.replace(
            transitions=0.9 * np.eye(template.num_states) + 0.1 * np.asarray(template.transitions)
        )
        with dataset.scope():
            return [frames.release(_jittered(sticky, dataset, rng)) for _ in range(count)], np.zeros(0, int)
    if len(data.y) > 2 * size:
        heat = Course(template, _excerpt(data, size), rng, backend, final.dataset.dtype)

    with final.dataset.scope():
        leader = heat.race(heat.guesser.varied())
        leader = heat.race(heat.guesser.regrouped(*heat.look(leader.model)), leader)
        if final is not heat:
            leader = final.race([], final.enter(heat.finished(leader.model)))
            late = itertools.chain(final.guesser.slow(), final.guesser.regrouped(*final.look(leader.model), splits=0))
            leader = final.race(late, leader, HOPELESS)
        winner, (posterior, _) = leader.model, final.look(leader.model)
        order = np.argsort(final.first @ posterior / np.maximum(posterior.sum(0), 1e-30), kind="stable")
        if ordered and not final.latent and (np.diff(order) < 0).any():
            moves = np.asarray(leader.totals.counts.log_transitions)[np.ix_(order, order)]
            winner, posterior = final.fitted(Guess(posterior[:, order], moves), softened=False), posterior[:, order]
        others = itertools.chain.from_iterable(final.guesser.varied() for _ in itertools.count())
        models = [winner, *map(final.fitted, itertools.islice(others, 1, count))]
        return list(map(final.finished, models)), posterior.argmax(1)


class Course:
    """One sequence to race on. Use it inside its dataset's scope."""

    def __init__(self, template: Model, data: Batch, rng: np.random.Generator, backend: Name, dtype: Any = None):
        self.template, self.data, self.rng = template, data, rng
        family, states = template.emissions, template.num_states
        self.latent = not probing.is_built_in(family) or any(isinstance(x, Mixture) for x in parameters.parts(family))
        work = len(data.y) * (sum(x.size for x in parameters.floats(template)) + 32 * states)
        self.iterations = int(np.clip(WORK // (16 * work), FEWEST_ITERATIONS, MOST_ITERATIONS))

        dataset = _dataset(template, data, backend)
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
            best = max(field, key=_standing)
            trailing = _standing(best)[1] - hopeless * self.dataset.count - HORIZON
            field = [x for x in field if _standing(x)[1] >= trailing and _prospect(x) >= _standing(best)] or [best]
            hopeful = max(field, key=_prospect)
            if len(field) == 1 or _prospect(hopeful) < (_standing(best)[0], _standing(best)[1] + CLOSE):
                break
            _advance(hopeful)
        best = max(field, key=_standing)
        if not best.watch.log_probs:
            best.iterate(0)  # which says why the data are impossible
        return best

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
        lattice, _, found = running.counts(self._backend, model, self._batch, self._effort)
        return self._crop(found.states), self._crop(lattice.scores.emissions)

    def finished(self, model: Model) -> Model:
        """The model for the user. The race saw only some data, so it must not rule out what the template allows."""

        def keep(rule: Any, old: np.ndarray, new: np.ndarray) -> np.ndarray:
            return rule.keep_possible(old, new, min(LEAST_PROBABILITY, 1 / len(self.data.y)), True)

        template = parameters.cast(self.template, self.dataset.dtype)
        return parameters.map_parameters(keep, *jax.device_get((template, frames.release(model))))

    def _set(self, dataset: Dataset) -> tuple[Model, np.ndarray]:
        """Take up a dataset. Returns the identical states that fit it, and whether they are at their floor."""
        self.dataset, states = dataset, self.template.num_states
        with dataset.scope():
            start = parameters.cast(self.template, dataset.dtype)
            self._free = free_mask(start, ())
            self._base = Climb(*frames.anchor(start, self._free, *dataset.frames), dataset, None, None)
            _, self._backend, (piece,) = dataset.plan(start, next(dataset.groups()))
            self._batch = piece.batch
            self._effort = dataset.effort = self._backend.effort(start.job(*piece.batch.y.shape[:2]))
            lattice, self._dynamics, self._found = running.counts(
                self._backend, self._base.model, self._batch, self._effort
            )
            self._possible = self._crop(lattice.scores.emissions) > -np.inf
            pooled, collapsed = self._maximise(
                Guess(np.ones((len(self.data.y), states)), np.ones((states, states))), False
            )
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
            climb.model = _jittered(self.template, self.dataset, self.rng)
        for _ in range(5 if self.latent else 1):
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
            scores = self._crop(running.prepare(model, self._batch, effort=self._effort)[0].scores.emissions)
            found.append(np.where(np.isfinite(scores), scores, 0))
        scores = np.hstack(found)[:, :8]
        return clusters.standardise(clusters.ranks(scores - scores.mean(1, keepdims=True)))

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
    return sound, reached + HORIZON * max(log_probs[-1] - log_probs[-2], 0)


def _jittered(model: Model, dataset: Dataset, rng: np.random.Generator) -> Model:
    chart = Chart.around(model, dataset, (), None)
    offsets = jax.tree.map(lambda x: (JITTER * rng.standard_normal(x.shape)).astype(x.dtype), chart.zeros())
    return chart.origin.edit(emissions=chart.at(offsets)[0].emissions)


def _excerpt(data: Batch, size: int) -> Batch:
    """Up to `size` positions, in stretches spread over the data."""
    if len(data.y) <= size:
        return data
    firsts = np.linspace(0, len(data.y) - size // STRETCHES, STRETCHES).astype(int)
    return data.map_positions(lambda x: x[np.add.outer(firsts, np.arange(size // STRETCHES)).ravel()])


def _dataset(template: Model, data: Batch, backend: Name) -> Dataset:
    return Dataset(template, data.y, None, data.inputs, data.allowed, backend)
