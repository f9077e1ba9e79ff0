"""What HMMs and HSMMs share: their fields, and how those become the engine's log-weights and scores."""

import abc
import dataclasses
import math
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import covariates, parameters, precision
from jaxhmm._utils import checks
from jaxhmm.backends.job import Job
from jaxhmm.emissions import Emission, probing
from jaxhmm.engine import logspace
from jaxhmm.engine.dynamics import Dynamics
from jaxhmm.engine.equilibrium import stationary
from jaxhmm.models import positions, reading
from jaxhmm.models.data import Batch
from jaxhmm.parameters import Parameters
from jaxhmm.transitions import Stationary, Transition


class Structure(Parameters):
    """A hidden process with emissions."""

    if TYPE_CHECKING:  # each subclass has these fields, in its own order

        @property
        def initial(self) -> Any: ...

        @property
        def transitions(self) -> Any: ...

        @property
        def emissions(self) -> Emission: ...

        @property
        def final(self) -> Array | None: ...

    def check_shapes(self) -> None:
        self._check_family("emissions", Emission)
        if not self.stationary:
            checks.shape("initial", checks.numbers("initial", self.initial), ("K",))
        states = self.num_states if self.stationary else len(self.initial)
        if isinstance(self.transitions, Transition):
            if self.transitions.num_states != states:
                raise ValueError(f"transitions has {self.transitions.num_states} states, but the model has {states}")
            self.transitions.check_rows()
        else:
            moves = checks.numbers("transitions", self.transitions)
            checks.shape("transitions", moves, (states, states), ("T - 1", states, states), (0, states, states))
        if self.final is not None:
            checks.shape("final", self.final, (states,))
        if states != self.num_states:
            raise ValueError(f"emissions has {self.num_states} states, but initial has {states}")
        if self.stationary:
            self._check_stationary()

    @property
    def num_states(self) -> int:
        """K."""
        return self.emissions.num_states

    @property
    def dtype(self) -> np.dtype:
        """The float type in which JAX holds the parameters."""
        return checks.float_type(*parameters.floats(self))

    @property
    def stationary(self) -> bool:
        """Whether the process starts in its stationary distribution."""
        return isinstance(self.initial, Stationary)

    @property
    def longest(self) -> int:
        """D, the longest duration that is listed; 0 for an HMM."""
        return 0

    @property
    def stacked(self) -> bool:
        """Whether this is several models, with a leading axis on every array."""
        return self.listed if self.stationary else self.initial.ndim > 1

    @property
    def varying(self) -> bool:
        """Whether the transitions vary with time or covariates."""
        return bool(self.transitions.num_inputs) if isinstance(self.transitions, Transition) else self.listed

    @property
    def listed(self) -> bool:
        """Whether the transitions are an array with a matrix for each step."""
        return not isinstance(self.transitions, Transition) and self.transitions.ndim > 2

    def dynamics(self, inputs: Array | None = None) -> Dynamics:
        """The hidden process, for the functions of `jaxhmm.engine`.

        Args:
            inputs: (..., T, P), for transitions that take covariates. They give the matrix after each position.

        Returns:
            The log-weights.

        Example:
            >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
            >>> model.dynamics().log_transitions.shape
            (2, 2)
        """
        if precision.is_wide(self):
            with precision.scope(True):
                dynamics = parameters.cast(self, np.float64).dynamics(inputs)
            return precision.held(dynamics)
        dynamics = self._weights(inputs)
        if self.stationary:
            opening = self.opening(inputs)[1] if self.varying else dynamics
            start = stationary(opening, opening.log_transitions.shape[-3] if self.varying else 1)
            dynamics = dataclasses.replace(start, log_transitions=dynamics.log_transitions)
        fault = jnp.where(parameters.is_valid(self), 0, jnp.nan).astype(self.dtype)
        return eqx.tree_at(lambda x: x.log_initial, dynamics, dynamics.log_initial + fault)

    def opening(self, inputs: Array | None) -> tuple[Array, Dynamics]:
        """The covariates (..., period, P) that a stationary start takes the past to repeat, and their weights."""
        cycle = jnp.zeros((1, 0), self.dtype)
        if self.varying:
            assert inputs is not None
            cycle = self.transitions.in_equilibrium(checks.grow(inputs, inputs.ndim - 2, max(inputs.shape[-2], 1)))
            cycle = cycle[..., : self.initial.period, :]
        return cycle, self._weights(cycle)

    def _weights(self, inputs: Array | None) -> Dynamics:
        """The `dynamics`, but for a stationary start."""
        if not isinstance(self.transitions, Transition):
            moves = logspace.log(self.transitions)
        elif not self.varying:
            moves = self.transitions.along(jnp.zeros(0, self.dtype))
        elif inputs is None:
            raise ValueError(f"{type(self.transitions).__name__} transitions need inputs")
        else:
            moves = self.transitions.along(inputs)
        initial = jnp.zeros(self.num_states, self.dtype) if self.stationary else logspace.log(self.initial)
        final = None if self.final is None else logspace.log(self.final)
        return Dynamics(initial, moves, log_final=final, **self._segments())

    def read(
        self,
        y: Any,
        lengths: Any = None,
        inputs: Any = None,
        allowed: Any = None,
        held: Any = (),
        is_batch: bool = False,
    ) -> Batch | list[Batch]:
        """A user's arguments, checked against this model: see `reading.read`."""
        if self.stacked:
            raise ValueError("this is a stack of models; use it through jax.vmap, or take one with jax.tree.map")
        given = reading.read(self.emissions, Batch(y, inputs, allowed, lengths), (self, held), is_batch)
        named = {f"inputs[{i}]": x for i, x in enumerate(given)} if isinstance(given, list) else {"inputs": given}
        if named:
            self._check_extent(
                max(x.y.shape[-1 - len(self.emissions.event_shape)] for x in named.values()), named, resumed=bool(held)
            )
        return given

    def scores(self, batch: Batch) -> Array:
        """The (B, T, K) `log_emissions` of a batch."""
        scores = positions.flat_scores(self.emissions, positions.flatten(self.emissions, batch))
        return scores.reshape(*batch.y.shape[:2], self.num_states)

    def job(self, rows: int, length: int) -> Job:
        """What the cost of so many sequences of this length depends on."""
        width = self.num_states if self.varying else math.prod(self.emissions.event_shape)
        if isinstance(self.transitions, Transition):  # its covariates may outnumber the entries of its matrices
            width = max(width, math.ceil(self.transitions.num_inputs / self.num_states))
        return Job(rows, length, self.num_states, self.longest, width)

    @abc.abstractmethod
    def _segments(self) -> dict[str, Any]:
        """The fields of `Dynamics` that describe durations."""

    def _check_extent(self, length: int, named: dict[str, Batch], resumed: bool = False) -> None:
        """`length` is that of the longest sequence, and the keys are the user's names for each batch's inputs."""
        for x in {np.shape(x.inputs)[-1:]: x.inputs for x in named.values()}.values():
            covariates.check_width(self, x)
        inputs = next(iter(named.values())).inputs
        if self.varying and not self.listed:
            for name, x in named.items():
                if checks.is_concrete(x.inputs, x.lengths):
                    self.transitions.check_inputs(name, x.inputs, checks.in_padding(x.lengths, length))
                if self.stationary and not resumed:
                    self._check_period(name, x.inputs.shape[-2] if x.lengths is None else x.lengths)
        elif inputs is not None and not probing.reads_inputs(self.emissions, inputs.shape[-1]):
            raise ValueError(
                f"inputs were given, but neither the transitions nor {type(self.emissions).__name__} emissions use "
                "covariates. Leave them out, or use emissions.Linked or transitions.Logistic"
            )
        if self.listed and len(self.transitions) != max(length - 1, 0):
            raise ValueError(f"transitions must hold T - 1 = {length - 1} matrices, got {len(self.transitions)}")

    def _check_stationary(self) -> None:
        if self.listed:
            raise ValueError('initial="stationary" needs transitions that do not vary, or a family of them')
        if self.initial.period > 1 and (self.longest or not self.varying):
            raise ValueError("a periodic start needs an HMM whose transitions depend on covariates")
        if not isinstance(self.transitions, Transition):
            left = (checks.numbers("transitions", self.transitions) > 0).any(-1)
            checks.require("transitions", self.transitions, left, "have no zero row, for a stationary start")
        elif checks.is_concrete(self.transitions) and not self.transitions.possible_moves().any(1).all():
            raise ValueError("transitions must allow some move from each state, for a stationary start")

    def _check_period(self, name: str, lengths: int | np.ndarray) -> None:
        if checks.is_concrete(lengths):
            shortest = np.where(np.equal(lengths, 0), np.inf, lengths).min(initial=np.inf)
            if shortest < (period := self.initial.period):
                raise ValueError(
                    f"a periodic start needs the covariates of a whole period of {period} steps, but a sequence in "
                    f"{name} has {shortest:.0f}; extend it with missing observations"
                )

    def _check_family(self, name: str, kind: type) -> None:
        if not isinstance(family := getattr(self, name), kind):
            raise TypeError(f"{name} must be a family from jaxhmm.{name}, got {type(family).__name__}")
