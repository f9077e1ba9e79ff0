"""The contract that every family of emissions keeps."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxhmm as jh
from jaxhmm import parameters
from jaxhmm.constraints import POSITIVE
from jaxhmm.emissions.categorical import Symbols
from jaxhmm.fit import steps
from jaxhmm.fit.frozen import free_mask
from jaxhmm.models import positions
from jaxhmm.models.data import Batch
from tests import oracles
from tests.builders import CORRELATED, FAMILIES, E, assert_trees_close, draw, sticky


def expected_scores(f, y, x):
    """(T, K) from SciPy."""
    p = jax.tree.map(np.asarray, f)
    column, states = y[:, None], range(f.num_states)

    def normal(means, covariances):
        covariances = np.broadcast_to(covariances, (f.num_states, 2, 2))
        return np.stack([stats.multivariate_normal.logpdf(y - means[k], cov=covariances[k]) for k in states], 1)

    match f:
        case E.LogNormal():
            return stats.lognorm.logpdf(column, p.variance**0.5, scale=np.exp(p.mean))
        case E.StudentT():
            return stats.t.logpdf(column, p.df, p.location, p.scale)
        case E.NegativeBinomial():
            return stats.nbinom.logpmf(column, p.shape, p.shape / (p.shape + p.mean))
        case E.Exponential():
            return stats.expon.logpdf(column, scale=1 / p.rate)
        case E.Gamma():
            return stats.gamma.logpdf(column, p.shape, scale=p.mean / p.shape)
        case E.VonMises():
            return stats.vonmises.logpdf(column, p.concentration, p.mean)
        case E.WrappedCauchy():
            return stats.wrapcauchy.logpdf((column - p.mean) % (2 * np.pi), p.concentration)
        case E.Weibull():
            return stats.weibull_min.logpdf(column, p.shape, scale=p.scale)
        case E.Beta():
            return stats.beta.logpdf(column, p.mean * p.concentration, (1 - p.mean) * p.concentration)
        case E.Binomial():
            return stats.binom.logpmf(column, f.trials, p.probs)
        case E.ZeroInflated():
            own = (1 - p.zero) * np.exp(expected_scores(f.family, y, x))
            return np.log(np.where(column == 0, p.zero + own * isinstance(f.family, E.Poisson), own))
        case E.Linked(family=E.Bernoulli()):
            odds = special.logit(p.family.probs) + x @ p.coefficients["probs"].T
            return stats.bernoulli.logpmf(column, special.expit(odds))
        case E.Linked(family=E.Categorical()):
            odds = p.family.probs * np.exp(x[:, 1, None, None] * p.coefficients["probs"][:, 0])
            return special.xlogy(1, odds[np.arange(len(y)), :, y] / odds.sum(2))
        case E.Linked():
            return stats.norm.logpdf(column, p.family.mean + x @ p.coefficients["mean"].T, p.family.variance**0.5)
        case E.Bernoulli() | E.MultivariateBernoulli():
            return stats.bernoulli.logpmf(column, p.probs).reshape(len(y), 2, -1).sum(2)
        case E.MultivariatePoisson():
            return stats.poisson.logpmf(column, p.rate).sum(2)
        case E.MarkovChain():
            return np.vstack([np.zeros((2, 2)), np.log(p.probs[:, y[:-2], y[1:-1], y[2:]]).T])
        case E.Multinomial():
            return stats.multinomial.logpmf(column, f.trials, p.probs)
        case E.DiagonalGaussian():
            return stats.norm.logpdf(column, p.mean, p.variance**0.5).sum(2)
        case E.MultivariateGaussian():
            return normal(p.mean, p.covariance)
        case E.Regression():
            return stats.norm.logpdf(column, p.intercept + x @ p.coefficients.T, p.variance**0.5)
        case E.Autoregressive():
            past = np.stack([np.roll(y, 1, 0), np.roll(y, 2, 0)], 1)
            scores = normal(p.intercept[:, None] + np.einsum("kelf,tlf->kte", p.coefficients, past), p.covariance)
            return scores * (np.arange(len(y)) >= 2)[:, None]
        case E.Mixture():
            return special.logsumexp(expected_scores(f.family, y, x).reshape(-1, 2, 2) + np.log(p.weights), 2)
        case E.Product():
            return sum(expected_scores(part, y[:, i], x) for i, part in enumerate(f.parts))
        case E.Shared():
            return expected_scores(f.family, y, x)[:, f.index]
    return oracles.log_emissions(f, y)


def nudged(family, free, rng, size=0.3):
    return parameters.map_with_units(
        lambda rule, unit, x, free: rule.move(x, size * unit * rng.normal(size=x.shape), free), family, free
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_contract(name, rng):
    """The states are known here, so that the family is all that is compiled."""
    truth, length = FAMILIES[name](), 20_000
    states, x = np.arange(length) // 50 % 2, rng.normal(size=(length, 2))
    y = np.array(eqx.filter_jit(truth.sample)(jax.random.key(0), states, x))
    expected = expected_scores(truth, y[:200], x[:200])
    y, weights = y.astype(float), np.eye(2)[states]
    y[300:310] = np.nan
    if truth.partial:
        y.reshape(length, -1)[400:4000:7, 0] = np.nan
    flat = positions.flatten(truth, Batch(y[None], x[None]))
    free = free_mask(sticky(truth), ()).emissions

    @jax.jit
    def examine(family):
        def objective(offsets):
            moved = parameters.map_with_units(lambda rule, unit, x, by: rule.move(x, by * unit, True), family, offsets)
            scores = moved.scores(flat.y, flat.inputs)
            return jnp.where(weights > 0, scores, 0).sum() / length, scores

        (value, scores), gradient = jax.value_and_grad(objective, has_aux=True)(jax.tree.map(jnp.zeros_like, family))
        weight, statistics = steps.emission_totals(family, flat, weights)
        new, collapsed = family.updated(weight, statistics, free, 0.0).floored(jnp.ones(family.event_shape))
        again = new.updated(weight, family.rebase(weight, statistics, new), free, 0.0)
        return value, scores, gradient, new, collapsed, again

    scores = examine(truth)[1]
    np.testing.assert_allclose(scores[:200], expected, rtol=1e-10, atol=1e-12)
    assert not scores[300:310].any()

    family, values = jax.jit(lambda: nudged(truth, free, rng))(), []
    for _ in range(300):
        value, _, gradient, family, collapsed, again = examine(family)
        values.append(value)
        if not values[:-1]:  # statistics that were taken about the old parameters say the same about the new
            assert_trees_close(again, family, rtol=1e-6, atol=1e-9)
        if max(abs(x).max() for x in jax.tree.leaves(gradient)) < 1e-6:
            break
    else:
        pytest.fail("EM did not reach a point where the gradient vanishes")
    assert np.diff(values).min() > -1e-12
    assert not collapsed.any()
    assert_trees_close(family, truth, rtol=0.12, atol=0.05)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in ("MarkovChain", "Multinomial")])
def test_tails_rank_the_samples(name, rng):
    truth, length = FAMILIES[name](), 4000
    x, states = rng.normal(size=(length, 2)), np.ones(length, int)

    @jax.jit
    def rank(family):
        y = family.sample(jax.random.key(1), states, x).astype(float)
        flat = positions.flatten(family, Batch(y[None], x[None]))
        return y, *(tail[2:, 1] for tail in family.tails(flat.y, flat.inputs))

    y, below, above = (np.reshape(x, (len(x), -1)) for x in rank(truth))
    np.testing.assert_allclose(below + above, 1, atol=1e-8)
    if isinstance(getattr(truth, "family", None), Symbols):  # their ranks are not uniform, but average a half
        assert below.mean() == pytest.approx(0.5, abs=0.01)
        return
    if truth.lags or truth.num_inputs:
        y = np.vstack([below[:2], below])
    np.testing.assert_allclose(below, stats.rankdata(y[2:], axis=0) / length, atol=0.035)


def test_missing_coordinates_are_marginalised():
    y = np.array([[0.5, np.nan], [np.nan, 2.0], [np.nan, np.nan]])
    scores = E.MultivariateGaussian([[0.0, 1.0], [3.0, -1.0]], CORRELATED).scores(y)
    expected = [
        stats.norm.logpdf(0.5, [0, 3], [1, 0.5**0.5]),
        stats.norm.logpdf(2, [1, -1], [2**0.5, 0.4**0.5]),
        [0, 0],
    ]
    np.testing.assert_allclose(scores, expected)
    with pytest.raises(ValueError, match=r"missing in every coordinate or in none.*y\[1\]"):
        sticky(FAMILIES["Multinomial"]()).log_prob([[1, 2, 3], [1, np.nan, 0]])


def test_large_counts_and_shapes_in_float32(float32):
    for family, y in [
        (E.Poisson([1e6, 1.001e6]), [1e6, 999_000]),
        (E.NegativeBinomial([1e5, 3.0], [1e4, 1e6]), [101_000, 2]),
        (E.Gamma([1.0, 1.0], [1e5, 1e-2]), [1 + 2**-8, 1]),
        (E.StudentT([0.0, 0.0], [1.0, 1.0], [1e6, 0.5]), [0.5, 3]),
    ]:
        expected = expected_scores(jax.tree.map(lambda x: np.asarray(x, float), family), np.array(y, float), None)
        np.testing.assert_allclose(eqx.filter_jit(family.scores)(np.array(y, np.float32)), expected, rtol=2e-5)


class Laplace(E.Emission):
    """A user's family with no statistics."""

    location: jax.Array = jh.parameter()
    scale: jax.Array = jh.parameter(POSITIVE)

    @property
    def num_states(self):
        return len(self.location)

    def log_prob(self, y, inputs=None):
        return -jnp.log(2 * self.scale[None]) - abs(y[:, None] - self.location[None]) / self.scale[None]

    def sample(self, key, states, inputs=None):
        return self.location[states] + self.scale[states] * jax.random.laplace(key, states.shape)


def test_a_family_of_ones_own(tmp_path):
    truth = sticky(Laplace([0.0, 5.0], [1.0, 0.5]))
    y = draw(truth, 4000)
    start = sticky(Laplace([1.0, 4.0], [2.0, 2.0]))
    fit = jh.fit_gradient(start, y, max_iterations=40)
    assert_trees_close(fit.model.emissions, truth.emissions, atol=0.08)
    with pytest.raises(NotImplementedError, match=r"Laplace has no `statistics`.*fit_gradient"):
        jh.fit_em(start, y)
    jh.save(tmp_path / "own", fit.model)
    assert eqx.tree_equal(jh.load(tmp_path / "own", types=[Laplace]), fit.model)
    with pytest.raises(ValueError, match="Laplace; pass that class"):
        jh.load(tmp_path / "own")
