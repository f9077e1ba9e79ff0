"""The package's layers, its imports and its public names."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import jaxhmm as jh

ROOT = Path(jh.__file__).parent
LAYERS = [
    ["__version__", "_utils"],
    ["engine"],
    ["backends"],
    ["inference"],
    ["constraints", "special"],
    ["parameters"],
    ["covariates", "frames", "precision", "scoring"],
    ["durations", "emissions", "transitions"],
    ["models"],
    ["fit"],
    ["schema"],
    ["plot", "sklearn", "store"],
    ["__init__"],  # it imports each name when it is first used, so the applications can use the public interface
    ["ion", "polya"],
    ["cli"],
    ["__main__"],
]


def test_imports_point_downward():
    level = {name: i for i, layer in enumerate(LAYERS) for name in layer}
    for path in set(ROOT.rglob("*.py")) - {ROOT / "__init__.py", ROOT / "engine/__init__.py"}:
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for top, *rest in ((prefix + alias.name).split(".") for alias in node.names):
                    other = (rest or ["__init__"])[0]
                    assert top != "jaxhmm" or other == own or level[other] < level[own], f"{path} imports {other}"


def test_the_core_needs_no_file_or_plot_library_and_changes_no_setting():
    program = """
import os, sys, jax
for name in ("Bio", "charset_normalizer", "click", "pyfaidx", "matplotlib", "neo", "pybigtools", "tqdm", "xopen"):
    sys.modules[name] = None
before = dict(jax.config.values), dict(os.environ)
import jaxhmm as jh
jh.fit_em, jh.HSMM, jh.save, jh.engine, jh.ion.idealize, jh.polya.load
assert before == (dict(jax.config.values), dict(os.environ))
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT.parent)


def test_help_does_not_wait_for_jax():
    program = "import sys; sys.modules['jax'] = None; from jaxhmm.cli import main; main()"
    for arguments, expected in [
        (["--version"], jh.__version__),
        (["polya", "scan", "-h"], "jaxhmm polya scan"),
        (["ion", "idealize", "-h"], "jaxhmm ion idealize"),
    ]:
        done = subprocess.run(
            [sys.executable, "-c", program, *arguments], check=True, cwd=ROOT.parent, capture_output=True, text=True
        )
        assert expected in done.stdout


def test_every_public_name_has_a_docstring():
    for module in (jh, jh.durations, jh.emissions, jh.engine, jh.ion, jh.online, jh.polya, jh.transitions):
        assert set(module.__all__) <= set(dir(module))  # which editors and the API reference go by
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value) or inspect.isfunction(value) or inspect.ismodule(value):
                assert value.__doc__, name
                assert not value.__doc__.startswith(f"{name}("), name
