"""The contract that every family of durations keeps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxhmm as jh
from jaxhmm import parameters
from tests.builders import assert_trees_close, draw

D = jh.durations
STEPS = np.arange(201)[None]


def continued(probs, limits, rates=None):
    """Laws that are geometric from their limits on, with the hazard that they have there unless `rates` are given."""
    laws = []
    for k, (law, limit) in enumerate(zip(probs, np.broadcast_to(limits, len(probs)), strict=True)):
        reach = 1 - law[:limit].sum() if law[-1] > 1e-14 else law[limit:].sum()
        rate = law[limit] / reach if rates is None else rates[k]
        laws.append(np.append(law[:limit], reach * rate * (1 - rate) ** np.arange(len(law) - limit)))
    return np.array(laws)


def rounded_up(law):
    return -np.diff(law.sf(STEPS), prepend=1)


def column(*values):
    return np.array(values)[:, None]


POISSON = stats.poisson.pmf(STEPS - 1, column(2.0, 9.0))
CASES = {
    "Poisson": (lambda: D.Poisson([2.0, 9.0], [30, 12]), continued(POISSON, [30, 12])),
    "NegativeBinomial": (
        lambda: D.NegativeBinomial([3.0, 20.0], [4.0, 0.3], 15, shift=0),
        continued(stats.nbinom.pmf(STEPS, column(4, 0.3), column(4 / 7, 0.3 / 20.3)), 15),
    ),
    "Gamma": (
        lambda: D.Gamma([6.0, 4.0], [20.0, 0.5], 12),
        continued(rounded_up(stats.gamma(column(20, 0.5), scale=column(0.3, 8))), 12),
    ),
    "LogNormal": (
        lambda: D.LogNormal([1.0, 2.0], [0.2, 1.5], 20),
        continued(rounded_up(stats.lognorm(column(0.2, 1.5) ** 0.5, scale=np.exp(column(1, 2)))), 20),
    ),
    "Geometric": (lambda: D.Geometric([0.2, 0.6]), stats.geom.pmf(STEPS, column(0.2, 0.6))),
    "Tailed": (lambda: D.Tailed(D.Poisson([2.0, 9.0], [4, 12]), [0.1, 0.3]), continued(POISSON, [4, 12], [0.1, 0.3])),
    "Mixed": (
        lambda: D.Mixed([D.Tailed(D.Fixed([3]), [0.25]), D.Uniform([0], [4]), D.Poisson([9.0], 12)]),
        np.vstack([stats.geom.pmf(STEPS - 2, 0.25), (STEPS <= 4) / 5, continued(POISSON[1:], 12)]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_contract(name, rng):
    truth, expected = CASES[name][0](), CASES[name][1]
    np.testing.assert_allclose(jax.jit(lambda x: x.probabilities(200))(truth), expected, rtol=1e-6, atol=1e-13)

    table, tail = (np.exp(x) for x in jax.jit(type(truth).log_table)(truth))
    np.testing.assert_allclose(table.sum(1), 1)
    counts = 1000 * table, 1000 * table[:, -1:] * tail / tail[:, :1]

    @jax.jit
    def step(family):
        value = sum(
            jnp.where(count > 0, count * x, 0).sum() for count, x in zip(counts, family.log_table(), strict=True)
        )
        return value, family.m_step(*counts, jax.tree.map(lambda _: True, family))

    family = parameters.map_parameters(lambda rule, x: rule.move(x, 0.4 * rng.normal(size=x.shape), True), truth)
    values = []
    for _ in range(25):
        value, family = step(family)
        values.append(value)
    assert np.diff(values).min() > -1e-9
    assert_trees_close(family, truth, rtol=2e-3)


def test_extreme_laws_in_float32(float32):
    gamma = D.Gamma([0.01, 5.5, 1.0], [5.0, 1e4, 1e4], 8)
    expected = rounded_up(stats.gamma(column(5, 1e4, 1e4), scale=column(0.002, 5.5e-4, 1e-4)))
    np.testing.assert_allclose(jax.jit(lambda x: x.probabilities(200))(gamma), expected, atol=1e-4)
    poisson = D.Poisson([0.0, 0.5, 500.0], 40)
    table, _ = jax.jit(D.Poisson.log_table)(poisson)
    np.testing.assert_allclose(table[1, 1:40], stats.poisson.logpmf(np.arange(39), 0.5), rtol=1e-5)
    np.testing.assert_allclose(table[1, 40], stats.poisson.logsf(38, 0.5), rtol=1e-5)
    np.testing.assert_allclose([table[0, 1], table[2, 40]], 0, atol=1e-6)


def test_mass_beyond_the_longest_duration_is_carried_by_the_tail():
    durations = D.NegativeBinomial([40.0, 5.0], [1.0, 1.0], max_duration=6)
    model = jh.HSMM([1, 0], 1 - np.eye(2), durations, jh.emissions.Categorical(np.eye(2)))
    table = jh.segments(draw(model, 100_000))
    assert table.length[table.state == 0].mean() == pytest.approx(41, rel=0.06)
    assert model.log_prob(np.zeros(100)) == pytest.approx(99 * np.log(40 / 41))


@pytest.mark.slow
def test_censored_segments_enter_the_m_step():
    """Sequences are little longer than a segment, so taking their last ones as complete would bias the law."""
    emissions = jh.emissions.Gaussian([0.0, 4.0], 1.0)
    truth = jh.HSMM([0.5, 0.5], 1 - np.eye(2), D.Poisson([9.0, 5.0], 20), emissions)
    y = jax.vmap(lambda key: truth.sample(key, 14).observations)(jax.random.split(jax.random.key(0), 512))
    start = truth.replace(durations=D.Poisson([3.0, 3.0], 20))
    fit = jh.fit_em(start, y, tolerance=1e-6)
    assert fit.converged
    assert np.diff(fit.log_probs).min() > -1e-8
    assert_trees_close(fit.model.durations, truth.durations, rtol=0.05)
    assert fit.log_probs[-1] == pytest.approx(jh.fit_gradient(start, y, tolerance=1e-6).log_probs.max(), abs=1e-3)
