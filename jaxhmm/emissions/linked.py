"""Any parameter of any family as a function of covariates: the generalised linear model."""

import math
from collections.abc import Mapping
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxhmm import constraints, covariates, parameters, precision
from jaxhmm._utils import checks
from jaxhmm._utils.checks import Numbers
from jaxhmm._utils.compiling import Effort, compiled
from jaxhmm._utils.linear import product
from jaxhmm.covariates import Columns, Selecting, as_columns
from jaxhmm.emissions import probing
from jaxhmm.emissions.base import Emission, Recipe
from jaxhmm.emissions.categorical import Bernoulli, Categorical
from jaxhmm.emissions.coordinatewise import Coordinatewise, MultivariateBernoulli, MultivariatePoisson
from jaxhmm.emissions.counts import Binomial, Poisson
from jaxhmm.emissions.nested import Shared, Wrapper
from jaxhmm.emissions.newton import Newton, Sums, derivatives
from jaxhmm.engine import logspace
from jaxhmm.frames import Frame, Framed
from jaxhmm.parameters import Field, Parameters
from jaxhmm.scoring import Offsets, Quadratic

LARGEST_LOSS = 1e-4  # the change in a parameter that may come of stating it at covariates of 0
CANONICAL = Bernoulli, Binomial, Categorical, MultivariateBernoulli, MultivariatePoisson, Poisson  # by their links


def _arrays(coefficients: Mapping[str, Numbers]) -> dict[str, Array]:
    if not isinstance(coefficients, Mapping) or not coefficients:
        raise TypeError('coefficients must map the names of parameters to arrays, as in {"mean": np.zeros((K, P))}')
    arrays = {name: checks.numbers(f"coefficients[{name!r}]", x) for name, x in coefficients.items()}
    return {name: parameters.as_floats(x) for name, x in arrays.items()}


def _ties_states(family: Parameters) -> bool:
    """Whether several states of a built-in family share a parameter: a variance or covariance without their axis."""
    rank, own = len(getattr(family, "event_shape", ())), parameters.fields(family)
    shared = {"variance": rank, "covariance": 2}
    return isinstance(family, Shared) or any(getattr(own.get(name), "ndim", None) == n for name, n in shared.items())


@compiled
def _moved(family: Emission, coefficients: dict[str, Array], inputs: Array) -> Emission:
    """The family's arrays at `inputs` (P,) or (N, P). Compiled one by one, these operations would take a second."""

    def one(row: Array) -> Emission:
        offsets = {name: product("kp...,p->k...", x, row) for name, x in coefficients.items()}
        return eqx.filter(parameters.moved(family, offsets), eqx.is_array)

    return one(inputs) if inputs.ndim == 1 else jax.vmap(one)(inputs)


