"""The library against the published equations."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxhmm as jh
from tests.polya import pass_equations
from tests.polya.builders import dna, log_odds, small_model

STAY = 0.9  # the geometric rate of states 1 and 11, on which no posterior depends


def published(model, sequence):
    """The model in the text's terms, `p` and `b`; what each `p[j]` was divided by; and each base's background."""
    weights, length = model.weights, len(sequence)
    padded = ["ACGT".index(base) for base in "A" * weights.order + sequence]
    table = weights.background.astype(float).reshape((4,) * (weights.order + 1))
    background = np.array([table[tuple(padded[t : t + weights.order + 1])] for t in range(length)])

    def emitted(table):
        return background + [log_odds(weights, table, sequence, t) for t in range(length)]

    # The library keeps each length's weight relative to the background's STAY^d.
    lengths = {j: np.append(0, np.ones(length)) for j in (1, 11)}
    lengths |= {2 * m + 2: np.eye(len(signal) + 1)[-1] for m, signal in enumerate(weights.signals)}
    lengths |= {2 * m + 3: np.exp(gap.astype(float)) for m, gap in enumerate(weights.gaps)}
    lengths = {j: p * STAY ** np.arange(len(p)) for j, p in lengths.items()}
    totals = np.array([STAY / (1 - STAY) if j in (1, 11) else lengths[j].sum() for j in range(1, 12)])
    scores = {1: background, 11: background} | {2 * m + 3: emitted(x) for m, x in enumerate(weights.spacers)}
    scores |= {2 * m + 2: np.array([emitted(x) for x in signal]) for m, signal in enumerate(weights.signals)}

    def b(j, first, last):
        part = scores[j][..., first - 1 : last]
        return np.exp(part.sum() if j % 2 else part.trace())

    return {j: p / totals[j - 1] for j, p in lengths.items()}, b, totals, np.exp(background) * STAY


@pytest.mark.parametrize("motifs", [False, True])
def test_alpha_and_beta(rng, motifs):
    model, sequence, length = small_model(rng, 0, motifs), dna(rng, 30), 30
    p, b, totals, background = published(model, sequence)
    alpha, beta = pass_equations.forward(p, b, length), pass_equations.backward(p, b, length)
    dynamics, emissions, ends = model.general(sequence)

    def odds(initial, final, starts, lengths):
        """Of stretches of the sequence that begin in one state and end in another."""
        rows = (starts[:, None] + np.arange(length)) % length
        only = np.where(np.eye(11), 0.0, -np.inf)
        bounded = dataclasses.replace(dynamics, log_initial=only[initial], log_final=only[final])
        return np.exp(jh.engine.log_prob(bounded, emissions[rows], lengths, log_segment_ends=ends[rows]))

    t = np.arange(length)
    for j in range(11):
        ours = odds(0, j, 0 * t, t + 1) * np.cumprod(background) / totals[: j + 1].prod()
        np.testing.assert_allclose(ours, alpha[1:, j + 1], rtol=1e-10)
        ours = odds(j, 10, t, length - t) * np.cumprod(background[::-1])[::-1] / totals[j:].prod()
        empty = p[j + 1][0] * beta[1:-1, min(j + 2, 11)]  # the engine's start in a state includes an empty visit
        np.testing.assert_allclose(ours, beta[1:-1, j + 1] + empty, rtol=1e-10)
    likelihood = np.exp(model.posterior(sequence).log_prob) * background.prod() / totals.prod()
    assert likelihood > 0
    np.testing.assert_allclose([alpha[length, 11], beta[1, 1]], likelihood, rtol=1e-10)


def test_site_posterior_of_real_dna(arabidopsis, excerpt, tolerance):
    sequence = excerpt[5800:5990]
    p, b, totals, background = published(arabidopsis, sequence)
    alpha, beta = pass_equations.forward(p, b, len(sequence)), pass_equations.backward(p, b, len(sequence))
    expected = pass_equations.site_posterior(p, alpha, beta)
    (found,) = arabidopsis.site_posteriors([sequence])
    assert found.dtype == jax.dtypes.canonicalize_dtype(float)
    np.testing.assert_allclose(found, expected, rtol=tolerance)
    assert found.sum() == pytest.approx(1)
    if found.dtype == np.float64:
        general = arabidopsis.posterior(sequence)
        np.testing.assert_allclose(general.ends[:, 7], expected, rtol=1e-8)
        likelihood = np.exp(general.log_prob) * background.prod() / totals.prod()
        np.testing.assert_allclose([alpha[-1, 11], beta[1, 1]], likelihood, rtol=1e-10)


def test_a_posterior_needs_room_for_a_whole_site(arabidopsis, excerpt, float32):
    shortest = sum(len(signal) for signal in arabidopsis.weights.signals) + 2
    sequences = ["", "A", excerpt[: shortest - 1], excerpt[:shortest], "N" * 300]
    posteriors = arabidopsis.site_posteriors(sequences)
    assert [len(x) for x in posteriors] == [len(x) for x in sequences]
    np.testing.assert_allclose([x.sum() for x in posteriors], [0, 0, 0, 1, 1], rtol=1e-6)
    assert posteriors[3][-2 - len(arabidopsis.weights.signals[-1])] == 1
