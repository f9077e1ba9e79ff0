"""Files, signals, threads and the libraries that we lean on."""

import os
import signal
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxhmm as jh
from jaxhmm._utils import files, linear, progress, threads
from jaxhmm.emissions import probing
from tests.builders import FAMILIES, E, draw, sticky, two_levels

posix = pytest.mark.skipif(os.name != "posix", reason="needs /dev/fd and signals")


def python(program, **options):
    return subprocess.run([sys.executable, "-c", program], **options)


@posix
@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1", "link"])
def test_a_file_behind_standard_output_is_added_to(name, tmp_path):
    (tmp_path / "link").symlink_to("/dev/stdout")
    (log := tmp_path / "log").write_text("earlier\n")
    with log.open("a") as sink:
        program = f"from jaxhmm._utils import files\nwith files.atomic({name!r}) as x: x.write_text('later')"
        python(program, stdout=sink, cwd=tmp_path, check=True)
    assert log.read_text() == "earlier\nlater"


@posix
def test_a_signal_leaves_the_old_file_and_no_draft(tmp_path):
    (tmp_path / "result").write_text("old")
    program = """
import signal
from jaxhmm._utils import files
with files.atomic("result") as x, files.atomic("other") as y:
    x.write_text("new"), y.write_text("new"), signal.raise_signal(signal.SIGTERM)
"""
    assert python(program, cwd=tmp_path).returncode == -signal.SIGTERM
    assert {x.name: x.read_text() for x in tmp_path.iterdir()} == {"result": "old"}


def test_a_rename_waits_for_a_reader(tmp_path, monkeypatch):
    refusals, replace = [PermissionError("in use")] * 3, os.replace

    def busy(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    monkeypatch.setattr(os, "replace", busy)
    with files.atomic(tmp_path / "result") as draft:
        draft.write_text("new")
    assert (tmp_path / "result").read_text() == "new"


def test_every_flipped_bit_is_harmless_or_called_damage(tmp_path, rng):
    model, path = two_levels("hmm"), tmp_path / "model"
    jh.save(path, model)
    whole, refused = path.read_bytes(), 0
    directory = whole.index(b"PK\x01\x02")
    for index in [*range(64), *range(directory, len(whole)), *rng.integers(directory, size=100)]:
        path.write_bytes(whole[:index] + bytes([whole[index] ^ 1 << rng.integers(8)]) + whole[index + 1 :])
        try:
            assert eqx.tree_equal(jh.load(path), model)
        except ValueError as error:
            refused += 1
            assert "damaged" in str(error), index  # noqa: PT017
    assert refused > 200


def test_save_refuses_what_load_would(tmp_path):
    model = two_levels("hsmm")
    for broken in (
        eqx.tree_at(lambda x: x.emissions.variance, model, -jnp.ones(2)),
        jax.tree.map(jnp.ones_like, model),
    ):
        with pytest.raises(ValueError, match="was not written"):
            jh.save(tmp_path / "model", broken)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_damaged_entry_of_the_commands_cache_is_replaced(tmp_path):
    program = "from jaxhmm.cli import main; main.callback(); import jax; jax.jit(abs)(1.0)"
    settings = {k: v for k, v in os.environ.items() if "CACHE" not in k} | {"XDG_CACHE_HOME": str(tmp_path)}
    python(program, env=settings, check=True)
    (entry,) = (tmp_path / "jaxhmm").glob("jit_abs-*")
    entry.write_bytes(entry.read_bytes()[:50])
    assert b"Error reading" not in python(program, env=settings, check=True, capture_output=True).stderr
    assert entry.stat().st_size > 50


def test_progress_without_standard_error(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert list(progress.track("ab", 2, "letters")) == list(progress.track("ab", 2, "letters", True)) == ["a", "b"]


@pytest.mark.parametrize("name", ["disable_jit", "debug_nans", "enable_x64"])
def test_the_callers_settings_reach_the_workers(name):
    for value in (True, False):
        with getattr(jax, name)(value):
            assert list(threads.in_threads(lambda _: getattr(jax.config, f"jax_{name}"), range(3))) == [value] * 3


@pytest.mark.slow
def test_no_program_has_a_batched_call_to_lapack(rng):
    """Two of those at once can hang XLA's pool of threads. Those of `vmap` count too."""
    model = sticky(FAMILIES["Autoregressive"]())
    y = rng.normal(size=(3, 40, 2))
    text = jax.jit(jax.vmap(lambda y: jh.fit_online(model, y, backend="scan").model)).lower(y).as_text()
    text += jax.jit(jax.grad(lambda model: model.log_prob(y).sum())).lower(model).as_text()
    calls = [line for line in text.splitlines() if "@lapack" in line]
    assert calls
    assert all(line.split(" : (")[1].split(">")[0].count("x") == 2 for line in calls)

    class Own(E.MultivariateGaussian):
        def log_prob(self, y, inputs=None):
            return super().log_prob(y) + jnp.linalg.slogdet(self.covariance)[1][None]

    assert probing.calls_lapack(Own(np.zeros((1, 2)), np.eye(2)[None]), None)
    assert not probing.calls_lapack(model.emissions, None)


def test_the_derivatives_of_a_factorisation(rng):
    roots = rng.normal(size=(2, 3, 4, 4))
    matrices, change = roots @ roots.swapaxes(-1, -2) + np.eye(4)
    ours = jax.jit(lambda *x: jax.jvp(linear.cholesky, x[:1], x[1:])[1])(matrices, change)
    up, down = (np.linalg.cholesky(matrices + h * change) for h in (1e-7, -1e-7))
    np.testing.assert_allclose(ours, np.array([up - down, np.linalg.inv(up) - np.linalg.inv(down)]) / 2e-7, atol=1e-5)


@pytest.mark.parametrize("name", ["lookahead", "sophia"])
def test_optimisers_with_needs_of_their_own(name):
    optimizer = optax.lookahead(optax.adam(0.1), 3, 0.5) if name == "lookahead" else optax.contrib.sophia(0.05)
    y, start = draw(two_levels("hmm"), 200), two_levels("hmm", (1.0, 2.0))
    fit = jh.fit_gradient(start, y, optimizer=optimizer, max_iterations=150, frozen="initial")
    assert fit.log_probs.max() > jh.fit_em(start, y, frozen="initial").log_probs[-1] - 0.5
