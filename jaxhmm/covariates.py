"""How the parts of a model share one array of covariates."""

from typing import TYPE_CHECKING

import numpy as np
from jax import Array

from jaxhmm import parameters
from jaxhmm._utils import checks
from jaxhmm._utils.checks import Numbers
from jaxhmm.parameters import Field, Parameters

Columns = Field[Numbers | None, tuple[int, ...] | None]


def as_columns(value: Numbers | None) -> tuple[int, ...] | None:
    """The converter of a `columns` field."""
    if value is not None and checks.numbers("columns", value).dtype == bool:
        raise ValueError("columns must be the numbers of columns, not a mask; np.flatnonzero(mask) gives them")
    return None if value is None else checks.integers("columns", value)


class Selecting(Parameters):
    """A part with `coefficients` for the `columns` of the inputs, or for all of them if that is None."""

    if TYPE_CHECKING:  # each subclass has this field

        @property
        def columns(self) -> tuple[int, ...] | None: ...

    def select[Values: (Array, np.ndarray)](self, inputs: Values) -> Values:
        """This part's own covariates, from the last axis."""
        return inputs if self.columns is None else inputs[..., np.array(self.columns)]

    def width(self, count: int) -> int:
        """How many columns the inputs need, if there are coefficients for `count` covariates."""
        if self.columns is None:
            return count
        if len(self.columns) != count:
            raise ValueError(f"columns names {len(self.columns)} covariates, but there are coefficients for {count}")
        return max(self.columns) + 1


def with_axis[Values: (Array, np.ndarray)](part: Parameters, values: Values) -> Values:
    """Values of a part's covariates, with a last axis added if they are several values of its only one."""
    is_alone = getattr(part, "num_inputs", None) == 1 and not getattr(part, "columns", None)
    return values[..., None] if is_alone and values.ndim < 2 and values.shape != (1,) else values


def check_width(model: Parameters, inputs: Array | np.ndarray | None) -> None:
    """Raise an error unless `inputs` (..., P) have the columns that each part of the model reads."""
    for part in parameters.parts(model):
        if not (needed := getattr(part, "num_inputs", None)):
            continue
        name, columns = type(part).__name__, getattr(part, "columns", None)
        if inputs is None:
            raise ValueError(f"{name} needs inputs of shape (..., T, {needed}), got none")
        if columns and inputs.shape[-1] < needed:
            raise ValueError(f"{name} reads column {needed - 1} of the inputs, but they have shape {inputs.shape}")
        chooses = (
            columns if isinstance(part, Selecting) else any(getattr(x, "columns", None) for x in parameters.parts(part))
        )
        if not chooses and inputs.shape[-1] != needed:
            cure = "; columns= says which to read" if isinstance(part, Selecting) and inputs.shape[-1] > needed else ""
            raise ValueError(f"{name} needs inputs of shape (..., T, {needed}), got shape {inputs.shape}{cure}")
