"""Online EM over data that are all at hand."""

import functools
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxhmm import backends, parameters, precision
from jaxhmm._utils import checks, progress
from jaxhmm._utils.checks import Numbers
from jaxhmm.backends import Name
from jaxhmm.backends.job import power_of_two
from jaxhmm.fit.frozen import Frozen, num_parameters
from jaxhmm.fit.online import feeding
from jaxhmm.fit.online import state as online
from jaxhmm.fit.online.scan import Steps
from jaxhmm.fit.online.schedule import Average
from jaxhmm.fit.result import Fit, describe
from jaxhmm.models import Model
from jaxhmm.models.data import Batch

CHUNK = 2**22  # the most observations in one call
SIZES = 2**10, 2**15  # steps in one call
CALL = 2**13  # observations that take as long as a call's overhead


def fit_online[Fitted: Model](
    model: Fitted,
    y: Numbers,
    lengths: Numbers | None = None,
    *,
    inputs: Numbers | None = None,
    allowed: Numbers | None = None,
    step_sizes: Any = None,
    warmup: int = 20,
    average: Average = True,
    hold_unvisited: bool = True,
    independent: bool = False,
    update_every: int = 1,
    block: int | None = None,
    frozen: Frozen = (),
    history: bool | int = False,
    progress_bar: bool | None = None,
    backend: Name = "auto",
) -> Fit[Fitted]:
    """Fit a model in one pass by Cappé's online EM. It can be traced, and differentiated by `model` and `step_sizes`.

    `model.initial` is used and not re-estimated. `model.final` is ignored, since a stream has no end.

    Args:
        model, y, lengths, inputs, allowed, backend: As for `model.log_prob`: one stream, or a batch of them.
        step_sizes: An array, a constant, or a function of an array of t = 1, 2, ...; t**-0.6 by default.
        warmup: Up to this step the step size is 1 / t, and the first M-step follows it.
        average: True for the M-step of statistics that are averaged over the stream, or False for the newest
            parameters. The parameters themselves are averaged from a given step on, or with "parameters" over
            all steps, each weighing in proportion to its number.
        hold_unvisited: Keep a state's emissions while recent data hold fewer than 3 observations of
            it, and do not lower a probability far below what those data could resolve.
        independent: Give each stream its own model, stacked. Otherwise they share one.
        update_every: Do the M-step only at every n-th step.
        block: For an HMM with many states: take this many steps at a time, with one M-step after each block.
            A step then costs O(K^2) rather than O(K^4). The default step sizes are (t / block)**-0.6 / block.
        frozen, progress_bar: As for `fit_em`.
        history: Keep the parameters after every step, or after every n-th, in `Fit.history`.

    Returns:
        The fitted `.model`, and each observation's `.log_probs` given the earlier ones.

    Example:
        >>> start = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
        >>> y = np.random.default_rng(0).poisson(np.tile(np.repeat([2, 20], 10), 200))
        >>> [round(x) for x in jh.fit_online(start, y).model.emissions.rate.tolist()]
        [2, 20]
    """
    stride = int(history)
    checks.count("history", stride if isinstance(history, bool) else history)
    batch, streams = feeding.as_batch(model, y, lengths, inputs, allowed)
    if not batch.y.size:
        raise ValueError("y holds no observations to fit: it is empty")
    with precision.scope(precision.is_wide(batch.y)):
        state = online.init(
            parameters.cast(model, checks.float_type(batch.y, *parameters.floats(model))),
            streams,
            step_sizes=step_sizes,
            warmup=warmup,
            average=average,
            hold_unvisited=hold_unvisited,
            independent=independent,
            update_every=update_every,
            block=block,
            frozen=frozen,
            num_inputs=None if batch.inputs is None else batch.inputs.shape[-1],
        )
        state, found = _feed(state, batch, stride, progress_bar, backend)
        if state.learners.record is None:
            fitted, unvisited, collapsed = state.model, state.unvisited, state.collapsed
        else:
            models, *degenerate = state.estimate()
            fitted, (unvisited, collapsed) = state.presented(models), state.unstack(degenerate)

    message, count = "one pass, which has no test of convergence", None
    if checks.is_concrete(found, state):
        _require_possible(np.atleast_2d(found.log_probs))
        message = describe(message, np.asarray(unvisited), np.asarray(collapsed))
        count = num_parameters(model, frozen, also=["initial"])
    return precision.held(
        Fit(fitted, found.log_probs, False, message, unvisited, collapsed, count, history=found.history)
    )


def _feed(
    state: online.State, batch: Batch, stride: int, progress_bar: bool | None, backend: Name
) -> tuple[online.State, Steps]:
    """The data go through in chunks of a few sizes, which bounds both the memory and the number of programs."""
    (rows, length), parts = batch.y.shape[:2], []
    size = length
    if checks.is_concrete(state, batch):
        longest = max(CHUNK // rows, 1)
        if rows > 1 and backends.goes_unpadded(rows, length):
            size = -(-length // -(-length // longest))
        else:
            sizes = (min(n, power_of_two(longest)) for n in SIZES)
            size = min(sizes, key=lambda n: -(-length // n) * (CALL + rows * n))
    for start in progress.track(range(0, length, size), -(-length // size), "online EM", progress_bar):
        chunk = batch.map_positions(functools.partial(_window, start, size))
        left = batch.lengths if size >= length else np.clip(batch.lengths - start, 0, size)
        state, found = feeding.advance(state, chunk._replace(lengths=left), False, bool(stride), backend)
        kept = slice((-start - 1) % max(stride, 1), length - start, stride)
        history = jax.tree.map(lambda x, kept=kept: _host(x)[:, kept] if eqx.is_array(x) else x, found.history)
        parts.append(found._replace(history=history))
    return state, feeding.crop(state, _concatenate(parts), length)


def _window(start: int, size: int, x: Any) -> Any:
    return checks.grow(_host(x)[:, start : start + size], 1, size)


def _host(x: Any) -> Any:
    return checks.namespace(x).asarray(x)


def _concatenate(parts: list[Steps]) -> Steps:
    def along(axis: int, trees: list[Any]) -> Any:
        return jax.tree.map(
            lambda *x: checks.namespace(x).concatenate(x, axis) if eqx.is_array(x[0]) and x[1:] else x[0], *trees
        )

    return Steps(along(1, [part.log_probs for part in parts]), None, along(1, [part.history for part in parts]))


def _require_possible(log_probs: np.ndarray) -> None:
    if not np.isfinite(log_probs).all():
        stream, position = np.argwhere(~np.isfinite(log_probs))[0]
        cause = "impossible under" if log_probs[stream, position] == -np.inf else "given NaN by"
        raise ValueError(f"position {position} of sequence {stream} is {cause} the model as fitted up to there")
