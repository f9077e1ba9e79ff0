"""Rewriting a function of tiny arrays as one of their entries.

XLA gives each operation on a 2 x 2 array its own loop nest, and `vmap` puts the batch axis outermost,
where a CPU cannot vectorise it. Written entry by entry, the same function is straight-line code
on whole batches, from which constants have been folded away.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import partial_eval

ELEMENTWISE = {
    *("abs", "add", "add_any", "and", "atan2", "bessel_i0e", "bessel_i1e", "ceil", "convert_element_type", "cos"),
    *("digamma", "div", "eq", "erf", "exp", "exp2", "expm1", "floor", "ge", "gt", "integer_pow", "is_finite", "le"),
    *("lgamma", "log", "log1p", "logistic", "lt", "max", "min", "mul", "ne", "neg", "not", "or", "pow", "rem"),
    *("round", "rsqrt", "select_n", "sign", "sin", "sqrt", "square", "sub", "tanh", "xor"),
}
REDUCTIONS = {
    "reduce_and": lax.bitwise_and,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_or": lax.bitwise_or,
    "reduce_sum": lax.add,
}
CALLS = {"closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr", "jit": "jaxpr"}


def _broadcast(x: np.ndarray, shape: tuple[int, ...], broadcast_dimensions: tuple[int, ...], **_: Any) -> np.ndarray:
    return np.broadcast_to(
        np.expand_dims(x, tuple(i for i in range(len(shape)) if i not in broadcast_dimensions)), shape
    )


MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *x, dimension: np.concatenate(x, dimension),
    "copy": lambda x: x,
    "iota": lambda shape, dimension, dtype, **_: _constants(np.indices(shape, dtype)[dimension]),
    "reshape": lambda x, new_sizes, dimensions, **_: (x if dimensions is None else x.transpose(dimensions)).reshape(
        new_sizes
    ),
    "slice": lambda x, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim, strict=True))
    ],
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stack": lambda *x, axis: np.stack(x, axis),
    "stop_gradient": lambda x: x,
    "transpose": lambda x, permutation: x.transpose(permutation),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Entries:
    """An array held as one leaf for each entry. The leaves have just the batch axes."""

    leaves: list[Any]
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})


def scatter(tree: Any, batch_rank: int) -> Any:
    """`tree` with Entries for arrays, whose first `batch_rank` axes are batch axes."""

    def entries(x: Any) -> Entries:
        shape = x.shape[batch_rank:]
        return Entries([x[(..., *index)] for index in np.ndindex(shape)], shape)

    return jax.tree.map(entries, tree)


def gather(tree: Any) -> Any:
    """The inverse of `scatter`."""
    return _map_entries(lambda x: jnp.stack(x.leaves, -1).reshape(x.leaves[0].shape + x.shape), tree)


def unroll(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` for trees of Entries without batch axes. Its `cost` must be finite."""

    def unrolled(*arguments: Any) -> Any:
        shapes = _map_entries(lambda x: jax.ShapeDtypeStruct(x.shape, x.leaves[0].dtype), arguments)
        traced, outputs = jax.make_jaxpr(function, return_shape=True)(*shapes)
        entries = jax.tree.leaves(arguments, is_leaf=lambda x: isinstance(x, Entries))
        results = evaluate(traced, *(objects(x.leaves).reshape(x.shape) for x in entries))
        scattered = [Entries([jnp.asarray(entry) for entry in x.flat], x.shape) for x in results]
        return jax.tree.unflatten(jax.tree.structure(outputs), scattered)

    return unrolled


def cost(jaxpr: Any) -> float:
    """How many operations the unrolled function has; infinite if it cannot be unrolled."""
    total = 0.0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in CALLS:
            total += cost(equation.params[CALLS[name]].jaxpr)
        elif name in ELEMENTWISE or name in REDUCTIONS:
            total += max(x.aval.size for x in equation.invars)
        elif name not in MOVES:
            return math.inf
    return total


