"""Transitions by multinomial regression on covariates."""

import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm._utils import checks
from jaxhmm._utils.checks import Numbers
from jaxhmm._utils.linear import product, solve_free
from jaxhmm.covariates import Columns, Selecting, as_columns
from jaxhmm.engine import logspace
from jaxhmm.frames import Frame, Framed
from jaxhmm.parameters import Parameter, parameter
from jaxhmm.transitions.base import LEAST_START, Recipe, Transition


def _mask(value: Any) -> Any:
    if value is None:
        return None
    mask = checks.numbers("possible", value)
    checks.shape("possible", mask, ("K", "K"))
    return tuple(map(tuple, mask.astype(bool).tolist()))


class Logistic(Transition, Selecting, Framed):
    """Transitions by multinomial regression on covariates.

    The chance of moving from i to j after step t is in proportion to exp(intercept[i, j] + coefficients[i, j] @
    inputs[t]). Only differences within a row matter, so fitters hold one entry of each: the diagonal, or else the
    first that is possible.

    Attributes:
        intercept: (K, K).
        coefficients: (K, K, P).
        possible: A boolean mask (K, K) of the moves that can happen, or None for all.
        columns: The P columns of the inputs to read, or None if they have just those.

    Example:
        >>> transitions = jh.transitions.Logistic([[0, -2], [-1, 0]], [[[0], [1.5]], [[0], [0]]])
        >>> transitions.log_matrices(np.zeros((5, 1))).shape
        (5, 2, 2)
    """

    intercept: Parameter = parameter()
    coefficients: Parameter = parameter()
    possible: Any = eqx.field(default=None, static=True, converter=_mask)
    columns: Columns = eqx.field(default=None, static=True, converter=as_columns)
    frame: Frame | None = eqx.field(default=None, kw_only=True, repr=False)

    def check_shapes(self) -> None:
        checks.shape("intercept", self.intercept, ("K", "K"))
        checks.shape("intercept", self.intercept, self.intercept.shape[:1] * 2)
        checks.shape("coefficients", self.coefficients, (*self.intercept.shape, "P"))
        checks.shape("possible", self._possible, self.intercept.shape)
        self.width(self.coefficients.shape[-1])

    @property
    def num_states(self) -> int:
        return self.intercept.shape[-1]

    @property
    def num_inputs(self) -> int:
        return self.width(self.coefficients.shape[-1])

    def log_matrices(self, inputs: Array) -> Array:
        """(..., K, K) log-probabilities, for `inputs` (..., P)."""
        inputs = self.select(inputs)
        flat = inputs.reshape(math.prod(inputs.shape[:-1]), inputs.shape[-1])
        return jnp.moveaxis(self._log_probs(flat), -1, 0).reshape(*inputs.shape[:-1], *self.intercept.shape)

    def possible_moves(self) -> np.ndarray:
        return self._possible

    @classmethod
    def like(cls, states: int, inputs: np.ndarray) -> Self:
        return cls.of().like(states, inputs)

    @classmethod
    def of(cls, columns: Numbers | None = None, possible: Numbers | None = None) -> Recipe[Self]:
        """Transitions with these options, which `initialize` builds from the data.

        Args:
            columns: Those of the inputs to read. The default is all.
            possible: A boolean mask (K, K) of the moves that can happen. The default is all.

        Returns:
            What to pass as `transitions=`.

        Example:
            >>> jh.transitions.Logistic.of(columns=[2]).like(2, np.zeros((9, 3))).coefficients.shape
            (2, 2, 1)
        """

        def like(states: int, inputs: np.ndarray) -> Any:
            count = len(as_columns(columns) or range(inputs.shape[-1]))
            return cls(np.zeros((states, states)), np.zeros((states, states, count)), possible, columns)

        return Recipe(like)

    def resembling(self, matrix: np.ndarray, inputs: np.ndarray | None) -> Self:
        logits = np.log(np.maximum(matrix, LEAST_START))
        logits -= logits[np.arange(len(logits)), self._reference][:, None]
        intercept = np.where(self._possible, logits, 0).astype(self.intercept.dtype)
        return self.replace(intercept=intercept, coefficients=np.zeros_like(self.coefficients))

    def redundant(self) -> dict[str, np.ndarray]:
        held = ~self._possible | np.eye(self.num_states, dtype=bool)[self._reference]
        return {"intercept": held, "coefficients": held[..., None]}

    def units(self) -> dict[str, Array]:
        return {} if self.frame is None else {"coefficients": 1 / self.frame.radius[None, None]}

    def choose_frame(self, observations: Frame, inputs: Frame, free: Self) -> Frame:
        slack = ~np.broadcast_to(free.intercept, self.intercept.shape) & ~self.redundant()["intercept"]
        inputs = Frame(*map(self.select, inputs))
        return inputs.about_zero() if slack.any() else inputs

    def shifted(self, by: Any) -> Self:
        # The reference entries stay where they are, and the others make up for them.
        arrays = checks.namespace(self, by)
        shift = (arrays.asarray(self.coefficients) * arrays.asarray(by)[None, None]).sum(-1)
        shift -= shift[np.arange(len(shift)), self._reference][:, None]
        return self.edit(intercept=arrays.asarray(self.intercept) + arrays.where(self._possible, shift, 0))

    def statistics(self, inputs: Array, counts: Array) -> tuple[Array, Array]:
        """The gradient and curvature of the expected log-likelihood, from `inputs` (N, P) and `counts` (N, K, K)."""
        assert self.frame is not None
        inputs, counts = self.select(inputs), jnp.moveaxis(counts, 0, -1)
        design = (inputs.T - self.frame.origin[:, None]) / self.frame.radius[:, None]
        design, probs = jnp.pad(design, ((1, 0), (0, 0)), constant_values=1), jnp.exp(self._log_probs(inputs))
        expected = counts.sum(1, keepdims=True) * probs
        eye = jnp.eye(len(self.intercept), dtype=probs.dtype)
        spread = expected[:, :, None] * (eye[None, :, :, None] - probs[:, None])
        curvature = product("ijln,qrn->ijqlr", spread, design[:, None] * design[None])
        return product("ijn,qn->ijq", counts - expected, design), curvature

    def m_step(self, statistics: tuple[Array, ...], free: Self) -> Self:
        """A Newton step, damped so that it cannot lower the fit.

        The curvature changes by at most a factor exp(s) over a step that moves the logits apart by s.
        """
        assert self.frame is not None
        masks = (
            jnp.broadcast_to(free.intercept, self.intercept.shape)[..., None],
            jnp.broadcast_to(free.coefficients, self.coefficients.shape),
        )
        step = jax.vmap(solve_free)(statistics[1], statistics[0], jnp.concatenate(masks, -1))
        apart = jnp.maximum(abs(step[:, :, None] - step[:, None]).sum(-1).max((1, 2)), 1e-6)
        step *= (jnp.log1p(apart) / apart)[:, None, None]
        coefficients = self.coefficients + step[..., 1:] / self.frame.radius[None, None]
        return self.edit(intercept=self.intercept + step[..., 0], coefficients=coefficients)

    def _log_probs(self, selected: Array) -> Array:
        """(K, K, N), for the (N, P) inputs that it reads. With the positions last, the sums over states vectorise."""
        centred = selected if self.frame is None else selected - self.frame.origin[None]
        logits = product("ijp,np->ijn", self.coefficients, centred) + self.intercept[..., None]
        logits = jnp.where(self._possible[..., None], logits, -jnp.inf)
        return logits - logspace.finite(logspace.total(logits, 1))[:, None]

    @property
    def _possible(self) -> np.ndarray:
        return np.ones(self.intercept.shape, bool) if self.possible is None else np.array(self.possible)

    @property
    def _reference(self) -> np.ndarray:
        return np.where(self._possible.diagonal(), np.arange(self.num_states), self._possible.argmax(1))
