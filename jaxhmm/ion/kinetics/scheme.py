"""Kinetic schemes: which states a channel has, what each conducts, and which moves are allowed."""

import itertools
import math
import re
from typing import NamedTuple

import numpy as np
from scipy.sparse import csgraph

MAX_STATES = 64  # of all the channels together


class Scheme(NamedTuple):
    """One channel's S states and P one-way moves."""

    names: tuple[str, ...]
    level: np.ndarray  # (S,) 0 is the lowest current
    moves: np.ndarray  # (P, 2) source and target

    @classmethod
    def parse(cls, text: str) -> Scheme:
        """Read a scheme such as "C1-C2-O, C2-C3". Its levels count from the closed one."""
        pairs = []
        for chain in text.upper().split(","):
            parts = [part.strip() for part in re.split(r"([->])", chain)]
            if len(parts) < 3 or not all(re.fullmatch(r"[A-Z]\d*", name) for name in parts[::2]):
                raise ValueError(
                    f"a scheme is states joined by - (both ways) or > (one way), such as C1-C2-O,C2-C3, and a state "
                    f"is a letter with an optional number; cannot read {chain.strip()!r}"
                )
            for source, link, target in zip(parts[::2], parts[1::2], parts[2::2], strict=False):
                if source == target:
                    raise ValueError(f"the scheme joins {source} to itself; number the states, as in C1-C2-O")
                pairs += [(source, target), (target, source)] if link == "-" else [(source, target)]
        names = tuple(dict.fromkeys(name for pair in pairs for name in pair))
        letters = {name[0] for name in names}
        if not letters >= {"C", "O"}:
            raise ValueError(f"a scheme needs a closed state, C, and an open one, O; got {', '.join(names)}")
        order = ["C", *sorted(letters - {"C", "O"}), "O"]
        moves = np.array([[names.index(name) for name in pair] for pair in dict.fromkeys(pairs)])
        scheme = cls(names, np.array([order.index(name[0]) for name in names]), moves)
        if not (reach := scheme.reach()).all():
            source, target = np.argwhere(~reach)[0]
            raise ValueError(
                f"in the scheme {text!r}, {names[target]} is not reachable from {names[source]}; "
                "each state must lead to every other"
            )
        return scheme

    def find(self, move: str) -> int:
        """The number of a move such as "C1>C2"."""
        moves = [">".join(pair) for pair in self.pairs]
        if (key := re.sub(r"\s|-(?=\s*>)", "", str(move).upper())) not in moves:
            raise ValueError(f"the scheme has no move {move!r}; its moves are {', '.join(moves)}")
        return moves.index(key)

    @property
    def pairs(self) -> tuple[tuple[str, str], ...]:
        """The names of each move's source and target."""
        return tuple((self.names[i], self.names[j]) for i, j in self.moves)

    def oriented(self, closed: int | None) -> Scheme:
        """With its levels counted from the lowest current. If no level is known to be closed, they name the states."""
        if closed is None:
            return self._replace(names=tuple(f"L{k}" for k in self.level))
        return self._replace(level=self.level.max() - self.level) if closed else self

    def reach(self) -> np.ndarray:
        """(S, S) whether one state leads to another."""
        return csgraph.shortest_path(self._graph()) < np.inf

    def cycles(self) -> list[list[int]]:
        """The states around each of a set of cycles from which all others follow. None if any move goes one way."""
        graph = self._graph()
        if (graph != graph.T).any():
            return []
        tree = csgraph.breadth_first_tree(graph, 0).toarray()
        before = csgraph.shortest_path(tree, directed=False, return_predecessors=True)[1]
        cycles = []
        for first, last in np.argwhere(np.triu(graph - tree - tree.T)).tolist():  # each other link closes one
            cycle = [last]
            while cycle[-1] != first:
                cycle.append(int(before[first, cycle[-1]]))
            cycles.append(cycle[::-1])
        return cycles

    def depth(self) -> np.ndarray:
        """(S,) the fewest moves from each state to another level."""
        distance = csgraph.shortest_path(self._graph())
        return np.where(self.level[:, None] != self.level, distance, np.inf).min(1)

    def require_equal_steps(self) -> None:
        if self.level.max() > 1:
            raise ValueError("with channels, the scheme can have only closed and open states, so that steps are equal")

    def patch(self, channels: int, most: int = MAX_STATES) -> tuple[np.ndarray, np.ndarray]:
        """Identical, independent channels as one chain, whose K states say how many are in each of the scheme's.

        Returns:
            The (K,) levels, and a (P, K, K) basis: the generator is its sum weighted by the P rates.
        """
        size = len(self.names)
        if (count := math.comb(channels + size - 1, channels)) > most:
            raise ValueError(f"{channels} channels of {size} states make {count} states; the limit is {most}")
        states = list(itertools.combinations_with_replacement(range(size), channels))
        basis = np.zeros((len(self.moves), count, count))
        for p, (source, target) in enumerate(self.moves):
            for k, state in enumerate(states):
                if source in state:
                    i = state.index(source)
                    after = states.index(tuple(sorted((*state[:i], target, *state[i + 1 :]))))
                    basis[p, k, after], basis[p, k, k] = state.count(source), -state.count(source)
        return self.level[np.array(states)].sum(1), basis

    def _graph(self) -> np.ndarray:
        graph = np.zeros((len(self.names),) * 2)
        graph[tuple(self.moves.T)] = 1
        return graph
