"""A batch's positions as a family of emissions takes them: flat, with their lags, and with padding as missing."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxhmm._utils import checks
from jaxhmm.emissions import Emission
from jaxhmm.models.data import Batch


def with_lags(emissions: Emission, batch: Batch) -> tuple[Batch, Array | None]:
    """The batch with each observation after those it depends on, and the `past` of whatever follows it."""
    lags, (rows, length, *event) = emissions.lags, batch.y.shape
    if not lags:
        return batch, None
    past = jnp.full((rows, lags, *event), jnp.nan, batch.y.dtype) if batch.past is None else batch.past
    joined = jnp.concatenate([past, batch.y], 1)
    ends = jnp.full(rows, length, jnp.int32) if batch.lengths is None else batch.lengths
    windows = jnp.stack([joined[:, i : i + length] for i in range(lags + 1)], 2)
    return batch._replace(y=windows, past=None), jax.vmap(jax.lax.dynamic_slice_in_dim, (0, 0, None))(
        joined, ends, lags
    )


def blank_padding(batch: Batch) -> Batch:
    """The batch with its padding marked as missing."""
    if batch.lengths is None:
        return batch
    return blank(batch, checks.in_padding(jnp.asarray(batch.lengths), batch.y.shape[1]))


def blank(batch: Batch, padding: Array) -> Batch:
    """The batch with the positions of a (B, T) mask marked as missing."""
    y = jnp.where(padding.reshape(*padding.shape, *(1,) * (batch.y.ndim - 2)), jnp.nan, batch.y)
    inputs = (
        None if batch.inputs is None else jnp.where(padding[..., None], _stand_ins(batch.inputs, padding), batch.inputs)
    )
    allowed = None if batch.allowed is None else padding[..., None] | batch.allowed
    return batch._replace(y=y, inputs=inputs, allowed=allowed)


def _stand_ins(inputs: Array, padding: Array) -> Array:
    """(B, 1, P) covariates from the data. At others, such as 0, a user's family may have no derivative."""
    if not padding.size:
        return inputs
    first, present = jnp.where(padding[:, :1, None], 0, inputs[:, :1]), ~padding[:, 0]
    return jax.lax.stop_gradient(jnp.where(present[:, None, None], first, first[present.argmax()][None]))


def flatten(emissions: Emission, batch: Batch) -> Batch:
    """A batch's positions along one axis, as a family takes them."""
    batch = with_lags(emissions, blank_padding(batch))[0]
    return batch.map_positions(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]))


def flat_scores(emissions: Emission, flat: Batch) -> Array:
    """(N, K) for the positions of a flattened batch."""
    scores = emissions.scores(flat.y, flat.inputs)
    return scores if flat.allowed is None else scores + jnp.where(flat.allowed, 0, -jnp.inf).astype(scores.dtype)
