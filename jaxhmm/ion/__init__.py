"""Single-channel analysis, from a raw recording to rate constants."""

from jaxhmm.ion.emission import Levels, previous
from jaxhmm.ion.events import Events
from jaxhmm.ion.formats import Recording, read, stream
from jaxhmm.ion.formats.intervals import read_intervals
from jaxhmm.ion.idealization import idealize
from jaxhmm.ion.kinetics.bursts import Bursts
from jaxhmm.ion.kinetics.components import Components
from jaxhmm.ion.kinetics.records import fit_rates
from jaxhmm.ion.kinetics.result import Rates, RecordFit
from jaxhmm.ion.kinetics.visits import Intervals
from jaxhmm.ion.report import summary, write
from jaxhmm.ion.result import Idealization, Jump, Stretch
from jaxhmm.ion.simulation import Simulation, simulate
from jaxhmm.ion.tracker import Tracker
from jaxhmm.ion.tracking import track

__all__ = [
    "Bursts",
    "Components",
    "Events",
    "Idealization",
    "Intervals",
    "Jump",
    "Levels",
    "Rates",
    "RecordFit",
    "Recording",
    "Simulation",
    "Stretch",
    "Tracker",
    "fit_rates",
    "idealize",
    "previous",
    "read",
    "read_intervals",
    "simulate",
    "stream",
    "summary",
    "track",
    "write",
]
