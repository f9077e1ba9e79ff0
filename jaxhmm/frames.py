"""Covariates in standard units, so that a regression on years, or on currents in amperes, is fitted as any other."""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxhmm._utils import checks
from jaxhmm.parameters import Parameters


class Frame(NamedTuple):
    """Every value of a variable lies within `radius` of `origin`."""

    origin: Any
    radius: Any

    def about_zero(self) -> Frame:
        return Frame(jnp.zeros_like(self.origin), abs(self.origin) + self.radius)


class Framed(Parameters):
    """Parameters of a linear predictor. While a fitter has set `frame`, the intercept is that at its origin."""

    if TYPE_CHECKING:  # each subclass has this field

        @property
        def frame(self) -> Frame | None: ...

    @abc.abstractmethod
    def choose_frame(self, observations: Frame, inputs: Frame, free: Self) -> Frame:
        """The frame of the regressors; one about zero if the intercept is not `free`."""

    @abc.abstractmethod
    def shifted(self, by: Any) -> Self:
        """The same predictor, of regressors from which `by` has been subtracted."""

    def released(self) -> Self:
        """The same predictor, without its frame."""
        assert self.frame is not None
        return self.shifted(-checks.namespace(self.frame.origin).asarray(self.frame.origin)).edit(frame=None)


def anchor(model: Any, free: Any, observations: Any, inputs: Any) -> tuple[Any, Any]:
    """The same model with its frames set, and its mask of `free` parameters to match."""

    def set_frame(part: Framed, free: Any) -> Framed:
        frame = part.choose_frame(observations, inputs, free)
        return part.shifted(frame.origin).edit(frame=frame)

    return _map(set_frame, model, free), _map(lambda part: part.edit(frame=Frame(False, False)), free)


def release(model: Any) -> Any:
    """The inverse of `anchor`."""
    return _map(lambda part: part if part.frame is None else part.released(), model)


def present(model: Any) -> bool:
    """Whether any part of the model takes a frame."""
    return any(isinstance(x, Framed) for x in jax.tree.leaves(model, is_leaf=lambda x: isinstance(x, Framed)))


def _map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    return jax.tree.map(
        lambda x, *rest: function(x, *rest) if isinstance(x, Framed) else x,
        tree,
        *others,
        is_leaf=lambda x: isinstance(x, Framed),
    )
