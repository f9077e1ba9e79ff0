"""What HMMs and HSMMs share: their methods."""

import math
from typing import Any, Self, overload

import jax
import numpy as np
from jax import Array

from jaxhmm import precision
from jaxhmm._utils import checks
from jaxhmm._utils.checks import Numbers
from jaxhmm._utils.compiling import compiled, is_eager
from jaxhmm.backends import Name
from jaxhmm.backends.scan import Backend
from jaxhmm.engine.results import Filter, Path, Posterior, Viterbi
from jaxhmm.models import ordering, outlook, reading, running, tasks
from jaxhmm.models.data import Batch
from jaxhmm.models.results import Counts, FilterState, Sample, Sequences, for_each_sequence
from jaxhmm.models.structure import Structure

_sample = compiled(tasks.sample)


class Model(Structure):
    """A hidden process with emissions.

    The methods take their data alike, and a list of sequences gives a list of results:

    - `y`: one sequence (T, *event), a padded batch (..., T, *event), or a list of sequences. NaN, or the symbol -1,
      is missing.
    - `lengths`: (...) how many positions of each sequence of a padded batch count.
    - `inputs`: (..., T, P) covariates.
    - `allowed`: known states, as labels (..., T) with -1 where unknown, or as a mask (..., T, K). Results are then
      joint with that knowledge.
    - `backend`: "auto", "scan", "cpu", "gpu" or "gpu-kernel". The results agree to rounding.
    """

    @for_each_sequence
    def log_prob(
        self,
        y: Numbers,
        lengths: Numbers | None = None,
        *,
        inputs: Numbers | None = None,
        allowed: Numbers | None = None,
        backend: Name = "auto",
    ) -> Array:
        """The log-likelihood of each sequence.

        Args:
            y, lengths, inputs, allowed, backend: See `Model`.

        Returns:
            (...), which is 0 for an empty sequence and -inf for an impossible one.

        Example:
            >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
            >>> round(float(model.log_prob([0, 1, 8])), 2)
            -7.12
        """
        return running.run(tasks.infer, self, self.read(y, lengths, inputs, allowed), backend, Backend.log_prob)

    @for_each_sequence
    def posterior(
        self,
        y: Numbers,
        lengths: Numbers | None = None,
        *,
        inputs: Numbers | None = None,
        allowed: Numbers | None = None,
        backend: Name = "auto",
    ) -> Posterior:
        """The probabilities of the states, given the whole of each sequence.

        Args:
            y, lengths, inputs, allowed, backend: See `Model`.

        Returns:
            `.log_prob` (...), and the probabilities `.states` and `.ends`, (..., T, K).

        Example:
            >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
            >>> model.posterior([0, 1, 8]).states.shape
            (3, 2)
        """
        return running.run(tasks.infer, self, self.read(y, lengths, inputs, allowed), backend, Backend.posterior)

    @for_each_sequence
    def viterbi(
        self,
        y: Numbers,
        lengths: Numbers | None = None,
        *,
        inputs: Numbers | None = None,
        allowed: Numbers | None = None,
        backend: Name = "auto",
    ) -> Viterbi:
        """The most probable segmentation.

        Args:
            y, lengths, inputs, allowed, backend: See `Model`.

        Returns:
            `.path` and `.ends`, (..., T), and their `.log_prob` (...).

        Example:
            >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
            >>> model.viterbi([0, 1, 8]).path.tolist()
            [0, 0, 1]
        """
        return running.run(tasks.infer, self, self.read(y, lengths, inputs, allowed), backend, Backend.viterbi)

    @for_each_sequence
    def filter(
        self,
        y: Numbers,
        lengths: Numbers | None = None,
        *,
        state: FilterState | list[FilterState] | None = None,
        inputs: Numbers | None = None,
        allowed: Numbers | None = None,
        backend: Name = "auto",
    ) -> Filter[FilterState]:
        """What is known at each position, given only the past.

        Args:
            y, lengths, inputs, allowed, backend: See `Model`.
            state: The `.state` of an earlier call, to go on from there. For a list of sequences, a list of them.

        Returns:
            `.log_probs` (..., T), `.states` and `.predicted` (..., T, K), and `.state`.

        Example:
            >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
            >>> model.filter([8], state=model.filter([0, 1]).state).states.shape
            (1, 2)
        """
        if state is None:
            return running.run(tasks.filter, self, self.read(y, lengths, inputs, allowed), backend)
        if self.listed:
            raise ValueError("a filter cannot go on from a state when the transitions are a list of T - 1 matrices")
        is_batch = isinstance(state, list) or np.ndim(getattr(state, "window", 0)) > 2
        given = self.read(y, lengths, inputs, allowed, held=state, is_batch=is_batch)
        return running.run(tasks.filter, self, reading.resume(self.emissions, given, state), backend)

    @for_each_sequence
    def smooth(
        self,
        y: Numbers,
        lengths: Numbers | None = None,
        *,
        lag: int,
        inputs: Numbers | None = None,
        allowed: Numbers | None = None,
        backend: Name = "auto",
    ) -> Array:
        """The distribution of the state at t, given the observations up to t + `lag`.

        Args:
            y, lengths, inputs, allowed, backend: See `Model`.
            lag: How far to look ahead. The time taken grows in proportion.

        Returns:
            (..., T, K).

        Example:
            >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
            >>> model.smooth([0, 1, 8], lag=1).shape
            (3, 2)
        """
        checks.count("lag", lag)
        return running.run(tasks.smooth, self, self.read(y, lengths, inputs, allowed), backend, int(lag))

    @overload
    def forecast(
        self, state: FilterState, steps: int, *, inputs: Numbers | None = None, backend: Name = "auto"
    ) -> Array: ...

    @overload
    def forecast(
        self, state: list[FilterState], steps: int, *, inputs: Numbers | None = None, backend: Name = "auto"
    ) -> list[Array]: ...

    def forecast(self, state: Any, steps: int, *, inputs: Numbers | None = None, backend: Name = "auto") -> Any:
        """The distribution of the state at each of the next positions.

        Args:
            state: The `.state` of `filter`, or a list of them.
            steps: How many positions.
            inputs: (..., steps, P) their covariates, or a list.
            backend: See `Model`.

        Returns:
            (..., steps, K), or a list.

        Example:
            >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
            >>> model.forecast(model.filter([0, 1, 8]).state, 5).shape
            (5, 2)
        """
        checks.count("steps", steps)

        def unknown(state: Any) -> np.ndarray:
            if not isinstance(state, FilterState):
                raise TypeError(f"state must be the .state of model.filter(y), got {type(state).__name__}")
            return np.full((*state.window.shape[:-2], steps, *self.emissions.event_shape), np.nan, self.dtype)

        options: Any = {"inputs": inputs, "state": state, "backend": backend}
        if isinstance(state, list):
            return [x.states for x in self.filter([unknown(x) for x in state], **options)]
        return self.filter(unknown(state), **options).states

    @overload
    def forecast_observations(
        self, key: Array, state: FilterState, steps: int, *, samples: int = 1000, inputs: Numbers | None = None
    ) -> np.ndarray: ...

    @overload
    def forecast_observations(
        self, key: Array, state: list[FilterState], steps: int, *, samples: int = 1000, inputs: Numbers | None = None
    ) -> list[np.ndarray]: ...

    def forecast_observations(
        self, key: Array, state: Any, steps: int, *, samples: int = 1000, inputs: Any = None
    ) -> Any:
        """Draws of the next observations. Their mean is a forecast, and their quantiles are its intervals.

        Each draw is one whole future, so sums and maxima over its steps have the right distribution too.

        Args:
            key: A JAX random key.
            state: The `.state` of `filter`, or a list of them.
            steps: How many positions.
            samples: How many futures.
            inputs: (..., steps, P) their covariates, or a list.

        Returns:
            (samples, ..., steps, *event) floats, which are NaN after the process has ended; or a list.

        Example:
            >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
            >>> futures = model.forecast_observations(jax.random.key(0), model.filter([0, 1, 8]).state, 5)
            >>> np.quantile(futures, [0.05, 0.95], axis=0).shape
            (2, 5)
        """
        checks.count("steps", steps, least=1)
        checks.count("samples", samples, least=1)
        if not isinstance(state, list):
            return outlook.draws(self, self.filter, key, state, steps, samples, inputs)
        if inputs is not None and len(inputs) != len(state):
            raise ValueError(f"inputs must have one entry for each of the {len(state)} states, got {len(inputs)}")
        each = zip(
            jax.random.split(key, len(state)), state, [None] * len(state) if inputs is None else inputs, strict=True
        )
        return [outlook.draws(self, self.filter, own, start, steps, samples, x) for own, start, x in each]

    def stationary_distribution(self, inputs: Numbers | None = None) -> Array:
        """The share of its time that the process spends in each state, in the long run. It can be differentiated.

        Args:
            inputs: (..., P) for transitions with covariates. Each row gives the distribution if it held for ever.
                Several values of one covariate may be (N,). `Rates` need none.

        Returns:
            (..., K).

        Example:
            >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.3, 0.7]], jh.emissions.Poisson([1.0, 9.0]))
            >>> [round(x, 2) for x in model.stationary_distribution().tolist()]
            [0.75, 0.25]
        """
        return outlook.stationary_distribution(self, inputs)

    def reordered(self, order: Numbers) -> Self:
        """The same model with its states numbered anew. A family of your own needs a method of this name too.

        Args:
            order: (K,) the old number of each new state, as `np.argsort` gives it.

        Returns:
            A model that gives all data the same likelihood.

        Example:
            >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([9.0, 1.0]))
            >>> model.reordered(np.argsort(model.emissions.rate)).emissions.rate.tolist()
            [1.0, 9.0]
        """
        return ordering.reordered(self, order)

    @overload
    def sample_path(
        self,
        key: Array,
        y: Sequences,
        *,
        samples: int | None = None,
        inputs: Numbers | None = None,
        allowed: Numbers | None = None,
        backend: Name = "auto",
    ) -> list[Path]: ...

    @overload
    def sample_path(
        self,
        key: Array,
        y: Numbers,
        lengths: Numbers | None = None,
        *,
        samples: int | None = None,
        inputs: Numbers | None = None,
        allowed: Numbers | None = None,
        backend: Name = "auto",
    ) -> Path: ...

    def sample_path(
        self,
        key: Array,
        y: Numbers,
        lengths: Numbers | None = None,
        *,
        samples: int | None = None,
        inputs: Numbers | None = None,
        allowed: Numbers | None = None,
        backend: Name = "auto",
    ) -> Any:
        """Segmentations drawn from the posterior.

        Args:
            y, lengths, inputs, allowed, backend: See `Model`.
            key: A JAX random key.
            samples: How many to draw for each sequence.

        Returns:
            A `Path`: `.path` and `.ends`, (..., T), or with `samples`, (samples, ..., T).

        Example:
            >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
            >>> model.sample_path(jax.random.key(0), [0, 1, 8], samples=4).path.shape
            (4, 3)
        """
        checks.count("samples", 1 if samples is None else samples, least=1)
        given = self.read(y, lengths, inputs, allowed)
        if isinstance(given, list):
            given = [x._replace(serial=np.uint32(i)) for i, x in enumerate(given)]
        else:
            batch = given.y.shape[: given.y.ndim - len(self.emissions.event_shape) - 1]
            given = given._replace(serial=np.arange(math.prod(batch), dtype=np.uint32).reshape(batch))
        found = running.run(tasks.sample_paths, self, given, backend, key, samples or 1, copies=samples or 1)
        return jax.tree.map(lambda x: x[..., 0] if samples is None else x.transpose(-1, *range(x.ndim - 1)), found)

    @for_each_sequence
    def expected_counts(
        self,
        y: Numbers,
        lengths: Numbers | None = None,
        *,
        inputs: Numbers | None = None,
        allowed: Numbers | None = None,
        backend: Name = "auto",
    ) -> Counts:
        """How often each event is expected to have happened in each sequence.

        Args:
            y, lengths, inputs, allowed, backend: See `Model`.

        Returns:
            `.initial` (..., K), `.transitions` (..., K, K), and for an HSMM `.durations` and `.tail`.

        Example:
            >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
            >>> round(float(model.expected_counts([0, 1, 8]).transitions.sum()))
            2
        """
        return running.run(tasks.expected_counts, self, self.read(y, lengths, inputs, allowed), backend)

    @for_each_sequence
    def residuals(
        self,
        y: Numbers,
        lengths: Numbers | None = None,
        *,
        inputs: Numbers | None = None,
        allowed: Numbers | None = None,
        backend: Name = "auto",
    ) -> Array:
        """Forecast pseudo-residuals: independent standard normals if the model is right.

        Each is the normal quantile of an observation's rank in its distribution given the earlier ones, with ties
        counted half. A vector's coordinates are ranked apart.

        Args:
            y, lengths, inputs, allowed, backend: See `Model`.

        Returns:
            An array in the shape of `y`. It is NaN where nothing is scored, and infinite past 13 in float32.

        Example:
            >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
            >>> model.residuals([0, 1, 8]).shape
            (3,)
        """
        return running.run(tasks.residuals, self, self.read(y, lengths, inputs, allowed), backend)

    def sample(self, key: Array, length: int, *, inputs: Numbers | None = None) -> Sample:
        """Draw one sequence. For a batch, use `jax.vmap` over keys.

        Args:
            key: A JAX random key.
            length: T.
            inputs: (T, P) covariates.

        Returns:
            `.states` (T,) and `.observations` (T, *event).

        Example:
            >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
            >>> model.sample(jax.random.key(0), 100).observations.shape
            (100,)
        """
        checks.count("length", length)
        covariates = None if inputs is None else reading.covariates("inputs", inputs, (length,))
        if covariates is not None:
            checks.require("inputs", covariates, abs(covariates) < np.inf, "be finite")
        self._check_extent(length, {"inputs": Batch(None, covariates)})
        spoiled = isinstance(covariates, np.ndarray) and is_eager() and precision.spoils(covariates)
        with precision.scope(wide := spoiled or precision.is_wide(self)):
            covariates = None if covariates is None else covariates.astype(float if wide else self.dtype)
            drawn = _sample(self, key, int(length), covariates)
        return precision.held(drawn)
