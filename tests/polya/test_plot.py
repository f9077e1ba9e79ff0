import itertools
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxhmm as jh
from tests.polya.builders import reverse_complement, small_model


@pytest.fixture(autouse=True)
def _no_window():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def test_a_track_shows_the_scores_and_sites_of_its_strand(arabidopsis, excerpt, float32):
    curve, _, marks = jh.polya.plot.track(arabidopsis, excerpt, 47000, 48000, strand="-").axes[0].lines
    sense = [reverse_complement(excerpt)]
    (scores,), (sites,) = arabidopsis.site_scores(sense), arabidopsis.sites(sense)
    np.testing.assert_array_equal(curve.get_xydata(), np.c_[47999 - np.arange(1000), scores[:1000]])
    assert 47483 in marks.get_xdata()  # where AT1G01090 is cleaved
    np.testing.assert_array_equal(marks.get_xdata(), 47999 - sites[sites < 1000])


def test_a_logo_has_each_signals_marginal_probabilities(rng):
    model = small_model(rng, 1)
    lead = np.linalg.matrix_power(np.exp(model.weights.background), 200)[0]
    tables = np.exp(model.weights.signals[0])
    expected = list(itertools.accumulate(tables, np.matmul, initial=lead))[1:]
    np.testing.assert_allclose(jh.polya.plot.signal_profiles(model)[0], expected)
    letters = jh.polya.plot.logo(np.array([[0.5, 0, 0, 0.5]])).patches
    assert max(x.get_path().get_extents().y1 for x in letters) == pytest.approx(1)  # bit


def test_the_command_draws_a_model_and_a_record(polya, excerpt_path):
    polya("plot", "-o", "model.svg")
    assert "FUE to NUE" in Path("model.svg").read_text()
    polya("plot", excerpt_path, "--start", 100, "--end", 600, "-o", "track.svg")
    assert "called site" in Path("track.svg").read_text()
    assert "no record named 'x'" in polya("plot", excerpt_path, "--record", "x", "-o", "x.png", fails=True)
    assert "not 0 to 50000" in polya("plot", excerpt_path, "--end", 50000, "-o", "x.png", fails=True)