class Linked(Newton, Wrapper, Selecting, Framed):
    """A family whose parameters move with covariates: link(parameter) = link(its value) + inputs @ coefficients.

    The link follows the parameter's constraint. It is the identity for a real number, the logarithm for a positive
    one, the logit for a probability, and the multinomial logit for a distribution.

    Attributes:
        family: Holds the parameters at inputs of 0.
        coefficients: For each parameter (K, ...) that moves, an array (K, P, ...). One inside a composed family has a
            dotted name, such as "family.mean". For a distribution, fitters hold the first outcome's coefficients.
        columns: The P columns of the inputs to read, or None if they have just those.

    Example:
        >>> family = jh.emissions.Linked(jh.emissions.Poisson([1.0, 8.0]), {"rate": [[np.log(2)], [0.0]]})
        >>> family.at([[0.0], [1.0], [2.0]]).rate.round().tolist()
        [[1.0, 8.0], [2.0, 8.0], [4.0, 8.0]]
    """

    clustered: ClassVar[bool] = False

    family: Emission
    coefficients: Field[Mapping[str, Numbers], dict[str, Array]] = eqx.field(converter=_arrays)
    columns: Columns = eqx.field(default=None, static=True, converter=as_columns)
    frame: Frame | None = eqx.field(default=None, kw_only=True, repr=False)

    def __check_init__(self) -> None:
        """The coefficients are held in float64 if the family has to be."""
        if not precision.is_wide(self.family):
            object.__setattr__(self, "coefficients", jax.tree.map(parameters.on_device, self.coefficients))

    def check_shapes(self) -> None:
        super().check_shapes()
        kind, fields = type(self.family).__name__, parameters.described(self.family)
        if self.lags:
            raise ValueError(f"{kind} depends on earlier observations, so it cannot be linked; put those in the inputs")
        count: int | str = "P"
        for name, x in self.coefficients.items():
            if name not in fields:
                raise ValueError(f"{kind} has no parameter {name!r}; its parameters are {', '.join(fields)}")
            shape, rule = fields[name].value.shape, fields[name].rule
            if rule is constraints.POSITIVE_DEFINITE:
                raise ValueError(f"{name} is a matrix, which has no link; DiagonalGaussian's variance has one")
            if shape[:1] != (self.num_states,) or (isinstance(self.family, Coordinatewise) and len(shape) < 2):
                raise ValueError(f"{name} needs a value for each of the {self.num_states} states, got shape {shape}")
            checks.shape(f"coefficients[{name!r}]", x, (self.num_states, count, *shape[1:]))
            constraints.check(f"coefficients[{name!r}]", x, constraints.REAL)
            count = x.shape[1]
        if self.width(self._count) < self.num_inputs and self.columns is None:
            raise ValueError(
                f"{kind} reads {self.num_inputs} columns of the inputs, so columns= must say which to link"
            )

    @classmethod
    def of(cls, family: type[Emission] | Recipe, *names: str, columns: Numbers | None = None) -> Recipe:
        """A linked family that `initialize` builds from the data.

        Args:
            family: A class from `jaxhmm.emissions`.
            names: Its parameters that move with the covariates.
            columns: Those of the inputs to read. The default is all.

        Returns:
            What to pass as `emissions=`.

        Example:
            >>> x = np.linspace(-1, 1, 50)
            >>> kind = jh.emissions.Linked.of(jh.emissions.Poisson, "rate")
            >>> start = jh.initialize(jax.random.key(0), np.exp(3 + x).round(), inputs=x, states=1, emissions=kind)
            >>> round(float(start.emissions.coefficients["rate"][0, 0]), 1)
            1.0
        """
        if not names:
            raise TypeError('Linked.of needs the name of a parameter to link, as in Linked.of(Poisson, "rate")')

        def like(y: np.ndarray, states: int, inputs: np.ndarray | None) -> Emission:
            if inputs is None:
                raise ValueError("Linked emissions need inputs")
            inner, count = family.like(y, states, inputs), len(as_columns(columns) or range(inputs.shape[-1]))
            shapes = {name: x.value.shape[1:] for name, x in parameters.described(inner).items()}
            return cls(inner, {name: np.zeros((states, count, *shapes.get(name, ()))) for name in names}, columns)

        return Recipe(like, family.vectors)

    def at(self, inputs: Numbers) -> Emission:
        """The parameters at some values of the covariates.

        Args:
            inputs: (P,) or (N, P), with the same columns as the model's. Several values of one covariate may be (N,).

        Returns:
            The inner family. For N rows, each of its fields has a first axis for them.

        Example:
            >>> jh.emissions.Linked(jh.emissions.Gaussian([0.0], 1.0), {"mean": [[2.0]]}).at([3.0]).mean.tolist()
            [6.0]
        """
        rows = covariates.with_axis(self, checks.numbers("inputs", inputs))
        checks.shape("inputs", rows, ("P",), ("N", "P"))
        covariates.check_width(self, rows)
        with precision.scope(precision.is_wide(self)):
            rows = rows.astype(checks.float_type(*parameters.floats(self)))
            found = self._moved_by(self._centred(rows))
        return precision.held(found)

    @property
    def num_states(self) -> int:
        return self.family.num_states

    @property
    def num_inputs(self) -> int:
        return max(self.width(self._count), self.family.num_inputs or 0)

    @property
    def groups(self) -> tuple[int, int]:
        apart = probing.is_built_in(self.family) and not any(map(_ties_states, parameters.parts(self.family)))
        return self.num_states if apart else 1, self.event_shape[0] if isinstance(self.family, Coordinatewise) else 1

    @property
    def concave(self) -> bool:
        return type(self.family) in CANONICAL

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        return self.family.moved_log_prob(y, self._offsets(inputs), inputs)

    def sample(self, key: Array, states: Array, inputs: Array | None = None) -> Array:
        def draw(family: Emission, key: Array, state: Array, inputs: Array) -> Array:
            return family.sample(key[0], state, inputs)

        return self.family.each_moved(draw, self._offsets(inputs), jax.random.split(key, len(states)), states, inputs)

    def tails(self, y: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        return self.family.each_moved(type(self.family).tails, self._offsets(inputs), y, inputs)

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> Sums:
        """Each observation's derivatives by the inner family's S parameters, times its row of the design."""
        inner, linked = Offsets(self.family, self.groups), self._offsets(inputs)

        def log_prob(offsets: Array) -> Array:
            moves = {name: x + linked.get(name, 0) for name, x in inner.spread(offsets).items()}
            return self.family.moved_log_prob(y, moves, inputs)

        found = derivatives(log_prob, weights, jnp.tile(inner.zeros(), (len(y), 1, 1)))
        first, second = (jnp.where(jnp.isfinite(x), x, 0) for x in found)  # they overflow where a state has no weight
        design = self._centred(inputs) / self._radius[None]
        design = jnp.concatenate([jnp.ones_like(design[:, :1]), design], 1)
        squares, (entry, column) = design[:, :, None] * design[:, None], self._layout()
        gradient = product("ngs,np->gsp", first, design)[:, entry, column]
        curvature = product("ngst,npq->gsptq", second, squares)[:, entry, column][:, :, entry, column]
        return gradient, curvature, product("nk,npq->kpq", weights, squares)

    def quadratic(self, statistics: Sums) -> Quadratic:
        (gradient, curvature, squares), (entry, column) = statistics, self._layout()
        squares = jnp.repeat(squares.reshape(self.groups[0], -1, *squares.shape[1:]).sum(1), self.groups[1], 0)
        squares = logspace.divide(squares, squares[:, :1, :1])[:, column][:, :, column]
        return Quadratic(gradient, curvature, jnp.where(np.equal.outer(entry, entry)[None], squares, 0))

    def units(self) -> dict[str, dict[str, Array]]:  # type: ignore[override]
        fields, units = parameters.described(self.family), {}
        for name, x in self.coefficients.items():
            unit = jnp.broadcast_to(fields[name].unit, fields[name].value.shape).astype(x.dtype)
            units[name] = unit[:, None] / self._radius.reshape(1, -1, *(1,) * (x.ndim - 2))
        return {"coefficients": units}

    def redundant(self) -> dict[str, np.ndarray]:
        """An outcome that cannot happen stays so, and only differences between the others' coefficients matter."""
        held = {}
        for name, (rule, _, x) in self._linked().items():
            value = np.asarray(x) if checks.is_concrete(x) else np.full(x.shape, 0.5)
            fixed = (value == 0) & isinstance(rule, constraints.Positive)
            fixed |= (value == 1) & isinstance(rule, constraints.Probability)
            if isinstance(rule, constraints.Simplex):
                fixed |= (value > 0).cumsum(-1) == 1
            held[f"coefficients.{name}"] = fixed[:, None]
        return held

    def choose_frame(self, observations: Frame, inputs: Frame, free: Self) -> Frame:
        inputs, masks = Frame(*map(self.select, inputs)), parameters.named(free.family)
        return inputs if all(masks[name] is True for name in self.coefficients) else inputs.about_zero()

    def shifted(self, by: Array) -> Self:
        return self.edit(family=self._moved_by(by))

    def released(self) -> Self:
        """Inputs of 0 may lie far from the data, where a probability is too close to 1 for float32, or float64."""
        new = super().released()
        if not (checks.is_concrete(new) and new.is_delicate()):
            return new
        with precision.scope(True):
            old = parameters.cast(self, np.float64)
            assert old.frame is not None
            new = Framed.released(old)
            for name, (rule, _, value) in new.shifted(old.frame.origin)._linked().items():
                if (
                    isinstance(rule, constraints.Positive)
                    and abs(rule.change(old._linked()[name].value, value)).max() > LARGEST_LOSS
                ):
                    raise ValueError(
                        f"the covariates are so far from 0 that no float can hold {name} at inputs of 0; "
                        "subtract their means"
                    )
        return precision.held(new)

    def is_delicate(self) -> bool:
        """A probability near 0 or 1 at inputs of 0 may be an ordinary one at the covariates that occur."""

        def is_near(rule: constraints.Constraint, x: np.ndarray) -> np.ndarray:
            most = 1 - constraints.FINEST if isinstance(rule, constraints.Probability) else constraints.RANGE[1] / 4
            return (x != 0) & (x != 1) & ((x < 4 * constraints.RANGE[0]) | (x > most))

        bounded = (x for x in self._linked().values() if isinstance(x.rule, constraints.Positive))
        return any(is_near(x.rule, np.asarray(x.value)).any() for x in bounded)

    @property
    def _count(self) -> int:
        return next(iter(self.coefficients.values())).shape[1]

    @property
    def _radius(self) -> Array:
        return jnp.ones(self._count, parameters.floats(self)[0].dtype) if self.frame is None else self.frame.radius

    def _linked(self) -> dict[str, parameters.Described]:
        return {name: x for name, x in parameters.described(self.family).items() if name in self.coefficients}

    def _centred(self, inputs: Array | None) -> Array:
        assert inputs is not None
        own = self.select(inputs)
        return own if self.frame is None else own - jnp.broadcast_to(self.frame.origin, own.shape)

    def _moved_by(self, inputs: Array) -> Emission:
        return eqx.combine(_moved(self.family, self.coefficients, inputs, effort=Effort.LEAST), self.family)

    def _offsets(self, inputs: Array | None) -> dict[str, Array]:
        """(N, K, ...) how far each linked parameter moves along its link."""
        return {name: product("np,kp...->nk...", self._centred(inputs), x) for name, x in self.coefficients.items()}

    def _layout(self) -> tuple[np.ndarray, np.ndarray]:
        """For each of a group's Q offsets: which of the inner S it moves, and by which column of the design."""
        entries, first = {}, 0
        for name, x in Offsets(self.family).fields.items():
            entries[name] = first + np.arange(x.value.size // math.prod(self.groups))
            first += len(entries[name])
        pairs = [(entry, 0) for own in entries.values() for entry in own]
        for name in sorted(self.coefficients):
            for own in entries[name].reshape(self.num_states // self.groups[0], -1):
                pairs += [(entry, 1 + column) for column in range(self._count) for entry in own]
        entry, column = np.array(pairs).T
        return entry, column
