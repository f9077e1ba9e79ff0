"""Small models for the tests."""

import jax
import numpy as np

import jaxhmm as jh
from jaxhmm import backends
from jaxhmm.backends.scan import Backend
from jaxhmm.backends.transforms import Transformable
from jaxhmm.fit import steps
from jaxhmm.models import running

KINDS = ["hmm", "hsmm"]


def laws(rng, shape, zeros=0.0):
    """Random laws along the last axis, with about a share `zeros` of structural zeros."""
    probs = rng.gamma(2.0, size=shape) * (rng.random(shape) >= zeros)
    probs[..., -1] += ~probs.any(-1)
    return probs / probs.sum(-1, keepdims=True)


def random_model(rng, kind, states=3, longest=4, zeros=0.0, empty=False, tail=False, apart=1.0, **options):
    emissions = jh.emissions.Gaussian(apart * np.arange(states), rng.uniform(0.5, 1.5, states))
    initial, transitions = laws(rng, states, zeros), laws(rng, (states, states), zeros)
    if kind == "hmm":
        return jh.HMM(initial, transitions, emissions, options.get("final"))
    skipped = rng.uniform(0, 0.6, (states, 1)) * (rng.random((states, 1)) < 0.7) * empty
    probs = np.hstack([skipped, (1 - skipped) * laws(rng, (states, longest), zeros)])
    rates = np.where(rng.random(states) < zeros, 1, rng.uniform(0.05, 0.9, states)) if tail else None
    return jh.HSMM(initial, transitions, jh.durations.Table(probs, rates), emissions, **options)


def build(kind, initial, transitions, emissions, **options):
    """An HMM, or an HSMM with the same embedded chain whose states last 1 to 4 steps."""
    if kind == "hmm":
        return jh.HMM(initial, transitions, emissions, **options)
    durations = jh.durations.Table(np.tile([0, 0.1, 0.2, 0.3, 0.4], (len(initial), 1)))
    return jh.HSMM(initial, transitions, durations, emissions, **options)


def two_levels(kind, mean=(0.0, 3.0), variance=(1.0, 1.0)):
    return build(kind, [0.5, 0.5], [[0.8, 0.2], [0.3, 0.7]], jh.emissions.Gaussian(mean, variance))


def draw(model, length, seed=0):
    return np.array(model.sample(jax.random.key(seed), length).observations)


E = jh.emissions
CORRELATED = np.array([[[1.0, 0.5], [0.5, 2.0]], [[0.5, -0.2], [-0.2, 0.4]]])
FAMILIES = {
    "Gaussian": lambda: E.Gaussian([0.0, 3.0], [1.0, 0.5]),
    "LogNormal": lambda: E.LogNormal([0.0, 2.0], 0.4),
    "StudentT": lambda: E.StudentT([0.0, 6.0], [1.0, 0.5], [3.0, 4.0]),
    "Poisson": lambda: E.Poisson([1.0, 8.0]),
    "NegativeBinomial": lambda: E.NegativeBinomial([3.0, 40.0], [1.5, 4.0]),
    "Exponential": lambda: E.Exponential([10.0, 0.5]),
    "Gamma": lambda: E.Gamma([1.0, 10.0], [0.8, 6.0]),
    "VonMises": lambda: E.VonMises([0.0, 2.5], [4.0, 40.0]),
    "Bernoulli": lambda: E.Bernoulli([0.1, 0.85]),
    "Categorical": lambda: E.Categorical([[0.7, 0.3, 0.0], [0.1, 0.2, 0.7]]),
    "MarkovChain": lambda: E.MarkovChain(
        [[[[0.9, 0.1], [0.2, 0.8]]] * 2, [[[0.2, 0.8], [0.9, 0.1]], [[0.1, 0.9], [0.7, 0.3]]]]
    ),
    "Multinomial": lambda: E.Multinomial([[0.6, 0.3, 0.1], [0.1, 0.3, 0.6]], trials=6),
    "DiagonalGaussian": lambda: E.DiagonalGaussian([[0.0, 1.0], [3.0, -1.0]], [[1.0, 2.0], [0.5, 1.0]]),
    "MultivariateBernoulli": lambda: E.MultivariateBernoulli([[0.1, 0.2, 0.9], [0.8, 0.9, 0.3]]),
    "MultivariatePoisson": lambda: E.MultivariatePoisson([[1.0, 6.0], [5.0, 1.0]]),
    "MultivariateGaussian": lambda: E.MultivariateGaussian([[0.0, 1.0], [3.0, -1.0]], CORRELATED),
    "MultivariateGaussian, tied": lambda: E.MultivariateGaussian([[0.0, 1.0], [3.0, -1.0]], CORRELATED[0]),
    "Regression": lambda: E.Regression([0.0, 3.0], [[1.0, -2.0], [-1.0, 0.5]], [0.5, 1.0]),
    "Autoregressive": lambda: E.Autoregressive(
        [[0.0, 1.0], [2.0, -1.0]], np.linspace(-0.3, 0.4, 16).reshape(2, 2, 2, 2) * [1, -1], covariance=CORRELATED
    ),
    "GaussianMixture": lambda: E.GaussianMixture(
        [[0.3, 0.7], [0.5, 0.5]], [[-9.0, 0.0], [5.0, 12.0]], [[1.0, 0.5], [1.0, 2.0]]
    ),
    "Product": lambda: E.Product([E.Gamma([1.0, 10.0], [2.0, 3.0]), E.VonMises([2.5, 0.5], [1.0, 5.0])]),
    "WrappedCauchy": lambda: E.WrappedCauchy([0.0, 2.5], [0.4, 0.9]),
    "Weibull": lambda: E.Weibull([1.0, 10.0], [0.8, 3.0]),
    "Beta": lambda: E.Beta([0.2, 0.7], [3.0, 20.0]),
    "Binomial": lambda: E.Binomial([0.1, 0.6], trials=12),
    "ZeroInflated counts": lambda: E.ZeroInflated([0.4, 0.1], E.Poisson([2.0, 8.0])),
    "ZeroInflated lengths": lambda: E.ZeroInflated([0.4, 0.1], E.Exponential([2.0, 0.2])),
    "Linked Bernoulli": lambda: E.Linked(E.Bernoulli([0.3, 0.6]), {"probs": [[2.0, 0.0], [-0.5, 1.0]]}),
    "Linked Categorical": lambda: E.Linked(
        E.Categorical([[0.7, 0.3, 0.0], [0.1, 0.2, 0.7]]), {"probs": [[[0, 1.0, 0]], [[0, -1.0, 0.5]]]}, columns=[1]
    ),
    "Linked Gaussian": lambda: E.Linked(E.Gaussian([0.0, 3.0], 0.5), {"mean": [[1.0, -2.0], [-1.0, 0.5]]}),
    "Shared": lambda: E.Product([E.Shared(E.Gaussian([2.0], [1.5]), [0, 0]), E.Poisson([1.0, 8.0])]),
}


def sticky(emissions):
    return jh.HMM([0.5, 0.5], [[0.95, 0.05], [0.1, 0.9]], emissions)


def assert_trees_close(ours, theirs, **tolerances):
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(a, b, **tolerances)


def e_step(model, batch, backend="auto"):
    """Each sequence's log-likelihood and the batch's statistics, in a form that can be traced."""
    backend = Transformable(asked=backends.request(backend))
    lattice, dynamics = running.prepare(backend, model, batch)
    found, _ = backend.run(Backend.counts, lattice)
    return found.log_prob, steps.totals(model, batch, dynamics, found)
