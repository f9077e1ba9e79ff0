"""Families of emissions: the distribution of an observation given the state."""

from jaxhmm.emissions.angles import VonMises, WrappedCauchy
from jaxhmm.emissions.base import Emission, weighted_sum
from jaxhmm.emissions.beta import Beta
from jaxhmm.emissions.categorical import Bernoulli, Categorical, MarkovChain
from jaxhmm.emissions.coordinatewise import DiagonalGaussian, MultivariateBernoulli, MultivariatePoisson
from jaxhmm.emissions.counts import Binomial, NegativeBinomial, Poisson
from jaxhmm.emissions.gamma import Exponential, Gamma
from jaxhmm.emissions.gaussian import Gaussian, LogNormal, StudentT
from jaxhmm.emissions.inflated import ZeroInflated
from jaxhmm.emissions.linked import Linked
from jaxhmm.emissions.multinomial import Multinomial
from jaxhmm.emissions.multivariate import MultivariateGaussian
from jaxhmm.emissions.nested import GaussianMixture, Mixture, Shared
from jaxhmm.emissions.newton import Newton
from jaxhmm.emissions.product import Product
from jaxhmm.emissions.regression import Autoregressive, Regression
from jaxhmm.emissions.weibull import Weibull

__all__ = [
    "Autoregressive",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "DiagonalGaussian",
    "Emission",
    "Exponential",
    "Gamma",
    "Gaussian",
    "GaussianMixture",
    "Linked",
    "LogNormal",
    "MarkovChain",
    "Mixture",
    "Multinomial",
    "MultivariateBernoulli",
    "MultivariateGaussian",
    "MultivariatePoisson",
    "NegativeBinomial",
    "Newton",
    "Poisson",
    "Product",
    "Regression",
    "Shared",
    "StudentT",
    "VonMises",
    "Weibull",
    "WrappedCauchy",
    "ZeroInflated",
    "weighted_sum",
]
