"""Ways to run the engine on a batch, and the one place that chooses among them."""

import collections
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import jax

from jaxhmm.backends import tuning
from jaxhmm.backends.cpu import Cpu
from jaxhmm.backends.gpu import Gpu, GpuKernel
from jaxhmm.backends.job import Job, power_of_two
from jaxhmm.backends.scan import Backend, padded_length

Name = Literal["auto", "scan", "cpu", "gpu", "gpu-kernel"] | Backend

_spent: dict[Hashable, float] = collections.defaultdict(float)  # the plain scan's counted seconds, by kind of job
_exact: set[tuple[int, int]] = set()  # the shapes that have been compiled without padding


class Request(NamedTuple):
    """What the user asked for, and where the data lie."""

    backend: Name
    on_cpu: bool


def request(backend: Name, *arrays: Any) -> Request:
    """The data lie where the first JAX array among `arrays` does, or else on the default device."""
    if not isinstance(backend, Backend) and backend not in ("auto", "scan", "cpu", "gpu", "gpu-kernel"):
        raise ValueError(f'backend must be "auto", "scan", "cpu", "gpu" or "gpu-kernel", got {backend!r}')
    placed = (x for x in arrays if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer))
    device = next((next(iter(x.sharding.device_set)) for x in placed), jax.default_device.value)
    if backend == "gpu-kernel" and getattr(device, "platform", device) != "cpu":
        require_hopper(device if isinstance(device, jax.Device) else jax.devices(device)[0])
    return Request(backend, (getattr(device, "platform", device) or jax.default_backend()) == "cpu")


def tuned(asked: Request) -> Backend:
    """The back end that was named, or else the fastest on the device."""
    if isinstance(asked.backend, Backend):
        return asked.backend
    if asked.backend == "scan":
        return Backend(asked.on_cpu)
    if asked.backend == "gpu-kernel":
        return GpuKernel()
    if asked.backend == "gpu" or (asked.backend == "auto" and not asked.on_cpu):
        return Gpu()
    # The rescaled scans may overflow where they do not vouch for a result, which JAX's debugging would report.
    return Cpu(hopeful=not (jax.debug_nans.value or jax.debug_infs.value))


def choose(asked: Request, job: Job, task: Hashable = None, runs: float = 0) -> Backend:
    """The back end for a job: the plain scan, until it would have cost more than compiling the tuned one does.

    Args:
        task: What is to be done. The plain scan's work on it adds up over calls. None is for a traced call.
        runs: How many more times the job is expected to run, if that is known.
    """
    if asked.backend != "auto" or not asked.on_cpu:  # on an accelerator, the plain scan's steps take microseconds each
        return tuned(asked)
    runs = max(runs, tuning.RUNS_OF_A_BATCH if job.rows > tuning.ROWS_IN_TURN else tuning.RUNS_OF_A_SEQUENCE)
    seconds, budget = tuning.plain_seconds(job), tuning.TUNED_COMPILATION[bool(job.longest)]
    if task is None:
        return tuned(asked) if seconds * tuning.RUNS_WHEN_TRACED > budget else Backend(on_cpu=True)
    kind = _kind(task, job)
    if _spent[kind] + runs * seconds > budget:
        _spent[kind] = budget + 1  # the tuned program is paid for
        return tuned(asked)
    _spent[kind] += seconds
    return Backend(on_cpu=True)


def borrows(job: Job, task: Hashable) -> bool:
    """Whether an HSMM's `task` should take the tuned scan of counts that a fit has compiled, before it gets its own."""
    budget, kind = tuning.TUNED_COMPILATION[True], _kind(task, job)
    if not job.longest or _spent[kind] > budget or _spent[_kind(Backend.counts, job)] <= budget:
        return False
    _spent[kind] += tuning.BORROWING * tuning.plain_seconds(job)
    return True


def plan(backend: Backend, job: Job, workers: int, exact: bool = True) -> tuple[int, int]:
    """The rows and the length of a job's pieces. They are padded, unless the job may be `exact` and `goes_unpadded`."""
    if not (exact and type(backend) is not Backend and goes_unpadded(job.rows, job.length)):
        job = job._replace(rows=power_of_two(job.rows), length=padded_length(job.length))
    return backend.plan(job, workers)


def goes_unpadded(rows: int, length: int) -> bool:
    """Whether a shape gets programs of its own. The first few large ones do: most users have no more."""
    if rows * length > tuning.LEAST_EXACT and len(_exact) < tuning.EXACT_SHAPES:
        _exact.add((rows, length))
    return (rows, length) in _exact


def require_hopper(device: Any) -> None:
    """Mosaic GPU supports no earlier card."""
    capability = str(getattr(device, "compute_capability", ""))  # such as "9.0"; AMD's are such as "gfx942"
    if device.platform != "cpu" and not (capability[:1].isdigit() and float(capability) >= 9):
        raise ValueError(
            f'backend="gpu-kernel" needs an NVIDIA card of compute capability 9.0 or later, such as an H100. '
            f'This is a {device.device_kind}: use backend="gpu"'
        )


def _kind(task: Hashable, job: Job) -> Hashable:
    """Jobs of one kind share a tuned program."""
    return task, power_of_two(job.rows), padded_length(job.length), tuning.padded_states(job.states), job.longest
