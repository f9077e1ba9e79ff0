"""`jaxhmm ion`."""

import click


@click.group()
def ion() -> None:
    """The ion commands."""
