"""The base of models and families: a pytree whose fields declare their constraints."""

import abc
import dataclasses
import functools
import operator
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, dataclass_transform

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import constraints
from jaxhmm._utils import checks
from jaxhmm._utils.checks import Numbers
from jaxhmm.constraints import REAL, Constraint

# A model that is edited as a pytree skips its constructor, so each call checks it again, but
# loosely enough to let finite differences nudge one probability.
EDITED_SUM_TOLERANCE = 1e-2


def parameter(
    constraint: Constraint = REAL,
    names: dict[str, Any] | None = None,
    prepare: Callable[[Numbers], Numbers] | None = None,
    **options: Any,
) -> Any:
    """Declare a field as an array in the set `constraint`. It is converted, checked, and kept there by fitters.

    Args:
        constraint: One of `jaxhmm.constraints`.
        names: Words that may be given in place of an array, with what they stand for.
        prepare: A function that a given value passes through first.
        options: For `equinox.field`, such as `default`.

    Returns:
        A dataclass field.

    Example:
        >>> class Scaled(jh.emissions.Gaussian):
        ...     gain: jax.Array = jh.parameter(jh.constraints.POSITIVE, default=1.0)
        >>> Scaled([0.0, 1.0], 1.0, gain=[2, 3]).gain.tolist()
        [2.0, 3.0]
    """
    converter = functools.partial(_convert, constraint, names or {}, prepare)
    return eqx.field(converter=converter, metadata={"constraint": constraint}, **options)


def _convert(
    constraint: Constraint, names: dict[str, Any], prepare: Callable[[Numbers], Numbers] | None, value: Any
) -> Any:
    """A concrete value stays on the host in its own precision, until `__check_init__` has seen all the fields."""
    value = value if prepare is None else prepare(value)
    if isinstance(value, str):
        return names.get(value, value)
    if value is None or isinstance(value, eqx.Module):
        return value
    try:
        array = checks.numbers("", value)
    except TypeError, ValueError:
        return value  # refused by __check_init__, which knows the field's name
    return as_floats(array, constraint)


def as_floats(array: Any, constraint: Constraint = REAL) -> Any:
    """A NumPy array, in float64 unless it came in less; or a traced one, which is NaN if it breaks the constraint."""
    if checks.is_concrete(array):
        array = np.asarray(array)
        return array.astype(np.float32 if jnp.issubdtype(array.dtype, jnp.floating) and array.itemsize < 8 else float)
    array = array.astype(checks.float_type(array))
    return array + jnp.where(constraint.holds(jnp.atleast_1d(array)).all(), 0, jnp.nan).astype(array.dtype)


