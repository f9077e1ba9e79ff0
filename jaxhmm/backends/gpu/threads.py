"""A step of the engine as the code of one GPU thread, where each state of each sequence has a thread.

The step is rewritten entry by entry (`unrolling`). A row of K entries is one register, in which the thread of state k
holds entry k. An operation on whole rows is then one instruction. Only where it mixes the entries of a row, as the
transitions do, must the threads of a sequence exchange theirs.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxhmm.backends import unrolling

Register = Array | Callable[[], Array]  # or the way to load it, which waits for its first use


@dataclasses.dataclass(frozen=True, eq=False)
class Held:
    """The entry that the thread of one state has in a register. Any other entry is the same in all K threads."""

    register: Register
    state: int


@dataclasses.dataclass
class Threads:
    """The threads of a block, during one step. A register is an array with an element for each of them."""

    states: int
    own: Array  # each thread's state
    rotations: Callable[[Array], list[Array]]  # in rotation r, the thread of state k sees the register of state k + r
    _exchanged: dict[int, tuple[Register, list[Array]]] = dataclasses.field(default_factory=dict)

    def entries(self, registers: Sequence[Register], shape: tuple[int, ...]) -> np.ndarray:
        """An array of this shape, from a register for each of its rows; or for each entry, if it has no rows of K."""
        if shape[-1:] != (self.states,):
            return unrolling.objects([_loaded(x) for x in registers]).reshape(shape)
        return unrolling.objects([Held(x, k) for x in registers for k in range(self.states)]).reshape(shape)

    def registers(self, entries: np.ndarray) -> list[Array]:
        """The inverse of `entries`."""
        rows = entries.reshape(-1, self.states if entries.shape[-1:] == (self.states,) else 1)
        return [self._register(row) for row in rows]

    def each(self, function: Callable[..., Any], *operands: np.ndarray) -> np.ndarray:
        """An elementwise function."""
        broadcast = np.broadcast_arrays(*operands)
        if any(map(self._crosses_rows, broadcast)):  # as in a sum along rows. In turn, they need fewer registers
            results = [function(*map(self._shared, x)) for x in zip(*(x.flat for x in broadcast), strict=True)]
            return unrolling.objects(results).reshape(broadcast[0].shape)
        results = [function(*x) for x in zip(*map(self.registers, broadcast), strict=True)]
        return self.entries(results, broadcast[0].shape)

    def _crosses_rows(self, entries: np.ndarray) -> bool:
        row: Any = entries.flat[: self.states] if entries.shape[-1:] == (self.states,) else []
        return len({id(x.register) for x in row if isinstance(x, Held)}) > 1

    def _register(self, row: np.ndarray) -> Array:
        first = row[0]
        if len(row) == self.states and all(
            isinstance(x, Held) and x.register is first.register and x.state == k for k, x in enumerate(row)
        ):
            return _loaded(first.register)
        if all(x is first for x in row):
            return self._shared(first)
        return functools.reduce(
            lambda rest, k: lax.select(self.own == k, self._shared(row[k]), rest),
            range(1, len(row)),
            self._shared(first),
        )

    def _shared(self, entry: Any) -> Array:
        """An entry in every thread of its sequence."""
        if not isinstance(entry, Held):
            return jnp.broadcast_to(entry, self.own.shape)
        if id(entry.register) not in self._exchanged:
            rows = self.rotations(_loaded(entry.register))
            for bit in (1 << i for i in range(len(rows).bit_length() - 1)):  # each thread undoes its own rotation
                rows = [lax.select(self.own & bit != 0, rows[i - bit], row) for i, row in enumerate(rows)]
            self._exchanged[id(entry.register)] = entry.register, rows
        return self._exchanged[id(entry.register)][1][entry.state]


def _loaded(register: Register) -> Array:
    return register() if callable(register) else register
