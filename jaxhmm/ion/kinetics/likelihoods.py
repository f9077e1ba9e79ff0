"""A record as data for the library's fitter, with the function that takes a scheme's rates to their HMM."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxhmm as jh
from jaxhmm._utils.linear import product
from jaxhmm.backends import Name
from jaxhmm.constraints import POSITIVE
from jaxhmm.engine import logspace
from jaxhmm.ion import chain, markov
from jaxhmm.ion.kinetics.missed import TINY, Partition, Table
from jaxhmm.ion.kinetics.visits import Visits
from jaxhmm.parameters import Parameter, parameter

GOING_ON, AT_EQUILIBRIUM, AFTER_GAP = range(3)  # how a visit begins
FIELDS = 5  # that describe a visit
MOST_STEPS = 2**12 - 1  # of an HMM of visits. Records of any length then share one short scan

Scaled = tuple[Array, Array]  # matrices, and the logarithms of the factors taken out of them


class Likelihood(NamedTuple):
    """`model` takes (P,) rates. It is a module, so that other data of the same size share its compiled programs."""

    model: Callable[[Array], jh.HMM]
    y: list[np.ndarray]
    inputs: list[np.ndarray] | None
    backend: Name


class Scored(jh.emissions.Emission):
    """Observations that are already the log-densities of L levels."""

    members: np.ndarray  # (K, L) booleans: the level of each state

    @property
    def num_states(self) -> int:
        return self.members.shape[0]

    @property
    def event_shape(self) -> tuple[int]:
        return self.members.shape[1:]

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return y[:, self.members.argmax(1)]

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        raise NotImplementedError("scores cannot be sampled")


class Apparent(jh.transitions.Transition):
    """The weights of going from the state in which one apparent visit begins to the state in which a later one does.

    They are densities, so their rows do not sum to 1. A step spans several visits, and its inputs have five numbers for
    each: its record from 1, or 0 for padding; how it begins; and its level, outcome and time, as a `Table` takes them.

    Attributes:
        rates: (P,).
        basis: (R, P, K, K) whose sum, weighted by the rates, is each record's generator per step.
        critical: (R,) the time that a gap between bursts outlasts, or None.
        span: The most visits in a step.
    """

    rates: Parameter = parameter(POSITIVE)
    basis: np.ndarray
    partition: Partition
    critical: np.ndarray | None
    span: int = eqx.field(static=True)

    @property
    def num_states(self) -> int:
        return self.partition.own.shape[1]

    @property
    def num_inputs(self) -> int:
        return FIELDS * self.span

    def log_matrices(self, inputs: Array) -> Array:
        generators = product("p,rpkm->rkm", self.rates, self.basis)
        table = jax.vmap(lambda x: self.partition.table(x, tails=self.critical is not None))(generators)
        starts, identity = self._starts(generators, table), jnp.eye(self.num_states)[None]

        def multiply(so_far: Scaled, visits: Array) -> Scaled:
            number, beginning, level, outcome = visits[:, :-1].astype(int).T
            matrices, scale = table.at((number - 1, level), outcome, visits[:, -1])
            matrices *= starts[beginning, number - 1, level][:, :, None]
            matrices = jnp.where((number > 0)[:, None, None], matrices, identity)
            matrices = product("nij,njk->nik", so_far[0], matrices)
            size = lax.stop_gradient(abs(matrices).sum((1, 2)) + TINY)
            return matrices / size[:, None, None], so_far[1] + jnp.where(number > 0, scale, 0) + jnp.log(size)

        @jax.checkpoint
        def step(so_far: Scaled, visits: Array) -> tuple[Scaled, None]:
            return lax.cond(visits[:, 0].any(), multiply, lambda same, _: same, so_far, visits), None

        start = jnp.repeat(identity, len(inputs), 0), jnp.zeros(len(inputs))
        matrices, scale = lax.scan(step, start, inputs.reshape(len(inputs), self.span, FIELDS).swapaxes(0, 1))[0]
        return logspace.log(jnp.where(matrices > TINY, matrices, 0)) + scale[:, None, None]

    def _starts(self, generators: Array, table: Table) -> Array:
        """(ways to begin, R, L, J) weights. A segment starts from a uniform distribution, which these undo."""
        shares = product("rk,ljk->rlj", jax.vmap(markov.stationary)(generators), self.partition.own)
        found = [shares / shares.sum(2, keepdims=True)]
        if self.critical is not None:
            # Colquhoun, Hawkes and Srodzinski 1996: all that is known of the last closure is that it was long.
            found.append(jax.vmap(Table.after)(table, jnp.asarray(self.critical)))
        return jnp.stack([jnp.ones_like(shares), *(self.num_states * x for x in found)])


def of_samples(scores: list[np.ndarray], level: np.ndarray, basis: np.ndarray) -> Likelihood:
    """From each episode's (T, L) log-densities, for states on the (K,) levels and a (P, K, K) basis per sample."""
    members = level[:, None] == np.arange(scores[0].shape[1])
    return Likelihood(
        eqx.Partial(_of_samples, basis, members), [x.astype(float) for x in scores], None, chain.backend()
    )


