"""The E-step of online EM (Cappé 2011): a filter, and the expected statistics given each state that it may be in.

With the step size gamma, the sufficient statistics s, and the backward kernel r(i | k) = P(X_t-1 = i | X_t = k, y):

    phi_t(k) ~ sum_i phi_t-1(i) q(i, k) g(k, y_t)
    rho_t(k) = sum_i (gamma_t s(i, k, y_t) + (1 - gamma_t) rho_t-1(i)) r(i | k)

The M-step is that of batch EM, on the summary sum_k rho_t(k) phi_t(k).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm.backends.loops import PLAIN, Loops, same
from jaxhmm.emissions import Emission
from jaxhmm.engine import logspace
from jaxhmm.fit.online.processes import Process
from jaxhmm.fit.online.schedule import Plan
from jaxhmm.fit.steps import emission_totals
from jaxhmm.models import Model, positions
from jaxhmm.models.data import Batch


class Sums(NamedTuple):
    """Running averages of statistics."""

    moves: Any
    weight: Array
    statistics: Any


class Stream(NamedTuple):
    """All that is kept of one stream's past."""

    belief: Any  # phi, in the process's own form
    started: Array
    sums: Sums  # rho: given each position, along their first axes
    newest: Array  # the weight of the last observation in the sums
    mean: Array
    spread: Array


class Evidence(NamedTuple):
    """An observation's probability. Its logarithm is quicker to take for a whole chunk, after the scan."""

    factor: Array
    log_scale: Array

    def log(self) -> Array:
        return logspace.log(self.factor) + self.log_scale


def start(model: Model, process: Process, like: Batch, window: Array | None) -> Stream:
    """An empty stream, whose observations will have the shapes of the one in `like`.

    With a stationary `window`, the process is taken to have been running already.
    """
    dtype, belief, no = model.initial.dtype, process.start(window), jnp.array(False)

    def fresh() -> Sums:
        moves = process.step(PLAIN, belief, no, model.initial, process.predict(PLAIN, belief, no)).moves
        return Sums(moves, *_emitted(model.emissions, like, no, process.filter(PLAIN, belief).shape))

    sums = jax.tree.map(lambda x: jnp.zeros(x.shape, dtype), jax.eval_shape(fresh))
    zero = jnp.zeros(model.emissions.event_shape, dtype)
    return Stream(belief, jnp.array(window is not None), sums, jnp.zeros((), dtype), zero, zero)


def advance(
    loops: Loops, model: Model, process: Process, stream: Stream, now: Batch, active: Array, plan: Plan, prediction: Any
) -> tuple[Stream, Evidence]:
    """Take in one observation, unless it is padding, which is not `active`. `now` has N = 1."""
    scores = positions.flat_scores(model.emissions, now)[0]
    step = process.step(loops, stream.belief, stream.started, scores, prediction)

    def blend(rho: Array, s: Array) -> Array:
        carried = jnp.where(active, process.carry(loops, step.kernel, rho), rho)
        return carried + plan.step_size * (s - carried)

    moves = jax.tree.map(lambda x: jnp.where(active, x, 0), step.moves)
    fresh = Sums(
        moves, *_emitted(model.emissions, now, active & (step.peak != -jnp.inf), stream.sums.weight.shape[:-1])
    )
    deviation = jnp.where(active, deviations(model.emissions, now.y, stream.mean)[0], 0)
    after = Stream(
        jax.tree.map(lambda new, old: jnp.where(active, new, old), step.belief, stream.belief),
        stream.started | active,
        jax.tree.map(blend, stream.sums, fresh),
        jnp.where(active, plan.step_size, (1 - plan.step_size) * stream.newest),
        stream.mean + plan.uniform * deviation,
        (1 - plan.uniform) * (stream.spread + plan.uniform * deviation**2),
    )
    # A maximum may pass over a NaN score, but this sum does not.
    poison = jnp.where(jnp.isnan(loops.sum(same, scores)), jnp.nan, step.peak)
    return after, Evidence(jnp.where(active, step.evidence, 1), jnp.where(active, poison, 0))


def deviations(emissions: Emission, y: Array, mean: Array) -> Array:
    """(N, *event) the observations less `mean`, and 0 where they are missing."""
    newest = y[:, -1] if emissions.lags else y
    return jnp.where(emissions.is_missing(newest), 0, newest - mean[None])


class Summary(NamedTuple):
    """What the M-step needs of a stream. Those of several streams add up."""

    sums: Sums  # given the observations so far
    unfinished: Array  # the weight of the segment that is still open
    spread: Array
    newest: Array


def summarise(loops: Loops, process: Process, stream: Stream) -> Summary:
    phi = process.filter(loops, stream.belief)

    def expect(sums: Array) -> Array:
        return loops.sum(jnp.multiply, sums.reshape(phi.size, *sums.shape[phi.ndim :]), phi.ravel())

    return Summary(jax.tree.map(expect, stream.sums), stream.newest * phi, stream.spread, stream.newest)


def rebase(old: Emission, new: Emission, stream: Stream) -> Stream:
    """The stream, with its statistics relative to `new` parameters."""
    convert: Callable[..., Any] = lambda weight, statistics: old.rebase(weight, statistics, new)  # noqa: E731
    for _ in stream.sums.weight.shape[:-1]:
        convert = jax.vmap(convert)
    return stream._replace(sums=stream.sums._replace(statistics=convert(*stream.sums[1:])))


def _emitted(emissions: Emission, now: Batch, used: Array, cells: tuple[int, ...]) -> Any:
    """The observation's weight and statistics, given each position."""
    certain = np.eye(cells[-1], dtype=now.y.dtype)[:, None]
    totals = jax.vmap(lambda weights: emission_totals(emissions, now, weights))(certain)
    return jax.tree.map(lambda x: jnp.broadcast_to(jnp.where(used, x, 0), cells + x.shape[1:]), totals)
