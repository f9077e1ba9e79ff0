"""Single-channel analysis, from a raw recording to rate constants."""

from jaxhmm.ion.emission import Levels, previous
from jaxhmm.ion.events import Events
from jaxhmm.ion.formats import Recording, read, stream
from jaxhmm.ion.idealization import idealize
from jaxhmm.ion.kinetics import Rates
from jaxhmm.ion.report import summary, write
from jaxhmm.ion.result import Idealization, Jump, Stretch
from jaxhmm.ion.simulation import Simulation, simulate
from jaxhmm.ion.tracker import Tracker
from jaxhmm.ion.tracking import track

__all__ = [
    "Events",
    "Idealization",
    "Jump",
    "Levels",
    "Rates",
    "Recording",
    "Simulation",
    "Stretch",
    "Tracker",
    "idealize",
    "previous",
    "read",
    "simulate",
    "stream",
    "summary",
    "track",
    "write",
]
