"""Rate constants by maximum likelihood, with errors from its curvature."""

import itertools
import string
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize

from jaxhmm.ion import events
from jaxhmm.ion.adequacy import Dwells
from jaxhmm.ion.chain import equilibrium
from jaxhmm.ion.likelihoods import Likelihood
from jaxhmm.ion.scheme import Scheme

MAX_COMPONENTS = 5  # of a level's dwell times, without a scheme
MAX_MOVES = 24  # between those states. More cannot be told apart, and take long to fit
RESTARTS = 3
FASTEST, SLOWEST = 10.0, 1e-10  # rates per step
UNDETERMINED = 3.0  # the error of a log rate beyond which none is stated
NORMAL_95 = 1.959964


class Rates(NamedTuple):
    """The P rate constants of one channel.

    Attributes:
        moves: P pairs of names, from and to.
        value: (P,) in 1/s.
        error: (P,) standard errors, in 1/s; infinite for a rate that the data do not determine, and NaN for all if
            the scheme does not fit.
        generator: (K, K) in 1/s, of all the channels together.
        level: (K,) of each of those states.
        dead_time: Visits shorter than this many seconds were treated as missed. 0 if the samples were fitted.
        dwells: Each level's dwell times against the scheme's prediction.
    """

    moves: tuple[tuple[str, str], ...]
    value: np.ndarray
    error: np.ndarray
    generator: np.ndarray
    level: np.ndarray
    dead_time: float
    dwells: tuple[Dwells, ...] = ()

    @property
    def misfit(self) -> list[int]:
        """The levels whose dwell times the scheme fails to predict."""
        return [level for level, dwells in enumerate(self.dwells) if not dwells.fits]

    @property
    def interval(self) -> np.ndarray:
        """(P, 2) 95% confidence limits, symmetric in the logarithm."""
        return self.value[:, None] * np.exp(np.outer(self.error / self.value, [-NORMAL_95, NORMAL_95]))


class Visits(NamedTuple):
    """The resolved visits of an idealisation, in the steps of the likelihood."""

    lengths: list[np.ndarray]  # for each level, beyond the dead time
    jumps: np.ndarray  # (L, L)
    steps: int

    @classmethod
    def of(cls, paths: list[np.ndarray], levels: int, least: int) -> "Visits":
        found = [events.runs(events.resolve(path, least))[1:] for path in paths]
        lengths, level = map(np.concatenate, zip(*found, strict=True))
        pairs = np.concatenate([x[:-1].astype(int) * levels + x[1:] for _, x in found])
        jumps = np.bincount(pairs, minlength=levels**2).reshape(levels, levels)
        return cls([np.maximum(lengths[level == k] - least, 0) for k in range(levels)], jumps, int(lengths.sum()))


def suggest(visits: Visits, closed: int | None, least: int) -> Scheme:
    """A scheme for a user who gave none.

    Each level gets a state for each exponential in its dwell times. Those are joined to all the states of the
    neighbouring levels, and of levels that are reached directly more often than quick successive steps would
    explain. For two levels, any scheme with those states is equivalent to this one.
    """
    count, sizes = len(visits.lengths), [_components(x) for x in visits.lengths]
    leaving = visits.jumps / np.array([[(x + least).sum() + 1] for x in visits.lengths])
    direct = visits.jumps > 2 * least * visits.jumps @ leaving + 2
    np.fill_diagonal(direct, False)
    joined = direct | (abs(np.arange(count)[:, None] - np.arange(count)) == 1)
    while np.array(sizes) @ joined @ sizes > MAX_MOVES and max(sizes) > 1:
        # Several busy channels need far more, and a few would fit no better than none.
        sizes = [min(n, max(sizes) - 1 if count <= 3 else 1) for n in sizes]
    if count == 2 and closed is not None:
        names = ["OC"[k == closed] + str(i + 1) * (n > 1) for k, n in enumerate(sizes) for i in range(n)]
    else:
        names = [f"L{k}" + string.ascii_lowercase[i] * (n > 1) for k, n in enumerate(sizes) for i in range(n)]
    level = np.repeat(np.arange(count), sizes)
    return Scheme(tuple(names), level, np.argwhere(joined[np.ix_(level, level)]))


def fit(
    likelihood: Likelihood, scheme: Scheme, channels: int, visits: Visits, given: bool
) -> tuple[Scheme, np.ndarray, np.ndarray]:
    """The scheme, its rates per step, and the errors of their logarithms. Unless `given`, it loses idle moves."""
    basis, start = scheme.patch(channels)[1], _start(scheme, channels, visits)
    starts = [start]
    if given and len(set(scheme.level)) < len(scheme.level):  # states that look alike give local maxima
        starts += list(start * np.exp(1.5 * np.random.default_rng(0).normal(size=(RESTARTS, len(start)))))
    fits = [_maximise(likelihood, basis, x, visits.steps) for x in starts]
    best = max(value for value, _ in fits)
    rates = next(rates for value, rates in fits if value > best - 0.01)
    errors = _errors(likelihood, basis, rates)
    if not given:
        kept = np.ones(len(rates), bool)
        for p in np.argsort(_jumps(basis, rates, visits.steps)):
            kept[p] = errors[p] < 1
            kept[p] |= not scheme._replace(moves=scheme.moves[kept]).is_connected()
        if not kept.all():
            scheme, basis = scheme._replace(moves=scheme.moves[kept]), basis[kept]
            rates = _maximise(likelihood, basis, rates[kept], visits.steps)[1]
            errors = _errors(likelihood, basis, rates)
    return scheme, rates, errors


