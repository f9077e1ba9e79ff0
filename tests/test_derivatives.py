"""Transformations of the likelihood, against finite differences of the enumerated one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxhmm as jh
from tests import oracles
from tests.builders import KINDS, assert_trees_close, random_model

RING = np.array([[0.4, 0.6, 0], [0, 0.3, 0.7], [0.5, 0, 0.5]])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_gradient_and_hessian_on_a_ring(kind, rng):
    emissions = jh.emissions.Categorical([[0.5, 0.5, 0], [0.2, 0.3, 0.5], [0, 0.4, 0.6]])
    durations = jh.durations.Table([[0.2, 0.5, 0.3], [0, 0, 1], [0, 0.6, 0.4]], [0.5, 0.9, 0.3])
    model = jh.HMM([1, 0, 0], RING, emissions) if kind == "hmm" else jh.HSMM([1, 0, 0], RING, durations, emissions)
    y = np.array([0, 1, 2, -1, 1, 0])
    point, unravel = ravel_pytree(model)
    fixed = np.array(point == 0)

    def enumerated(point):
        edited = unravel(point)
        return oracles.enumerate_segmentations(edited, oracles.log_emissions(edited.emissions, y)).log_prob

    def score(point):
        return unravel(point).log_prob(y)

    gradient, hessian = jax.jit(jax.grad(score))(point), jax.jit(jax.hessian(score))(point)
    assert not gradient[fixed].any()
    assert not hessian[fixed].any()
    assert np.isfinite(hessian).all()
    for i in np.flatnonzero(~fixed):
        step = 1e-6 * np.eye(len(point))[i]
        assert gradient[i] == pytest.approx((enumerated(point + step) - enumerated(point - step)) / 2e-6, abs=1e-7)
    for u, v in 1e-4 * rng.normal(size=(4, 2, len(point))) * ~fixed:
        corners = [a * b * enumerated(point + a * u + b * v) for a in (1, -1) for b in (1, -1)]
        assert u @ hessian @ v == pytest.approx(sum(corners) / 4, rel=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_forward_mode_by_the_model_and_the_data(kind, rng):
    model, y = random_model(rng, kind, empty=True), rng.normal(size=5)
    direction = jax.tree.map(lambda x: x * rng.normal(size=x.shape), (model, y))

    def enumerated(size):
        edited, moved = jax.tree.map(lambda x, step: x + size * step, (model, y), direction)
        return oracles.enumerate_segmentations(edited, oracles.log_emissions(edited.emissions, moved))

    _, slope = jax.jit(lambda *x: jax.jvp(lambda model, y: model.posterior(y), *x))((model, y), direction)
    up, down = enumerated(1e-6), enumerated(-1e-6)
    np.testing.assert_allclose(slope.log_prob, (up.log_prob - down.log_prob) / 2e-6, rtol=1e-6)
    np.testing.assert_allclose(slope.states, (up.states - down.states) / 2e-6, atol=1e-7)


@pytest.mark.parametrize("kind", KINDS)
def test_stacked_models_built_from_traced_values(kind, rng):
    model, y = random_model(rng, kind), rng.normal(size=(2, 6))
    variances = np.array([0.5, 2.0, -1.0])

    def with_variance(variance):
        return model.replace(emissions=jh.emissions.Gaussian(model.emissions.mean, variance))

    stack = jax.vmap(with_variance)(variances)
    found = jax.jit(jax.vmap(lambda model: jax.vmap(model.log_prob)(y)))(stack)
    for variance, row in zip(variances[:2], found, strict=False):
        one = with_variance(variance)
        assert_trees_close(
            list(row), [oracles.recursion(one, oracles.log_emissions(one.emissions, x)).log_prob for x in y]
        )
    assert jnp.isnan(found[2]).all()
    with pytest.raises(ValueError, match="stack of models"):
        stack.log_prob(y)
