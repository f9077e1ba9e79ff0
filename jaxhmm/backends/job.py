"""The size of a job, which is all that the choice of a back end and of padding looks at."""

from typing import NamedTuple

from jaxhmm.engine.lattice import Lattice


class Job(NamedTuple):
    rows: int  # sequences
    length: int
    states: int
    longest: int  # D, or 0 for an HMM
    width: int = 1  # numbers held for each position and state
    traces: bool = True  # whether anything is kept of each position. If not, pieces can be larger

    @classmethod
    def of(cls, lattice: Lattice) -> Job:
        ending = lattice.weights.ending
        rows, length, states = lattice.scores.emissions.shape
        return cls(rows, length, states, 0 if ending is None else ending.shape[1])

    @property
    def numbers(self) -> int:
        """Of one sequence."""
        return max(self.length, 1) * self.states * self.width

    @property
    def kept(self) -> int:
        """Numbers that the plain forward pass keeps of one sequence, for the backward pass."""
        return self.length * self.states * max(self.states + max(self.longest, 1), self.width)


def power_of_two(n: int) -> int:
    """The least that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()
