"""The rounds of the race between candidate starts: a heat on an excerpt, and a final if that leaves doubts."""

import itertools
from collections.abc import Iterable

import jax
import numpy as np

from jaxhmm import frames, parameters
from jaxhmm._utils import checks
from jaxhmm.backends import Name
from jaxhmm.fit.starts.course import FEWEST_ITERATIONS, Course, dataset_of, jittered
from jaxhmm.models import Model, sharding
from jaxhmm.models.data import Batch

HEAT, FINAL = 2**12, 2**17  # positions on which all the candidates race, and then the best
PER_PARAMETER = 20  # positions that a heat needs
STRETCHES = 8  # into which an excerpt is spread over the data
WORTH_REPEATING = 5  # nats that a regrouping must gain to be followed by another
HOPELESS = 0.02  # nats for each observation, by which a late entrant may trail the leader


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
        course = Course(template, _excerpt(data, size if len(data.y) > 2 * size else FINAL), rng, backend)
    except NotImplementedError:
        return _unfitted(template, data, rng, count, backend), np.zeros(0, int)

    with course.dataset.scope():
        leader = course.race(course.guesser.varied())
        for _ in range(template.num_states if course.iterations > FEWEST_ITERATIONS else 1):
            before = leader.watch.log_probs[-1]
            leader = course.race(course.guesser.regrouped(*course.look(leader.model)), leader)
            if leader.watch.log_probs[-1] < before + WORTH_REPEATING:
                break
        if len(course.data.y) < min(len(data.y), FINAL) and (doubts := course.doubts(leader, data)) is not None:
            start = course.finished(leader.model)
            course = Course(template, _excerpt(data, FINAL, doubts), rng, backend, course.dataset.dtype)
            leader = course.enter(start)
            late = itertools.chain(
                course.guesser.slow(), course.guesser.regrouped(*course.look(leader.model), splits=0)
            )
            leader = course.race(late, leader, HOPELESS)
        winner, (posterior, _) = leader.model, course.look(leader.model)
        order = np.argsort(course.first @ posterior / np.maximum(posterior.sum(0), 1e-30), kind="stable")
        others = itertools.chain.from_iterable(course.guesser.varied() for _ in itertools.count())
        models = list(map(course.finished, [winner, *map(course.fitted, itertools.islice(others, 1, count))]))
        if ordered:
            models[0], posterior = jax.device_get(models[0]).reordered(order), posterior[:, order]
        return models, posterior.argmax(1)


def _unfitted(template: Model, data: Batch, rng: np.random.Generator, count: int, backend: Name) -> list[Model]:
    """A family without an M-step gets only random moves from its template."""
    dataset, moves = dataset_of(template, _excerpt(data, HEAT), backend), np.asarray(template.transitions)
    sticky = template.replace(transitions=0.9 * np.eye(len(moves)) + 0.1 * moves)
    with dataset.scope():
        return [frames.release(jittered(sticky, dataset, rng)) for _ in range(count)]


def _excerpt(data: Batch, size: int, including: Iterable[int] = ()) -> Batch:
    """Up to `size` positions, in stretches spread over the data. The nearest is moved to each place `including`."""
    if len(data.y) <= size:
        return data
    length = size // STRETCHES
    firsts = np.linspace(0, len(data.y) - length, STRETCHES).astype(int)
    for place in including:
        firsts[abs(firsts - place).argmin()] = np.clip(place - length // 2, 0, len(data.y) - length)
    return data.map_positions(lambda x: x[np.add.outer(firsts, np.arange(length)).ravel()])
