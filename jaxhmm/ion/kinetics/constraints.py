"""What is known of a scheme's rates beforehand. Each constraint is a linear equation in their logarithms."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np
from scipy import linalg

from jaxhmm.ion.kinetics.scheme import Scheme

AGREEMENT = 1e-5  # the relative difference that two constraints may have, so that rates.csv can be typed back in


class Equation(NamedTuple):
    """terms @ log(rates) = total."""

    terms: np.ndarray
    total: float
    meaning: str


class Mechanism(NamedTuple):
    """A scheme whose P log rates are `offset + directions @ x`, for any F numbers x."""

    scheme: Scheme
    binding: np.ndarray  # (P,) whether a rate is per molar
    offset: np.ndarray  # (P,)
    directions: np.ndarray  # (P, F), orthonormal
    start: np.ndarray  # (P,) logarithms, NaN where none was given
    cycles: int  # that are held to microscopic reversibility

    @classmethod
    def of(
        cls,
        scheme: Scheme,
        binding: str | Iterable[str] = (),
        fixed: Mapping[str, float] | None = None,
        tied: Mapping[str, tuple[float, str]] | None = None,
        start: Mapping[str, float] | None = None,
        reversible: bool = True,
    ) -> Mechanism:
        """The arguments are those of `fit_rates`."""
        unit, binds = np.eye(len(scheme.moves)), np.zeros(len(scheme.moves), bool)
        for moves in [binding] if isinstance(binding, str) else binding:
            binds[[scheme.find(move) for move in moves.split(",")]] = True
        cycles = list(_reversibility(scheme, binds)) if reversible else []
        equations = cycles + [
            Equation(unit[scheme.find(move)], _log(f"the fixed rate of {move}", rate), f"{move} = {rate:g}")
            for move, rate in (fixed or {}).items()
        ]
        for move, tie in (tied or {}).items():
            if not (isinstance(tie, tuple | list) and len(tie) == 2):
                raise ValueError(f"a tie is a factor and another move, such as (2, 'C1>C0'); {move} has {tie!r}")
            terms = unit[scheme.find(move)] - unit[scheme.find(tie[1])]
            if not terms.any():
                raise ValueError(f"{move} is tied to itself")
            equations.append(Equation(terms, _log(f"the factor of {move}", tie[0]), f"{move} = {tie[0]:g} * {tie[1]}"))
        offset, directions = _solve(equations, len(unit))
        starts = np.full(len(unit), np.nan)
        for move, rate in (start or {}).items():
            if not directions[scheme.find(move)].any():
                raise ValueError(f"{move} cannot be given a start, because the constraints fix it")
            starts[scheme.find(move)] = _log(f"the start of {move}", rate)
        return cls(scheme, binds, offset, directions, starts, len(cycles))

    @property
    def free(self) -> np.ndarray:
        """(P,) whether the fit can move a rate."""
        return abs(self.directions).sum(1) > 0

    def factors(self, concentration: float | None) -> np.ndarray:
        """(P,) what turns the rate constants into rates per second."""
        return np.where(self.binding, concentration or 0.0, 1.0)

    def nearest(self, logs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The (P,) log rates that meet the constraints and lie nearest to `logs`, by weighted least squares."""
        x = np.linalg.lstsq(weights[:, None] * self.directions, weights * (logs - self.offset))[0]
        return self.offset + self.directions @ x

    def check(self, concentrations: Sequence[float | None]) -> None:
        """Refuse concentrations, one for each record, that the scheme cannot use."""
        if None in concentrations:
            if self.binding.any():
                raise ValueError("binding rates need the concentration of each record, in molar")
            return
        if not self.binding.any():
            raise ValueError("a concentration was given, but no move binds; name those that do with --binding")
        if not all(isinstance(x, Real) and 0 <= x < math.inf for x in concentrations) or not any(concentrations):
            raise ValueError(f"concentrations must be in molar, none negative and not all 0; got {concentrations}")
        reach = self.scheme._replace(moves=self.scheme.moves[~self.binding]).reach()
        if 0 in concentrations and set(self.scheme.level[reach.all(0)]) != set(self.scheme.level):
            raise ValueError("at a concentration of 0, a channel with this scheme does not keep visiting each level")


def _reversibility(scheme: Scheme, binding: np.ndarray) -> Iterator[Equation]:
    """Around each cycle, the rates have the same product in both directions."""
    for cycle in scheme.cycles():
        terms, names = np.zeros(len(scheme.moves)), [scheme.names[k] for k in (*cycle, cycle[0])]
        for source, target in itertools.pairwise(names):
            terms[[scheme.find(f"{source}>{target}"), scheme.find(f"{target}>{source}")]] = 1, -1
        if terms @ binding:
            raise ValueError(
                f"the cycle {'-'.join(names)} binds more often in one direction than in the other, so it cannot be "
                "reversible at every concentration; name each of its binding moves with --binding"
            )
        yield Equation(terms, 0.0, f"microscopic reversibility around {'-'.join(names)}")


def _solve(equations: list[Equation], size: int) -> tuple[np.ndarray, np.ndarray]:
    """A solution, and the directions in which it can move."""
    kept: list[Equation] = []
    terms, totals = np.zeros((0, size)), np.zeros(0)
    for equation in equations:
        shares = np.linalg.lstsq(terms.T, equation.terms)[0]
        if not np.allclose(shares @ terms, equation.terms):
            kept.append(equation)
            terms, totals = np.vstack([terms, equation.terms]), np.append(totals, equation.total)
        elif (miss := abs(shares @ totals - equation.total)) > AGREEMENT * (1 + abs(shares).sum()):
            others = "; ".join(other.meaning for other, share in zip(kept, shares, strict=True) if abs(share) > 1e-9)
            raise ValueError(
                f"the constraints contradict each other, by a factor of {math.exp(min(miss, 700)):.5g}: "
                f"{equation.meaning} cannot hold together with {others}"
            )
    directions = linalg.null_space(np.vstack([terms, np.zeros(size)]))
    return np.linalg.lstsq(terms, totals)[0], np.where(abs(directions) > 1e-12, directions, 0)


def _log(name: str, value: float) -> float:
    if not (isinstance(value, Real) and 0 < value < math.inf):
        raise ValueError(f"{name} must be a positive number, got {value!r}")
    return math.log(value)
