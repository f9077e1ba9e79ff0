"""Which parameters a fitter may change."""

from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxhmm import parameters
from jaxhmm.constraints import POSITIVE_DEFINITE
from jaxhmm.models import Model

Frozen = str | Iterable[str] | Mapping[str, Any]


def free_mask(model: Any, frozen: Frozen, also: Iterable[str] = ()) -> Any:
    """The model's structure, with True, False or a boolean array in place of each parameter.

    `frozen` holds dotted names, such as "emissions.mean" or "emissions", or maps them to masks of frozen entries.
    """
    masks = (
        dict(frozen)
        if isinstance(frozen, Mapping)
        else dict.fromkeys([frozen] if isinstance(frozen, str) else frozen, True)
    )
    (leaves, structure), names, is_model = jax.tree.flatten(model), leaf_names(model), isinstance(model, Model)
    for name in masks:
        if not any(_covers(name, known) for known in (*names, *(parameters.fields(model) if is_model else ()))):
            raise ValueError(f"frozen names {name!r}, but the parameters are {', '.join(names)}")
    masks |= dict.fromkeys(also, True)
    if is_model:
        masks["final"] = True  # those weights are not normalised, so they have no optimum
    redundant = parameters.redundant(model)

    def free(name: str, value: Any, rule: Any) -> Any:
        held = np.zeros(value.shape, bool) | redundant.get(name, False)
        for mask in (np.asarray(mask) for prefix, mask in masks.items() if _covers(prefix, name)):
            # The entries of a covariance matrix cannot be held apart.
            ranks = range(value.ndim + 1 - 2 * (rule is POSITIVE_DEFINITE))
            if mask.dtype != bool or mask.shape not in (shapes := [value.shape[:rank] for rank in ranks]):
                wanted = " or ".join(map(str, shapes))
                raise ValueError(
                    f"frozen needs a boolean mask of shape {wanted} for {name}, got {mask.dtype} {mask.shape}"
                )
            held |= mask.reshape(mask.shape + (1,) * (value.ndim - mask.ndim))
        return ~held if held.any() and not held.all() else not held.any()

    rules = jax.tree.leaves(parameters.map_parameters(lambda rule, _: rule, model))
    each = zip(names, leaves, rules, strict=True)
    return jax.tree.unflatten(
        structure, [free(name, x, rule) if eqx.is_inexact_array(x) else False for name, x, rule in each]
    )


def leaf_names(tree: Any, bare: str = "parameters") -> list[str]:
    """The dotted name of each leaf. A lone array is called `bare`."""
    return [name or bare for name in parameters.named(tree)]


def entry_names(tree: Any, bare: str = "parameters") -> list[str]:
    """A name such as "transitions[0, 1]" for each entry of each float array."""
    arrays = [
        (name, x)
        for name, x in zip(leaf_names(tree, bare), jax.tree.leaves(tree), strict=True)
        if eqx.is_inexact_array(x)
    ]
    return [f"{name}{list(index) or ''}" for name, x in arrays for index in np.ndindex(x.shape)]


def independent(model: Any, free: Any) -> list[np.ndarray]:
    """For each float array of a concrete model, a mask of the entries that are its degrees of freedom."""
    masks = parameters.map_parameters(
        lambda rule, x, free: rule.independent(np.asarray(x), np.broadcast_to(free, x.shape)), model, free
    )
    pairs = zip(jax.tree.leaves(masks), jax.tree.leaves(model), strict=True)
    return [mask for mask, x in pairs if eqx.is_inexact_array(x)]


def num_parameters(model: Model, frozen: Frozen = (), also: Iterable[str] = ()) -> int:
    """The degrees of freedom: what is frozen, structurally zero or fixed by a sum does not count.

    Args:
        model: An HMM or an HSMM.
        frozen: As for `fit_em`.
        also: More names of parameters to leave out.

    Returns:
        Their number.

    Example:
        >>> jh.num_parameters(jh.HMM([1, 0], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0])))
        4
    """
    return int(sum(mask.sum() for mask in independent(model, free_mask(model, frozen, also))))


def _covers(prefix: Any, name: str) -> bool:
    return isinstance(prefix, str) and f"{name}.".startswith(f"{prefix}.")
