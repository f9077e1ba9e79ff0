"""The API reference, which Sphinx generates from the docstrings: sphinx-build docs/api build/api"""

import re

from sphinx.application import Sphinx

import jaxhmm

project, release = "jaxhmm", jaxhmm.__version__
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "code"
add_module_names = False
autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings give shapes, which say more
napoleon_use_ivar = True


def tidy(app: Sphinx, what: str, name: str, value: object, options: object, lines: list[str]) -> None:
    """Leave out the types of attributes, and keep the star in a shape such as (N, *event) from starting italics."""
    lines[:] = [re.sub(r"\*(?=event)", r"\\*", line) for line in lines if not line.startswith(":vartype")]


def is_alias(app: Sphinx, what: str, name: str, value: object, skip: bool, options: object) -> bool | None:
    """A named tuple's own docstring describes its fields."""
    return (getattr(value, "__doc__", None) or "").startswith("Alias for field") or None


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", tidy, priority=600)  # after napoleon
    app.connect("autodoc-skip-member", is_alias)
