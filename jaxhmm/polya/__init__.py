"""Poly(A) sites in DNA, by the generalized HMM of PASS (Ji et al. 2007, BMC Bioinformatics 8:43)."""

import importlib
from types import ModuleType

from jaxhmm.polya.annotation import GeneSite, annotate
from jaxhmm.polya.calibration import calibrate
from jaxhmm.polya.evaluation import as_table, evaluate
from jaxhmm.polya.examples import Examples, from_fasta, from_genome
from jaxhmm.polya.fitting import fit
from jaxhmm.polya.formats.bed import read_bed
from jaxhmm.polya.formats.genome import read_genome
from jaxhmm.polya.formats.gff import read_genes
from jaxhmm.polya.formats.sequences import Record, read_records
from jaxhmm.polya.model import Element, SiteModel
from jaxhmm.polya.peak_scores import score_peaks
from jaxhmm.polya.scanning import Site, scan
from jaxhmm.polya.store import load, save
from jaxhmm.polya.topology import Topology

__all__ = [
    "Element",
    "Examples",
    "GeneSite",
    "Record",
    "Site",
    "SiteModel",
    "Topology",
    "annotate",
    "as_table",
    "calibrate",
    "evaluate",
    "fit",
    "from_fasta",
    "from_genome",
    "load",
    "read_bed",
    "read_genes",
    "read_genome",
    "read_records",
    "save",
    "scan",
    "score_peaks",
]


def __getattr__(name: str) -> ModuleType:
    if name == "plot":  # imported on first use, since it loads matplotlib
        return importlib.import_module("jaxhmm.polya.plot")
    raise AttributeError(f"module 'jaxhmm.polya' has no attribute {name!r}")
