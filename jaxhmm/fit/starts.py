"""Starting values from the data: observations are clustered, and each state is fitted to its cluster."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import checks, frames, parameters
from jaxhmm.compiling import compiled
from jaxhmm.durations import Duration
from jaxhmm.emissions import Emission, Gaussian, MultivariateGaussian, Product
from jaxhmm.fit import clusters, steps
from jaxhmm.fit.coordinates import Chart
from jaxhmm.fit.dataset import Dataset
from jaxhmm.fit.em import fit_em
from jaxhmm.models import HMM, HSMM, Model, sharding, tasks
from jaxhmm.models.data import Batch

MOST_POSITIONS = 2**15  # that are clustered, in stretches spread over the data
STRETCH = 256
JITTER = 0.5  # natural units, by which parameters are moved at random
M_STEPS = 10
MARKOV_ITERATIONS = 200
LONGEST_DEFAULT = 500


class Start(NamedTuple):
    emissions: Emission
    transitions: np.ndarray


def initialize(
    key: Array,
    y: Any,
    lengths: Any = None,
    *,
    states: int,
    emissions: Any = None,
    durations: Any = None,
    max_duration: int | None = None,
    stationary: bool = False,
    restarts: int | None = None,
    inputs: Any = None,
    allowed: Any = None,
) -> Any:
    """A model from which to start a fit. It does not depend on the data's units.

    Args:
        key: A JAX random key.
        y, lengths, inputs, allowed: As for `model.log_prob`. Known states guide the clusters.
        states: K.
        emissions: A class from `jaxhmm.emissions`; or a list of scalar ones, for their `Product`; or an instance,
            whose structure and zeros are kept. The default is `Gaussian`, or `MultivariateGaussian` for three axes.
        durations: For an HSMM: a class from `jaxhmm.durations`, or an instance, which is used as it is.
        max_duration: Where their geometric tail starts. The default is four times the longest mean stay, up to 500.
        stationary: Whether the model starts in its stationary law, rather than a uniform one that is then fitted.
        restarts: Return a list of this many different models, which `fit_em` runs as one batch.
    """
    checks.count("states", states, least=1)
    checks.count("restarts", 1 if restarts is None else restarts, least=1)
    family = _template(emissions, states, y, lengths, inputs)
    uniform = np.full(states, 1 / states)
    model = HMM(uniform, np.tile(uniform, (states, 1)), family)
    sample = _excerpt(model, model.read(y, lengths, inputs, allowed))
    chart = Chart.around(model, Dataset(model, sample.y, None, sample.inputs, None), (), None)
    rng = np.random.default_rng(np.asarray(jax.random.bits(key, (4,), jnp.uint32)))
    found = [_start(chart, sample, rng, attempt) for attempt in range(restarts or 1)]
    models: list[Model] = [
        HMM("stationary" if stationary else uniform, start.transitions, start.emissions) for start in found
    ]
    if durations is not None:
        models = _with_durations(models, sample, durations, max_duration)
    return models if restarts else models[0]


def _template(kind: Any, states: int, y: Any, lengths: Any, inputs: Any) -> Emission:
    if isinstance(kind, Emission):
        if kind.num_states != states:
            raise ValueError(f"emissions has {kind.num_states} states, but states is {states}")
        return kind
    listed = isinstance(y, list | tuple) and len(y) > 0 and not np.isscalar(y[0])
    arrays = [np.asarray(checks.numbers("y", sharding.to_host(x))) for x in (y if listed else [y])]
    rank = max(x.ndim for x in arrays) + listed
    if rank == 2 and not listed and lengths is None and arrays[0].shape[0] > arrays[0].shape[1]:
        scalar = isinstance(kind, type) and getattr(kind, "vectors", None) is False
        if (kind is None or getattr(kind, "vectors", True) is None) or (scalar and arrays[0].shape[1] == 1):
            raise ValueError(
                f"y of shape {arrays[0].shape} could be one sequence of vectors or a batch of short ones: for vectors, "
                "pass [y]; for one column, y.ravel(); for a batch, list(y)"
            )
    kind = (MultivariateGaussian if rank > 2 else Gaussian) if kind is None else kind
    kinds = kind if isinstance(kind, Sequence) else [kind]
    if not all(isinstance(x, type) and issubclass(x, Emission) for x in kinds):
        raise TypeError(
            f"emissions must be a class from jaxhmm.emissions, a list of them, or an instance; got {kind!r}"
        )
    vector = isinstance(kind, Sequence) or (rank > 2 if kind.vectors is None else kind.vectors)
    if vector and rank < 2:
        raise ValueError(f"y must have an axis for the coordinates of each observation, got shape {arrays[0].shape}")
    if lengths is not None and not listed:
        positions = arrays[0].shape[: arrays[0].ndim - vector]
        arrays = [arrays[0][~checks.in_padding(checks.lengths(lengths, positions[:-1], positions[-1]), positions[-1])]]
    rows = np.concatenate(
        [x.reshape(-1, *x.shape[x.ndim - vector :]) for x in arrays if x.size] or [np.zeros(0)]
    ).astype(float)
    rows = np.where(np.isinf(rows), np.nan, rows)  # refused later, by name
    if np.isnan(rows).all(0).any():
        raise ValueError("y holds no observations to fit: it is empty, or a coordinate is always missing")
    inputs = inputs[0] if listed and inputs is not None else inputs
    if not isinstance(kind, Sequence):
        return kind.like(rows, states, inputs)
    if len(kind) != rows.shape[1]:
        raise ValueError(f"emissions lists {len(kind)} families, but y has {rows.shape[1]} columns")
    return Product([x.like(column, states, inputs) for x, column in zip(kind, rows.T, strict=True)])


def _excerpt(model: Model, given: Any) -> Batch:
    """Up to MOST_POSITIONS of the data, joined into one sequence."""
    if not isinstance(given, list):
        given = sharding.to_host(given)
        rank = given.y.ndim - len(model.emissions.event_shape)
        within = np.broadcast_to(~checks.in_padding(given.lengths, given.y.shape[rank - 1]), given.y.shape[:rank])
        given = [given.map_positions(lambda x: x[within])._replace(lengths=None)]
    joined = jax.tree.map(lambda *x: np.concatenate(x), *given)
    if len(joined.y) <= MOST_POSITIONS:
        return joined
    firsts = np.linspace(0, len(joined.y) - STRETCH, MOST_POSITIONS // STRETCH).astype(int)
    return joined.map_positions(lambda x: x[np.add.outer(firsts, np.arange(STRETCH)).ravel()])


def _start(chart: Chart, sample: Batch, rng: np.random.Generator, attempt: int) -> Start:
    """Attempts take turns at clustering values, and smoothed scores under random parameters, which see any contrast."""
    family = chart.origin.emissions
    offsets = jax.tree.map(lambda x: (JITTER * rng.standard_normal(x.shape)).astype(x.dtype), chart.zeros())
    if family.clustered and attempt % 3 < 2:
        values = np.where(family.is_missing(sample.y), np.nan, sample.y).reshape(len(sample.y), -1)
        features, width = (clusters.ranks(values) if attempt % 3 else values), 1 if attempt < 3 else rng.integers(1, 6)
    else:
        features, width = clusters.ranks(np.asarray(_contrasts(chart, offsets, sample))), rng.integers(5, 30)
    features = clusters.smooth(clusters.standardise(features), min(int(width), len(features) // 10 + 1))
    labels = clusters.k_means(features, family.num_states, sample.allowed, rng)
    weights = 0.99 * np.eye(family.num_states)[labels] + 0.01 / family.num_states
    moves = weights[:-1].T @ weights[1:] + 1
    # Noise makes labels flicker, so the states are stickier than they look; if they are not, EM soon finds out.
    transitions = 0.25 * moves / moves.sum(1, keepdims=True) + 0.75 * np.eye(family.num_states)
    fitted = _fit_clusters(chart, offsets, sample, weights.astype(chart.origin.dtype))
    return Start(frames.release(eqx.combine(fitted, family)), transitions)


def _flat(chart: Chart, sample: Batch) -> Batch:
    return tasks.flatten(
        chart.origin.emissions, jax.tree.map(lambda x: x[None], parameters.cast(sample, chart.origin.dtype))
    )


@compiled
def _contrasts(chart: Chart, offsets: Any, sample: Batch) -> Array:
    flat = _flat(chart, sample)
    return chart.model(offsets)[0].emissions.scores(flat.y, flat.inputs) - chart.origin.emissions.scores(
        flat.y, flat.inputs
    )


@compiled
def _fit_clusters(chart: Chart, offsets: Any, sample: Batch, weights: Array) -> Emission:
    """The random offsets set a mixture's components apart. They are all that a family without an M-step gets."""
    flat, (arrays, rest) = _flat(chart, sample), eqx.partition(chart.model(offsets)[0].emissions, eqx.is_array)

    def improve(_: int, arrays: Emission) -> Emission:
        family = eqx.combine(arrays, rest)
        possible = jnp.where(family.scores(flat.y, flat.inputs) == -jnp.inf, 0, weights)
        weight, statistics = steps.emission_totals(family, flat, possible)
        return eqx.filter(
            family.updated(weight, statistics, chart.free.emissions, 0.0).floored(chart.spread)[0], eqx.is_array
        )

    try:
        return jax.lax.fori_loop(0, M_STEPS, improve, arrays)
    except NotImplementedError:
        return arrays


