"""A fitted scheme in words and as tables."""

from collections.abc import Iterator

import numpy as np

from jaxhmm.ion.kinetics.bursts import Bursts
from jaxhmm.ion.kinetics.result import Rates, RecordFit

TABLES = "rates.csv", "components.csv", "bursts.csv"


def summary(rates: Rates) -> Iterator[str]:
    """The lines of a report on a fit to idealised records."""
    yield from constants(rates)
    yield "The rates are fitted to the events, allowing for those under each record's dead time being missed."
    if rates.bursts_only:
        yield "Of the gaps between bursts, only that they outlast the critical time was used."
    for number, record in enumerate(rates.records, 1):
        at = "" if record.concentration is None else f", at {record.concentration:g} M"
        yield ""
        yield f"Record {number}: {record.name}{at}"
        yield f"{record.visits} events outlast the dead time of {1e3 * record.dead_time:.4g} ms"
        if misfit := [str(k) for k, dwells in enumerate(record.dwells) if not dwells.fits]:
            yield f"The scheme does not fit the dwell times at level {', '.join(misfit)}."
        yield from dwell_times(record)


def constants(rates: Rates) -> Iterator[str]:
    """The rates, and how far they can be trusted."""
    if rates.misfit:
        yield f"The scheme does not fit the dwell times at level {', '.join(map(str, rates.misfit))}; see figure.png."
        yield "So these rates are only the nearest that it can come, and have no errors or intervals."
    if not rates.converged:
        yield "The search did not settle on a maximum. Fix or tie some rates, or give them a start."
    yield f"{'Move':10} {'Rate, 1/s':>10}" + ("" if rates.misfit else f" {'Error':>10}  95% interval")
    for p, (source, target) in enumerate(rates.moves):
        spread, unit = _spread(rates.error[p], *rates.interval[p]), " (per molar)" if rates.binding[p] else ""
        yield f"{source + ' -> ' + target:10} {rates.value[p]:10.4g}{spread}{unit}"
    if rates.cycles:
        yield f"Microscopic reversibility holds around {rates.cycles} cycle(s)."
    yield f"Log-likelihood: {rates.log_likelihood:.2f}, with {rates.num_parameters} free rates. AIC: {rates.aic:.2f}"


def dwell_times(record: RecordFit) -> Iterator[str]:
    """Each level's exponentials, and the bursts."""
    yield "Time constants (areas) of the dwell times, if none were missed:"
    for level, components in enumerate(record.components):
        terms = (f"{1e3 * time:.4g} ms ({area:.3g})" for time, area in zip(*components, strict=True))
        yield f"  level {level}: {', '.join(terms)}"
    if record.bursts:
        yield from _about_bursts(record.bursts)


def tables(rates: Rates) -> dict[str, Iterator[str]]:
    return dict(zip(TABLES, (_rates(rates), _components(rates), _bursts(rates)), strict=True))


def _spread(error: float, low: float, high: float) -> str:
    if np.isinf(error):
        return "   not determined by these data"
    if np.isnan(error):
        return ""
    return f" {error:10.3g}  {low:.4g} to {high:.4g}" if error else f" {'fixed':>10}"


def _about_bursts(bursts: Bursts) -> Iterator[str]:
    whole = bursts.complete
    yield f"Bursts, between closures of over {1e3 * bursts.critical_time:.4g} ms: {len(whole)}, {whole.sum()} complete"
    if whole.any():
        length, openings = 1e3 * bursts.duration[whole].mean(), bursts.openings[whole].mean()
        yield f"  a complete one lasts {length:.4g} ms on average, and has {openings:.3g} openings"
    if len(whole):
        yield f"  open probability within bursts: {bursts.open_probability:.4f}"


def _rates(rates: Rates) -> Iterator[str]:
    columns = {"rate_per_s": rates.value, "standard_error": rates.error}
    columns |= dict(zip(("lower_95", "upper_95"), rates.interval.T, strict=True))
    if rates.binding.any():
        columns["per_molar"] = rates.binding
    yield ",".join(["from", "to", *columns]) + "\n"
    for p, move in enumerate(rates.moves):
        yield ",".join([*move, *(f"{float(x[p]):.6g}" for x in columns.values())]) + "\n"


def _components(rates: Rates) -> Iterator[str]:
    yield "record,level,time_constant_s,area\n"
    for number, record in enumerate(rates.records, 1):
        for level, components in enumerate(record.components):
            yield from (f"{number},{level},{time:.6g},{area:.6g}\n" for time, area in zip(*components, strict=True))


def _bursts(rates: Rates) -> Iterator[str]:
    yield "record,duration_s,open_time_s,openings,complete,open_probability\n"
    for number, record in enumerate(rates.records, 1):
        if bursts := record.bursts:
            columns = bursts.duration, bursts.open_time, bursts.openings, bursts.complete
            for length, time, openings, complete in zip(*(x.tolist() for x in columns), strict=True):
                yield f"{number},{length:.9g},{time:.9g},{openings},{complete:d},{time / length:.6g}\n"
