"""Families of emissions: the distribution of an observation given the state."""

from jaxhmm.emissions.base import Emission, weighted_sum
from jaxhmm.emissions.categorical import Bernoulli, Categorical, MarkovChain
from jaxhmm.emissions.coordinatewise import DiagonalGaussian, MultivariateBernoulli, MultivariatePoisson
from jaxhmm.emissions.counts import NegativeBinomial, Poisson
from jaxhmm.emissions.gamma import Exponential, Gamma
from jaxhmm.emissions.gaussian import Gaussian, LogNormal, StudentT
from jaxhmm.emissions.multinomial import Multinomial
from jaxhmm.emissions.multivariate import MultivariateGaussian
from jaxhmm.emissions.nested import GaussianMixture, Mixture, Shared
from jaxhmm.emissions.product import Product
from jaxhmm.emissions.regression import Autoregressive, Regression
from jaxhmm.emissions.von_mises import VonMises

__all__ = [
    "Autoregressive",
    "Bernoulli",
    "Categorical",
    "DiagonalGaussian",
    "Emission",
    "Exponential",
    "Gamma",
    "Gaussian",
    "GaussianMixture",
    "LogNormal",
    "MarkovChain",
    "Mixture",
    "Multinomial",
    "MultivariateBernoulli",
    "MultivariateGaussian",
    "MultivariatePoisson",
    "NegativeBinomial",
    "Poisson",
    "Product",
    "Regression",
    "Shared",
    "StudentT",
    "VonMises",
    "weighted_sum",
]
