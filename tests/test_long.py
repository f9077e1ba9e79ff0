"""Long sequences, which the back ends run in parallel over time. Chains that never forget must come out right too."""

import functools

import jax
import numpy as np
import pytest
from jax import lax

import jaxhmm as jh
from jaxhmm.backends import Backend, Cpu, spans, tuning
from jaxhmm.backends.job import Job
from jaxhmm.backends.scan import each
from jaxhmm.engine import backward, paths
from jaxhmm.engine.lattice import Scores
from jaxhmm.models import stretches, tasks
from jaxhmm.models.data import Batch
from tests import oracles
from tests.builders import E, assert_trees_close, draw, random_model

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


def every_result(model, y, lengths, backend):
    options = {"lengths": lengths, "backend": backend}
    found = model.posterior(y, **options), model.viterbi(y, **options).log_prob, model.expected_counts(y, **options)
    return *found, model.filter(y, **options), model.sample_path(jax.random.key(0), y, **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hmm", "hsmm"])
def test_a_cpu_vouches_for_its_spans_only_if_the_chain_forgets(kind, rng, monkeypatch):
    monkeypatch.setattr(tuning, "span_passes", lambda job: 3)
    base, lengths = random_model(rng, kind, final=[1.0, 0.5, 2.0]), np.int32([20_011, 9000])
    y = np.stack([draw(base, lengths[0], seed) for seed in range(2)])
    y[0, 1040:1060] = np.nan

    @jax.jit
    def vouched(model):
        return Cpu().posterior(tasks.lattice(model, Batch(y, lengths=lengths), model.dynamics()))[1]

    for name, transitions in CHAINS.items():
        model = base.replace(transitions=transitions)
        assert_trees_close(*(every_result(model, y, lengths, x) for x in ("cpu", "scan")), rtol=1e-8, atol=1e-8)
        forgets = name == "mixing" or (kind, name) == ("hsmm", "periodic")
        assert vouched(model).tolist() == [forgets] * 2


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["hmm", "hsmm", "covariates", "lags"])
def test_stretches_give_the_results_of_the_whole_sequence(variant, rng, monkeypatch):
    monkeypatch.setattr(tuning, "CPU_PIECE", 2**16)
    base, size = random_model(rng, "hsmm" if variant == "hsmm" else "hmm", final=[1.0, 0.5, 2.0]), 2**18
    y, inputs = np.array(draw(base, size)), None
    y[::1000] = np.nan if variant != "lags" else 0  # two positions without a score could give Viterbi a tie
    if variant == "covariates":
        logistic = jh.transitions.Logistic(rng.normal(size=(3, 3)), rng.normal(size=(3, 3, 1)))
        base, inputs = base.replace(transitions=logistic), rng.normal(size=(size, 1))
    if variant == "lags":
        base = base.replace(emissions=E.Autoregressive([0.0, 1, 2], [[0.3], [0.0], [-0.3]], np.ones(3)))

    def results(model, length, backend):
        data, options = (y, np.int32(length)), {"inputs": inputs, "backend": backend}
        fit, best = (
            jh.fit_em(model, *data, max_iterations=2, tolerance=None, **options),
            model.viterbi(*data, **options),
        )
        return model.log_prob(*data, **options), model.posterior(*data, **options), best[::2], fit.model, fit.log_probs

    vouched, if_vouched = [], stretches.if_vouched

    def recorded(*arguments):
        found = if_vouched(*arguments)
        vouched.append(found is not None)
        return found

    monkeypatch.setattr(stretches, "if_vouched", recorded)
    for length in (3 * 62 * 1024 + 1024, 3 * 62 * 1024 + 1025):  # the first stretch counts for all it can, or for 1
        assert_trees_close(results(base, length, "cpu"), results(base, length, "scan"), rtol=1e-8, atol=1e-8)
    assert len(vouched) >= 2 * 5
    assert all(vouched)
    if variant == "hmm":
        stuck = base.replace(transitions=CHAINS["left to right"])
        assert_trees_close(results(stuck, size, "cpu"), results(stuck, size, "scan"), rtol=1e-8, atol=1e-8)
        assert not all(vouched)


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


def test_empty_rows_do_not_send_spanned_paths_to_the_fallback(rng, monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_SPANNED", 0)
    dynamics, lengths = random_model(rng, "hmm").dynamics(), np.array([8000, 5, 0], np.int32)
    scores = rng.normal(size=(3, 8000, 3)) * (np.arange(8000) < lengths[:, None])[..., None]
    lattice = dynamics.lattice(Scores(scores), lengths)
    assert tuning.span_passes(Job.of(lattice))
    (found, exact), (expected, _) = (jax.jit(x.viterbi)(lattice) for x in (Cpu(), Backend()))
    assert exact.all()
    assert_trees_close(found, expected, rtol=1e-10)
