"""What HMMs and HSMMs share: their methods."""

import abc
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import checks, engine, parameters
from jaxhmm.compiling import compiled
from jaxhmm.constraints import SIMPLEX
from jaxhmm.emissions import Emission
from jaxhmm.engine import logspace
from jaxhmm.models import data, pieces, tasks
from jaxhmm.models.data import Batch
from jaxhmm.models.results import FilterState, Sample
from jaxhmm.parameters import Parameters
from jaxhmm.transitions import Logistic, Stationary

_sample = compiled(tasks.sample)


def initial_field() -> Any:
    return parameters.parameter(SIMPLEX, names={"stationary": Stationary()})


class Model(Parameters):
    """A hidden process with emissions.

    In every method `y` is one sequence (T, *event), a padded batch (..., T, *event) with optional
    `lengths` (...), or a list of sequences, which gives a list of results. NaN, or the symbol -1, is
    missing. `inputs` (..., T, P) are covariates. `allowed` holds known states: labels (..., T) with
    -1 where unknown, or a mask (..., T, K). Results are then joint with that knowledge.
    """

    initial: eqx.AbstractVar[Any]
    transitions: eqx.AbstractVar[Any]
    emissions: eqx.AbstractVar[Emission]
    final: eqx.AbstractVar[Array | None]

    def check_shapes(self) -> None:
        self._check_family("emissions", Emission)
        if not self.stationary:
            checks.shape("initial", checks.numbers("initial", self.initial), ("K",))
        states = self.num_states if self.stationary else len(self.initial)
        if isinstance(self.transitions, Logistic):
            checks.shape("transitions.intercept", self.transitions.intercept, (states, states))
        else:
            moves = checks.numbers("transitions", self.transitions)
            checks.shape("transitions", moves, (states, states), ("T - 1", states, states), (0, states, states))
        if self.final is not None:
            checks.shape("final", self.final, (states,))
        if states != self.num_states:
            raise ValueError(f"emissions has {self.num_states} states, but initial has {states}")
        if self.stationary and self.varying:
            raise ValueError('initial="stationary" needs transitions that do not vary')
        if self.stationary:
            left = (self.transitions > 0).any(-1)
            checks.require("transitions", self.transitions, left, "have no zero row, for a stationary start")

    @property
    def num_states(self) -> int:
        """K."""
        return self.emissions.num_states

    @property
    def dtype(self) -> np.dtype:
        """The float type of the parameters."""
        return checks.float_type(*parameters.floats(self))

    @property
    def stationary(self) -> bool:
        """Whether the process starts in its stationary law."""
        return isinstance(self.initial, Stationary)

    @property
    def stacked(self) -> bool:
        """Whether this is several models, with a leading axis on every array."""
        return self.transitions.ndim > 2 if self.stationary else self.initial.ndim > 1

    @property
    def varying(self) -> bool:
        """Whether the transitions vary with time or covariates."""
        return isinstance(self.transitions, Logistic) or self.transitions.ndim > 2

    def dynamics(self, inputs: Array | None = None) -> engine.Dynamics:
        """The hidden process, for the functions of `jaxhmm.engine`.

        `Logistic` transitions need `inputs` (..., T, P), and give the matrix after each of those positions.
        """
        if not isinstance(self.transitions, Logistic):
            moves = logspace.log(self.transitions)
        elif inputs is None:
            raise ValueError("Logistic transitions need inputs")
        else:
            moves = self.transitions.log_matrices(inputs)
        fault = jnp.where(parameters.is_valid(self), 0, jnp.nan).astype(self.dtype)
        initial = jnp.zeros(self.num_states, self.dtype) if self.stationary else logspace.log(self.initial)
        final = None if self.final is None else logspace.log(self.final)
        dynamics = engine.Dynamics(initial, moves, log_final=final, **self._segments())
        dynamics = engine.stationary(dynamics) if self.stationary else dynamics
        return eqx.tree_at(lambda x: x.log_initial, dynamics, dynamics.log_initial + fault)

    def log_prob(self, y: Any, lengths: Any = None, *, inputs: Any = None, allowed: Any = None) -> Any:
        """The log-likelihood of each sequence, (...): 0 if it is empty, and -inf if it is impossible."""
        return self._run(tasks.infer, self.read(y, lengths, inputs, allowed), engine.log_prob, retry=True, traces=False)

    def posterior(self, y: Any, lengths: Any = None, *, inputs: Any = None, allowed: Any = None) -> Any:
        """A `Posterior`: `.log_prob` (...), and the probabilities `.states` and `.ends`, (..., T, K)."""
        return self._run(tasks.infer, self.read(y, lengths, inputs, allowed), engine.posterior, retry=True)

    def viterbi(self, y: Any, lengths: Any = None, *, inputs: Any = None, allowed: Any = None) -> Any:
        """A `Viterbi`: the most probable segmentation, as `.path` and `.ends` (..., T), and its `.log_prob` (...)."""
        return self._run(tasks.infer, self.read(y, lengths, inputs, allowed), engine.viterbi, retry=True)

    def filter(self, y: Any, lengths: Any = None, *, inputs: Any = None, allowed: Any = None, state: Any = None) -> Any:
        """A `Filter`: `.log_probs` (..., T), `.states` and `.predicted` (..., T, K), each given only the past.

        To go on with later data, pass its `.state` (for a list of sequences, a list of them) as `state`.
        """
        given = self.read(y, lengths, inputs, allowed)
        if state is not None:
            if self.varying and not isinstance(self.transitions, Logistic):
                raise ValueError("a filter cannot go on from a state when the transitions are a list of T - 1 matrices")
            given = data.resume(self.emissions, given, state)
        return self._run(tasks.filter, given, retry=True)

    def smooth(self, y: Any, lengths: Any = None, *, lag: int, inputs: Any = None, allowed: Any = None) -> Any:
        """(..., T, K) the law of the state at t given the observations up to t + `lag`."""
        checks.count("lag", lag)
        return self._run(tasks.smooth, self.read(y, lengths, inputs, allowed), int(lag))

    def forecast(self, state: FilterState, steps: int, *, inputs: Any = None) -> Any:
        """(..., steps, K) the law of the state at each of the next positions, from the `.state` of a `Filter`.

        `inputs` (..., steps, P) are those positions' covariates. For a list of states, give lists.
        """
        checks.count("steps", steps)

        def unknown(state: Any) -> np.ndarray:
            if not isinstance(state, FilterState):
                raise TypeError(f"state must be the .state of model.filter(y), got {type(state).__name__}")
            return np.full((*state.window.shape[:-2], steps, *self.emissions.event_shape), np.nan, self.dtype)

        if isinstance(state, list):
            return [x.states for x in self.filter([unknown(x) for x in state], inputs=inputs, state=state)]
        return self.filter(unknown(state), inputs=inputs, state=state).states

    def sample_path(
        self,
        key: Array,
        y: Any,
        lengths: Any = None,
        *,
        samples: int | None = None,
        inputs: Any = None,
        allowed: Any = None,
    ) -> Any:
        """A `Path` drawn from the posterior: `.path` and `.ends`, (..., T), or (samples, ..., T)."""
        checks.count("samples", 1 if samples is None else samples, least=1)
        given = self.read(y, lengths, inputs, allowed)
        if isinstance(given, list):
            given = [x._replace(extra=np.uint32(i)) for i, x in enumerate(given)]
        else:
            batch = given.y.shape[: given.y.ndim - len(self.emissions.event_shape) - 1]
            given = given._replace(extra=np.arange(math.prod(batch), dtype=np.uint32).reshape(batch))
        found = self._run(tasks.sample_paths, given, key, samples or 1)
        return jax.tree.map(lambda x: x[..., 0] if samples is None else x.transpose(-1, *range(x.ndim - 1)), found)

    def expected_counts(self, y: Any, lengths: Any = None, *, inputs: Any = None, allowed: Any = None) -> Any:
        """`Counts` for each sequence: `.initial` (..., K), `.transitions` (..., K, K), `.durations` and `.tail`."""
        return self._run(tasks.expected_counts, self.read(y, lengths, inputs, allowed))

    def residuals(self, y: Any, lengths: Any = None, *, inputs: Any = None, allowed: Any = None) -> Any:
        """Forecast pseudo-residuals, in the shape of `y`: independent standard normals if the model is right.

        Each is the normal quantile of an observation's rank in its law given the earlier ones, with ties counted
        half. A vector's coordinates are ranked apart. They are NaN where nothing is scored, and infinite past what
        a float can hold: 13 in float32.
        """
        return self._run(tasks.residuals, self.read(y, lengths, inputs, allowed))

    def sample(self, key: Array, length: int, *, inputs: Any = None) -> Sample:
        """Draw `.states` (T,) and `.observations` (T, *event). For a batch, use `jax.vmap` over keys."""
        checks.count("length", length)
        if inputs is not None:
            inputs = checks.numbers("inputs", inputs)
            checks.shape("inputs", inputs, (length, "P"))
            checks.require("inputs", inputs, abs(inputs) < np.inf, "be finite")
        self._check_extent(length, inputs)
        return _sample(self, key, int(length), inputs)

    def read(self, y: Any, lengths: Any = None, inputs: Any = None, allowed: Any = None) -> Batch | list[Batch]:
        """A user's arguments, checked against this model."""
        if self.stacked:
            raise ValueError("this is a stack of models; use it through jax.vmap, or take one with jax.tree.map")
        given = data.read(self.emissions, y, lengths, inputs, allowed)
        batches, rank = given if isinstance(given, list) else [given], len(self.emissions.event_shape)
        if batches:
            self._check_extent(max(x.y.shape[-1 - rank] for x in batches), *(x.inputs for x in batches))
        return given

    def scores(self, batch: Batch) -> Array:
        """The (B, T, K) `log_emissions` of a batch."""
        scores = tasks.flat_scores(self.emissions, tasks.flatten(self.emissions, batch))
        return scores.reshape(*batch.y.shape[:2], self.num_states)

    @property
    def shape(self) -> pieces.Shape:
        width = self.num_states if self.varying else math.prod(self.emissions.event_shape)
        return pieces.Shape(self.num_states, hasattr(self, "durations"), len(self.emissions.event_shape), width)

    @abc.abstractmethod
    def _segments(self) -> dict[str, Any]:
        """The fields of `Dynamics` that describe durations."""

    def _run(
        self,
        task: Callable[..., Any],
        given: Batch | list[Batch],
        *options: Any,
        retry: bool = False,
        traces: bool = True,
    ) -> Any:
        """For `retry` see `pieces.run`, and for `traces` see `pieces.Shape`."""
        shape = self.shape._replace(traces=traces)
        parts = pieces.split(given, shape, whole=not checks.is_concrete(self, given))
        results = (found for found, _ in pieces.run(tasks.run, (task, self, options), parts, retry))
        return pieces.unpack(results, parts) if isinstance(given, list) else pieces.join(results, parts, given, shape)

    def _check_extent(self, length: int, *inputs: Any) -> None:
        for part in (self.emissions, self.transitions):
            if needed := getattr(part, "num_inputs", None):
                for x in inputs:
                    if x is None or x.shape[-1] != needed:
                        found = "none" if x is None else f"shape {x.shape}"
                        raise ValueError(f"{type(part).__name__} needs inputs of shape (..., T, {needed}), got {found}")
        if self.varying and not isinstance(self.transitions, Logistic) and len(self.transitions) != max(length - 1, 0):
            raise ValueError(f"transitions must hold T - 1 = {length - 1} matrices, got {len(self.transitions)}")

    def _check_family(self, name: str, kind: type) -> None:
        if not isinstance(family := getattr(self, name), kind):
            raise TypeError(f"{name} must be a family from jaxhmm.{name}, got {type(family).__name__}")
