"""The distribution of apparent visits, when those under a dead time τ are missed (Hawkes, Jalali and Colquhoun 1990).

A level appears once the channel has been on it for τ, and stays until another level appears. Split the generator into
D, the part within levels, and J, the jumps between them. Let x(t) be the chance of each state, t seconds after a level
appeared, with no other having appeared since, and f(t) = x(t) J the flow into the states of the other levels. What
entered one τ ago and has not left it is the next level to appear:

    x'(t) = x(t) (D + J) - g(t)        g(t) = f(t - τ) exp(D τ)

So g(t) is the density of an apparent visit that lasts t, for each state in which the next begins, and the sum of x(t)
is the chance that it lasts longer. A record's likelihood is the product of those matrices.

Time is cut into panels. A `Process` is the linear map from the start of one panel to the next, in continuous time or
sample by sample. A `Table` holds its powers: at every panel for short times, and at 8 steps an octave for long ones.
"""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import special

from jaxhmm._utils.compiling import Effort, compiled
from jaxhmm._utils.linear import product
from jaxhmm.ion.markov import sampled, stationary

STEPS = 8  # in a panel, and the degree of the polynomials that interpolate between them
OCTAVES = 28
DOUBLINGS = 40  # of a time, after which every visit has ended
TINY = 1e-250

_NODES = np.arange(STEPS + 1.0)
_BARYCENTRIC = 1 / (_NODES[:, None] - _NODES + np.eye(STEPS + 1)).prod(1)
_DERIVATIVES = np.linalg.inv(_NODES[:, None] ** _NODES / special.factorial(_NODES))  # at 0, from values at the nodes
_INTEGRALS = _NODES[:, None] ** (_NODES + 1) / special.factorial(_NODES + 1) @ _DERIVATIVES  # from 0 to each node


class Process(NamedTuple):
    """An apparent visit to one level, as a vector of S numbers that each panel multiplies by a matrix."""

    start: Array  # (K, S) as the level appears, in each state
    advance: Array  # (S, S)
    survival: Array  # (STEPS + 1, S) the chance that it outlasts each node
    ending: Array  # (STEPS + 1, S, K) the chance, per step, that it lasts the shortest time more than each node
    summing: np.ndarray  # (STEPS + 1, STEPS + 1) which adds up `ending` as far as each node


class Partition(eqx.Module):
    """How K states lie on L levels.

    Attributes:
        own: (L, J, K) a row that marks each of a level's states, padded with zeros.
        others: (L, F, K) the same for the states of the other levels.
        least: The samples that a visit must last, or 0 in continuous time.
    """

    own: np.ndarray
    others: np.ndarray
    least: int = eqx.field(static=True)

    @classmethod
    def of(cls, level: np.ndarray, least: int) -> Partition:
        def rows(masks: np.ndarray) -> np.ndarray:
            ranks = np.arange(1, masks.sum(1).max() + 1)[:, None]
            return 1.0 * (masks[:, None] & (masks.cumsum(1)[:, None] == ranks))

        inside = level == np.arange(level.max() + 1)[:, None]
        return cls(rows(inside), rows(~inside), least)

    def table(self, generator: Array, tails: bool) -> Table:
        """For a (K, K) `generator` in rates per step, which is a sample or else an eighth of the dead time."""
        inside = self.own.sum(1)
        same = product("lk,lm->km", inside, inside)

        def one(own: Array, others: Array) -> Table:
            if self.least:
                process = _sampled(generator, same, own.sum(0), self.least)
            else:
                process = _continuous(generator, same, own.sum(0), others)
            return _tabulate(process._replace(start=product("jk,ks->js", own, process.start)), self.own, tails)

        return jax.vmap(one)(jnp.asarray(self.own), jnp.asarray(self.others))


