"""Which parameters a fitter may change."""

from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxhmm.models import Model

Frozen = str | Iterable[str] | Mapping[str, Any]


def free_mask(model: Model, frozen: Frozen, also: Iterable[str] = ()) -> Any:
    """The model's structure, with True, False or a boolean array in place of each parameter.

    `frozen` holds dotted names, such as "emissions.mean" or "emissions", or maps them to masks of frozen entries.
    """
    masks = (
        dict(frozen)
        if isinstance(frozen, Mapping)
        else dict.fromkeys([frozen] if isinstance(frozen, str) else frozen, True)
    )
    leaves, structure = jax.tree.flatten_with_path(model)
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves]
    for name in masks:
        if not any(_covers(name, known) for known in names):
            raise ValueError(f"frozen names {name!r}, but the model's parameters are {', '.join(names)}")
    masks |= dict.fromkeys(("final", *also), True)  # final weights are not normalised, so they have no optimum

    def free(name: str, value: Any) -> Any:
        held = np.zeros(value.shape, bool)
        for mask in (np.asarray(mask) for prefix, mask in masks.items() if _covers(prefix, name)):
            if mask.dtype != bool or mask.shape not in (value.shape[:rank] for rank in range(value.ndim + 1)):
                raise ValueError(
                    f"frozen needs a boolean mask of shape {value.shape}, or of its rows, for {name}; got {mask.dtype} {mask.shape}"
                )
            held |= mask.reshape(mask.shape + (1,) * (value.ndim - mask.ndim))
        return ~held if held.any() and not held.all() else not held.any()

    return structure.unflatten(
        free(name, x) if eqx.is_inexact_array(x) else x for name, (_, x) in zip(names, leaves, strict=True)
    )


def _covers(prefix: Any, name: str) -> bool:
    return isinstance(prefix, str) and f"{name}.".startswith(f"{prefix}.")
