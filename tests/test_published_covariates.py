"""Published fits that need covariates, composed families or tied parameters."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxhmm as jh
from jaxhmm.emissions import Bernoulli, Gamma, Gaussian, Regression, VonMises, ZeroInflated
from jaxhmm.transitions import Logistic

KEY = jax.random.key(0)


@pytest.mark.slow
def test_elk(data_folder):
    """In the published model, the move into a step depends on that step's covariate. So they are shifted by one."""
    table = pd.read_csv(data_folder / "classic/elk.csv")
    table["water"] = (table.dist_water - table.dist_water.mean()) / table.dist_water.std()
    tracks = [track for _, track in table.groupby("ID")]
    y, inputs = [x[["step", "angle"]] for x in tracks], [x.water.shift(-1, fill_value=0) for x in tracks]
    families = [ZeroInflated.of(Gamma), VonMises]
    starts = jh.initialize(KEY, y, inputs=inputs, states=2, emissions=families, transitions=Logistic)
    fit = jh.fit_em(starts, y, inputs=inputs)

    (steps, angles), moves = fit.model.emissions.parts, fit.model.transitions
    assert fit.log_probs[-1] == pytest.approx(-1884.747, abs=2e-3)
    np.testing.assert_allclose(steps.family.mean, [0.355, 3.364], rtol=0.02)
    np.testing.assert_allclose(steps.zero, [0.002, 0], atol=5e-4)
    np.testing.assert_allclose(angles.concentration, [0.600, 0.228], atol=0.01)
    np.testing.assert_allclose(moves.coefficients[[0, 1], [1, 0], 0], [-0.360, 1.078], atol=0.1)


def test_speed(data_folder):
    table = pd.read_csv(data_folder / "classic/speed.csv")
    y, both = table.rt, np.column_stack([table.rt, table["corr"] == "cor"])
    pay = (table.Pacc - table.Pacc.mean()) / table.Pacc.std()
    plain = jh.fit_em(jh.initialize(KEY, y, states=2), y)
    driven = jh.fit_em(jh.initialize(KEY, y, inputs=pay, states=2, transitions=Logistic), y, inputs=pay)
    start = jh.initialize(KEY, both, inputs=pay, states=2, emissions=[Gaussian, Bernoulli], transitions=Logistic)
    joint = jh.fit_em(start, both, inputs=pay)

    assert plain.log_probs[-1] == pytest.approx(-88.73, abs=0.005)
    assert driven.log_probs[-1] == pytest.approx(-44.2, abs=0.05)
    assert joint.log_probs[-1] == pytest.approx(-255.5, abs=0.05)


@pytest.mark.slow
def test_hamilton(data_folder):
    """A state is the last five regimes, the newest first. The inputs are the last four observations."""
    windows = np.lib.stride_tricks.sliding_window_view(np.loadtxt(data_folder / "classic/gnp_growth.txt"), 5)[:, ::-1]
    regimes = np.array(list(itertools.product([0, 1], repeat=5)))
    follows = (regimes[:, None, :4] == regimes[None, :, 1:]).all(-1)

    def build(p):
        moves = jax.nn.softmax(jnp.diag(p["stay"]))[regimes[:, :1], regimes[:, :1].T]
        intercept = p["mean"][regimes] @ jnp.append(1.0, -p["ar"])
        emissions = Regression(intercept, jnp.tile(p["ar"], (32, 1)), jnp.exp(p["log_variance"]))
        return jh.HMM("stationary", jnp.where(follows, moves, 0), emissions)

    start = {"stay": np.ones(2), "mean": np.array([-0.5, 1.0]), "ar": np.zeros(4), "log_variance": np.array(0.0)}
    fit = jh.fit_gradient(start, windows[:, 0], inputs=windows[:, 1:], build=build)

    assert fit.log_probs.max() == pytest.approx(-181.26339, abs=1e-4)
    assert fit.num_parameters == 9
