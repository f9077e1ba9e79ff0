"""The Laplace approximation to the likelihood of the variances of Gaussian coefficients.

Coefficients b have the penalty b S b / 2, where S = sum_j exp(r_j) S_j, and r_j is minus the log of a variance. About a
fit, the rest of the objective is taken to be quadratic, with gradient g and information H. Integrating out all the
parameters then leaves, with u = g - S b,

    V(r) = (sum_j rank(S_j) r_j - log det(H + S) - b S b + u (H + S)^-1 u) / 2.

For a linear model with Gaussian noise this is exactly the restricted likelihood (REML). Otherwise it neglects how H
changes with r, as do Wood and Fasiolo (2017, Biometrics 73) and Koslik (2024, arXiv:2411.11498).
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, stats

from jaxhmm.fit.curvature import FLAT

RANGE = 18.0  # of r about 0, at which a coefficient's variance is one natural unit
LEVEL = 0.95


class Block(NamedTuple):
    """The coefficients that share a variance."""

    places: np.ndarray  # (m,) among the n coordinates
    values: np.ndarray  # (m,) b
    structure: np.ndarray  # (m, m) S_j
    rank: int


class Marginal:
    """V about a fit with the log-precisions `at`, from the (n,) gradient and (n, n) information that include theirs."""

    def __init__(self, blocks: list[Block], at: np.ndarray, gradient: np.ndarray, information: np.ndarray):
        self.blocks, self.at, self.size = blocks, at, len(gradient)
        precision, pull = self._penalty(at)
        curvatures, directions = np.linalg.eigh(information - precision)
        # Away from its own maximum a likelihood may curve upwards, and V would have no bound.
        self.information = directions * np.maximum(curvatures, FLAT**2) @ directions.T
        self.gradient = gradient + pull

    def penalised(self, r: np.ndarray) -> np.ndarray:
        """H + S."""
        return self.information + self._penalty(r)[0]

    def value_and_slope(self, r: np.ndarray) -> tuple[float, np.ndarray]:
        precision, pull = self._penalty(r)
        root, slope = linalg.cho_factor(self.information + precision), np.zeros(len(r))
        covariance = linalg.cho_solve(root, np.eye(self.size))
        step = covariance @ (self.gradient - pull)
        # At the step's end the terms are small, where b S b and u (H + S)^-1 u would nearly cancel.
        value = self.gradient @ step - step @ self.information @ step / 2 - np.log(root[0].diagonal()).sum()
        for j, (places, values, structure, rank) in enumerate(self.blocks):
            moved = values + step[places]
            squares, spread = moved @ structure @ moved, np.sum(covariance[np.ix_(places, places)] * structure)
            value += (rank * r[j] - np.exp(r[j]) * squares) / 2
            slope[j] = (rank - np.exp(r[j]) * (squares + spread)) / 2
        return value, slope

    def best(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, float]:
        """The r within these bounds at which V is highest, and by how much it exceeds V at the fit."""

        def loss(r: np.ndarray) -> tuple[float, np.ndarray]:
            value, slope = self.value_and_slope(r)
            return present - value, -slope

        present, bounds = self.value_and_slope(self.at)[0], np.clip(np.stack([low, high], 1), -RANGE, RANGE)
        found = optimize.minimize(loss, np.clip(self.at, *bounds.T), jac=True, method="L-BFGS-B", bounds=bounds)
        return found.x, -found.fun

    def limit(self, j: int, direction: int) -> float:
        """An end of r_j's profile likelihood interval, which is infinite if V never falls far enough."""

        def excess(value: float) -> float:
            own = np.arange(len(self.at)) == j
            return (
                self.best(np.where(own, value, -RANGE), np.where(own, value, RANGE))[1] + stats.chi2.ppf(LEVEL, 1) / 2
            )

        inner = self.at[j]
        while direction * inner < RANGE:
            if excess(outer := inner + direction) < 0:
                return optimize.brentq(excess, inner, outer, xtol=1e-3)
            inner = outer
        return direction * np.inf

    def _penalty(self, r: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """S, and S b."""
        precision, pull = np.zeros((self.size, self.size)), np.zeros(self.size)
        for weight, (places, values, structure, _) in zip(np.exp(r), self.blocks, strict=True):
            precision[np.ix_(places, places)] = weight * structure
            pull[places] = weight * structure @ values
        return precision, pull
