"""The chain path against enumeration and the general scan."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import jaxhmm as jh
from jaxhmm.engine.chain import Chain

WIDTHS, LENGTH = (2, 1, 3), 16


def draw(rng, scale=1.0, holes=0.0, longest=(3, 2)):
    def scores(*shape):
        return np.where(rng.random(shape) < holes, -np.inf, scale * rng.normal(size=shape))

    return tuple(scores(n + 1) for n in longest), scores(4, 3, LENGTH), scores(4, 2, LENGTH)


def enumerated(anchor, lengths, signals, gaps):
    total = np.full((len(signals), LENGTH), -np.inf)
    for start, sizes in itertools.product(range(LENGTH), itertools.product(*(range(len(x)) for x in lengths))):
        ends = start - 1 + np.cumsum(np.add(WIDTHS, [0, *sizes]))
        if ends[-1] < LENGTH:
            score = signals[:, range(3), ends].sum(1)
            for m, size in enumerate(sizes):
                score += lengths[m][size] + gaps[:, m, ends[m] + 1 : ends[m] + 1 + size].sum(1)
            total[:, ends[anchor]] = np.logaddexp(total[:, ends[anchor]], score)
    return total


def test_scores_equal_enumeration_at_every_scale(rng, tolerance):
    for scale, holes in itertools.product([1, 10, 25, 40, 200, 1e4], [0, 0.1, 0.1, 0.3]):
        lengths, signals, gaps = draw(rng, scale, holes)
        found = Chain(lengths, WIDTHS, 1).scores(signals, gaps)
        np.testing.assert_allclose(found, enumerated(1, lengths, signals, gaps), atol=scale * tolerance)


@pytest.mark.parametrize(("anchor", "longest"), [(0, (0, 2)), (2, (300, 1))])
def test_any_anchor_and_any_gap(rng, anchor, longest):
    lengths, signals, gaps = draw(rng, longest=longest)
    expected = enumerated(anchor, lengths, signals, gaps)
    np.testing.assert_allclose(Chain(lengths, WIDTHS, anchor).scores(signals, gaps), expected, atol=1e-10)


def test_likelihood_posterior_and_gradient_equal_the_general_scan(rng):
    def by_chain(lengths, signals, gaps):
        scores = Chain(lengths, WIDTHS, 1).scores(signals[..., 1:-1], gaps[..., 1:-1])
        return jax.nn.logsumexp(scores, 1).sum(), scores

    def by_scan(lengths, signals, gaps):
        dynamics, emissions, ends = Chain(lengths, WIDTHS, 1).general(signals, gaps)
        sites = jh.engine.posterior(*jax.lax.stop_gradient((dynamics, emissions)), log_segment_ends=frozen(ends))
        return jh.engine.log_prob(dynamics, emissions, log_segment_ends=ends).sum(), sites.ends[:, 1:-1, 3]

    frozen = jax.lax.stop_gradient
    chain, scan = (jax.jit(jax.value_and_grad(f, (0, 1, 2), has_aux=True)) for f in (by_chain, by_scan))
    for scale, holes in [(1, 0), (1, 0.1), (60, 0.1), (500, 0.1)]:
        drawn = draw(rng, scale, holes)
        ((total, scores), gradient), ((expected, sites), counts) = chain(*drawn), scan(*drawn)
        assert np.isfinite(expected)
        np.testing.assert_allclose(total, expected, rtol=1e-10)
        np.testing.assert_allclose(softmax(scores, 1), sites, atol=1e-9)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-9), gradient, counts)


def test_mapped_second_derivatives_equal_finite_differences(rng):
    (first, second), signals, gaps = draw(rng)
    first[0], direction, step = -np.inf, rng.normal(size=4), 1e-4

    def total(first):
        return jax.nn.logsumexp(jax.vmap(Chain((first, second), WIDTHS, 1).scores)(signals, gaps))

    curvature = jax.jit(lambda x: jax.jvp(jax.grad(total), (x,), (direction,))[1])(first)
    values = [logsumexp(enumerated(1, (first + k * step * direction, second), signals, gaps)) for k in (-1, 0, 1)]
    assert curvature[0] == 0
    np.testing.assert_allclose(curvature @ direction, np.diff(values, 2)[0] / step**2, rtol=1e-4)


def test_gradients_stay_right_near_the_limits_of_float32(rng, float32):
    def total(lengths, signals, gaps):
        return jax.nn.logsumexp(Chain(lengths, WIDTHS, 1).scores(signals, gaps), 1).sum()

    counts = jax.jit(jax.grad(total, (0, 1)))
    for scale in np.repeat([5, 10, 15, 20, 30], 20):
        drawn = draw(rng, scale)
        lengths, signals = counts(*drawn)
        np.testing.assert_allclose(signals[:, 1], softmax(enumerated(1, *drawn), 1), atol=1e-4)
        np.testing.assert_allclose(signals.sum(-1), 1, atol=1e-4)
        np.testing.assert_allclose([x.sum() for x in lengths], 4, atol=1e-3)


def test_bad_arguments_are_named(rng):
    lengths, signals, gaps = draw(rng)
    chain = Chain(lengths, WIDTHS, 1)
    for call, name in [
        (lambda: Chain(lengths, (2, 1), 0), "log_gaps"),
        (lambda: Chain(lengths, (2, 0, 1), 0), "widths"),
        (lambda: Chain(lengths, WIDTHS, 3), "anchor"),
        (lambda: Chain((lengths[0] * np.nan, lengths[1]), WIDTHS, 0), "log_gaps"),
        (lambda: chain.scores(gaps, gaps), "log_signals"),
        (lambda: chain.scores(signals, gaps[..., 1:]), "log_gap_emissions"),
        (lambda: chain.scores(signals * jnp.nan, gaps), "log_signals"),
    ]:
        with pytest.raises(ValueError, match=name):
            call()
    assert chain.scores(signals[..., :0], gaps[..., :0]).shape == (4, 0)
