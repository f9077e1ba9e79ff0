"""`python -m jaxhmm` is the `jaxhmm` command."""

from jaxhmm.cli import main

main(prog_name="jaxhmm")
