"""What a back end does, and the plain scan that does it unless a subclass knows a faster way."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm.backends import tuning
from jaxhmm.backends.fusion import fuse
from jaxhmm.backends.job import Job, power_of_two
from jaxhmm.compiling import Effort
from jaxhmm.engine import backward, filtering, forward, paths
from jaxhmm.engine.lattice import Expected, Lattice
from jaxhmm.engine.results import Filter, Path, Viterbi

Result = TypeVar("Result")
Vouched = tuple[Result, Array]  # a result, and (B,) which of its rows are exact. The others go to the `fallback`
Operation = Callable[["Backend", Lattice], Vouched[Result]]


@dataclasses.dataclass(frozen=True)
class Backend:
    """A way to run the engine on a batch. This one is `vmap` of the plain scan: it compiles at once, and is exact.

    The public methods give the results their conventions for empty, impossible and invalid sequences. A subclass
    overrides the private ones that they call.

    Attributes:
        on_cpu: Whether scans stop at the padding, and run as CPU kernels where they can. That has no derivative.
    """

    on_cpu: bool = False
    defers: ClassVar[bool] = False  # whether it can compute the emissions' scores inside its scans

    def log_prob(self, lattice: Lattice) -> Vouched[Expected]:
        total, exact = self._log_prob(lattice)
        return Expected(_settle(total, lattice)), exact

    def posterior(self, lattice: Lattice) -> Vouched[Expected]:
        found, exact = self._expect(lattice, counts=False)
        return self._settled(Expected(*found[:3]), lattice), exact

    def counts(self, lattice: Lattice) -> Vouched[Expected]:
        """All that a gradient needs. An HMM's `ends` are left out."""
        found, exact = self._expect(lattice, counts=True)
        return self._settled(found._replace(ends=None) if lattice.weights.ending is None else found, lattice), exact

    def everything(self, lattice: Lattice) -> Vouched[Expected]:
        """The three above by one plain scan, so that a small job compiles one program for them."""
        found, exact = Backend._expect(self, lattice, counts=True)
        return self._settled(found, lattice), exact

    def viterbi(self, lattice: Lattice) -> Vouched[Viterbi]:
        found, exact = self._viterbi(lattice)
        return _existing(found, lattice), exact

    def sample_path(self, lattice: Lattice) -> Vouched[Path]:
        found, exact = self._sample(lattice)
        return Path(*_existing(found, lattice)[:2]), exact

    def filter(self, lattice: Lattice) -> Vouched[Filter[Array]]:
        found = self._filter(lattice)
        nothing = _settle(jnp.zeros_like(found.log_probs[:, 0]), lattice)
        return found._replace(log_probs=found.log_probs + nothing[:, None]), _all(lattice)

    def smooth(self, lattice: Lattice, lag: int) -> Vouched[Array]:
        lag = min(lag, lattice.scores.emissions.shape[1] - 1)
        states = _each(functools.partial(filtering.smooth, lag=lag), lattice)
        return states + _settle(jnp.zeros_like(states[:, 0, 0]), lattice)[:, None, None], _all(lattice)

    def run(self, operation: Operation[Result], lattice: Lattice) -> Vouched[Result]:
        """One of the methods above."""
        return operation(self, lattice)

    def fallback(self, job: Job) -> "Backend | None":
        """The back end for the rows that this one does not vouch for. None if it vouches for all."""
        return None

    def plan(self, job: Job, workers: int) -> tuple[int, int]:
        """The rows and the length of the pieces in which to run a job, on so many threads."""
        if job.rows <= tuning.ROWS_IN_TURN and self.on_cpu:
            fitting = (
                n for n in tuning.COARSE_LENGTHS if job.length <= n <= tuning.MOST_COARSE // job.states // job.width
            )
            return 1, next(fitting, padded_length(job.length))
        length = padded_length(job.length)
        stored = length * job.states * max(job.states + job.longest, job.width)
        return min(power_of_two(job.rows), power_of_two(tuning.PLAIN_PIECE // stored)), length

    def effort(self, job: Job) -> Effort:
        """How hard to optimise the programs around the scans of a piece."""
        return Effort.LEAST if job.rows * job.numbers <= tuning.LEAST_EFFORT else Effort.QUICK

    def _log_prob(self, lattice: Lattice) -> Vouched[Array]:
        return self._scan(forward.log_prob, lattice), _all(lattice)

    def _expect(self, lattice: Lattice, counts: bool) -> Vouched[Expected]:
        return self._scan(backward.expect, lattice), _all(lattice)

    def _viterbi(self, lattice: Lattice) -> Vouched[Viterbi]:
        return self._scan(paths.viterbi, lattice), _all(lattice)

    def _sample(self, lattice: Lattice) -> Vouched[Viterbi]:
        return self._scan(paths.sample, lattice), _all(lattice)

    def _filter(self, lattice: Lattice) -> Filter[Array]:
        return self._scan(filtering.filter, lattice)

    def _scan(self, function: Callable[..., Result], lattice: Lattice) -> Result:
        if not self.on_cpu:
            return _each(function, lattice)
        rows, size, _ = lattice.scores.emissions.shape
        longest = size if lattice.lengths is None else lattice.lengths.max()
        # `fuse` judges by a step's shapes whether XLA can make it one kernel, and cannot see those that `vmap` adds.
        return _each(
            functools.partial(function, scan=functools.partial(_scan_until, longest, size, rows == 1)), lattice
        )

    def _settled(self, found: Expected, lattice: Lattice) -> Expected:
        """An invalid sequence has NaN posteriors. A back end with a fallback leaves it to that, and saves a copy."""
        found = found._replace(log_prob=_settle(found.log_prob, lattice))
        if self.fallback(Job.of(lattice)) is not None:
            return found
        invalid = jnp.isnan(found.log_prob)[:, None, None]
        states, ends = jax.tree.map(lambda x: jnp.where(invalid, jnp.nan, x), found[1:3])
        return found._replace(states=states, ends=ends)


def padded_length(length: int) -> int:
    """A power of 2; or, where that padding would cost more than compiling, a multiple of an eighth of one."""
    step = power_of_two(max(length, tuning.SHORTEST_PADDED)) // (8 if length > tuning.FINELY_PADDED else 1)
    return max(1, -(-length // step)) * step


def _each(function: Callable[..., Result], lattice: Lattice) -> Result:
    """`function(weights, scores, length)` for each sequence."""
    weights, scores, lengths = lattice
    rows, size, _ = scores.emissions.shape
    lengths = jnp.full(rows, size, jnp.int32) if lengths is None else lengths
    if rows == 1:
        return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], (weights, scores, lengths))))
    axes = jax.tree.map(lambda x: 0 if len(x) > 1 else None, weights)
    return jax.vmap(function, (axes, 0, 0))(jax.tree.map(lambda x: x if len(x) > 1 else x[0], weights), scores, lengths)


