"""What online EM does at each step, as a function of the step's number alone."""

from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm._utils import checks

WORD = 2**30
DEFAULT_EXPONENT = -0.6

Average = bool | int | Literal["parameters"]


class Clock(NamedTuple):
    """The number of steps taken, high * 2**30 + low, which neither float32 nor int32 could hold."""

    high: Array
    low: Array
    phase: Array  # that number modulo `update_every`

    def time(self, ahead: Any, dtype: Any) -> Array:
        """The numbers t of the steps that lie `ahead`, (T, 1), of each clock, (G,)."""
        return self.high[None].astype(dtype) * WORD + (self.low[None] + ahead).astype(dtype)

    def after(self, steps: Array, every: int) -> Clock:
        return Clock(self.high + (self.low + steps) // WORD, (self.low + steps) % WORD, (self.phase + steps) % every)


class Plan(NamedTuple):
    """The schedule's values at some steps. The rates are 0 in padding."""

    step_size: Array
    averaging: Array  # the newest parameters' share in their average
    uniform: Array  # 1 / t
    maximise: Array


class Schedule(eqx.Module):
    """The options of `fit_online` that depend on time."""

    step_sizes: Any
    warmup: int
    average: Average
    update_every: int
    block: int = 1  # steps that the default step sizes count as one

    def __check_init__(self) -> None:
        for name, least in (("warmup", 0), ("update_every", 1), ("average", 1)):
            value = getattr(self, name)
            if name != "average" or not (isinstance(value, bool) or value == "parameters"):
                checks.count(name, value, least)
                checks.require(name, value, value < WORD, "be below 2**30")
        if not (self.step_sizes is None or callable(self.step_sizes) or np.ndim(self.step_sizes) <= 1):
            raise ValueError(
                f"step_sizes must be a number, a vector or a function of t, got shape {np.shape(self.step_sizes)}"
            )

    def given_sizes(self, clock: Clock, steps: Any, length: int, dtype: Any) -> Array | None:
        """The user's step sizes for the next `length` steps, of which `steps` count.

        They are evaluated outside the compiled update, so that a new function does not compile it again.
        """
        if self.step_sizes is None:
            return None
        shape = (*clock.low.shape, length)
        if callable(self.step_sizes):
            sizes = checks.numbers("step_sizes(t)", self.step_sizes(_times(clock, length, dtype)))
        elif (sizes := checks.numbers("step_sizes", self.step_sizes)).ndim:
            arrays = checks.namespace(sizes, clock)
            taken = arrays.where(arrays.asarray(clock.high) > 0, WORD, arrays.asarray(clock.low))
            if checks.is_concrete(taken, steps) and (needed := np.max(taken + steps)) > len(sizes):
                raise ValueError(f"step_sizes must have one entry for each of the {needed} steps, got {len(sizes)}")
            index = arrays.minimum(taken[..., None] + np.arange(length, dtype=np.int32)[None], len(sizes))
            sizes = arrays.append(sizes, np.nan)[index]
        sizes = checks.namespace(sizes).broadcast_to(sizes, shape).astype(dtype)
        good = ((sizes >= 0) & (sizes <= 1)) | checks.in_padding(steps, length)
        checks.require("step_sizes", sizes, good, "lie between 0 and 1")
        return checks.namespace(good).where(good, sizes, np.nan)

    def plan(self, clock: Clock, ahead: Array, active: Array, sizes: Array | None, dtype: Any) -> Plan:
        """The plan, (T, G), for the steps that lie `ahead`, (T, 1), of the clocks."""
        t = clock.time(ahead, dtype)
        exact = jnp.where(clock.high > 0, WORD, clock.low)[None] + ahead  # t, as long as it is below 2**30
        sizes = jnp.exp(DEFAULT_EXPONENT * jnp.log(t / self.block)) / self.block if sizes is None else sizes
        sizes = jnp.where(exact <= max(self.warmup, self.block), 1 / t, sizes)
        if isinstance(self.average, bool | str):
            averaging = 2 / (t + 1)
        else:
            since = jnp.where(exact < WORD, (exact - self.average).astype(dtype), t - self.average)
            averaging = 1 / jnp.maximum(since + 1, 1)
        maximise = (exact >= self.warmup) & ((clock.phase[None] + ahead) % self.update_every == 0)
        return Plan._make([*(jnp.where(active, x, 0) for x in (sizes, averaging, 1 / t)), maximise & active])


@eqx.filter_jit
def _times(clock: Clock, length: int, dtype: Any) -> Array:
    return clock.time(jnp.arange(1, length + 1, dtype=jnp.int32)[:, None], dtype).T