def _with_durations(models: list[Model], sample: Batch, kind: Any, max_duration: int | None) -> list[Model]:
    """How long states last shows only once an HMM has been fitted."""
    if not isinstance(kind, Duration) and not (isinstance(kind, type) and issubclass(kind, Duration)):
        raise TypeError(f"durations must be a class from jaxhmm.durations, or an instance; got {kind!r}")
    options: Any = {
        "inputs": sample.inputs,
        "max_iterations": MARKOV_ITERATIONS,
        "tolerance": 0.1,
        "progress_bar": False,
    }
    uniform = np.full(models[0].num_states, 1 / models[0].num_states)
    try:
        fitted = [fit_em(HMM(uniform, x.transitions, x.emissions), sample.y, **options).model for x in models]
    except NotImplementedError:
        fitted = models
    stays = [np.clip(1 / np.maximum(1 - np.diagonal(x.transitions), 1 / len(sample.y)), 1.5, None) for x in fitted]
    longest = max_duration or int(np.clip(4 * np.median(np.max(stays, 1)), 10, LONGEST_DEFAULT))

    def convert(model: Model, markov: Model, stay: np.ndarray) -> Model:
        moves = (np.asarray(markov.transitions, float) + 1e-3 / stay[:, None]) * (
            1 - np.eye(len(stay)) * (len(stay) > 1)
        )
        durations = kind if isinstance(kind, Duration) else kind.like(stay.astype(float), longest)
        return HSMM(model.initial, moves / moves.sum(1, keepdims=True), durations, markov.emissions)

    return list(map(convert, models, fitted, stays))