def on_device(value: Any) -> Any:
    """A NumPy array as a JAX one of the type to compute in."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(value.astype(checks.float_type(value))) if isinstance(value, np.ndarray) else value


if TYPE_CHECKING:

    class Field[Given, Held]:
        """To a type checker, a field that a constructor takes as one type and holds as another."""

        def __get__(self, instance: object, owner: Any = None) -> Held: ...

        def __set__(self, instance: object, value: Given) -> None: ...

    @dataclass_transform(field_specifiers=(dataclasses.field, eqx.field, parameter))
    class _Base(metaclass=abc.ABCMeta):
        __dataclass_fields__: ClassVar[dict[str, Any]]

else:
    _Base = eqx.Module

    class Field[Given, Held]:
        """A field that a constructor takes as one type and holds as another."""


Parameter = Field[Numbers, Array]


class Parameters(_Base):
    """An immutable set of parameters. Float arrays in fields without a declared constraint are unconstrained."""

    if not TYPE_CHECKING:
        # Equinox would wrap each method in a module of its own, which takes longer than scoring a short sequence.
        __getattribute__ = object.__getattribute__

    def __check_init__(self) -> None:
        arrays = _declared(self)
        for name, (_, value) in arrays.items():
            checks.numbers(name, value)
        self.check_shapes()
        for name, (rule, value) in arrays.items():
            constraints.check(name, value, rule)
        if jax.enable_x64.value or not _needs_float64(self):
            for name, (_, value) in arrays.items():
                object.__setattr__(self, name, on_device(value))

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

    def redundant(self) -> dict[str, np.ndarray]:
        """For any field, a mask of the entries that fitters hold, since the others can make up for them."""
        return {}

    def is_delicate(self) -> bool:
        """Whether concrete values that lie near a bound must be kept just as they are, in float64."""
        return False

    def replace(self, **changes: Any) -> Self:
        """A copy with other fields, which are converted and checked as by the constructor.

        Under tracing they are only converted, and a call on an invalid model gives NaN.

        Args:
            changes: The new value of each field, by its name.

        Returns:
            The copy.

        Example:
            >>> jh.emissions.Poisson([1.0, 5.0]).replace(rate=[2, 6]).rate.tolist()
            [2.0, 6.0]
        """
        known = {field.name: field for field in dataclasses.fields(self)}
        if unknown := changes.keys() - known.keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}; its fields are {', '.join(known)}")
        traced = not checks.is_concrete(self, changes)
        for name, value in changes.items():
            convert = known[name].metadata.get("converter")
            if convert and not (traced and isinstance(value, Array | np.ndarray | bool)):
                changes[name] = convert(value)
        copy = self.edit(**changes)
        if not traced:
            check(copy)
        return copy

    def edit(self, **changes: Any) -> Self:
        """A copy with other fields, taken as they are. It may hold masks or derivatives in place of parameters."""
        return assemble(type(self), fields(self) | changes)


def check(module: Parameters) -> None:
    """Run a module's checks, as its constructor does."""
    for kind in type(module).__mro__:
        if own := vars(kind).get("__check_init__"):
            own(module)


def parts(tree: Any) -> Iterator[Parameters]:
    """Every set of parameters in a tree, innermost first."""
    for x in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Parameters)):
        if isinstance(x, Parameters):
            yield from parts(list(fields(x).values()))
            yield x


def needs_float64(tree: Any) -> bool:
    """Whether float32 fails to resolve some parameter of a concrete model."""
    host = jax.tree.map(lambda x: np.asarray(x, float) if eqx.is_inexact_array(x) else x, tree)
    return any(_needs_float64(part) or part.is_delicate() for part in parts(host))


def _needs_float64(module: Parameters) -> bool:
    """Whether float32 would spoil one of the module's own fields that is a float64 NumPy array."""
    wide = {name: x for name, x in _declared(module).items() if isinstance(x[1], np.ndarray) and x[1].itemsize == 8}
    if not wide or not checks.is_concrete(module):
        return False
    with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
        units = module.units()
        return any(rule.needs_float64(x, np.asarray(units.get(name, 1))) for name, (rule, x) in wide.items())


def _declared(module: Parameters) -> dict[str, tuple[Constraint, Any]]:
    return {
        field.name: (field.metadata["constraint"], value)
        for field in dataclasses.fields(module)
        if "constraint" in field.metadata and not isinstance(value := getattr(module, field.name), eqx.Module | None)
    }


def _show(value: Any, indent: int) -> str:
    if eqx.is_array(value) and checks.is_concrete(value):
        with np.printoptions(threshold=100, edgeitems=2, linewidth=100, formatter={"float_kind": "{:.4g}".format}):
            return np.array2string(np.asarray(value), separator=", ", prefix=" " * indent)
    return repr(value)


def fields(module: Any) -> dict[str, Any]:
    return {field.name: getattr(module, field.name) for field in dataclasses.fields(module)}


def assemble[Module](kind: type[Module], values: dict[str, Any]) -> Module:
    """A module with these fields, which are neither converted nor checked."""
    module = object.__new__(kind)
    for name, value in values.items():
        object.__setattr__(module, name, value)
    return module


