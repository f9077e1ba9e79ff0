"""The manual's examples and the notebooks run, as a user would run them: in float32, beside a copy of examples/."""

import doctest
import inspect
import json
import re
import shutil
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxhmm as jh
from jaxhmm.sklearn import HMMEstimator

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
METHODS = [
    "log_prob",
    "posterior",
    "viterbi",
    "filter",
    "smooth",
    "forecast",
    "forecast_observations",
    "stationary_distribution",
    "reordered",
    "sample",
    "sample_path",
    "expected_counts",
    "residuals",
]


def blocks(path):
    if path.suffix == ".md":
        return re.findall(r"^```python\n(.*?)^```", path.read_text(), re.DOTALL | re.MULTILINE)
    return ["".join(cell["source"]) for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]


def case(path):
    return pytest.param(path, id=path.stem, marks=[pytest.mark.slow] if path.stem != "README" else [])


@pytest.mark.parametrize("path", [case(x) for x in (*filter(blocks, PAGES), *sorted(ROOT.glob("notebooks/*.ipynb")))])
@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
def test_examples_run(path, float32, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path if path.suffix == ".md" else tmp_path / "notebooks")
    plt.switch_backend("agg")
    names = {"__name__": "__main__"}
    for number, block in enumerate(blocks(path), 1):
        exec(compile(block, f"{path.name}, block {number}", "exec"), names)
        for figure in plt.get_fignums():
            plt.figure(figure).canvas.draw()
        plt.close("all")


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def public_callables():
    """Those of the library, but for result types and abstract bases, which users do not call."""
    modules = jh, jh.durations, jh.emissions, jh.engine, jh.online, jh.transitions
    values = [getattr(module, name) for module in modules for name in module.__all__]
    values += [getattr(jh.plot, name) for name in ("states", "posterior", "durations", "history")]
    values += [getattr(jh.HMM, name) for name in (*METHODS, "dynamics", "replace")] + [
        jh.store.extra,
        jh.Sequences.per_row,
        jh.emissions.Linked.at,
        jh.emissions.Linked.of,
        jh.emissions.ZeroInflated.of,
        jh.transitions.Logistic.of,
        HMMEstimator,
    ]
    made_for_users = jh.Fit, jh.Sequences, jh.Summary, jh.online.State, jh.transitions.Stationary
    return [
        x for x in values if callable(x) and not (inspect.isabstract(x) or hasattr(x, "_fields") or x in made_for_users)
    ]


def ion_callables():
    values = [getattr(jh.ion, name) for name in jh.ion.__all__]
    return [*filter(inspect.isfunction, values), jh.ion.Intervals, jh.ion.Levels]


def polya_callables():
    values = [getattr(jh.polya, name) for name in jh.polya.__all__]
    values += [getattr(jh.polya.plot, name) for name in ("track", "learned", "logo", "signal_profiles")]
    methods = "site_scores", "site_posteriors", "sites", "elements", "general", "posterior"
    return [x for x in values if not hasattr(x, "_fields")] + [getattr(jh.polya.SiteModel, name) for name in methods]


@pytest.mark.slow
@pytest.mark.parametrize("callables", [public_callables, ion_callables, polya_callables])
def test_every_public_callable_has_an_example_that_runs(callables, float32, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    runner = doctest.DocTestRunner()
    for value in callables():
        text, name = inspect.getdoc(value), value.__name__
        wanted = ["Args:"] if name == "save" else [] if inspect.isclass(value) else ["Args:", "Returns:"]
        assert all(heading in text for heading in [*wanted, "Example:"]), name
        example = doctest.DocTestParser().get_doctest(text, {"jax": jax, "np": np, "jh": jh}, name, name, 0)
        runner.run(example)
    plt.close("all")
    assert not runner.failures