def with_constants_as_inputs(closed: Any) -> tuple[Any, list[Any]]:
    """A closed jaxpr that takes, before its own inputs, just those of its constants that it needs; and those."""
    opened = jax.make_jaxpr(lambda *x: jax.core.eval_jaxpr(closed.jaxpr, *x[:1], *x[1:]))(
        closed.consts, *closed.in_avals
    )
    keep = [False] * len(closed.consts) + [True] * len(closed.in_avals)
    jaxpr, used = partial_eval.dce_jaxpr(opened.jaxpr, [True] * len(closed.out_avals), keep)
    return jax.extend.core.ClosedJaxpr(jaxpr, opened.consts), list(itertools.compress(closed.consts, used))


def evaluate(closed: Any, *arguments: np.ndarray, each: Callable[..., np.ndarray] | None = None) -> list[np.ndarray]:
    """Evaluate a closed jaxpr on NumPy arrays of objects, each entry of which is a JAX scalar or a NumPy one.

    Entries of another kind need their own way to apply a function to `each`.
    """
    each = each or _each
    values = dict(
        zip((*closed.jaxpr.constvars, *closed.jaxpr.invars), (*map(_constants, closed.consts), *arguments), strict=True)
    )

    def read(x: Any) -> np.ndarray:
        return _constants(np.asarray(x.val, x.aval.dtype)) if hasattr(x, "val") else values[x]

    for equation in closed.jaxpr.eqns:
        name, options, operands = equation.primitive.name, equation.params, [read(x) for x in equation.invars]
        if name in CALLS:
            results = evaluate(options[CALLS[name]], *operands, each=each)
        elif name in MOVES:
            results = [MOVES[name](*operands, **options)]
        elif name in REDUCTIONS:
            results = operands
            for gone, axis in enumerate(sorted(options["axes"])):
                results = [each(functools.partial(_fold, REDUCTIONS[name]), *_rows(results[0], axis - gone))]
        elif name == "unstack":
            results = _rows(operands[0], options["axis"])
        elif name == "argmax":
            results = [each(_argmax, *_rows(operands[0], *options["axes"]))]
        elif name == "cumsum":
            sums = itertools.accumulate(_rows(operands[0], options["axis"]), functools.partial(each, lax.add))
            results = [np.stack(list(sums), options["axis"])]
        elif name == "dynamic_slice":
            assert options["slice_sizes"] == (1,)
            results = [each(_pick, operands[1], *_rows(operands[0], 0))[None]]
        else:
            bound = functools.partial(equation.primitive.bind, **options)
            results = [each(_select if name == "select_n" else bound, *operands)]
        values.update(zip(equation.outvars, results, strict=True))
    return [read(x) for x in closed.jaxpr.outvars]


def _rows(x: np.ndarray, axis: int) -> list[np.ndarray]:
    return [np.moveaxis(x, axis, 0)[i, ...] for i in range(x.shape[axis])]


def _fold(combine: Callable[..., Any], *terms: Any) -> Any:
    return functools.reduce(combine, terms)


def _argmax(best: Any, *others: Any) -> Any:
    index = jnp.zeros(jnp.shape(best), jnp.int32)
    for i, x in enumerate(others, 1):
        index, best = jnp.where(x > best, i, index), lax.max(x, best)
    return index


def _pick(index: Any, picked: Any, *others: Any) -> Any:
    for i, x in enumerate(others, 1):
        picked = jnp.where(index >= i, x, picked)
    return picked


def _select(which: Any, *cases: Any) -> Any:
    return cases[int(which)] if isinstance(which, np.generic) else lax.select_n(which, *cases)


def _each(function: Callable[..., Any], *operands: np.ndarray) -> np.ndarray:
    broadcast = np.broadcast_arrays(*operands)
    return objects([function(*entries) for entries in zip(*(x.flat for x in broadcast), strict=True)]).reshape(
        broadcast[0].shape
    )


def objects(entries: list[Any]) -> np.ndarray:
    return np.fromiter(entries, object, len(entries))


def _constants(array: Any) -> np.ndarray:
    array = np.asarray(array)
    return objects(list(array.flat)).reshape(array.shape)


def _map_entries(function: Callable[[Entries], Any], tree: Any) -> Any:
    return jax.tree.map(function, tree, is_leaf=lambda x: isinstance(x, Entries))
