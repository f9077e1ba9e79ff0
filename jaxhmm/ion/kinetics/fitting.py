"""A mechanism's rates by the library's gradient fit, from several starts, with its standard errors."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxhmm as jh
from jaxhmm._utils.linear import product
from jaxhmm.ion.kinetics import starts
from jaxhmm.ion.kinetics.constraints import Mechanism
from jaxhmm.ion.kinetics.likelihoods import Likelihood
from jaxhmm.ion.kinetics.missed import TINY
from jaxhmm.ion.kinetics.visits import Visits
from jaxhmm.ion.markov import equilibrium

LAP = 15  # iterations, after which a race drops starts
FINALISTS = 3
TIE, HOPELESS = 0.02, 10.0  # nats between two starts
SPREAD = 1.5  # of the random shifts to a start's log rates
FIRM = 1e3  # the weight of a start that was given, beside one that was guessed
FASTEST, SLOWEST = 20.0, 1e-6  # in moves per shortest visit, and in moves per record
UNDETERMINED = 3.0  # the error of a log rate beyond which none is stated
ITERATIONS, TOLERANCE = 300, 1e-3

Starts = list[np.ndarray]  # (P,) log rates
Trial = tuple["Problem", Likelihood]  # for part of the data


class Search(NamedTuple):
    """Which starts to try. States of one level look alike, so the likelihood has a maximum for many of their orders."""

    orders: int  # at most, as for `starts.orders`
    disorder: float
    shifted: int  # further starts, which are those moved at random


ONE_START, USUAL, WIDE = Search(1, 0.0, 0), Search(8, 1.0, 2), Search(12, 3.0, 12)


class Estimate(NamedTuple):
    logs: np.ndarray  # (P,) of the rate constants
    log_likelihood: float
    converged: bool


class Problem(NamedTuple):
    """A mechanism, and the R records to which it is fitted."""

    mechanism: Mechanism
    channels: int
    records: Sequence[Visits]
    concentrations: Sequence[float | None] = (None,)

    @property
    def level(self) -> np.ndarray:
        """(K,) of the states of all the channels together."""
        return self.mechanism.scheme.patch(self.channels)[0]

    @property
    def factors(self) -> np.ndarray:
        """(R, P) what turns the rate constants into each record's rates per second."""
        return np.array([self.mechanism.factors(x) for x in self.concentrations])

    @property
    def basis(self) -> np.ndarray:
        """(R, P, K, K) whose sum, weighted by the rate constants, is each record's generator."""
        return self.factors[:, :, None, None] * self.mechanism.scheme.patch(self.channels)[1]

    @property
    def limits(self) -> np.ndarray:
        """(2, P) the log rates beyond which no record could tell any difference."""
        seconds, shortest = np.array([(x.seconds, x.shortest) for x in self.records]).T[:, :, None]
        briefest = np.where(self.factors > 0, self.factors * shortest, np.inf).min(0)
        limits = np.log([SLOWEST / (self.factors * seconds).sum(0), FASTEST / briefest])
        return np.where(self.mechanism.free, limits, [[-np.inf], [np.inf]])

    @property
    def has_choices(self) -> bool:
        """Whether starts can differ: some level has several states, and some free rate was given no start."""
        mechanism = self.mechanism
        return bool(np.bincount(mechanism.scheme.level).max() > 1 and np.isnan(mechanism.start[mechanism.free]).any())

    def generators(self, logs: np.ndarray) -> np.ndarray:
        """(R, K, K) in 1/s."""
        return np.einsum("p,rpkm->rkm", np.exp(logs), self.basis)

    def counts(self, logs: np.ndarray) -> np.ndarray:
        """(P,) how often each move is expected to be made."""
        times = [x.seconds * equilibrium(q) for x, q in zip(self.records, self.generators(logs), strict=True)]
        return -np.exp(logs) * np.einsum("rpkk,rk->p", self.basis, times)

    def starts(self, search: Search) -> Starts:
        """Log rates that meet the constraints."""
        scheme, used, rng = self.mechanism.scheme, self.factors > 0, np.random.default_rng(0)
        if not self.has_choices:
            search = ONE_START
        orders = starts.orders(scheme, search.orders, search.disorder, rng)
        guesses = np.stack([starts.guess(scheme, self.channels, x, orders) for x in self.records], 1)
        logs = np.sum(used * np.log(guesses / np.where(used, self.factors, 1)), 1) / used.sum(0)
        shifted = rng.normal(logs[np.arange(search.shifted) % len(logs)], SPREAD)
        return [self.allowed(x, self.mechanism.start) for x in (*logs, *shifted)]

    def revived(self, logs: np.ndarray) -> np.ndarray:
        """With each move made at least once. The likelihood is so flat in a slower one that it would stay slow."""
        return self.allowed(logs - np.log(np.clip(self.counts(logs), TINY, 1)))

    def allowed(self, logs: np.ndarray, given: np.ndarray | float = np.nan) -> np.ndarray:
        """Log rates that meet the constraints, near those `given` and then near `logs`. Busy moves change least."""
        logs, known = np.clip(logs, *self.limits), ~np.isnan(given)
        weights = np.log(self.counts(logs) + 2)
        return self.mechanism.nearest(np.where(known, given, logs), np.where(known, FIRM * weights.max(), weights))

    def solve(self, likelihood: Likelihood, search: Search = USUAL, trial: Trial | None = None) -> Estimate:
        """The maximum. Several starts race for two laps on any `trial`, and the leaders for one on all the data."""
        logs = self.starts(search)
        if len(logs) == 1:
            return self.maximise(likelihood, logs[0])
        if trial:
            problem, part = trial
            logs = problem.lap(part, logs, max(FINALISTS, len(logs) // 3))
            logs = problem.lap(part, [self.revived(x) for x in logs], FINALISTS, HOPELESS)
        (leader,) = self.lap(likelihood, [self.revived(x) for x in logs], 1)
        return self.maximise(likelihood, self.revived(leader))

    def lap(self, likelihood: Likelihood, logs: Starts, places: int, lead: float = np.inf) -> Starts:
        """Where the best `places` starts stand after a few iterations, less any that trail by over `lead` nats."""
        if len(logs) == 1:
            return logs
        fits = [self.maximise(likelihood, x, LAP) for x in logs]
        behind = max(x.log_likelihood for x in fits) - np.array([x.log_likelihood for x in fits])
        # Starts that tie have reached one maximum, or its mirror image. The earlier has the likelier order of states.
        new = ~np.tril(abs(behind[:, None] - behind) < TIE, -1).any(1)
        return [fits[i].logs for i in np.argsort(behind) if new[i] and behind[i] < lead][:places]

    def needed(self, logs: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """(P,) the moves that the data ask for, or without which a state would be cut off."""
        scheme, kept = self.mechanism.scheme, np.ones(len(logs), bool)
        for p in np.argsort(self.counts(logs)):
            kept[p] = errors[p] < 1
            kept[p] |= not scheme._replace(moves=scheme.moves[kept]).reach().all()
        return kept

    def maximise(self, likelihood: Likelihood, logs: np.ndarray, lap: int | None = None) -> Estimate:
        """In coordinates whose unit is about one standard error, the optimiser starts well conditioned."""
        directions = self.mechanism.directions
        if not directions.size:
            with jax.enable_x64(True):
                log_probs = likelihood.model(jnp.exp(logs)).log_prob(likelihood.y, inputs=likelihood.inputs)
                return Estimate(logs, float(np.sum(log_probs)), True)
        information = directions.T * (self.counts(logs) + 1) @ directions
        axes = directions @ np.linalg.inv(np.linalg.cholesky(information)).T
        with jax.enable_x64(True):
            fit = jh.fit_gradient(
                **self._arguments(likelihood, logs, axes),
                max_iterations=lap or ITERATIONS,
                tolerance=None if lap else TOLERANCE,
            )
        found = logs + axes @ np.asarray(fit.parameters)
        return Estimate(found, float(fit.log_probs.max()), fit.converged)

    def errors(self, likelihood: Likelihood, found: Estimate) -> np.ndarray:
        """(P,) those of the log rates: infinite where the data set no bound, and NaN away from a maximum."""
        logs, directions = found.logs, self.mechanism.directions
        if not directions.size:
            return np.zeros(len(logs))
        arguments, rates = self._arguments(likelihood, logs, directions), eqx.Partial(_logs, logs, directions)
        with jax.enable_x64(True), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the data do not determine")  # the result names the rates
            try:
                errors = jh.standard_errors(**arguments, of=rates)
            except ValueError:  # the curvature is not that of a maximum
                return np.full(len(logs), np.nan)
        return np.where((errors < UNDETERMINED) & (logs < self.limits[1] - 0.01), errors, np.inf)

    def _arguments(self, likelihood: Likelihood, logs: np.ndarray, axes: np.ndarray) -> dict[str, Any]:
        """For the library, whose parameters x give the log rates `logs + axes @ x`."""
        at = eqx.Partial(_logs, logs, axes)
        return {
            "model": np.zeros(axes.shape[1]),
            "y": likelihood.y,
            "inputs": likelihood.inputs,
            "build": eqx.Partial(_build, likelihood.model, at),
            "penalty": eqx.Partial(_beyond, self.limits, at),
            "backend": likelihood.backend,
            "progress_bar": False,
        }


def _logs(centre: np.ndarray, axes: np.ndarray, x: Array) -> Array:
    return centre + product("pf,f->p", axes, x)


def _build(model: Callable[[Array], jh.HMM], logs: Callable[[Array], Array], x: Array) -> jh.HMM:
    return model(jnp.exp(logs(x)))


def _beyond(limits: np.ndarray, logs: Callable[[Array], Array], x: Array) -> Array:
    """Nats that hold a rate near its limits, if the data would let it run off."""
    return ((logs(x) - lax.stop_gradient(jnp.clip(logs(x), *limits))) ** 2).sum()
