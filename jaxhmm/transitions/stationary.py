"""The start that transitions imply."""

from jaxhmm.parameters import Parameters


class Stationary(Parameters):
    """What a model holds for `initial="stationary"`."""

    def __repr__(self) -> str:
        return "'stationary'"
