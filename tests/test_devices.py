"""Several devices, several processes, and what can be checked of a GPU without one."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxhmm as jh
from jaxhmm.fit import steps
from jaxhmm.fit.frozen import free_mask
from jaxhmm.models.data import Batch
from tests.builders import FAMILIES, KINDS, E, e_step, random_model


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_a_sharded_batch_gives_the_results_of_one_device(processes):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "tests.cluster", str(port), str(processes)]
    options = {"cwd": Path(__file__).parents[1], "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    running = [subprocess.Popen([*command, str(index)], **options) for index in range(processes)]
    try:
        for process in running:
            output = process.communicate(timeout=400)[0]
            assert (process.returncode, "finished" in output.split()) == (0, True), output
    finally:
        for process in running:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_cuda_programs_have_full_precision_and_no_callbacks(kind, float32, rng):
    parts = E.Product([FAMILIES[name]() for name in ("MultivariateGaussian", "Multinomial", "Regression")])
    model = random_model(rng, kind, states=2, empty=True).replace(emissions=parts, initial=jh.transitions.Stationary())
    free, key = free_mask(model, ()), jax.random.key(0)

    def everything(model, y, inputs):
        dynamics, scores = model.dynamics(), model.scores(Batch(y, inputs))
        return (
            [
                function(dynamics, scores, backend="gpu")
                for function in (jh.engine.log_prob, jh.engine.posterior, jh.engine.viterbi, jh.engine.filter)
            ],
            jh.engine.smooth(dynamics, scores, lag=2, backend="gpu"),
            jh.engine.sample_path(dynamics, key, scores, backend="gpu"),
            model.sample(key, y.shape[1], inputs=inputs[0]),
            steps.m_step(model, e_step(model, Batch(y, inputs), "gpu")[1], free, y.var((0, 1))),
        )

    arguments = model, np.ones((3, 777, 6), np.float32), np.ones((3, 777, 2), np.float32)
    text = jax.jit(everything).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert products
    assert all("HIGHEST" in product for product in products)
    assert "callback" not in text
    assert "xla_cpu" not in text
    assert "lapack" not in text
