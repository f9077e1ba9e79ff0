from jaxhmm import durations, emissions, engine
from jaxhmm.models import HMM, HSMM, pad
