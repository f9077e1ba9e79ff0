"""Guesses at the states, each suited to another way in which states can differ or follow one another."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxhmm.fit.starts import clusters

MOST_SPLIT = 5  # states that a regrouping tries to split


class Guess(NamedTuple):
    weights: np.ndarray  # (N, K) of each position for each state
    moves: np.ndarray  # (K, K) counts of transitions


class Guesser(NamedTuple):
    """Features of a sequence, in standard units.

    Attributes:
        levels: (N, F) whose means differ between states that differ in level.
        contrasts: (N, F) whose means differ between states that differ in any way.
    """

    levels: np.ndarray
    contrasts: np.ndarray
    states: int
    allowed: np.ndarray | None
    rng: np.random.Generator

    def varied(self) -> Iterator[Guess]:
        """Those that most often win come first."""
        levels, contrasts, count = self.levels, self.contrasts, self.states
        plain, signs = self._labels(levels), np.where(np.arange(len(levels)) % 2, -1, 1)[:, None]
        distances = np.square(levels - np.median(levels, 0)).sum(1, keepdims=True)
        spreads = np.log(distances + 1e-3 * np.median(distances) + 1e-30)
        spreads -= spreads.mean()
        yield self._guess(plain, 0.75, np.eye(count))  # noise makes labels flicker: states are stickier than they look
        yield self._smoothed(contrasts, 16)
        yield self._guess(self._labels(levels, far=True))  # rare levels
        yield self._guess(plain, 0.5, self._cycle(plain))  # alternation, and cycles
        yield self._smoothed(spreads, 6)
        yield self._smoothed(levels, 4)
        yield self._guess(self._labels(signs * clusters.smooth(signs * contrasts, 7)))  # alternation that is faint
        yield self._smoothed(contrasts, 64)
        yield self._smoothed(levels, 32)
        yield self._smoothed(contrasts, 4)
        yield self._guess(self._labels(np.hstack([levels, np.roll(levels, 1, 0)])))  # states that differ in context
        for labels in (self._labels(contrasts), self._labels(spreads)):
            yield self._guess(labels, 0.7, self._cycle(labels))
        yield self._guess(self._labels(clusters.standardise(clusters.ranks(levels))))  # skewed data
        yield from self.slow()

    def slow(self) -> Iterator[Guess]:
        """For states that last hundreds of steps or more, and may differ too little to show in fewer."""
        for width in (256, 2048):
            if 12 * width <= len(self.levels):
                yield self._smoothed(self.levels, width)
                yield self._smoothed(self.contrasts, width)

    def regrouped(self, posterior: np.ndarray, scores: np.ndarray, splits: int = MOST_SPLIT) -> Iterator[Guess]:
        """A fit's two most alike states become one, which frees a state for the worst-explained data or a split."""
        if self.states < 2:
            return
        behind = np.maximum(scores - scores.max(1, keepdims=True), -100)
        gains = posterior.T @ behind
        losses = np.where(np.eye(self.states), np.inf, gains.diagonal()[:, None] - gains)
        freed, heir = np.unravel_index(losses.argmin(), losses.shape)
        merged = posterior.copy()
        merged[:, heir] += merged[:, freed]
        merged[:, freed] = 0

        def given_to_freed(chosen: np.ndarray) -> Guess:
            weights = np.where(chosen[:, None], np.arange(self.states) == freed, merged)
            return Guess(weights, weights[:-1].T @ weights[1:])

        fit = np.where(scores.any(1), np.delete(scores, freed, 1).max(1), np.inf)  # a missing observation scores 0
        rare = max(len(fit) // 1000, min(8, len(fit) // 2))
        yield given_to_freed(fit <= np.partition(fit, rare)[rare])
        for state in np.argsort(-merged.sum(0))[: min(splits, self.states - 1)]:
            if (own := merged[:, state] > 0.5).sum() > 1:
                by_level = clusters.smooth(self.levels * own[:, None], 3)[own]
                by_fit = clusters.smooth(np.where(own, behind[:, state] + scores.max(1), 0)[:, None], 7)[own]
                by_fit /= clusters.smooth(1.0 * own[:, None], 7)[own]
                for features in (by_level, by_fit):
                    chosen = own.copy()
                    chosen[own] = clusters.k_means(features, 2, None, self.rng) == 1
                    yield given_to_freed(chosen)

    def _labels(self, features: np.ndarray, far: bool = False) -> np.ndarray:
        return clusters.k_means(features, self.states, self.allowed, self.rng, far)

    def _smoothed(self, features: np.ndarray, width: int) -> Guess:
        width = min(width, len(features) // 10 + 1)
        labels = self._labels(clusters.smooth(features, width))
        changes = (labels[1:] != labels[:-1]).mean() if len(labels) > 1 else 0
        return self._guess(labels, max(0, 1 - 1 / max(width * changes, 1)), np.eye(self.states))

    def _cycle(self, labels: np.ndarray) -> np.ndarray:
        """The cycle through all the states that follows the labels' most telling moves."""
        moves, order = self._guess(labels).moves + 1.0, [0]
        affinity = moves / moves.sum(0) / moves.sum(1, keepdims=True)
        while len(order) < self.states:
            preference = affinity[order[-1]] - affinity[:, order[-1]]
            order.append(max(set(range(self.states)) - set(order), key=preference.__getitem__))
        return np.eye(self.states)[np.roll(order, -1)[np.argsort(order)]]

    def _guess(self, labels: np.ndarray, share: float = 0.0, pattern: np.ndarray | None = None) -> Guess:
        """The moves are those of the labels, with a `share` of them replaced by the transition matrix `pattern`."""
        count = self.states
        moves = np.bincount(labels[:-1] * count + labels[1:], minlength=count**2).reshape(count, count)
        if pattern is not None:
            moves = (1 - share) * moves + share * moves.sum(1, keepdims=True) * pattern
        return Guess(np.eye(count)[labels], moves)
