"""Online EM over data that are all at hand."""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxhmm import checks, parameters, progress
from jaxhmm.fit.frozen import Frozen, num_parameters
from jaxhmm.fit.online import state as online
from jaxhmm.fit.online.scan import Steps
from jaxhmm.fit.result import Fit, describe
from jaxhmm.models import Model, pieces

CHUNK = 2**22  # observations in one call


def fit_online(
    model: Model,
    y: Any,
    lengths: Any = None,
    *,
    inputs: Any = None,
    allowed: Any = None,
    step_sizes: Any = None,
    warmup: int = 20,
    average: bool | int = True,
    hold_unvisited: bool = True,
    independent: bool = False,
    update_every: int = 1,
    block: int | None = None,
    frozen: Frozen = (),
    history: bool | int = False,
    progress_bar: bool | None = None,
) -> Fit:
    """Fit a model in one pass by Cappé's online EM. It can be traced, and differentiated by `model` and `step_sizes`.

    `model.initial` is used and not re-estimated. `model.final` is ignored, since a stream has no end.

    Args:
        model, y, lengths, inputs, allowed: As for `model.log_prob`: one stream, or a batch of them.
        step_sizes: An array, a constant, or a function of an array of t = 1, 2, ...; t**-0.6 by default.
        warmup: Up to this step the step size is 1 / t, and the first M-step follows it.
        average: True for an average of the parameters in which step t weighs in proportion to t,
            False for the newest ones, or the step at which a plain average starts.
        hold_unvisited: Keep a state's emissions while recent data hold fewer than 3 observations of
            it, and do not lower a probability far below what those data could resolve.
        independent: Give each stream its own model, stacked. Otherwise they share one.
        update_every: Do the M-step only at every n-th step.
        block: For an HMM with many states: take this many steps at a time, with one M-step after each block.
            A step then costs O(K^2) rather than O(K^4). The default step sizes are (t / block)**-0.6 / block.
        frozen, progress_bar: As for `fit_em`.
        history: Keep the parameters after every step, or after every n-th, in `Fit.history`.
    """
    stride = int(history)
    checks.count("history", stride if isinstance(history, bool) else history)
    batch, streams = online.as_batch(model, y, lengths, inputs, allowed)
    length = batch.y.shape[1]
    if not batch.y.size:
        raise ValueError("y holds no observations to fit: it is empty")
    model = parameters.cast(model, checks.float_type(batch.y, *parameters.floats(model)))
    state = online.init(
        model,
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
    concrete = checks.is_concrete(state, batch)
    chunks = -(-length // max(CHUNK // len(batch.y), 1)) if concrete else 1
    size, parts = -(-length // chunks), []
    for start in progress.track(range(0, length, size), chunks, "online EM", progress_bar):
        chunk = batch.map_positions(lambda x, start=start: pieces.grow(x[:, start : start + size], 1, size))
        left = batch.lengths if chunks == 1 else np.clip(batch.lengths - start, 0, size)
        state, found = online.advance(state, chunk._replace(lengths=left), filter=False, history=bool(stride))
        kept = slice((-start - 1) % max(stride, 1), length - start, stride)
        parts.append(
            found._replace(
                history=jax.tree.map(lambda x, kept=kept: x[:, kept] if eqx.is_array(x) else x, found.history)
            )
        )
    found = online.crop(state, _concatenate(parts), length)

    unvisited, collapsed = state.unvisited, state.collapsed
    message, count = "one pass, which has no test of convergence", None
    if checks.is_concrete(found, state):
        _require_possible(np.atleast_2d(found.log_probs))
        message = describe(message, np.asarray(unvisited), np.asarray(collapsed))
        count = num_parameters(model, frozen, also=["initial"])
    return Fit(state.model, found.log_probs, False, message, unvisited, collapsed, count, history=found.history)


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
