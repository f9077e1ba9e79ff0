from pathlib import Path

import jax
import pytest
from click.testing import CliRunner

import jaxhmm as jh
from jaxhmm.cli import main


@pytest.fixture(autouse=True, scope="package")
def _release_programs():
    """These modules share their few programs, so the programs are kept until the last has run."""
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def excerpt_path():
    return Path(__file__).parents[2] / "examples/arabidopsis_excerpt.fa"


@pytest.fixture(scope="session")
def excerpt(excerpt_path):
    return "".join(excerpt_path.read_text().splitlines()[1:]).upper()


@pytest.fixture(scope="session")
def arabidopsis():
    return jh.polya.load("arabidopsis")


@pytest.fixture
def polya(tmp_path, tmp_path_factory, monkeypatch, float32):
    """Run `jaxhmm polya ...` in an empty folder. It gives standard output, or with `fails` the one-line message.

    Nothing else may reach standard error but one line that holds `note`.
    """
    monkeypatch.chdir(tmp_path)
    cache = str(tmp_path_factory.getbasetemp() / "cache")
    names = "XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR"
    runner = CliRunner(env={**dict.fromkeys(names, cache), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": None})

    def run(*arguments, stdin=None, fails=False, note=None):
        result = runner.invoke(main, ["polya", *map(str, arguments)], stdin, catch_exceptions=False)
        assert (result.exit_code != 0) == fails, result.stderr
        assert result.stderr.count("\n") == fails + bool(note), result.stderr
        assert (note or "") in result.stderr
        return result.stderr if fails else result.stdout

    run.runner = runner
    return run
