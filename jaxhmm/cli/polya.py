"""`jaxhmm polya`."""

import click


@click.group()
def polya() -> None:
    """The polya commands."""
