"""Scores of whole segments, the entropy and the k best paths, against a list of every segmentation."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy import special, stats

from jaxhmm import engine
from tests import oracles
from tests.builders import assert_trees_close, random_model

LENGTHS, BEST = np.array([5, 3, 1, 0]), 7
CASES = {
    "hmm": {"kind": "hmm", "zeros": 0.3},
    "hsmm": {"kind": "hsmm", "zeros": 0.2, "empty": True, "censored": False, "final": [1, 0.3]},
    "tail": {"kind": "hsmm", "tail": True},
}


@pytest.mark.parametrize("case", CASES)
def test_against_enumeration(case, rng):
    model = random_model(rng, states=2, longest=3, **CASES[case])
    dynamics, emissions, extra = model.dynamics(), rng.normal(size=(4, 5, 2)), {}
    if case != "hmm":
        extra = {"log_segment_ends": rng.normal(size=(4, 5, 2)), "log_segments": rng.normal(size=(4, 5, 3, 2))}
        extra["log_segments"][:, 2, 1, 0], extra["log_segments"][:, 0, 1:] = -np.inf, np.nan
        extra["log_segments"][1, 3:] = emissions[1, 3:] = np.nan
    posterior, entropy = (f(dynamics, emissions, LENGTHS, **extra) for f in (engine.posterior, engine.entropy))
    best = engine.best_paths(dynamics, emissions, LENGTHS, k=BEST, **extra)

    for i, length in enumerate(LENGTHS[:-1]):
        ends, segments = [x[i] for x in extra.values()] or (None, None)
        wanted = oracles.enumerate_segmentations(model, emissions[i, :length], ends, segment_scores=segments)
        assert posterior.log_prob[i] == pytest.approx(wanted.log_prob)
        np.testing.assert_allclose(posterior.states[i], np.pad(wanted.states, ((0, 5 - length), (0, 0))), atol=1e-12)
        np.testing.assert_allclose(posterior.ends[i, :length], wanted.ends, atol=1e-12)
        assert entropy[i] == pytest.approx(stats.entropy(special.softmax(list(wanted.weights.values()))))
        ranked = sorted(wanted.weights, key=wanted.weights.get, reverse=True)[:BEST]
        paths, stops, weights = (np.asarray(x)[:, i] for x in best)
        found = [(tuple(p[:length]), tuple(e[:length])) for p, e in zip(paths, stops, strict=True)]
        assert found[: len(ranked)] == ranked
        np.testing.assert_allclose(weights, [*map(wanted.weights.get, ranked), *[-np.inf] * (BEST - len(ranked))])
        assert (paths[len(ranked) :] == -1).all()
    assert posterior.log_prob[-1] == entropy[-1] == best.log_prob[0, -1] == 0


@pytest.mark.slow
def test_scores_that_ignore_the_duration_are_those_of_ends(rng):
    """The process starts inside a segment, whose states the engine doubles."""
    dynamics = random_model(rng, "hsmm", states=2, longest=3).replace(initial="stationary").dynamics()
    emissions, ends = rng.normal(size=(2, 5, 2))
    segments = np.tile(ends[:, None], (1, 3, 1))
    for function in (engine.log_prob, engine.viterbi):
        found = function(dynamics, emissions, log_segments=segments)
        assert_trees_close(found, function(dynamics, emissions, log_segment_ends=ends))


def test_derivatives_by_the_segments_scores(rng):
    dynamics = random_model(rng, "hsmm", states=2, longest=3, zeros=0.2).dynamics()
    emissions, (segments, direction) = rng.normal(size=(5, 2)), rng.normal(size=(2, 5, 3, 2))
    entropy = jax.jit(jax.value_and_grad(lambda x: engine.entropy(dynamics, emissions, log_segments=x)))
    slope = (entropy(segments + 1e-6 * direction)[0] - entropy(segments - 1e-6 * direction)[0]) / 2e-6
    assert (entropy(segments)[1] * direction).sum() == pytest.approx(float(slope), rel=1e-6)


def test_the_entropy_of_a_long_sequence_in_float32(float32, rng):
    """The positions are independent, so their entropies add. The scores are far larger than those."""
    emissions = (rng.normal(size=(100_000, 2)) - 1000).astype(np.float32)
    found = engine.entropy(engine.Dynamics(np.zeros(2), np.zeros((2, 2))), emissions)
    assert found == pytest.approx(stats.entropy(special.softmax(emissions.astype(float), 1), axis=1).sum(), rel=1e-6)


def test_bad_scores_are_refused(rng):
    dynamics, emissions = random_model(rng, "hsmm", states=2, longest=3).dynamics(), np.zeros((5, 2))
    with pytest.raises(ValueError, match=r"log_segments must have shape \(5, 3, 2\), got \(5, 2, 3\)"):
        engine.log_prob(dynamics, emissions, log_segments=np.zeros((5, 2, 3)))
    with pytest.raises(ValueError, match=r"log_segments\[0, 0, 0\] is nan"):
        engine.entropy(dynamics, emissions, log_segments=np.full((5, 3, 2), np.nan))
    with pytest.raises(ValueError, match="log_segments needs dynamics with log_durations"):
        engine.viterbi(dataclasses.replace(dynamics, log_durations=None), emissions, log_segments=np.zeros((5, 1, 2)))
    with pytest.raises(ValueError, match="k must be an integer of at least 1"):
        engine.best_paths(dynamics, emissions, k=0)
