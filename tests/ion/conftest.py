import jax
import numpy as np
import pytest

from jaxhmm import ion

LENGTH, RATE = 2**14, 1e4  # one length, so that the tests share their compiled programs
TWO_STATES = [[0, 200], [400, 0]]
FLAT = {"drift": False, "hum": False}  # quicker, for tests that are not about the baseline


@pytest.fixture(scope="package", autouse=True)
def default_precision():
    with jax.enable_x64(False):
        yield


@pytest.fixture(scope="package", autouse=True)
def _release_programs():
    """In place of the suite's, which releases the programs after each module: these modules need the same ones."""
    yield
    jax.clear_caches()


def simulate(rates=TWO_STATES, *arguments, length=LENGTH, **options):
    return ion.simulate(length, RATE, rates, *arguments, **options)


def accuracy(path, truth):
    """That of the worst level, as F1."""
    path = np.asarray(path)
    return min(2 * np.sum((truth == k) & (path == k)) / (np.sum(truth == k) + np.sum(path == k)) for k in set(truth))


@pytest.fixture(scope="package")
def untidy(default_precision):
    """A filtered recording with drift and hum, and its idealisation."""
    made = simulate(noise=0.12, cutoff=2000, drift=0.6, hum=0.4, mains=60)
    return made, ion.idealize(made.current, RATE)
