"""The base of families in which an observation is normal about a linear function of some regressors."""

import abc
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import ndtr

from jaxhmm import special
from jaxhmm.emissions.base import Emission
from jaxhmm.emissions.gaussian import RELATIVE_FLOOR, variance_floor
from jaxhmm.linear import product, solve_free

PARTIAL_BLOCK = 256  # observations whose own covariances are factored at once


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
        slopes, covariance = self.matrices()
        own = mask[:, None, None]
        shared = own if covariance.ndim == 3 else mask.any()
        masks = self.from_matrices(jnp.broadcast_to(own, slopes.shape), jnp.broadcast_to(shared, covariance.shape))
        return jax.tree.map(lambda x: x.astype(bool), masks)

    def log_prob(self, y: Array, inputs: Array | None = None) -> Array:
        whitened, log_norm, _ = self._whiten(self._residuals(y, inputs)[0], None)
        return -0.5 * (whitened**2).sum(-1) - log_norm

    def statistics(self, y: Array, weights: Array, inputs: Array | None = None) -> tuple[Array, Array, Array]:
        residuals, design = self._residuals(y, inputs)
        whitened, _, unseen = self._whiten(residuals, weights)
        whitened = jnp.where(weights[..., None] == 0, 0, whitened)
        weighted = weights[..., None] * whitened
        return (
            product("nke,nkf->kef", weighted, whitened) + unseen,
            product("nke,nq->keq", weighted, design),
            product("nkq,nr->kqr", weights[..., None] * design[:, None], design),
        )

    def m_step(self, weight: Array, statistics: Any, free: Self) -> Self:
        (slopes, covariance), (_, crossed, gram), (root, inverse) = self.matrices(), statistics, self._roots()
        deviation = _deviations(covariance, slopes)[..., None]
        standard = inverse * deviation.swapaxes(1, 2)
        curvature = product("kge,kgf->kef", standard, standard)[:, :, None, :, None] * gram[:, None, :, None, :]
        mask = jnp.isnan(jax.tree.map(lambda x, free: jnp.where(free, jnp.nan, x), self, free).matrices()[0])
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
        slopes, covariance = self.matrices()
        level, variance = abs(slopes[..., 0]), jnp.diagonal(covariance, 0, -2, -1)
        floor = variance_floor(spread.reshape(1, -1), level if covariance.ndim == 3 else level.min(0, keepdims=True))
        floor, eye = floor.reshape(variance.shape), jnp.eye(slopes.shape[1], dtype=bool).reshape(_square(covariance))
        raised = jnp.maximum(variance, floor)
        covariance = jnp.where(eye, raised[..., None], covariance)
        correlation = covariance * jax.lax.rsqrt(raised)[..., None] * jax.lax.rsqrt(raised)[..., None, :]
        least = max(RELATIVE_FLOOR, 16 * slopes.shape[1] * float(jnp.finfo(slopes.dtype).eps))
        flattest = jnp.linalg.eigvalsh(jax.lax.stop_gradient(correlation))[..., :1]
        covariance += eye * (raised * jnp.maximum(least - flattest, 0))[..., None]
        low = (variance <= floor).any(-1) | (flattest[..., 0] <= 2 * least)
        return self.from_matrices(slopes, covariance), jnp.broadcast_to(low, len(slopes))

    def tails(self, y: Array, inputs: Array | None = None) -> tuple[Array, Array]:
        slopes, covariance = self.matrices()
        residuals = self._residuals(y, inputs)[0] / _deviations(covariance, slopes)[None]
        residuals = residuals.reshape(*residuals.shape[:2], *self.event_shape)
        return ndtr(residuals), ndtr(-residuals)

    def deviations(self) -> Array:
        """(K, E) the noise's standard deviations."""
        slopes, covariance = self.matrices()
        return _deviations(covariance, slopes)

    def noise(self, key: Array, states: Array) -> Array:
        """(N, E) draws of the noise."""
        root = self._roots()[0]
        return product("nef,nf->ne", root[states], jax.random.normal(key, (len(states), root.shape[-1]), root.dtype))

    def _residuals(self, y: Array, inputs: Array | None) -> tuple[Array, Array]:
        """(N, K, E), which are NaN where a coordinate is missing, and the design."""
        slopes, (y, design) = self.matrices()[0], self.design(y, inputs)
        residuals = y[:, None] - slopes[None, ..., 0]
        if design.shape[1] > 1:
            residuals -= product("nq,keq->nke", design[:, 1:], slopes[..., 1:])
        return residuals, design

    def _roots(self) -> tuple[Array, Array]:
        """(K, E, E) the covariances' Cholesky factors, and their inverses."""
        slopes, covariance = self.matrices()
        if slopes.shape[1] == 1:
            root, inverse = jnp.sqrt(covariance), jax.lax.rsqrt(covariance)
        else:
            root = jnp.linalg.cholesky(covariance)
            inverse = _inverse(root)
        shape = len(slopes), *covariance.shape[-2:]
        return jnp.broadcast_to(root, shape), jnp.broadcast_to(inverse, shape)

    def _whiten(self, residuals: Array, weights: Array | None) -> tuple[Array, Array, Array]:
        """Given the observed coordinates: the whitened residuals' means, (N, K, E); the densities' log-norms,
        (N, K); and the weighted sum of what is left of the whitened residuals' covariances, (K, E, E)."""
        root, inverse = self._roots()
        eye, nothing = jnp.eye(root.shape[-1], dtype=root.dtype)[None], jnp.zeros_like(root)
        missing = jnp.isnan(residuals[:, 0])
        residuals = jnp.where(missing[:, None], 0, residuals)

        def log_norm(root: Array, count: Any) -> Array:
            return jnp.log(jnp.diagonal(root, 0, -2, -1)).sum(-1) + 0.5 * count * special.LOG_TWO_PI

        def complete() -> tuple[Array, Array, Array]:
            norms = jnp.broadcast_to(log_norm(root, root.shape[-1]), residuals.shape[:2])
            return product("kef,nkf->nke", inverse, residuals), norms, nothing

        def one(now: tuple[Array, Array, Array | None]) -> tuple[Array, Array, Array | None]:
            residuals, missing, weights = now
            seen = jnp.where(missing[None, :, None], 0, root)
            own = jnp.linalg.cholesky(product("kef,kgf->keg", seen, seen) + eye * missing[None, None])
            own_inverse = _inverse(own)
            gain = product("kef,kfg->keg", own_inverse, seen)
            mean = product("keg,kef,kf->kg", gain, own_inverse, residuals)
            left = None if weights is None else weights[:, None, None] * (eye - product("kge,kgf->kef", gain, gain))
            return mean, log_norm(own, (~missing).sum(dtype=own.dtype)), left

        def incomplete() -> tuple[Array, Array, Array]:
            means, norms, left = jax.lax.map(
                jax.checkpoint(one), (residuals, missing, weights), batch_size=PARTIAL_BLOCK
            )
            return means, norms, nothing if left is None else left.sum(0)

        return complete() if root.shape[-1] == 1 else jax.lax.cond(missing.any(), incomplete, complete)


def _square(covariance: Array) -> tuple[int, ...]:
    return (1,) * (covariance.ndim - 2) + covariance.shape[-2:]


def _inverse(root: Array) -> Array:
    return solve_triangular(root, jnp.broadcast_to(jnp.eye(root.shape[-1], dtype=root.dtype), root.shape), lower=True)


def _deviations(covariance: Array, slopes: Array) -> Array:
    return jnp.broadcast_to(jnp.sqrt(jnp.diagonal(covariance, 0, -2, -1)), slopes.shape[:2])


def _moved(statistics: Any, step: Array) -> tuple[Array, Array]:
    """The residuals' sums of squares and of products with the design, after the slopes take a whitened `step`."""
    squares, crossed, gram = statistics
    left = crossed - product("keq,kqr->ker", step, gram)
    return squares - product("keq,kfq->kef", step, crossed) - product("keq,kfq->kef", left, step), left
