"""One scheme for several idealised records."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jaxhmm._utils import checks
from jaxhmm._utils.files import PathLike
from jaxhmm.ion.formats.intervals import read_intervals
from jaxhmm.ion.formats.source import naming
from jaxhmm.ion.kinetics import adequacy, bursts, likelihoods
from jaxhmm.ion.kinetics.adequacy import Dwells
from jaxhmm.ion.kinetics.components import Components
from jaxhmm.ion.kinetics.constraints import Mechanism
from jaxhmm.ion.kinetics.fitting import TIE, USUAL, WIDE, Estimate, Problem
from jaxhmm.ion.kinetics.likelihoods import Likelihood
from jaxhmm.ion.kinetics.result import Rates, RecordFit
from jaxhmm.ion.kinetics.scheme import Scheme
from jaxhmm.ion.kinetics.visits import Intervals, Visits

MOST_STATES = 24  # of all the channels together. The work grows with their cube

Check = list[Dwells]  # of each level of a record
ForEach = float | Sequence[float] | np.ndarray | None


def fit_rates(
    records: Intervals | PathLike | Iterable[Intervals | PathLike],
    scheme: str,
    *,
    dead_time: ForEach = None,
    concentrations: ForEach = None,
    binding: str | Iterable[str] = (),
    fixed: Mapping[str, float] | None = None,
    tied: Mapping[str, tuple[float, str]] | None = None,
    start: Mapping[str, float] | None = None,
    reversible: bool = True,
    channels: int = 1,
    critical_time: ForEach = None,
    bursts_only: bool = False,
) -> Rates:
    """Fit one scheme to idealised records by maximum likelihood, allowing for the events that were missed.

    Args:
        records: One or several, each an `Intervals` or a file for `read_intervals`.
        scheme: As for `idealize`, such as "C0-C1-O". A move is written as "C0>C1".
        dead_time: In seconds, for all the records or for each. Briefer visits join the one before, and the fit allows
            for them. By default it is each record's briefest visit.
        concentrations: In molar, one for each record.
        binding: The moves whose rates are in proportion to the concentration. Theirs are in 1/(M s), and others in 1/s.
        fixed: Rates that are known, as in {"C0>C1": 1e8}.
        tied: Rates that are a factor times another, as in {"C2>C1": (2, "C1>C0")}.
        start: Rates from which the search starts. The others are guessed from the dwell times.
        reversible: Whether cycles obey microscopic reversibility. They never do if any move goes one way.
        channels: How many identical, independent channels there are. A level is then the number that are open.
        critical_time: The seconds that a closure must outlast to end a burst, for all the records or for each. By
            default it is chosen from the fit.
        bursts_only: Fit the bursts, and of the gaps between them only that they outlast the critical time. This is
            for a patch with an unknown number of channels.

    Returns:
        The rate constants with their errors, the log-likelihood and AIC, and how each record compares with the fit.

    Example:
        >>> level = np.arange(1000) % 2
        >>> duration = np.random.default_rng(0).exponential(np.where(level, 1 / 400, 1 / 200))
        >>> rates = jh.ion.fit_rates(jh.ion.Intervals(level, duration), "C-O", dead_time=1e-4)
        >>> rates.moves, rates.value.round(-2).tolist()
        ((('C', 'O'), ('O', 'C')), [200.0, 400.0])
    """
    mechanism = Mechanism.of(Scheme.parse(scheme), binding, fixed, tied, start, reversible)
    given = [records] if isinstance(records, Intervals | str | os.PathLike) else list(records)
    if not given or not all(isinstance(x, Intervals | str | os.PathLike) for x in given):
        raise TypeError("records must be an Intervals or the name of a file, or a list of those")
    molar = _for_each("concentrations", concentrations, len(given), shared=False)
    dead = _for_each("dead_time", dead_time, len(given))
    critical = _for_each("critical_time", critical_time, len(given))
    mechanism.check(molar)
    levels = _levels(mechanism.scheme, channels, bursts_only)

    names, resolved = [], []
    for i, record in enumerate(given):
        record = record if isinstance(record, Intervals) else read_intervals(record)
        names.append(record.name or f"record {i + 1}")
        with naming(names[i]):
            resolved.append(Visits.of_intervals(record, dead[i]))
            _check(resolved[i], math.inf if bursts_only else levels)
            bursts.check(critical[i], resolved[i].dead_time, channels)
    if channels == 1:
        _require_every_level(mechanism.scheme, resolved)

    problem, gaps = Problem(mechanism, channels, [x.only(x.level < levels) for x in resolved], molar), None
    if bursts_only:
        gaps = _critical_times(problem, names) if critical_time is None else np.array(critical, float)
        critical, lone = gaps.tolist(), []
        for name, visits, gap in zip(names, resolved, gaps, strict=True):
            with naming(name):
                lone.append(bursts.of_one_channel(visits, gap, levels))
        problem = problem._replace(records=lone)

    likelihood, found, dwells = _solve(problem, gaps)
    closed, fits = 0 if channels == 1 else None, []
    for i, generator in enumerate(problem.generators(found.logs)):
        fit = RecordFit.of(problem.records[i], generator, problem.level, dwells[i], closed, critical[i])
        fits.append(fit._replace(name=names[i], concentration=molar[i]))
    return Rates.of(problem, found, problem.errors(likelihood, found), fits)._replace(bursts_only=bursts_only)


def _solve(problem: Problem, gaps: np.ndarray | None, persist: bool = True) -> tuple[Likelihood, Estimate, list[Check]]:
    """The starts race on the first visits of each record. A fit that misses the dwell times may `persist` with more."""
    size, total = max(likelihoods.MOST_STEPS // len(problem.records), 100), sum(len(x.level) for x in problem.records)
    heads = problem._replace(records=[x.only(np.arange(len(x.level)) < size) for x in problem.records])
    whole, part = (likelihoods.of_visits(x.records, x.level, x.basis, gaps, total) for x in (problem, heads))
    found = problem.solve(whole, USUAL, (heads, part))
    dwells = _against_the_dwell_times(problem, found, gaps)
    if persist and problem.has_choices and not (found.converged and all(x.excess == 1 for y in dwells for x in y)):
        other = problem.solve(whole, WIDE, (heads, part))
        if other.log_likelihood > found.log_likelihood + TIE:
            return whole, other, _against_the_dwell_times(problem, other, gaps)
    return whole, found, dwells


def _against_the_dwell_times(problem: Problem, found: Estimate, gaps: np.ndarray | None) -> list[Check]:
    count, generators = len(problem.records), problem.generators(found.logs)
    return [
        adequacy.check(visits, generators[i], problem.level, count, np.inf if gaps is None else gaps[i])
        for i, visits in enumerate(problem.records)
    ]


def _critical_times(problem: Problem, names: list[str]) -> np.ndarray:
    """From a fit to the whole of each record. More channels shorten its longest closures, and leave the others."""
    found = _solve(problem, None, persist=False)[1]
    times = [bursts.critical_time(Components.of(x, problem.level == 0)) for x in problem.generators(found.logs)]
    if None in times:
        raise ValueError(
            f"{names[times.index(None)]}: no two components of the fitted closed times lie far enough apart to tell "
            "bursts from the gaps between them; give --critical-time"
        )
    return np.array(times)


def _for_each(name: str, given: ForEach, count: int, shared: bool = True) -> list[float | None]:
    if given is None:
        return [None] * count
    values = np.asarray(checks.numbers(name, given), float).ravel().tolist()
    if len(values) != count and not (shared and len(values) == 1):
        wanted = "one value, or one" if shared else "one value"
        raise ValueError(f"{name} needs {wanted} for each record, but has {len(values)} for {count} record(s)")
    if not all(0 <= x < math.inf for x in values):
        raise ValueError(f"{name} must be finite and not negative, got {given}")
    return values * (count // len(values))


def _levels(scheme: Scheme, channels: int, bursts_only: bool) -> int:
    checks.count("channels", channels, least=1)
    if channels > 1 and bursts_only:
        raise ValueError("a fit to bursts alone is for an unknown number of channels, so it cannot go with channels")
    if channels > 1:
        scheme.require_equal_steps()
    return int(scheme.patch(channels, MOST_STATES)[0].max()) + 1


def _check(visits: Visits, levels: float) -> None:
    if visits.last.all():
        raise ValueError(f"it has no transition between visits that outlast the dead time of {visits.dead_time:g} s")
    if visits.level.max() >= levels:
        raise ValueError(
            f"it has {visits.level.max() + 1} levels, but the scheme makes only {levels}. Add sublevels to the scheme; "
            "or if channels open together, give --channels or --bursts-only"
        )


def _require_every_level(scheme: Scheme, records: list[Visits]) -> None:
    seen = np.isin(scheme.level, np.concatenate([x.level for x in records]))
    if not seen.all():
        level, state = scheme.level[seen.argmin()], scheme.names[seen.argmin()]
        raise ValueError(
            f"the scheme has {scheme.level.max() + 1} levels, but no record visits {state}'s level {level}"
        )