def map_parameters(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`function(constraint, value, *other values)` for each float array of a model, in the model's structure."""
    return _map(lambda rule, _, *values: function(rule, *values), False, REAL, 1, tree, *others)


def map_with_units(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """The same, for `function(constraint, unit, value, *other values)`."""
    return _map(function, True, REAL, 1, tree, *others)


def _map(function: Callable[..., Any], measured: bool, rule: Constraint, unit: Any, tree: Any, *others: Any) -> Any:
    if isinstance(unit, dict):
        return {key: _map(function, measured, rule, unit[key], *(x[key] for x in (tree, *others))) for key in tree}
    if not isinstance(tree, Parameters):

        def visit(x: Any, *rest: Any) -> Any:
            if isinstance(x, Parameters):
                return _map(function, measured, REAL, 1, x, *rest)
            return function(rule, unit, x, *rest) if eqx.is_inexact_array(x) else x

        return jax.tree.map(visit, tree, *others, is_leaf=lambda x: isinstance(x, Parameters))
    units, changes = tree.units() if measured else {}, {}
    for field in dataclasses.fields(tree):
        if not field.metadata.get("static"):
            own = field.metadata.get("constraint", REAL), units.get(field.name, 1)
            changes[field.name] = _map(function, measured, *own, *(getattr(x, field.name) for x in (tree, *others)))
    return tree.edit(**changes)


def named(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """The leaves of a tree, by their dotted names."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}


def within[Held](name: str, values: Mapping[str, Held]) -> dict[str, Held]:
    """The values whose dotted names start with this one, by the rest of their names."""
    return {key.removeprefix(f"{name}."): x for key, x in values.items() if key.startswith(f"{name}.")}


class Described(NamedTuple):
    rule: Constraint
    unit: Array | float
    value: Array


def described(tree: Any) -> dict[str, Described]:
    """Each float array of a model, by its dotted name."""
    found = named(map_with_units(Described, tree), lambda x: isinstance(x, Described))
    return {name: x for name, x in found.items() if isinstance(x, Described)}


def moved[Tree](tree: Tree, offsets: Mapping[str, Array], free: Any = None) -> Tree:
    """`tree`, with the named parameters moved along their links where they are `free`. None reaches a bound."""
    values, rules, masks = named(tree), named(map_parameters(lambda rule, _: rule, tree)), named(free)
    for name, offset in offsets.items():
        rule, value = rules[name], values[name]
        values[name] = rule.inside(value, rule.move(value, offset, masks.get(name, True)))
    return jax.tree.unflatten(jax.tree.structure(tree), values.values())


def redundant(tree: Any) -> dict[str, np.ndarray]:
    """The `redundant` masks of all the parts of a tree, by their dotted names."""
    found: dict[str, np.ndarray] = {}
    for prefix, part in named(tree, lambda x: isinstance(x, Parameters)).items():
        if isinstance(part, Parameters):
            masks = redundant(fields(part)) | part.redundant()
            found |= {f"{prefix}.{name}".lstrip("."): mask for name, mask in masks.items()}
    return found


def restore(old: Any, new: Any, free: Any) -> Any:
    """`new`, with the values of `old` wherever it is not `free`."""
    return map_parameters(
        lambda _, old, new, free: (new if free else old) if isinstance(free, bool) else jnp.where(free, new, old),
        old,
        new,
        free,
    )


def any_free(free: Any) -> bool:
    return any(x is not False for x in jax.tree.leaves(free))


def is_valid(tree: Any) -> Array:
    """Whether every parameter meets its constraint."""
    valid = map_parameters(
        lambda rule, x: rule.holds(x, EDITED_SUM_TOLERANCE).all(), eqx.filter(tree, eqx.is_inexact_array)
    )
    return functools.reduce(operator.and_, jax.tree.leaves(valid))


def floats(tree: Any) -> list[Array]:
    return [x for x in jax.tree.leaves(tree) if eqx.is_inexact_array(x)]


def cast[Tree](tree: Tree, dtype: Any) -> Tree:
    """`tree` with floats of this type. An array that NumPy can read is converted by it, which compiles nothing."""

    def one(rule: Constraint, x: Any) -> Any:
        if x.dtype == dtype:
            return x
        x = checks.namespace(x).asarray(x)
        return rule.widened(x) if dtype == np.float64 else x.astype(dtype)

    return tree if all(x.dtype == dtype for x in floats(tree)) else map_parameters(one, tree)