class Table(NamedTuple):
    """Matrices from the J states in which a level can appear to those in which the next does, at the nodes of P panels.

    There are L outcomes for the density of being followed by each level. Outcome L is for outlasting the time, spread
    evenly over the columns. With `tails`, L more follow: the first L, summed over all longer visits.
    """

    values: Array  # (..., outcomes, P, STEPS + 1, J, J)
    scale: Array  # (..., P, 2, J) the logarithm of each row's factor at the panel's start, and its rise at each node

    def at(self, where: tuple[Array, ...], outcome: Array, steps: Array) -> tuple[Array, Array]:
        """(N, J, J) matrices and (N,) logarithms of their factors, for indices into the leading axes and times."""
        octave = jnp.maximum(jnp.floor(jnp.log2(jnp.maximum(steps, 1) / STEPS**2)), -1)
        near = jnp.floor(steps / STEPS)
        panel = jnp.where(octave < 0, jnp.minimum(near, STEPS - 1), STEPS + octave)
        x = jnp.where(octave < 0, steps - STEPS * panel, steps / (STEPS * 2**octave) - STEPS)
        values, scale = self.values[*where, outcome, panel.astype(int)], self.scale[*where, panel.astype(int)]
        rows = scale[:, 0] + x[:, None] * scale[:, 1]
        largest = rows.max(1, keepdims=True)
        return product("nd,ndij->nij", _lagrange(x), values) * jnp.exp(rows - largest)[:, :, None], largest[:, 0]

    def entering(self) -> Array:
        """(L, J) the state in which each level appears, at equilibrium. This and `after` need the tails."""
        levels, states = len(self.values), self.values.shape[-1]
        moves = jnp.maximum(self.values[:, levels + 1 :, 0, 0], 0).transpose(0, 2, 1, 3).reshape(levels * states, -1)
        shares = product("i,ij->j", stationary(moves), moves).reshape(levels, states)  # a step leaves the padding
        return shares / (shares.sum(1, keepdims=True) + TINY)

    def after(self, steps: Array) -> Array:
        """(L, J) the level and state that follow a visit to level 0, given only that it outlasted `steps`."""
        levels = jnp.arange(len(self.values))
        tails, _ = self.at((0 * levels,), len(levels) + 1 + levels, jnp.full(len(levels), steps))
        shares = product("i,lij->lj", self.entering()[0], tails)
        return shares / shares.sum()


def survival(generator: np.ndarray, partition: Partition, steps: np.ndarray) -> np.ndarray:
    """(L, N) the chance that an apparent visit to each level outlasts each of (N,) `steps`, at equilibrium."""
    with jax.enable_x64(True):
        padded = np.pad(steps, (0, -len(steps) % 128))  # so that records share a compiled program
        return np.asarray(_survival(generator, partition, padded, effort=Effort.LEAST))[:, : len(steps)]


@compiled
def _survival(generator: Array, partition: Partition, steps: Array) -> Array:
    table, count = partition.table(generator, tails=True), len(partition.own)
    level = jnp.repeat(jnp.arange(count), len(steps))
    found, scale = table.at((level,), jnp.full_like(level, count), jnp.tile(steps, count))
    return product("ni,nij,n->n", table.entering()[level], found, jnp.exp(scale)).reshape(count, -1)


def _continuous(generator: Array, same: Array, inside: Array, others: Array) -> Process:
    """A panel is one dead time, and f is a polynomial within it. The rest is exact, however fast the rates.

    The vector has three parts: the probability that cannot end the visit within this panel; that which was on another
    level when the panel began, and still is; and the derivatives of f one panel ago. Keeping the first two apart stops
    rounding errors from lingering in the slow states of other levels.
    """
    (count, states), past = others.shape, (STEPS + 1) * len(others)
    within = product("fk,km,gm->fg", others, generator * same, others)
    jumps = generator * (1 - same)
    leaving, lasting = product("fk,km->fm", others, jumps), _exponential(STEPS * within)
    flow = jnp.block(
        [
            [generator, jnp.zeros((states, count + past))],
            [leaving, within, jnp.zeros((count, past))],
            [jnp.zeros((past, states)), jnp.pad(-lasting, ((0, past - count), (0, 0))), jnp.eye(past, k=-count)],
        ]
    )
    powers = _powers(jnp.eye(len(flow)), _exponential(flow))
    entering = product("nst,tk,fk->nsf", powers[:, :, : states + count], jnp.concatenate([jumps, leaving]), others)
    end, derivatives = powers[-1, :, :states], product("dn,nsf->sdf", _DERIVATIVES, entering)
    advance = jnp.hstack([end * inside[None], product("sk,fk->sf", end, others), derivatives.reshape(len(flow), past)])
    ending = product("nsf,fg,gk->nsk", entering, lasting, others)
    return Process(jnp.eye(states, len(flow)), advance, powers[:, :, : states + count].sum(2), ending, _INTEGRALS)


