"""What a fit maximises beside the likelihood, and over which parameters."""

import dataclasses
import hashlib
from collections.abc import Callable
from numbers import Real
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import parameters, precision
from jaxhmm._utils import checks
from jaxhmm.fit.frozen import Frozen, leaf_names
from jaxhmm.fit.prior import Prior
from jaxhmm.models import Model

type Tree = Any  # any pytree: an array, a dict of them, a model, a network
type Build = Callable[[Tree], Model]
type Penalty = Callable[[Tree], Array | float]


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """The arguments of a fitter that its standard errors depend on."""

    frozen: Frozen = ()
    prior: Prior | None = None
    build: Build | None = None
    penalty: Penalty | None = None

    def pinned(self, start: Tree) -> Objective:
        """This objective with its functions checked on `start`, and fit to be static arguments of `jit`."""
        build = None if self.build is None else _Pinned.of("build", self.build, start)
        penalty = None if self.penalty is None else _Pinned.of("penalty", self.penalty, start)
        return dataclasses.replace(self, build=build, penalty=penalty)

    def model(self, values: Tree) -> Model:
        """The model of concrete parameters, checked, and in the precision that its constructor would choose."""
        if self.build is None:
            return values
        dtype = checks.float_type()
        with jax.enable_x64(True):
            model = self.build(_on_device(values))
        if not isinstance(model, Model):
            raise TypeError(f"build must return an HMM or an HSMM, got {type(model).__name__}")
        return precision.narrowed(model, dtype)


@dataclasses.dataclass(frozen=True)
class _Pinned:
    """A user's function, which equals another only if they also compute the same.

    `jit` knows a function by its identity, so it would go on using the old value of a global that has since changed.
    """

    function: Callable[[Tree], Any]
    digest: bytes

    @classmethod
    def of(cls, name: str, function: Callable[[Tree], Any], start: Tree) -> Callable[[Tree], Any]:
        if not callable(function):
            raise TypeError(f"{name} must be a function of the parameters, got {type(function).__name__}")
        if isinstance(function, cls | eqx.Module):  # a module's arrays are arguments of the program
            return function
        arrays, rest = eqx.partition(start, eqx.is_array)

        def traced(arrays: Tree) -> Tree:
            return eqx.filter(cls(function, b"")(eqx.combine(arrays, rest)), eqx.is_array)

        with jax.enable_x64(True):
            try:
                program = jax.jit(traced).lower(parameters.cast(arrays, np.float64))
            except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
                raise TypeError(
                    f"{name} must be differentiable by JAX: use jax.numpy on the parameters, not numpy, math or `if`"
                ) from error
        return cls(function, hashlib.sha256(f"{program.out_tree}{program.as_text()}".encode()).digest())

    def __call__(self, values: Tree) -> Any:
        with jax.numpy_dtype_promotion("standard"):  # a fit may be in float64 where the user's constants are not
            return self.function(values)


def read_starts(given: Tree) -> list[Tree]:
    """The starting parameters of `build`. A list holds several starts, unless it is a list of numbers."""
    several = isinstance(given, list) and not _is_typed_array(given)
    starts = [read_parameters(start) for start in (given if several else [given])]
    if len({(jax.tree.structure(start), *map(np.shape, jax.tree.leaves(start))) for start in starts}) != 1:
        raise ValueError(
            "a list holds the starts of several fits, which must have the same names and shapes. "
            "For the parts of one start, use a dict or a tuple"
        )
    return starts


def read_parameters(given: Tree) -> Tree:
    """`given`, with its numbers and lists of numbers as float arrays. Modules, such as models, stay as they are."""

    def convert(x: Any) -> Any:
        if not (_is_typed_array(x) or hasattr(x, "__array__")):
            return x
        array = checks.numbers("parameters", x)
        return array if array.dtype.kind in "bf" else np.asarray(array, float)

    values = jax.tree.map(convert, given, is_leaf=lambda x: isinstance(x, eqx.Module) or _is_typed_array(x))
    if not parameters.floats(values):
        raise TypeError(f"the parameters must hold numbers to fit, such as a dict of arrays; got {given!r}")
    for name, x in zip(leaf_names(values), jax.tree.leaves(values), strict=True):
        if eqx.is_inexact_array(x):
            checks.require(name, x, np.isfinite(x), "be finite")
    return values


def require_finite_penalty(value: float, gradient: np.ndarray) -> None:
    if not np.isfinite(value):
        raise ValueError(f"penalty must be finite, but at the starting parameters it is {value}")
    if not np.isfinite(gradient).all():
        raise ValueError(
            "penalty must have a finite gradient, but at the starting parameters it has none, as a root or a norm "
            "has none at 0. Start elsewhere, or smooth it"
        )


def _is_typed_array(x: Any) -> bool:
    """Whether `x` is a number, or nested lists of them."""
    return isinstance(x, Real) or (isinstance(x, list) and bool(x) and all(map(_is_typed_array, x)))


def _on_device(values: Tree) -> Tree:
    return jax.tree.map(lambda x: jnp.asarray(x) if eqx.is_array(x) else x, parameters.cast(values, np.float64))
