"""What a back end does, and the plain scan that does it unless a subclass knows a faster way."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxhmm._utils.compiling import Effort
from jaxhmm.backends import tuning
from jaxhmm.backends.deferred import computed
from jaxhmm.backends.fusion import fuse
from jaxhmm.backends.job import Job, power_of_two
from jaxhmm.engine import backward, filtering, forward, paths
from jaxhmm.engine.lattice import Expected, Lattice, Weights
from jaxhmm.engine.results import Filter, Path, Viterbi

# A result, and (B,) which of its rows are exact. The others go to the `fallback`.
type Vouched[Result] = tuple[Result, Array]
type Operation[Result] = Callable[["Backend", Lattice], Vouched[Result]]


@dataclasses.dataclass(frozen=True)
class Backend:
    """A way to run the engine on a batch. This one is `vmap` of the plain scan: it compiles at once, and is exact.

    The public methods give the results their conventions for empty, impossible and invalid sequences. A subclass
    overrides the private ones that they call.

    Attributes:
        on_cpu: Whether scans stop at the padding, and run as CPU kernels where they can. That has no derivative.
    """

    on_cpu: bool = False

    @property
    def defers(self) -> bool:
        """Whether it can compute the emissions' scores inside its scans."""
        return False

    def log_prob(self, lattice: Lattice) -> Vouched[Expected]:
        total, exact = self._log_prob(lattice)
        return Expected(_settle(total, lattice)), exact

    def posterior(self, lattice: Lattice) -> Vouched[Expected]:
        found, exact = self._expect(lattice, counts=False)
        return self._settled(Expected(*found[:3]), exact, lattice)

    def counts(self, lattice: Lattice) -> Vouched[Expected]:
        """All that a gradient needs. An HMM's `ends` are left out."""
        found, exact = self._expect(lattice, counts=True)
        return self._settled(found._replace(ends=None) if lattice.weights.ending is None else found, exact, lattice)

    def everything(self, lattice: Lattice) -> Vouched[Expected]:
        """The three above by one plain scan, so that a small job compiles one program for them."""
        return self._settled(*Backend._expect(self, lattice, counts=True), lattice)

    def viterbi(self, lattice: Lattice) -> Vouched[Viterbi]:
        found, exact = self._viterbi(lattice)
        return _existing(found, lattice), exact

    def sample_path(self, lattice: Lattice) -> Vouched[Path]:
        found, exact = self._sample(lattice)
        return Path(*_existing(found, lattice)[:2]), exact

    def filter(self, lattice: Lattice) -> Vouched[Filter[Array]]:
        found, exact = self._filter(lattice)
        nothing = _settle(jnp.zeros_like(found.log_probs[:, 0]), lattice)
        return found._replace(log_probs=found.log_probs + nothing[:, None]), exact

    def smooth(self, lattice: Lattice, lag: int) -> Vouched[Array]:
        states, exact = self._smooth(lattice, min(lag, lattice.scores.emissions.shape[1] - 1))
        return states + _settle(jnp.zeros_like(states[:, 0, 0]), lattice)[:, None, None], exact

    def run[Result](self, operation: Operation[Result], lattice: Lattice) -> Vouched[Result]:
        """One of the methods above."""
        return operation(self, lattice if self.defers else computed(lattice))

    def fallback(self, job: Job) -> Backend | None:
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
        stored = job._replace(length=length).kept
        return min(power_of_two(job.rows), power_of_two(tuning.PLAIN_PIECE // stored)), length

    def stretch(self, job: Job) -> int:
        """The positions in a span, if a lone sequence is so long that it should go in stretches; and otherwise 0."""
        return 0

    def effort(self, job: Job) -> Effort:
        """How hard to optimise the programs around the scans of a piece."""
        return Effort.LEAST if job.rows * job.numbers <= tuning.LEAST_EFFORT else Effort.QUICK

    def _log_prob(self, lattice: Lattice) -> Vouched[Array]:
        return self._scan(forward.log_prob, lattice)

    def _expect(self, lattice: Lattice, counts: bool) -> Vouched[Expected]:
        return self._scan(backward.expect, lattice)

    def _viterbi(self, lattice: Lattice) -> Vouched[Viterbi]:
        return self._scan(paths.viterbi, lattice)

    def _sample(self, lattice: Lattice) -> Vouched[Viterbi]:
        return self._scan(paths.sample, lattice)

    def _filter(self, lattice: Lattice) -> Vouched[Filter[Array]]:
        return self._scan(filtering.filter, lattice)

    def _smooth(self, lattice: Lattice, lag: int) -> Vouched[Array]:
        return vouched(each(functools.partial(filtering.smooth, lag=lag), lattice), lattice)

    def _scan[Result](self, function: Callable[..., Result], lattice: Lattice) -> Vouched[Result]:
        rows, size, _ = lattice.scores.emissions.shape
        if self.on_cpu:
            longest = size if lattice.lengths is None else lattice.lengths.max()
            # `fuse` judges by a step's shapes whether it can be one kernel, and cannot see those that `vmap` adds.
            function = functools.partial(function, scan=functools.partial(_scan_until, longest, size, rows == 1))
        return vouched(each(function, lattice), lattice)

    def _settled(self, found: Expected, exact: Array, lattice: Lattice) -> Vouched[Expected]:
        """An invalid sequence has NaN posteriors. A back end with a fallback leaves it to that, and saves a copy."""
        found = found._replace(log_prob=_settle(found.log_prob, lattice))
        invalid = jnp.isnan(found.log_prob)
        if self.fallback(Job.of(lattice)) is not None:
            return found, exact & ~invalid
        states, ends = jax.tree.map(lambda x: jnp.where(invalid[:, None, None], jnp.nan, x), found[1:3])
        return found._replace(states=states, ends=ends), exact


def padded_length(length: int) -> int:
    """A power of 2; or, where that padding would cost more than compiling, a multiple of an eighth of one."""
    step = power_of_two(max(length, tuning.SHORTEST_PADDED)) // (8 if length > tuning.FINELY_PADDED else 1)
    return max(1, -(-length // step)) * step


def each[Result](function: Callable[..., Result], lattice: Lattice, at_once: int | None = None) -> Result:
    """`function(weights, scores, length)` for each sequence: for all together, or for so many `at_once`."""
    weights, scores, lengths = lattice
    rows, size, _ = scores.emissions.shape
    lengths = jnp.full(rows, size, jnp.int32) if lengths is None else lengths

    def one(own: Any) -> Result:
        mine = (x[0] if y is None and x is not None else y for x, y in zip(weights, own[0], strict=True))
        return function(Weights._make(mine), *own[1:])

    own = jax.tree.map(lambda x: x if len(x) > 1 else None, weights), scores, lengths
    if rows == 1:
        return jax.tree.map(lambda x: x[None], one(jax.tree.map(lambda x: x[0], own)))
    if rows <= (at_once or rows):
        return jax.vmap(one)(own)
    assert at_once is not None
    filled = jax.tree.map(lambda x: jnp.pad(x, [(0, -rows % at_once)] + [(0, 0)] * (x.ndim - 1)), own)
    return jax.tree.map(lambda x: x[:rows], lax.map(one, filled, batch_size=at_once))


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


def vouched[Result](result: Result, lattice: Lattice) -> Vouched[Result]:
    """A result whose rows are all exact."""
    return result, jnp.ones(lattice.scores.emissions.shape[0], bool)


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
