"""From labelled windows to a model."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

import jaxhmm
from jaxhmm.polya.batches import SITES
from jaxhmm.polya.discriminative import fit_discriminative
from jaxhmm.polya.evaluation import evaluate, find_ending, find_threshold
from jaxhmm.polya.examples import SITE, Examples, fingerprint, split
from jaxhmm.polya.generative import fit_generative
from jaxhmm.polya.locator import fit_locator
from jaxhmm.polya.model import SiteModel
from jaxhmm.polya.network import Network
from jaxhmm.polya.topology import Topology

EPOCHS, NETWORK_EPOCHS = 4, 20
LOCATOR_STEPS = 2  # for each step of the chain
CHANNELS, DILATIONS = 32, (3, 9, 27, 81, 4)
FEWEST_SITES = 50


def fit(
    sets: Sequence[Examples],
    topology: Topology | None = None,
    *,
    neural: bool = False,
    iterations: int = 5,
    epochs: float | None = None,
    stress: str | None = None,
    holdout: float = 0.1,
    seed: int = 0,
    credit: str = "",
) -> SiteModel:
    r"""Fit by EM and then by gradient, and set the threshold, and the scores at a record's end, on held-out sites.

    Args:
        sets: From `from_genome` or `from_fasta`.
        topology: By default the 11 states of PASS.
        neural: Whether a convolutional network is trained with the chain, and adds to its scores. A second one,
            which only `annotate` uses, is then trained too.
        iterations: Of EM.
        epochs: Passes of gradient training over the sites; 4 by default, or 20 if `neural`. 0 keeps EM's model.
        stress: A kind of control that counts three times as much as each other kind in gradient training.
        holdout: The share of genes and regions kept out of fitting.
        seed: Of the batches and of the network's start. The held-out windows do not depend on it.
        credit: Whose data these are, to be kept with the model.

    Returns:
        A model whose `provenance["held_out"]` holds the rows of `evaluate`.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> with open("windows.fa", "w") as file:
        ...     for i in range(100):
        ...         a, b, c = ("".join(rng.choice(list("ACGT"), n)) for n in (40, 15, 20))
        ...         print(f">gene{i}", f"{a}AATAAA{b}CA{c}", sep="\n", file=file)
        >>> topology = jh.polya.Topology("PAS=AATAAA,YA=2", gaps="30", order=0)
        >>> model = jh.polya.fit(jh.polya.from_fasta("windows.fa", at=62), topology, epochs=0)
        >>> model.provenance["held_out"][0]["within_10"]
        1.0
    """
    topology = topology or Topology()
    epochs = (NETWORK_EPOCHS if neural else EPOCHS) if epochs is None else epochs
    if not 0 < holdout < 1:
        raise ValueError(f"holdout must be above 0 and below 1, got {holdout}")
    if iterations < 0 or not 0 <= epochs < math.inf:
        raise ValueError(f"iterations and epochs must be finite and at least 0, got {iterations} and {epochs}")
    if _count(sets) < FEWEST_SITES:
        raise ValueError(f"fitting needs at least {FEWEST_SITES} sites, got {_count(sets)}")
    training, held = split(sets, holdout)
    if stress is not None and stress not in (kinds := sorted({x.kind for x in training} - {SITE})):
        raise ValueError(f"stress must be a kind of control ({', '.join(kinds) or 'there is none'}), got {stress!r}")
    if not _count(training) or not _count(held):
        raise ValueError(
            f"holding out {holdout:g} of the genes and regions leaves {_count(training)} sites to fit and "
            f"{_count(held)} to grade; sites that share a name or lie within 1 kb stay together"
        )

    rng, anchor = np.random.default_rng(seed), topology.anchor_index
    sites = np.concatenate([x.codes for x in training if x.kind == SITE])
    controls = [x.codes for x in training if x.kind != SITE]
    with jax.enable_x64(False):
        weights = fit_generative(
            topology, sites, [sites[: max(map(len, controls), default=None)], *controls], iterations
        )
        if neural:
            weights = weights._replace(network=Network.initial(rng, len(weights.signals), CHANNELS, DILATIONS))
        if steps := math.ceil(epochs * len(sites) / SITES):
            weights = fit_discriminative(weights, anchor, training, steps, stress, rng)
        locator = fit_locator(training, LOCATOR_STEPS * steps, seed) if neural and steps else None
    seen = np.unique(np.array([fingerprint(codes) for codes in sites], np.uint32))
    model = SiteModel(jax.device_get(weights), tuple(topology.motifs), anchor, seen=seen, locator=locator)
    model = dataclasses.replace(model, threshold=find_threshold(model, held))
    model = dataclasses.replace(model, weights=model.weights._replace(ending=find_ending(model, held)))
    settings = {
        "neural": neural,
        "iterations": iterations,
        "epochs": epochs,
        "stress": stress,
        "holdout": holdout,
        "seed": seed,
    }
    provenance = {
        "credit": credit,
        "jaxhmm": jaxhmm.__version__,
        "settings": dataclasses.asdict(topology) | settings,
        "fitted_on": [{"source": x.source, "kind": x.kind, "windows": len(x.codes)} for x in training],
        "held_out": evaluate(model, held),
    }
    return dataclasses.replace(model, provenance=provenance)


def _count(sets: Sequence[Examples]) -> int:
    return sum(len(x.codes) for x in sets if x.kind == SITE)
