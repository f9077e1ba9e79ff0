"""Poly(A) sites in DNA, by the generalized HMM of PASS (Ji et al. 2007, BMC Bioinformatics 8:43)."""

import importlib
from types import ModuleType

from jaxhmm.polya.evaluation import as_table, evaluate
from jaxhmm.polya.examples import Examples, from_fasta, from_genome
from jaxhmm.polya.fitting import fit
from jaxhmm.polya.model import Element, SiteModel
from jaxhmm.polya.readers import Record, read_bed, read_records
from jaxhmm.polya.scanning import Site, scan
from jaxhmm.polya.store import load, save
from jaxhmm.polya.topology import Topology

__all__ = [
    "Element",
    "Examples",
    "Record",
    "Site",
    "SiteModel",
    "Topology",
    "as_table",
    "evaluate",
    "fit",
    "from_fasta",
    "from_genome",
    "load",
    "read_bed",
    "read_records",
    "save",
    "scan",
]


def __getattr__(name: str) -> ModuleType:
    if name == "plot":  # imported on first use, since it loads matplotlib
        return importlib.import_module("jaxhmm.polya.plot")
    raise AttributeError(f"module 'jaxhmm.polya' has no attribute {name!r}")
