"""What HMMs and HSMMs share: the hand-over of observations to the engine."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxhmm import checks, engine, parameters
from jaxhmm.emissions import Emission
from jaxhmm.engine import logspace
from jaxhmm.models import data, pieces
from jaxhmm.models.data import Batch
from jaxhmm.parameters import Parameters


class Sample(NamedTuple):
    """A draw from a model.

    If the chain leaves a state that has no transitions, the states that follow are -1, and the
    observations NaN (-1 if they are integers).

    Attributes:
        states: (T,).
        observations: (T, *event).
    """

    states: Array
    observations: Array


class Model(Parameters):
    """A hidden process with emissions.

    In every method `y` is one sequence (T, *event), a padded batch (..., T, *event) with optional
    `lengths` (...), or a list of sequences, which gives a list of results. NaN, or the symbol -1, is
    missing. `inputs` (..., T, P) are covariates. `allowed` holds known states: labels (..., T) with
    -1 where unknown, or a mask (..., T, K). Results are then joint with that knowledge.
    """

    initial: eqx.AbstractVar[Array]
    transitions: eqx.AbstractVar[Array]
    emissions: eqx.AbstractVar[Emission]
    final: eqx.AbstractVar[Array | None]

    def check_shapes(self) -> None:
        checks.shape("initial", self.initial, ("K",))
        states = self.num_states
        checks.shape("transitions", self.transitions, (states, states))
        if self.final is not None:
            checks.shape("final", self.final, (states,))
        self._check_family("emissions", Emission)

    @property
    def num_states(self) -> int:
        """K."""
        return self.initial.shape[-1]

    @abc.abstractmethod
    def dynamics(self) -> engine.Dynamics:
        """The hidden process, for the functions of `jaxhmm.engine`."""

    def log_prob(self, y: Any, lengths: Any = None, *, inputs: Any = None, allowed: Any = None) -> Any:
        """The log-likelihood of each sequence, (...): 0 if it is empty, and -inf if it is impossible."""
        return self._infer(engine.log_prob, y, lengths, inputs, allowed)

    def posterior(self, y: Any, lengths: Any = None, *, inputs: Any = None, allowed: Any = None) -> Any:
        """A `Posterior`: `.log_prob` (...), and the probabilities `.states` and `.ends`, (..., T, K)."""
        return self._infer(engine.posterior, y, lengths, inputs, allowed)

    def viterbi(self, y: Any, lengths: Any = None, *, inputs: Any = None, allowed: Any = None) -> Any:
        """A `Viterbi`: the most probable segmentation, as `.path` and `.ends` (..., T), and its `.log_prob` (...)."""
        return self._infer(engine.viterbi, y, lengths, inputs, allowed)

    def sample(self, key: Array, length: int, *, inputs: Any = None) -> Sample:
        """Draw `.states` (T,) and `.observations` (T, *event). For a batch, use `jax.vmap` over keys."""
        checks.count("length", length)
        if inputs is not None:
            inputs = checks.numbers("inputs", inputs)
            checks.shape("inputs", inputs, (length, "P"))
        return _sample(self, key, int(length), inputs)

    def scores(self, batch: Batch) -> Array:
        """The (B, T, K) `log_emissions` of a batch."""
        flat = flatten(batch)
        scores = self.emissions.scores(flat.y, flat.inputs)
        if flat.allowed is not None:
            scores += jnp.where(flat.allowed, 0, -jnp.inf).astype(scores.dtype)
        return scores.reshape(*batch.y.shape[:2], self.num_states)

    @property
    def shape(self) -> pieces.Shape:
        if self.initial.ndim != 1:
            raise ValueError("this is a stack of models; use it through jax.vmap, or take one with jax.tree.map")
        return pieces.Shape(self.num_states, hasattr(self, "durations"), len(self.emissions.event_shape))

    def _infer(self, function: Callable[..., Any], *arguments: Any) -> Any:
        shape = self.shape
        given = data.read(self.emissions, *arguments)
        parts = pieces.split(given, shape, whole=not checks.is_concrete(self, given))
        results = pieces.each(lambda model, batch: run(function, model, batch), self, [part.batch for part in parts])
        return pieces.unpack(results, parts) if isinstance(given, list) else pieces.join(results, given, shape)

    def _log_weights(self) -> dict[str, Any]:
        return {
            "log_initial": logspace.log(self.initial)
            + jnp.where(parameters.is_valid(self), 0, jnp.nan).astype(self.initial.dtype),
            "log_transitions": logspace.log(self.transitions),
            "log_final": None if self.final is None else logspace.log(self.final),
        }

    def _check_family(self, name: str, kind: type) -> None:
        family = getattr(self, name)
        if not isinstance(family, kind):
            raise TypeError(f"{name} must be a family from jaxhmm.{name}, got {type(family).__name__}")
        if (count := getattr(self, name).num_states) != self.num_states:
            raise ValueError(f"{name} has {count} states, but initial has {self.num_states}")


def flatten(batch: Batch) -> Batch:
    """A batch's positions along one axis, with those in padding marked as missing."""
    if batch.lengths is not None:
        padding = checks.in_padding(jnp.asarray(batch.lengths), batch.y.shape[1])
        y = jnp.where(padding.reshape(*padding.shape, *(1,) * (batch.y.ndim - 2)), jnp.nan, batch.y)
        batch = batch._replace(
            y=y, inputs=None if batch.inputs is None else jnp.where(padding[..., None], 0, batch.inputs)
        )
    return batch.map_positions(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]))


@eqx.filter_jit
def run(function: Callable[..., Any], model: Model, batch: Batch) -> Any:
    """An engine function on a model and a batch (B, T, ...)."""
    model, batch = parameters.cast((model, batch), checks.float_type(batch.y, *parameters.floats(model)))
    return function(model.dynamics(), model.scores(batch), batch.lengths)


@eqx.filter_jit
def _sample(model: Model, key: Array, length: int, inputs: Array | None) -> Sample:
    hidden_key, emission_key = jax.random.split(key)
    states = engine.sample(model.dynamics(), hidden_key, length)
    y = model.emissions.sample(emission_key, jnp.maximum(states, 0), inputs)
    ended = (states < 0).reshape(length, *(1,) * (y.ndim - 1))
    return Sample(states, jnp.where(ended, jnp.nan if jnp.issubdtype(y.dtype, jnp.floating) else -1, y))