def of_visits(
    records: Sequence[Visits], level: np.ndarray, basis: np.ndarray, critical: np.ndarray | None = None, room: int = 0
) -> Likelihood:
    """The likelihood of the apparent visits, as a density in seconds unless the records go sample by sample.

    Args:
        level, basis: The (K,) levels of the states, and a (R, P, K, K) basis per second.
        critical: (R,) times. Of a longer closure, only that it outlasts its record's counts.
        room: As many visits as this take the same compiled programs.
    """
    count, units = level.max() + 1, np.array([x.unit for x in records])
    gaps = np.full(len(records), np.nan) if critical is None else critical
    rows = np.concatenate([_describe(x, i + 1, count, gaps[i]) for i, x in enumerate(records)])
    inputs = _packed(rows, room)
    scores = np.zeros((len(inputs), 1))
    if not records[0].least:  # from densities per step to densities per second
        number, _, _, outcome, _ = rows.T
        scores[0] = -np.log(units)[number[outcome < count].astype(int) - 1].sum()
    if critical is not None:
        critical = (np.minimum(gaps, [x.duration.max() for x in records]) - [x.shortest for x in records]) / units
    partition, span = Partition.of(level, records[0].least), inputs.shape[1] // FIELDS
    model = eqx.Partial(_of_visits, basis * units[:, None, None, None], partition, critical, span)
    return Likelihood(model, [scores], [inputs], "scan")


def _packed(rows: np.ndarray, room: int) -> np.ndarray:
    """Consecutive visits side by side, in at most `MOST_STEPS` steps and an empty last one.

    The width is padded to a power of two that would hold `room` visits.
    """
    used, span = math.ceil(len(rows) / MOST_STEPS), 1 << ((max(len(rows), room) - 1) // MOST_STEPS).bit_length()
    steps = math.ceil(len(rows) / used) + 1
    packed = np.pad(rows, ((0, steps * used - len(rows)), (0, 0))).reshape(steps, -1)
    return np.pad(packed, ((0, 0), (0, FIELDS * (span - used))))


def _describe(visits: Visits, number: int, levels: int, critical: float) -> np.ndarray:
    """A row of the inputs of `Apparent` for each visit. `critical` is NaN unless the bursts alone count."""
    outcome = np.where(visits.last, levels, np.roll(visits.level, -1))
    beginning, seconds = np.where(visits.first, AT_EQUILIBRIUM, GOING_ON), visits.duration - visits.shortest
    gap = (visits.level == 0) & (visits.duration > critical)
    outcome[gap], seconds[gap] = levels, np.minimum(np.where(visits.last, seconds, np.inf), critical)[gap]
    # How long a first closure lasts depends on the number of channels, even if it ends within the critical time.
    dropped = visits.first & (visits.level == 0) & ~np.isnan(critical)
    beginning[np.roll(dropped, 1)] = AT_EQUILIBRIUM
    beginning[np.roll(gap, 1) & ~visits.first] = AFTER_GAP
    steps = np.maximum(seconds, 0) / visits.unit
    return np.stack([np.full(len(steps), number), beginning, visits.level, outcome, steps], 1)[~dropped]


def _of_samples(basis: np.ndarray, members: np.ndarray, rates: Array) -> jh.HMM:
    return jh.HMM("stationary", markov.sampled(product("p,pkm->km", rates, basis)), Scored(members))


def _of_visits(basis: np.ndarray, partition: Partition, critical: np.ndarray | None, span: int, rates: Array) -> jh.HMM:
    moves = Apparent(rates, basis, partition, critical, span)
    return jh.HMM(np.full(moves.num_states, 1 / moves.num_states), moves, Scored(np.ones((moves.num_states, 1), bool)))
