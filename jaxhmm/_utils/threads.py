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
    """`map`, which works only a few items ahead of its reader.

    It stays on the caller's thread if that is one of its own, and in JAX's debugging modes.
    """
    if threading.current_thread().name.startswith(NAME) or any(getattr(jax.config, name) for name in DEBUGGING):
        yield from map(function, items)
        return
    values, ahead = [setting.value for setting in SETTINGS], 2 * cores()

    def work(item: Item) -> Result:
        with contextlib.ExitStack() as stack:
            for setting, value in zip(SETTINGS, values, strict=True):
                if setting.value != value:
                    stack.enter_context(setting(value))
            return function(item)

    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        for item in items:
            pending.append(_pool(os.getpid()).submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores(), NAME)
