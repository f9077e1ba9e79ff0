"""Single-channel analysis, from a raw recording to rate constants."""

from jaxhmm.ion.emission import Levels, previous
from jaxhmm.ion.events import Events
from jaxhmm.ion.idealization import Idealization, idealize
from jaxhmm.ion.kinetics import Rates
from jaxhmm.ion.simulation import Simulation, simulate

__all__ = ["Events", "Idealization", "Levels", "Rates", "Simulation", "idealize", "previous", "simulate"]
