"""The contract of a back end, for the GPU's in float32: the whole-scan kernels take nothing else.

Without a card, the kernels' code runs on plain arrays, or in the `slow` tests through Mosaic's interpreter.
"""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxhmm as jh
from jaxhmm import backends
from jaxhmm.backends import GpuKernel
from tests import oracles
from tests.builders import assert_trees_close, random_model
from tests.test_backends import KEY, assert_exact, every_kind, model_of, padded

pytestmark = pytest.mark.usefixtures("float32")
ways = [
    pytest.param("gpu-kernel", id="kernel"),
    pytest.param("gpu", id="xla", marks=pytest.mark.slow),
    pytest.param(GpuKernel(interpreted=True), id="interpreted", marks=pytest.mark.slow),
]
every_way = pytest.mark.parametrize("backend", ways)


@every_way
@every_kind
def test_inference_equals_enumeration_and_survives_the_hazards(kind, backend, rng):
    sequences = [np.where(rng.random(n) < 0.2, np.nan, rng.normal(1, 2, n)) for n in (6, 0, 1, 4)]
    assert_exact(model_of(rng, kind, 0.3), sequences, backend, oracles.enumerate_segmentations, 3e-6)
    model = model_of(rng, kind, apart=40.0)
    apart = model.replace(initial=[0.5, 0.5, 0], transitions=np.eye(3), final=np.ones(3))
    overtaken, outlying = np.repeat([0.0, 40.0], [20, 22]), np.array([0.5, 39, 1e4, 80, -1])
    assert_exact(apart, [overtaken, outlying, np.zeros(64)], backend, oracles.recursion, 3e-6)
    assert_exact(apart.replace(initial=[1, 0, 0], final=[0, 1, 1]), [overtaken], backend, oracles.recursion)


@pytest.mark.slow
@every_way
@every_kind
def test_counts_and_gradients_are_those_of_float64(kind, backend, rng):
    """More sequences than one block of threads takes."""
    model, y, lengths = model_of(rng, kind, 0.2), rng.normal(1, 1, (33, 9)).astype("f"), rng.integers(0, 10, 33)

    def slope(model, backend):
        return jax.jit(jax.grad(lambda x: x.log_prob(y, lengths, backend=backend).sum()))(model)

    found = slope(model, backend)
    with jax.enable_x64(True):
        assert_trees_close(found, slope(jax.tree.map(np.float64, model), "scan"), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@every_way
@pytest.mark.parametrize("variant", ["hmm", "hsmm", "covariates"])
def test_filters_and_draws_are_those_of_the_plain_scan(variant, backend, rng):
    model, inputs = random_model(rng, "hsmm" if variant == "hsmm" else "hmm", states=2, longest=2, tail=True), None
    if variant == "covariates":
        logistic = jh.transitions.Logistic(rng.normal(size=(2, 2)), rng.normal(size=(2, 2, 1)))
        model, inputs = model.replace(transitions=logistic), rng.normal(size=(4, 64, 1))
    data = padded(*(rng.normal(1, 1, n) for n in (64, 0, 1, 30)))

    def results(**options):
        smoothed = model.smooth(*data, lag=2, **options)
        return model.filter(*data, **options), model.sample_path(KEY, *data, **options), smoothed

    assert_trees_close(results(inputs=inputs, backend=backend), results(inputs=inputs, backend="scan"), atol=2e-5)


@pytest.mark.parametrize(("states", "longest", "kernels"), [(3, 4, 2), (17, 4, 0), (3, 65, 0)])
def test_a_scan_is_one_kernel_unless_its_shape_is_too_large(states, longest, kernels, rng):
    model = random_model(rng, "hsmm", states, longest)
    traced = jax.jit(lambda y: model.posterior(y, backend="gpu-kernel")).trace(np.zeros((5, 30), "f"))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") == kernels


def test_an_older_card_is_refused_by_name():
    backends.require_hopper(SimpleNamespace(platform="gpu", compute_capability="10.0"))
    for capability in ("8.0", "gfx942"):
        with pytest.raises(ValueError, match='This is a Card: use backend="gpu"'):
            backends.require_hopper(SimpleNamespace(platform="gpu", compute_capability=capability, device_kind="Card"))