def _scan_until(
    longest: Any, size: int, fused: bool, step: Callable[..., Any], carry: Any, xs: Any, reverse: bool = False
) -> Any:
    """`lax.scan` over `size` positions or chunks of them, up to the `longest` sequence's end. Later outputs are 0.

    If it is `fused`, small steps go by runs, each of which is one kernel.
    """
    count, step = len(jax.tree.leaves(xs)[0]), jax.jit(step)  # so that it is traced once, for its shapes and the loop
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), xs)
    shapes = jax.eval_shape(step, carry, one)[1]
    widest = max(x.size * x.dtype.itemsize for x in jax.tree.leaves((one, shapes)))
    run = math.gcd(count, tuning.PLAIN_RUN) if fused and 2 * widest * tuning.PLAIN_RUN <= tuning.CHUNK_BYTES else 1
    scan = functools.partial(lax.scan, step, reverse=reverse)
    needed = jnp.clip(-(-longest // (run * max(size // count, 1))), 0, count // run)

    def body(i: Array, state: Any) -> Any:
        first = run * (needed - 1 - i if reverse else i)
        start: dict[str, Any] = {"start_index": first, "axis": 0, "allow_negative_indices": False}
        rows = jax.tree.map(functools.partial(lax.dynamic_slice_in_dim, slice_size=run, **start), xs)
        carry, found = (fuse(scan) if fused else scan)(state[0], rows)
        return carry, jax.tree.map(functools.partial(lax.dynamic_update_slice_in_dim, **start), state[1], found)

    outputs = jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), shapes)
    return lax.fori_loop(jnp.zeros_like(needed), needed, body, (carry, outputs))


def _all(lattice: Lattice) -> Array:
    return jnp.ones(lattice.scores.emissions.shape[0], bool)


def _settle(total: Array, lattice: Lattice) -> Array:
    """`total`, but 0 for an empty sequence and NaN for an impossible length."""
    if (lengths := lattice.lengths) is None:
        return total
    invalid = (lengths < 0) | (lengths > lattice.scores.emissions.shape[1])
    return jnp.where(lengths == 0, 0, total) + jnp.where(invalid, jnp.nan, 0).astype(total.dtype)


def _existing(found: Viterbi, lattice: Lattice) -> Viterbi:
    """An impossible or invalid sequence has no path."""
    total = _settle(found.log_prob, lattice)
    exists = (total > -jnp.inf)[:, None]
    return Viterbi(jnp.where(exists, found.path, -1), exists & found.ends, total)
