"""The programs of docs/published.md, whose fits need covariates, composed families or tied parameters."""

import re
from pathlib import Path

import numpy as np
import pytest

PAGE = (Path(__file__).parents[1] / "docs/published.md").read_text()

pytestmark = pytest.mark.slow


@pytest.fixture
def run(data_folder, monkeypatch):
    """Gives the names that the program for a data file leaves."""
    monkeypatch.chdir(data_folder / "classic")

    def run(file):
        (program,) = (x for x in re.findall(r"^```py\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE) if file in x)
        assert len(list(filter(None, program.splitlines()))) <= 15
        exec(program, names := {})
        return names

    return run


def test_elk(run, float32):
    fit = run("elk.csv")["fit"]
    (steps, angles), moves = fit.model.emissions.parts, fit.model.transitions
    assert fit.log_probs[-1] == pytest.approx(-1884.747, abs=2e-3)
    np.testing.assert_allclose(steps.family.mean, [0.355, 3.364], rtol=0.02)
    np.testing.assert_allclose(steps.zero, [0.002, 0], atol=5e-4)
    np.testing.assert_allclose(angles.mean, [-2.996, 0.125], atol=0.02)
    np.testing.assert_allclose(angles.concentration, [0.600, 0.228], atol=0.01)
    np.testing.assert_allclose(moves.coefficients[[0, 1], [1, 0], 0], [-0.360, 1.078], atol=0.1)


def test_speed(run, float32):
    fits = run("speed.csv")
    assert fits["plain"].log_probs[-1] == pytest.approx(-88.73, abs=0.005)
    assert fits["paid"].log_probs[-1] == pytest.approx(-44.2, abs=0.05)
    assert fits["joint"].log_probs[-1] == pytest.approx(-255.5, abs=0.05)


def test_hamilton(run, float32):
    fit = run("gnp_growth.txt")["fit"]
    assert fit.log_probs.max() == pytest.approx(-181.26339, abs=1e-4)
    assert fit.num_parameters == 9
