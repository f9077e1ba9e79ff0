"""Using every core, since one compiled scan keeps only one busy."""

import collections
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import jax

Item = TypeVar("Item")
Result = TypeVar("Result")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, which works only a few items ahead of its reader. `function` must not call this in turn."""
    x64, device, ahead = jax.enable_x64.value, jax.default_device.value, 2 * cores()

    def work(item: Item) -> Result:
        with jax.enable_x64(x64), jax.default_device(device):  # these settings belong to the caller's thread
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
    return ThreadPoolExecutor(cores(), "jaxhmm")