def _start(scheme: Scheme, channels: int, visits: Visits) -> np.ndarray:
    """Each state leaves at the rate of an exponential in its level's dwell times; the deepest takes the slowest."""
    source, target = scheme.moves.T
    leaving, shares = np.zeros(len(scheme.level)), np.ones(len(scheme.level))
    for k in range(scheme.level.max() + 1):
        states = np.flatnonzero(scheme.level == k)
        states = states[np.argsort(scheme.depth()[states], kind="stable")]
        if channels == 1:
            means, shares[states], _ = _mixture(visits.lengths[k], len(states))
        else:
            time = sum((x + 1).sum() * (n if k else channels - n) for n, x in enumerate(visits.lengths))
            means = (2 * time + 1) / (visits.jumps.sum() + 1) * 4.0 ** (np.arange(len(states)) - (len(states) - 1) / 2)
        leaving[states] = 1 / (means + 0.5)
    weights = shares[target] + 0.01
    if channels == 1:
        counts = visits.jumps + 1 + np.diag(visits.jumps.sum(1))
        weights *= counts[scheme.level[source], scheme.level[target]]
    return leaving[source] * weights / np.bincount(source, weights)[source]


def _mixture(lengths: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, float]:
    """The rising means, the weights and the log-likelihood of a mixture of geometric distributions on 0, 1, ..."""
    values, counts = np.unique(lengths if len(lengths) else [0], return_counts=True)
    ends = np.quantile(np.repeat(values, counts), [0.2, 0.995]) + 0.5
    means, weights = np.geomspace(ends[0], ends[1] + 0.5, size), np.full(size, 1 / size)
    for _ in range(200 if size > 1 else 2):
        logs = np.log(weights / (1 + means))[:, None] - np.outer(np.log1p(1 / means), values)
        total = np.logaddexp.reduce(logs)
        parts = np.exp(logs - total) * counts
        weights, means = (parts.sum(1) + 1e-9) / counts.sum(), parts @ values / (parts.sum(1) + 1e-9) + 1e-3
    return np.sort(means), weights[means.argsort()], float(total @ counts)


def _components(lengths: np.ndarray) -> int:
    """How many exponentials the dwell times of a level need."""
    price, best = 2 + np.log(len(lengths) + 1), _mixture(lengths, 1)[2]
    for size in range(1, MAX_COMPONENTS):
        if (found := _mixture(lengths, size + 1)[2]) < best + price:
            return size
        best = found
    return MAX_COMPONENTS


def _jumps(basis: np.ndarray, rates: np.ndarray, steps: int) -> np.ndarray:
    """(P,) how often each move is expected to be made."""
    return -steps * rates * np.einsum("pkk,k->p", basis, equilibrium(np.tensordot(rates, basis, 1)))


def _by_logs(likelihood: Likelihood, basis: np.ndarray) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
    def function(logs: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = likelihood(np.tensordot(np.exp(logs), basis, 1))
        return value, np.exp(logs) * np.tensordot(basis, gradient, 2)

    return function


def _maximise(likelihood: Likelihood, basis: np.ndarray, start: np.ndarray, steps: int) -> tuple[float, np.ndarray]:
    """In coordinates whose unit is about one standard error, the optimiser starts well conditioned."""
    function, scale = _by_logs(likelihood, basis), np.sqrt(_jumps(basis, start, steps) + 1)

    def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = function(x / scale)
        return -value, -gradient / scale

    bounds = np.outer(scale, np.log([SLOWEST, FASTEST]))
    options = {"gtol": 5e-3, "ftol": 0, "maxfun": 300, "maxcor": 30}
    found = optimize.minimize(loss, np.log(start) * scale, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return -found.fun, np.exp(found.x / scale)


def _errors(likelihood: Likelihood, basis: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Differences of exact gradients give the Hessian without compiling a second program."""
    function, logs, nudge = _by_logs(likelihood, basis), np.log(rates), 1e-5
    gradients = [function(logs + shift)[1] for shift in itertools.chain([0], nudge * np.eye(len(logs)))]
    information = (gradients[0] - np.array(gradients[1:])) / nudge + np.diag(gradients[0])
    values, vectors = np.linalg.eigh((information + information.T) / 2)
    errors = np.sqrt(vectors**2 @ (1 / np.maximum(abs(values), 1e-9)))
    return np.where((errors < UNDETERMINED) & (rates < 0.99 * FASTEST), errors, np.inf)
