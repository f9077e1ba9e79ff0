"""Starting values from the data: candidates that differ in kind, and a short race of EM between them."""

from collections.abc import Sequence
from typing import overload

import jax
import numpy as np
from jax import Array

from jaxhmm import precision
from jaxhmm._utils import checks
from jaxhmm._utils.checks import Numbers
from jaxhmm.backends import Name
from jaxhmm.durations import Duration
from jaxhmm.emissions import Emission, angles, probing
from jaxhmm.emissions.base import Recipe
from jaxhmm.fit import numbering, seeds
from jaxhmm.fit.starts import moves, race, stays, templates
from jaxhmm.models import HMM, Model, reading
from jaxhmm.models.data import Batch
from jaxhmm.transitions import Stationary

Emissions = type[Emission] | Recipe | Sequence[type[Emission] | Recipe] | Emission | None
Transitions = moves.Kind | None
Durations = type[Duration] | Duration | None


@overload
def initialize(
    key: Array,
    y: Numbers,
    lengths: Numbers | None = None,
    *,
    states: int,
    emissions: Emissions = None,
    transitions: Transitions = None,
    durations: Durations = None,
    max_duration: int | None = None,
    stationary: bool | Stationary = False,
    restarts: None = None,
    inputs: Numbers | None = None,
    allowed: Numbers | None = None,
    backend: Name = "auto",
) -> Model: ...


@overload
def initialize(
    key: Array,
    y: Numbers,
    lengths: Numbers | None = None,
    *,
    states: int,
    emissions: Emissions = None,
    transitions: Transitions = None,
    durations: Durations = None,
    max_duration: int | None = None,
    stationary: bool | Stationary = False,
    restarts: int,
    inputs: Numbers | None = None,
    allowed: Numbers | None = None,
    backend: Name = "auto",
) -> list[Model]: ...


def initialize(
    key: Array,
    y: Numbers,
    lengths: Numbers | None = None,
    *,
    states: int,
    emissions: Emissions = None,
    transitions: Transitions = None,
    durations: Durations = None,
    max_duration: int | None = None,
    stationary: bool | Stationary = False,
    restarts: int | None = None,
    inputs: Numbers | None = None,
    allowed: Numbers | None = None,
    backend: Name = "auto",
) -> Model | list[Model]:
    """A model from which to start a fit. It does not depend on the data's units.

    Args:
        key: A JAX random key.
        y, lengths, inputs, allowed, backend: As for `model.log_prob`. Known states guide the candidates.
        states: K.
        emissions: A class from `jaxhmm.emissions`; or a list of scalar ones, for their `Product`; or an instance,
            whose structure and zeros are kept. `Linked.of` and `ZeroInflated.of` stand for classes. The default is
            Gaussian, with full covariances for vectors.
        transitions: A class from `jaxhmm.transitions`, or an instance, whose structure and zeros are kept.
            `Logistic.of` stands for a class. The default is one matrix.
        durations: For an HSMM: a class from `jaxhmm.durations`, or an instance, which is used as it is.
        max_duration: Where their geometric tail starts. The default follows the data, and a fit may raise it.
        stationary: Whether the model starts in its stationary distribution, or in a uniform one that is then fitted.
            A `transitions.Stationary` gives a period.
        restarts: Return a list of this many models for a fitter: the default start, then candidates of other kinds.

    Returns:
        An `HMM` or an `HSMM`, or a list of them.

    Example:
        >>> y = np.random.default_rng(0).normal(np.tile(np.repeat([0.0, 5.0], 25), 8))
        >>> [round(x) for x in jh.initialize(jax.random.key(0), y, states=2).emissions.mean.tolist()]
        [0, 5]
    """
    checks.count("states", states, least=1)
    checks.count("restarts", 1 if restarts is None else restarts, least=1)
    stays.check(durations, max_duration)
    uniform = np.full(states, 1 / states)
    template = HMM(uniform, np.tile(uniform, (states, 1)), templates.family(emissions, states, y, lengths, inputs))
    family, whole = None, template
    if transitions is not None:
        given = race.joined(template, reading.read(template.emissions, Batch(y, inputs, allowed, lengths)))
        family = moves.family(transitions, states, given.inputs)
        whole = template.replace(transitions=family)
    data = race.joined(template, whole.read(y, lengths, inputs, allowed))
    reads = data.inputs is not None and probing.reads_inputs(template.emissions, data.inputs.shape[-1])
    ordered = allowed is None and numbering.is_exchangeable(template)
    course = data if reads else data._replace(inputs=None)
    found, path = race.run(template, course, seeds.generator(key), restarts or 1, ordered, backend)

    models = [precision.narrowed(angles.with_principal_means(x), data.y.dtype) for x in found]
    models = [x.replace(initial=uniform.astype(data.y.dtype)) for x in models]
    if durations is not None:
        models = stays.with_durations(models, path, durations, max_duration)
    if family is not None:

        def log_prob(model: Model) -> float:
            return float(sum(map(np.sum, jax.tree.leaves(model.log_prob(y, lengths, inputs=inputs, backend=backend)))))

        models = [moves.with_family(x, family, data.inputs, log_prob if ordered else None) for x in models]
        ordered = ordered and numbering.is_exchangeable(whole)
    if stationary:
        models = [x.replace(initial=stationary if isinstance(stationary, Stationary) else Stationary()) for x in models]
    if restarts and ordered and not isinstance(durations, Duration):
        return numbering.Unnumbered(models)
    return models if restarts else models[0]
