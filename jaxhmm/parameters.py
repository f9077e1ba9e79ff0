"""The base of models and families: a pytree whose fields declare their constraints."""

import abc
import dataclasses
import functools
import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import checks, constraints
from jaxhmm.constraints import REAL, Constraint

# A model that is edited as a pytree skips its constructor, so each call checks it again, but
# loosely enough to let finite differences nudge one probability.
EDITED_SUM_TOLERANCE = 1e-2

Module = TypeVar("Module")

if TYPE_CHECKING:

    class _Base(metaclass=abc.ABCMeta):
        """Constructors convert whatever they are given, which a dataclass's signature cannot tell a type checker."""

        __dataclass_fields__: ClassVar[dict[str, Any]]

        def __init__(self, *values: Any, **named: Any): ...  # noqa: B027

else:
    _Base = eqx.Module


def parameter(constraint: Constraint = REAL, names: dict[str, Any] | None = None, **options: Any) -> Any:
    """Declare a field as an array in the set `constraint`. It is converted, checked, and kept there by fitters.

    `names` are words that may be given in its place, with what they stand for.
    """
    converter = functools.partial(_convert, constraint, names or {})
    return eqx.field(converter=converter, metadata={"constraint": constraint}, **options)


def _convert(constraint: Constraint, names: dict[str, Any], value: Any) -> Any:
    if isinstance(value, str):
        return names.get(value, value)
    if value is None or isinstance(value, eqx.Module):
        return value
    try:
        array = checks.numbers("", value)
    except (TypeError, ValueError):
        return value  # refused by __check_init__, which knows the field's name
    with jax.ensure_compile_time_eval():
        array = array.astype(checks.float_type(array))
        if checks.is_concrete(array):
            return jax.device_put(array)
    return array + jnp.where(constraint.holds(jnp.atleast_1d(array)).all(), 0, jnp.nan).astype(array.dtype)


class Parameters(_Base):
    """An immutable set of parameters. Float arrays in fields without a declared constraint are unconstrained."""

    if not TYPE_CHECKING:
        # Equinox would wrap each method in a module of its own, which takes longer than scoring a short sequence.
        __getattribute__ = object.__getattribute__

    def __check_init__(self) -> None:
        declared = {f.name: f.metadata["constraint"] for f in dataclasses.fields(self) if "constraint" in f.metadata}
        arrays = {
            name: getattr(self, name) for name in declared if not isinstance(getattr(self, name), eqx.Module | None)
        }
        for name, value in arrays.items():
            checks.numbers(name, value)
        self.check_shapes()
        for name, value in arrays.items():
            constraints.check(name, value, declared[name])

    def check_shapes(self) -> None:
        """Raise an error if the fields do not fit together."""

    def __repr__(self) -> str:
        shown = {field.name for field in dataclasses.fields(self) if field.repr}
        lines = [
            f"{name}={_show(x, len(name) + 1)},\n"
            for name, x in fields(self).items()
            if name in shown and x is not None
        ]
        return f"{type(self).__name__}(\n{textwrap.indent(''.join(lines), '  ')})"

    def units(self) -> dict[str, Array]:
        """The natural step for each field that is in the data's units, such as a standard deviation for a mean."""
        return {}

    def replace(self, **changes: Any) -> Self:
        """A copy with other fields, taken as they are. `dataclasses.replace` also converts and checks them."""
        return assemble(type(self), fields(self) | changes)


def _show(value: Any, indent: int) -> str:
    if eqx.is_array(value) and checks.is_concrete(value):
        with np.printoptions(threshold=100, edgeitems=2, linewidth=100, formatter={"float_kind": "{:.4g}".format}):
            return np.array2string(np.asarray(value), separator=", ", prefix=" " * indent)
    return repr(value)


def fields(module: Any) -> dict[str, Any]:
    return {field.name: getattr(module, field.name) for field in dataclasses.fields(module)}


def assemble(kind: type[Module], values: dict[str, Any]) -> Module:
    """A module with these fields, which are neither converted nor checked."""
    module = object.__new__(kind)
    for name, value in values.items():
        object.__setattr__(module, name, value)
    return module


def map_parameters(
    function: Callable[..., Any], tree: Any, *others: Any, constraint: Constraint = REAL, unit: Any = 1
) -> Any:
    """`function(constraint, unit, value, *other values)` for each float array of a model, in the model's structure."""
    if not isinstance(tree, Parameters):

        def visit(x: Any, *rest: Any) -> Any:
            if isinstance(x, Parameters):
                return map_parameters(function, x, *rest)
            return function(constraint, unit, x, *rest) if eqx.is_inexact_array(x) else x

        return jax.tree.map(visit, tree, *others, is_leaf=lambda x: isinstance(x, Parameters))
    units = tree.units()
    return tree.replace(
        **{
            field.name: map_parameters(
                function,
                *(getattr(x, field.name) for x in (tree, *others)),
                constraint=field.metadata.get("constraint", REAL),
                unit=units.get(field.name, 1),
            )
            for field in dataclasses.fields(tree)
            if not field.metadata.get("static")
        }
    )


def collect(function: Callable[..., Any], tree: Any, *others: Any) -> list[Any]:
    """The results of `map_parameters`, as a list."""
    results: list[Any] = []
    map_parameters(lambda *arguments: results.append(function(*arguments)), tree, *others)
    return results


def restore(old: Any, new: Any, free: Any) -> Any:
    """`new`, with the values of `old` wherever it is not `free`."""
    return map_parameters(
        lambda _, __, old, new, free: (new if free else old) if isinstance(free, bool) else jnp.where(free, new, old),
        old,
        new,
        free,
    )


def any_free(free: Any) -> bool:
    return any(x is not False for x in jax.tree.leaves(free))


def is_valid(tree: Any) -> Array:
    """Whether every parameter meets its constraint."""
    return jnp.all(jnp.array(collect(lambda rule, _, x: rule.holds(x, EDITED_SUM_TOLERANCE).all(), tree)))


def floats(tree: Any) -> list[Array]:
    return [x for x in jax.tree.leaves(tree) if eqx.is_inexact_array(x)]


def cast(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) and x.dtype != dtype else x, tree)
