"""The base of families in which an observation is normal about a linear function of some regressors."""

import abc
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr

from jaxhmm import special
from jaxhmm._utils.linear import cholesky, eigh, product, solve_free
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.gaussian import variance_floor

PARTIAL_BLOCK = 32  # incomplete observations whose own covariances are factored at once


class LinearGaussian(Emission):
    """An observation of E coordinates has mean `slopes @ design`, where the Q entries of the design start with 1.

    Statistics are those of whitened residuals, so neither units nor offsets cost precision.
    """

    partial: ClassVar[bool] = True
    vectors: ClassVar[bool | None] = True

    @abc.abstractmethod
    def matrices(self) -> tuple[Array, Array]:
        """The slopes (K, E, Q), and the covariance: (K, E, E), or (E, E) if all states share it."""

    @abc.abstractmethod
    def from_matrices(self, slopes: Array, covariance: Array) -> Self:
        """The inverse of `matrices`."""

    @abc.abstractmethod
    def design(self, y: Array, inputs: Array | None) -> tuple[Array, Array]:
        """The observations (N, E) and their design (N, Q)."""

    @property
    def num_states(self) -> int:
        return len(self.matrices()[0])

    def placeholder(self) -> Array:
        return self.matrices()[0][0, :, 0].reshape(self.event_shape)

    def for_states(self, mask: Array) -> Self:
        own, covariance = super().for_states(mask), self.matrices()[1]
        noise = {name: mask.any() for name in ("variance", "covariance") if getattr(self, name, None) is not None}
        return own.edit(**noise) if covariance.ndim == 2 else own

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        whitened, log_norm, _ = self._whiten(y, inputs, None)
        return -0.5 * (whitened**2).sum(-1) - log_norm

    def moved_log_prob(self, y: Array, offsets: Mapping[str, Array], inputs: Array | None) -> Array:
        """Each observation may have covariances of its own, so none is set apart as incomplete."""

        def one(family: LinearGaussian, y: Array, inputs: Array | None) -> Array:
            missing = jnp.isnan(family.design(y, inputs)[0][0])
            residuals = jnp.where(missing[None], 0, family._residuals(y, inputs)[0])
            whitened, log_norm, _ = _given_seen(family._roots()[0], residuals, missing)
            return (-0.5 * (whitened**2).sum(-1) - log_norm)[None]

        return self.each_moved(one, offsets, y, inputs)

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> tuple[Array, Array, Array]:
        design, (whitened, _, unseen) = self.design(y, inputs)[1], self._whiten(y, inputs, weights)
        whitened = jnp.where(weights[..., None] == 0, 0, whitened)
        weighted = weights[..., None] * whitened
        return (
            product("nke,nkf->kef", weighted, whitened) + unseen,
            product("nke,nq->keq", weighted, design),
            product("nkq,nr->kqr", weights[..., None] * design[:, None], design),
        )

    def m_step(self, weight: Array, statistics: Any, free: Self) -> Self:
        (slopes, covariance), (_, crossed, gram), (root, inverse) = self.matrices(), statistics, self._roots()
        mask = jnp.isnan(jax.tree.map(lambda x, free: jnp.where(free, jnp.nan, x), self, free).matrices()[0])
        if all(set(jnp.shape(x)[1:]) <= {1} for x in jax.tree.leaves(free)):
            # All coordinates have the same free slopes, so each is a regression of its own, whatever the covariance.
            step = product("kef,kfq->keq", root, jax.vmap(jax.vmap(solve_free, (None, 0, 0)))(gram, crossed, mask))
        else:
            deviation = _deviations(covariance, slopes)[..., None]
            standard = inverse * deviation.swapaxes(1, 2)
            curvature = product("kge,kgf->kef", standard, standard)[:, :, None, :, None] * gram[:, None, :, None, :]
            step = deviation * jax.vmap(solve_free)(curvature, product("kge,kgq->keq", standard, crossed), mask)
        squares = _moved(statistics, product("kef,kfq->keq", inverse, step))[0]
        shares = weight[:, None, None] if covariance.ndim == 3 else weight.sum()
        new = product("kef,kfg,khg->keh", root, squares / shares, root)
        new = new if covariance.ndim == 3 else new.sum(0)
        return self.from_matrices(slopes + step, (new + new.swapaxes(-1, -2)) / 2)

    def updated(self, weight: Array, statistics: Any, free: Self, least: Any) -> Self:
        """`least` is meant for a mean and a variance. Slopes and a covariance need more observations."""
        _, coordinates, regressors = self.matrices()[0].shape
        return super().updated(weight, statistics, free, least * (coordinates + regressors - 1))

    def rebase(self, weight: Array, statistics: Any, new: Self) -> tuple[Array, Array, Array]:
        root, inverse = self._roots()
        squares, crossed = _moved(statistics, product("kef,kfq->keq", inverse, new.matrices()[0] - self.matrices()[0]))
        scale = product("kef,kfg->keg", new._roots()[1], root)
        return (
            product("kef,kfg,khg->keh", scale, squares, scale),
            product("kef,kfq->keq", scale, crossed),
            statistics[2],
        )

    def floored(self, spread: Array) -> tuple[Self, Array]:
        """The covariances are held at or above a diagonal matrix of floors, in every direction.

        Raising the eigenvalues, in units of the floors, gives the likeliest such covariance. So EM still never falls.
        """
        slopes, covariance = self.matrices()
        level, variance, size = abs(slopes[..., 0]), jnp.diagonal(covariance, 0, -2, -1), slopes.shape[1]
        floor = variance_floor(spread.reshape(1, -1), level if covariance.ndim == 3 else level.min(0, keepdims=True))
        floor = jnp.maximum(floor.reshape(variance.shape), 16 * size * jnp.finfo(variance.dtype).eps * variance)
        if size == 1:
            raised, low = jnp.maximum(covariance, floor[..., None]), (variance <= floor)[..., 0]
            return self.from_matrices(slopes, raised), jnp.broadcast_to(low, len(slopes))
        root = jax.lax.stop_gradient(jnp.sqrt(floor))
        scaled = covariance / root[..., :, None] / root[..., None, :]
        values, vectors = eigh(jax.lax.stop_gradient(scaled))
        vectors = jnp.where(values[..., None, :] < 1, vectors, 0)
        times, projection = (
            functools.partial(product, "...ef,...fg->...eg"),
            product("...ef,...gf->...eg", vectors, vectors),
        )
        added = (projection - times(times(projection, scaled), projection)) * root[..., :, None] * root[..., None, :]
        raised = covariance + (added + added.swapaxes(-1, -2)) / 2
        return self.from_matrices(slopes, raised), jnp.broadcast_to(values[..., 0] < 1.001, len(slopes))

    def tails(self, y: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        slopes, covariance = self.matrices()
        residuals = self._residuals(y, inputs) / _deviations(covariance, slopes)[None]
        residuals = residuals.reshape(*residuals.shape[:2], *self.event_shape)
        return ndtr(residuals), ndtr(-residuals)

    def noise(self, key: Array, states: Array) -> Array:
        """(N, E) draws of the noise."""
        root = self._roots()[0]
        return product("nef,nf->ne", root[states], jax.random.normal(key, (len(states), root.shape[-1]), root.dtype))

    def _residuals(self, y: Array, inputs: Array | None) -> Array:
        """(N, K, E), which are NaN where a coordinate is missing."""
        slopes, (y, design) = self.matrices()[0], self.design(y, inputs)
        residuals = y[:, None] - slopes[None, ..., 0]
        if design.shape[1] > 1:
            residuals -= product("nq,keq->nke", design[:, 1:], slopes[..., 1:])
        return residuals

    def _roots(self) -> tuple[Array, Array]:
        """(K, E, E) the covariances' Cholesky factors, and their inverses."""
        slopes, covariance = self.matrices()
        root, inverse = cholesky(covariance)
        shape = len(slopes), *covariance.shape[-2:]
        return jnp.broadcast_to(root, shape), jnp.broadcast_to(inverse, shape)

    def _whiten(self, y: Array, inputs: Array | None, weights: Array | None) -> tuple[Array, Array, Array]:
        """Given the observed coordinates: the whitened residuals' means, (N, K, E); the densities' log-norms,
        (N, K); and the weighted sum of what is left of the whitened residuals' covariances, (K, E, E)."""
        (root, inverse), missing = self._roots(), jnp.isnan(self.design(y, inputs)[0])
        residuals = jnp.where(missing[:, None], 0, self._residuals(y, inputs))
        norms = jnp.broadcast_to(_log_norm(root, root.shape[-1]), residuals.shape[:2])
        complete = product("kef,nkf->nke", inverse, residuals), norms, jnp.zeros_like(root)
        if root.shape[-1] == 1:
            return complete
        return jax.lax.cond(missing.any(), lambda: _mend(complete, root, residuals, missing, weights), lambda: complete)


def _mend(complete: Any, root: Array, residuals: Array, missing: Array, weights: Array | None) -> Any:
    """The results of `_whiten`, worked out anew for the observations with `missing` coordinates, and for no others."""
    eye, incomplete = jnp.eye(root.shape[-1], dtype=root.dtype)[None], missing.any(1)
    size = min(PARTIAL_BLOCK, len(missing))
    order = jnp.nonzero(incomplete, size=-(-len(missing) // size) * size, fill_value=len(missing))[0].reshape(-1, size)

    def one(row: Array) -> tuple[Array, Array, Array]:
        mean, norm, gain = _given_seen(root, residuals[row], missing[row])
        weight = 0 if weights is None else jnp.where(row < len(missing), weights[row], 0)[:, None, None]
        return mean, norm, weight * (eye - product("kge,kgf->kef", gain, gain))

    @jax.checkpoint
    def block(left: Array, rows: Array) -> Any:
        def work() -> Any:
            means, norms, lefts = jax.vmap(one)(rows)
            return left + lefts.sum(0), (means, norms)

        nothing = tuple(jnp.zeros((size, *x.shape[1:]), x.dtype) for x in complete[:2])
        return jax.lax.cond(rows[0] < len(missing), work, lambda: (left, nothing))

    left, found = jax.lax.scan(block, complete[2], order)
    means, norms = (x.at[order].set(new, mode="drop") for x, new in zip(complete, found, strict=False))
    return means, norms, left


def _given_seen(root: Array, residuals: Array, missing: Array) -> tuple[Array, Array, Array]:
    """For one observation: the whitened residuals' means (K, E), the log-norms (K,), and the gains (K, E, E)."""
    seen, eye = jnp.where(missing[None, :, None], 0, root), jnp.eye(len(missing), dtype=root.dtype)[None]
    own, own_inverse = cholesky(product("kef,kgf->keg", seen, seen) + jnp.where(missing[None, None], eye, 0))
    gain = product("kef,kfg->keg", own_inverse, seen)
    mean = product("keg,kef,kf->kg", gain, own_inverse, residuals)
    return mean, _log_norm(own, (~missing).sum(dtype=own.dtype)), gain


def _log_norm(root: Array, count: Any) -> Array:
    return jnp.log(jnp.diagonal(root, 0, -2, -1)).sum(-1) + 0.5 * count * special.LOG_TWO_PI


def _deviations(covariance: Array, slopes: Array) -> Array:
    return jnp.broadcast_to(jnp.sqrt(jnp.diagonal(covariance, 0, -2, -1)), slopes.shape[:2])


def _moved(statistics: Any, step: Array) -> tuple[Array, Array]:
    """The residuals' sums of squares and of products with the design, after the slopes take a whitened `step`."""
    squares, crossed, gram = statistics
    left = crossed - product("keq,kqr->ker", step, gram)
    return squares - product("keq,kfq->kef", step, crossed) - product("keq,kfq->kef", left, step), left
