"""Running a task on all the data: as part of the user's trace, or piece by piece in programs of our own."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm import backends, parameters, precision
from jaxhmm._utils import checks
from jaxhmm._utils.compiling import Effort, compiled, is_eager
from jaxhmm._utils.threads import in_threads
from jaxhmm.backends import Name, Request, tuning
from jaxhmm.backends.job import Job
from jaxhmm.backends.scan import Backend, Operation, Vouched
from jaxhmm.backends.transforms import Transformable, exactly
from jaxhmm.emissions import probing
from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.engine.lattice import Expected, Lattice
from jaxhmm.models import pieces, sharding, stretches, tasks
from jaxhmm.models.data import Batch
from jaxhmm.models.structure import Structure

Task = Callable[..., Vouched[Any]]  # takes a back end, a model, a batch (B, T, ...), and its own options


def run(task: Task, model: Structure, given: Batch | list[Batch], backend: Name, *options: Any, copies: int = 1) -> Any:
    """The task's results, in the shape of the data. It scans each sequence so many `copies` times."""
    rank, first = len(model.emissions.event_shape), given[:1] if isinstance(given, list) else [given]
    asked = backends.request(backend, *(x.y for x in first), *jax.tree.leaves(model))
    job = model.job(*pieces.extent(given, rank))._replace(traces=options[:1] != (Backend.log_prob,))
    job = job._replace(width=job.width * copies)
    wide = precision.is_wide([x.y for x in first])
    with precision.scope(wide):
        if is_eager() and checks.is_concrete(model, given):
            chosen, scanned = _choose(asked, job._replace(length=job.length * copies), task, options)
            parts = pieces.split(given, rank, job, chosen)
            results = each(functools.partial(_eager, task, asked, chosen, scanned, model, options), parts, model, asked)
        else:
            parts = pieces.split(given, rank, job, None)
            results = (_traced(task, asked, model, options, x.batch) for x in parts)
        found = pieces.unpack(results, parts) if isinstance(given, list) else pieces.join(results, parts, given, rank)
    return precision.held(found) if wide else found


def each(function: Callable[[Any], Any], parts: Sequence[Any], model: Structure, asked: Request) -> Iterator[Any]:
    """`function` of each piece or stretch. On a CPU they run on threads, since one scan keeps only one core busy."""
    if len(parts) > 1 and asked.on_cpu:
        inputs = parts[0].batch.inputs
        if not probing.calls_lapack(model.emissions, None if inputs is None else inputs.shape[-1]):
            return in_threads(lambda part: jax.block_until_ready(function(part)), parts)
    return map(function, parts)


def staged[Result](backend: Backend, operation: Operation[Result], lattice: Lattice) -> Vouched[Result]:
    """An operation in a program of its own, which so serves every family of emissions and of durations."""
    return _operate(backend, operation, lattice, effort=_scanning(backend, Job.of(lattice)))


def counts(
    backend: Backend, model: Structure, batch: Batch, defer: bool = False
) -> Vouched[tuple[Lattice, Dynamics, Expected]]:
    """The expected counts of a piece, with what they were found from."""
    lattice, dynamics = prepare(backend, model, batch, defer)
    found, exact = staged(backend, Backend.everything if type(backend) is Backend else Backend.counts, lattice)
    return (lattice, dynamics, found), exact


def prepare(backend: Backend, model: Structure, batch: Batch, defer: bool = False) -> tuple[Lattice, Dynamics]:
    """The first stage: the lattice, and the `Dynamics` that it was made from.

    A large job may `defer` its scores to the scan, which then serves only this family.
    """
    job = model.job(*batch.y.shape[:2])
    apart = job.longest and not model.varying and all(x.dtype == batch.y.dtype for x in parameters.floats(model))
    apart = apart and parameter_effort(backend, job) is not backend.effort(job)
    dynamics = _dynamics(model, effort=Effort.LEAST) if apart else None
    defer = defer and backend.defers and backend.effort(job) is Effort.FULL
    return _prepare(model, batch, dynamics, defer, effort=backend.effort(job))


def parameter_effort(backend: Backend, job: Job) -> Effort:
    """How hard to optimise work on the parameters alone. Beside a long sequence's scans it takes no time."""
    effort = backend.effort(job)
    return Effort.LEAST if effort is Effort.QUICK and job.rows * job.numbers > tuning.LEAST_EFFORT else effort


