"""Long sequences, which the back ends run in parallel over time. Chains that never forget must come out right too."""

import functools

import jax
import numpy as np
import pytest
from jax import lax

from jaxhmm.backends import spans, tuning
from jaxhmm.backends.job import Job
from jaxhmm.backends.scan import each
from jaxhmm.engine import backward, paths
from jaxhmm.engine.lattice import Scores
from tests import oracles
from tests.builders import assert_trees_close, draw, random_model

CHAINS = {
    "mixing": [[0.5, 0.3, 0.2], [0.0, 0.6, 0.4], [0.7, 0.0, 0.3]],
    "left to right": [[0.999, 0.001, 0], [0, 0.999, 0.001], [0, 0, 1]],
    "periodic": np.roll(np.eye(3), 1, 1),
    "identity": np.eye(3),
}
LENGTH = 4200


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hmm", "hsmm"])
def test_a_gpu_gives_the_results_of_the_plain_scan(kind, rng):
    job = Job(3, LENGTH, 3, 4 * (kind == "hsmm"))
    assert tuning.doubles(job) if kind == "hmm" else tuning.gpu_spans(job) == 4
    base, lengths = random_model(rng, kind, final=[1.0, 0.5, 2.0]), np.array([LENGTH, 2100, 0])

    @functools.partial(jax.jit, static_argnums=2)
    def results(model, y, backend):
        options = {"lengths": lengths, "backend": backend}
        slope = jax.grad(lambda x: x.log_prob(y, **options).sum())(model)
        return slope, model.filter(y, **options), model.viterbi(y, **options)

    for transitions in CHAINS.values():
        model = base.replace(transitions=transitions)
        y = np.stack([draw(base, LENGTH, seed) for seed in range(3)])
        y[0, 1040:1060] = np.nan
        (*ours, best), (*theirs, plain) = (jax.device_get(results(model, y, x)) for x in ("gpu", "scan"))
        assert_trees_close((ours, best.log_prob), (theirs, plain.log_prob), rtol=1e-8, atol=1e-8)
        scores = oracles.log_emissions(model.emissions, y[1, :2100])
        weight = oracles.path_weight(model, scores, best.path[1, :2100], best.ends[1, :2100])
        np.testing.assert_allclose(weight, plain.log_prob[1])


@pytest.mark.parametrize("function", [backward.expect, paths.viterbi])
def test_spans_are_redone_only_if_the_chain_does_not_forget(function, float32, rng, monkeypatch):
    base, redone = random_model(rng, "hsmm"), []

    def anywhere(flags):
        jax.debug.callback(lambda x: redone.append(bool(x)), flags.any())
        return flags.any()

    @jax.jit
    def run(model, y):
        lattice = model.dynamics().lattice(Scores(model.emissions.scores(y)[None]), None)
        return each(functools.partial(function, scan=functools.partial(spans.scan, 4, lax.scan, lax.scan)), lattice)

    monkeypatch.setattr(spans, "anywhere", anywhere)
    y = draw(base, 1000)
    for name, forgets in (("mixing", True), ("identity", False)):
        redone.clear()
        jax.block_until_ready(run(base.replace(transitions=CHAINS[name]), y))
        jax.effects_barrier()
        assert (len(redone), any(redone)) == (2, not forgets)