def _sampled(generator: Array, same: Array, inside: Array, least: int) -> Process:
    """The vector pairs each state with the length of its level's present run, up to `least`, at which that appears."""
    moves, runs = sampled(generator), np.eye(least)
    longer = runs[np.minimum(np.arange(least) + 1, least - 1)]
    step = jnp.kron(moves * same, longer) + jnp.kron(moves * (1 - same), np.tile(runs[0], (least, 1)))
    settled = np.kron(np.eye(len(moves)), runs[-1:])
    staying = step * (1 - product("k,ks->s", 1 - inside, settled))[None]
    ending = product("st,kt->sk", step - staying, settled)
    for _ in range(least - 1):
        ending = product("st,tk->sk", staying, ending)
    powers = _powers(jnp.eye(len(step)), staying)
    summing = np.tri(STEPS + 1, k=-1)
    return Process(jnp.asarray(settled), powers[-1], powers.sum(2), product("nst,tk->nsk", powers, ending), summing)


def _tabulate(process: Process, own: np.ndarray, tails: bool) -> Table:
    def octave(carry: tuple[Array, ...], doubling: Array) -> tuple[tuple[Array, ...], tuple[Array, Array]]:
        rows, row_scale, power, power_scale = carry
        nodes = _powers(rows, power)
        # With its mean decay taken out, a row varies little enough for a polynomial to follow.
        decay = _log_size(nodes[-1], 1) / STEPS
        nodes *= jnp.exp(-_NODES[:, None] * decay[None])[:, :, None]
        following = jnp.where(doubling, product("st,tu->su", power, power), power)
        size, rise = _log_size(following, (0, 1)), decay + power_scale
        carry = (
            nodes[-1],
            row_scale + STEPS * rise,
            following / jnp.exp(size),
            size + jnp.where(doubling, 2, 1.0) * power_scale,
        )
        return carry, (nodes, jnp.stack([row_scale, rise]))

    start: tuple[Array, ...] = process.start, jnp.zeros(len(process.start)), process.advance, jnp.zeros(())
    nodes, scale = lax.scan(octave, start, jnp.arange(OCTAVES + 1) > 0)[1]
    states = own.shape[1]
    outcomes = [
        product("nsk,ljk->lnsj", process.ending, own),
        jnp.repeat(process.survival[None, :, :, None], states, 3) / states,
    ]
    if tails:
        ended = product("mn,lnsj->lmsj", process.summing, outcomes[0])
        outcomes.append(product("st,ltj->lsj", _geometric_sum(process.advance), ended[:, -1])[:, None] - ended)
    reading = jnp.concatenate(outcomes)
    near, far = product("pis,onsj->opnij", nodes[0, :-1], reading), product("pnis,osj->opnij", nodes[1:], reading[:, 0])
    near_scale = jnp.pad(_NODES[:-1, None, None] * scale[0, 1][None, None], ((0, 0), (0, 1), (0, 0)))
    return Table(jnp.concatenate([near, far], 1), jnp.concatenate([near_scale, scale[1:]]))


def _exponential(matrix: Array) -> Array:
    """Of a matrix that is no generator, by squaring. Keeping the difference from the identity preserves small rates."""
    times = functools.partial(product, "st,tu->su")
    small = matrix / 2.0**16
    change = small + times(small, small / 2 + times(small, small) / 6)
    return jnp.eye(len(matrix)) + lax.fori_loop(0, 16, lambda _, x: 2 * x + times(x, x), change)


def _powers(rows: Array, matrix: Array) -> Array:
    """`rows` times the powers of `matrix`, from 0 to `STEPS`."""
    return lax.scan(lambda x, _: (product("is,st->it", x, matrix), x), rows, length=STEPS + 1)[1]


def _geometric_sum(matrix: Array) -> Array:
    def double(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        total, power = carry
        return total + product("st,tu->su", power, total), product("st,tu->su", power, power)

    return lax.fori_loop(0, DOUBLINGS, double, (jnp.eye(len(matrix)), matrix))[0]


def _log_size(x: Array, axes: int | tuple[int, int]) -> Array:
    return jnp.log(lax.stop_gradient(abs(x)).sum(axes) + TINY)


def _lagrange(x: Array) -> Array:
    """(N, STEPS + 1) the weights of the nodes in the polynomial through them, at (N,) `x`."""
    distance = x[:, None] - _NODES[None]
    distance = jnp.where(distance == 0, 1e-30, distance)
    return distance.prod(1, keepdims=True) / distance * _BARYCENTRIC[None]