def sharing_states(lattice: Lattice) -> Lattice:
    """A single sequence's lattice, with states that are never entered added, so that several K share their scans."""
    rows, _, states = lattice.scores.emissions.shape
    if rows > 1 or states > tuning.MOST_SHARING_STATES or lattice.weights.ending is not None:
        return lattice

    def pad(path: Any, x: jax.Array) -> jax.Array:
        axes = 2 if path[-1].name == "transitions" else 1
        edges = [(0, 0)] * (x.ndim - axes) + [(0, tuning.padded_states(states) - states)] * axes
        return jnp.pad(x, edges, constant_values=-jnp.inf)

    return jax.tree.map_with_path(pad, lattice._replace(lengths=None))._replace(lengths=lattice.lengths)


@compiled
def _prepare(model: Structure, batch: Batch, dynamics: Dynamics | None, defer: bool) -> tuple[Lattice, Dynamics]:
    model, batch = _in_one_type(model, batch)
    dynamics = dynamics or tasks.dynamics_for(model, batch)
    lattice = tasks.lattice(model, batch, dynamics, defer)
    return lattice if defer else sharing_states(lattice), dynamics


@compiled
def _dynamics(model: Structure) -> Dynamics:
    return model.dynamics()


def _choose(asked: Request, job: Job, task: Task, options: Any) -> tuple[Backend, Operation[Any] | None]:
    """The back end; and if the task is to run in stages, which share their programs with others, what to scan for."""
    if task is not tasks.infer:
        return backends.choose(asked, job, task), None
    (operation,), lone = options, asked.on_cpu and job.rows == 1 and job.numbers <= tuning.MOST_STAGED
    if lone and asked.backend == "auto" and operation is not Backend.viterbi and backends.borrows(job, operation):
        return backends.tuned(asked), Backend.counts
    backend = backends.choose(asked, job, operation)
    if type(backend) is Backend:
        return backend, operation if operation is Backend.viterbi else Backend.everything
    return backend, operation if lone and job.longest else None


def _eager(
    task: Task,
    asked: Request,
    backend: Backend,
    scanned: Operation[Any] | None,
    model: Structure,
    options: Any,
    piece: pieces.Piece,
) -> Any:
    batch = piece.batch
    if divided := sharding.of(batch.y):
        return _over_shards(_on_shard, divided, (task, asked, model, options), batch)[0]
    if task is tasks.infer and (cuts := stretches.cut(backend, model, batch)):
        attempts = each(lambda x: _whole(task, x.backend, model, x.batch, options), cuts, model, asked)
        if (joined := stretches.if_vouched(attempts, lambda x: stretches.join(x, cuts, batch.y.shape[1]))) is not None:
            return joined
    job = model.job(*batch.y.shape[:2])
    if scanned is None:
        return exactly(lambda x: _whole(task, x, model, batch, options, effort=_scanning(x, job)), backend, job)
    lattice, _ = prepare(backend, model, batch)
    found = exactly(lambda x: staged(x, scanned, lattice), backend, job)
    if asked.on_cpu:  # NumPy compiles nothing for each shape
        found = jax.tree.map(np.asarray, found._replace(counts=None) if isinstance(found, Expected) else found)
    return tasks.present(model, options[0], found)


@compiled
def _traced(task: Task, asked: Request, model: Structure, options: Any, batch: Batch) -> Any:
    def whole(batch: Batch) -> Any:
        return task(Transformable(asked=asked), *_in_one_type(model, batch), *options)[0]

    looped = task is tasks.infer and asked.on_cpu and not isinstance(backends.tuned(asked), backends.Gpu)
    return pieces.in_turn(whole, batch, model.job(*batch.y.shape[:2])) if looped else whole(batch)


@compiled
def _whole(task: Task, backend: Backend, model: Structure, batch: Batch, options: Any) -> Vouched[Any]:
    return task(backend, *_in_one_type(model, batch), *options)


@compiled
def _operate[Result](backend: Backend, operation: Operation[Result], lattice: Lattice) -> Vouched[Result]:
    return backend.run(operation, lattice)


def _on_shard(shared: Any, batch: Batch) -> tuple[Any, None]:
    return _traced(*shared, batch), None


_over_shards = compiled(sharding.over_shards)


def _scanning(backend: Backend, job: Job) -> Effort:
    """A program that holds a scan is worth some optimisation, however small."""
    return Effort.FULL if backend.effort(job) is Effort.FULL else Effort.QUICK


def _in_one_type(model: Structure, batch: Batch) -> tuple[Structure, Batch]:
    return parameters.cast((model, batch), checks.float_type(batch.y, *parameters.floats(model)))
