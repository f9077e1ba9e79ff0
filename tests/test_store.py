"""Saved files."""

import json
import zipfile
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

import jaxhmm as jh
from tests.builders import FAMILIES, assert_trees_close, sticky, two_levels

D = jh.durations
KEPT = Path(__file__).parent / "data/version_1"
NEWER = "Beta", "Binomial", "Linked", "Weibull", "WrappedCauchy", "ZeroInflated"  # than version 1


def models(without=()):
    """Between them, these hold every type of family, but for the emissions whose names start with one of `without`."""
    parts = [D.Fixed([2]), D.Uniform([0], [3]), D.Geometric([0.5]), D.Table([[0, 1]]), D.Poisson([1.0], 5)]
    parts += [
        D.NegativeBinomial([1.0], [2.0], 5),
        D.Gamma([2.0], [3.0], 5),
        D.Tailed(D.LogNormal([1.0], [1.0], 5), [0.5]),
    ]
    logistic = jh.transitions.Logistic(np.zeros((8, 8)), np.ones((8, 8, 1)), ~np.eye(8, dtype=bool))
    semi = jh.HSMM(
        np.eye(8)[0], logistic, D.Mixed(parts), jh.emissions.Poisson(np.arange(8)), np.ones(8), censored=False
    )
    plain = [sticky(FAMILIES[name]()) for name in FAMILIES if name in ("Autoregressive", "MarkovChain")]
    rest = [FAMILIES[name]() for name in FAMILIES if not name.startswith(("Autoregressive", "MarkovChain", *without))]
    return [semi, *plain, jh.HMM("stationary", np.eye(2)[::-1], jh.emissions.Product(rest))]


def streams():
    return [
        jh.online.init(two_levels("hmm"), average="parameters"),
        jh.online.init(two_levels("hsmm"), average="parameters"),
        jh.online.init(two_levels("hmm"), average="parameters", block=16),
    ]


def test_models_come_back_equal(tmp_path):
    for model in models():
        jh.save(tmp_path / "model", model, extra={"note": "=1+1"})
        assert eqx.tree_equal(jh.load(tmp_path / "model"), model)
    assert jh.store.extra(tmp_path / "model") == {"note": "=1+1"}
    assert [x.name for x in tmp_path.iterdir()] == ["model"]


def test_version_1_models_still_open():
    for i, model in enumerate(models(without=NEWER)):
        assert eqx.tree_equal(jh.load(KEPT / f"model_{i}.jaxhmm"), model)


def test_version_1_streams_go_on_as_if_never_stopped():
    y = 3 * np.sin(np.arange(80)) ** 2
    for i, state in enumerate(streams()):
        expected = jh.online.update(jh.online.update(state, y[:40])[0], y[40:])[0]
        resumed = jh.online.update(jh.load(KEPT / f"stream_{i}.jaxhmm"), y[40:])[0]
        assert_trees_close(resumed.model, expected.model, rtol=1e-9)
    with jax.enable_x64(False):  # a float64 stream goes on in float64 all the same
        assert_trees_close(
            jh.online.update(jh.load(KEPT / "stream_2.jaxhmm"), y[40:])[0].model, expected.model, rtol=1e-9
        )


def test_functions_come_from_a_value_of_the_same_structure(tmp_path):
    state = jh.online.init(two_levels("hmm"), step_sizes=np.reciprocal)
    jh.save(tmp_path / "state", state)
    with pytest.raises(ValueError, match=r"step_sizes was a ufunc.*like="):
        jh.load(tmp_path / "state")
    assert jh.load(tmp_path / "state", like=state).schedule.step_sizes is np.reciprocal


def test_bad_files(tmp_path):
    path = tmp_path / "model"
    jh.save(path, two_levels("hmm"))
    whole = path.read_bytes()

    def edited(change):
        with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "edited", "w") as target:
            for name in source.namelist():
                data = source.read(name)
                target.writestr(name, json.dumps(change(json.loads(data))) if name == "header.json" else data)
        return (tmp_path / "edited").read_bytes()

    np.savez(tmp_path / "foreign.npz", x=1)
    for content, message in [
        (whole[: len(whole) // 2], "truncated or damaged"),
        (whole.replace(np.float64(0.8).tobytes(), np.float64(0.9).tobytes()), "truncated or damaged"),
        (b"", "not a jaxhmm file"),
        ((tmp_path / "foreign.npz").read_bytes(), "not a jaxhmm file"),
        (edited(lambda header: header | {"version": 99}), "version 99, newer"),
        (edited(lambda header: header | {"value": {"array": "absent"}}), "damaged"),
    ]:
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(ValueError, match=message):
            jh.load(tmp_path / "bad")


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    jh.save(tmp_path / "model", two_levels("hmm"))

    def fail(*_, **__):
        raise OSError("the disk is full")

    monkeypatch.setattr(np.lib.format, "write_array", fail)
    with pytest.raises(OSError, match="full"):
        jh.save(tmp_path / "model", two_levels("hsmm"))
    assert eqx.tree_equal(jh.load(tmp_path / "model"), two_levels("hmm"))
    assert len(list(tmp_path.iterdir())) == 1
