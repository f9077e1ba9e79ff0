"""What a fit of a scheme finds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxhmm.ion.kinetics import bursts
from jaxhmm.ion.kinetics.adequacy import Dwells
from jaxhmm.ion.kinetics.bursts import Bursts
from jaxhmm.ion.kinetics.components import Components
from jaxhmm.ion.kinetics.fitting import Estimate, Problem
from jaxhmm.ion.kinetics.visits import Visits

NORMAL_95 = 1.959964


class RecordFit(NamedTuple):
    """One record beside the fitted scheme.

    Attributes:
        dead_time: Visits shorter than this many seconds were treated as missed. 0 if the samples were fitted.
        visits: How many were left.
        generator: (K, K) in 1/s, of all the channels together.
        dwells: Each level's dwell times against the scheme's prediction.
        components: Each level's time constants and areas.
        bursts: None if there is no critical time.
        name: The record's.
        concentration: In molar, or None.
    """

    dead_time: float
    visits: int
    generator: np.ndarray
    dwells: tuple[Dwells, ...] = ()
    components: tuple[Components, ...] = ()
    bursts: Bursts | None = None
    name: str = ""
    concentration: float | None = None

    @classmethod
    def of(
        cls,
        visits: Visits,
        generator: np.ndarray,
        level: np.ndarray,
        dwells: Sequence[Dwells],
        closed: int | None,
        critical: float | None,
    ) -> RecordFit:
        """Bursts are found if the `closed` level of a lone channel is given."""
        components, found = tuple(Components.of(generator, level == k) for k in range(len(dwells))), None
        if closed is not None and (critical := critical or bursts.critical_time(components[closed])):
            found = bursts.find(visits, closed, critical)
        return cls(visits.dead_time, len(visits.level), generator, tuple(dwells), components, found)


class Rates(NamedTuple):
    """The P rate constants of one channel.

    Attributes:
        moves: P pairs of names, from and to.
        value: (P,) in 1/s, or for a binding rate in 1/(M s).
        error: (P,) standard errors, in the same units. An error is 0 for a fixed rate, infinite for one that the data
            do not determine, and NaN for all but the fixed ones if the scheme does not fit or no maximum was found.
        level: (K,) of each state of all the channels together.
        records: How each record compares with the scheme.
        binding: (P,) which rates are per molar.
        log_likelihood: At its maximum.
        num_parameters: How many rates the constraints leave free.
        cycles: How many independent ones were held to microscopic reversibility.
        bursts_only: Whether the lengths of the gaps between bursts were left out of the fit.
        converged: Whether the fit reached a maximum.
    """

    moves: tuple[tuple[str, str], ...]
    value: np.ndarray
    error: np.ndarray
    level: np.ndarray
    records: tuple[RecordFit, ...]
    binding: np.ndarray = np.zeros(0, bool)
    log_likelihood: float = np.nan
    num_parameters: int = 0
    cycles: int = 0
    bursts_only: bool = False
    converged: bool = True

    @classmethod
    def of(cls, problem: Problem, found: Estimate, errors: np.ndarray, records: Sequence[RecordFit]) -> Rates:
        """`errors` are those of the log rates. A slight misfit widens them, and a clear one voids them."""
        mechanism, value, dwells = problem.mechanism, np.exp(found.logs), [x for fit in records for x in fit.dwells]
        widening = np.sqrt(max(x.excess for x in dwells)) if all(x.fits for x in dwells) else np.nan
        return cls(
            moves=mechanism.scheme.pairs,
            value=value,
            error=np.where(mechanism.free, value * errors * widening, 0),
            level=problem.level,
            records=tuple(records),
            binding=mechanism.binding,
            log_likelihood=found.log_likelihood,
            num_parameters=mechanism.directions.shape[1],
            cycles=mechanism.cycles,
            converged=found.converged and not np.isnan(errors).any(),
        )

    @property
    def aic(self) -> float:
        """Akaike's criterion. Among schemes that were fitted to the same visits, lower is better."""
        return 2 * self.num_parameters - 2 * self.log_likelihood

    @property
    def misfit(self) -> list[int]:
        """The levels whose dwell times the scheme fails to predict, in any record."""
        return sorted({level for x in self.records for level, dwells in enumerate(x.dwells) if not dwells.fits})

    @property
    def undetermined(self) -> list[tuple[str, str]]:
        """The moves whose rates the data do not determine."""
        return [move for move, error in zip(self.moves, self.error, strict=True) if np.isinf(error)]

    @property
    def interval(self) -> np.ndarray:
        """(P, 2) 95% confidence limits, symmetric in the logarithm."""
        return self.value[:, None] * np.exp(np.outer(self.error / self.value, [-NORMAL_95, NORMAL_95]))

    @property
    def generator(self) -> np.ndarray:
        """That of the first record."""
        return self.records[0].generator

    @property
    def dead_time(self) -> float:
        """That of the first record."""
        return self.records[0].dead_time

    @property
    def dwells(self) -> tuple[Dwells, ...]:
        """Those of the first record."""
        return self.records[0].dwells
