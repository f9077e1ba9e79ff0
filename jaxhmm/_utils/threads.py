"""Using every core, since one compiled scan keeps only one busy."""

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

# A `with` block sets these for its own thread alone.
SETTINGS: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_device,
    jax.default_matmul_precision,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.log_compiles,
    jax.no_tracing,
)
NAME = "jaxhmm-worker"
DEBUGGING = "jax_disable_jit", "jax_debug_nans", "jax_debug_infs", "jax_check_tracer_leaks"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, which works only a few items ahead of its reader."""
    if not may_spread():
        yield from map(function, items)
        return
    ahead = 2 * cores()
    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        for item in items:
            pending.append(start(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def may_spread() -> bool:
    """Work stays on the caller's thread if that is one of ours, and in JAX's debugging modes."""
    ours = threading.current_thread().name.startswith(NAME)
    return not (ours or any(getattr(jax.config, name) for name in DEBUGGING))


def start[Result](function: Callable[..., Result], *arguments: Any) -> Future[Result]:
    """Call a function on another thread, with this one's settings of JAX."""
    values = [setting.value for setting in SETTINGS]

    def work() -> Result:
        with contextlib.ExitStack() as stack:
            for setting, value in zip(SETTINGS, values, strict=True):
                if setting.value != value:
                    stack.enter_context(setting(value))
            return function(*arguments)

    return _pool(os.getpid()).submit(work)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores(), NAME)
