"""Saving and loading poly(A) models."""

import os
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxhmm._utils import checks
from jaxhmm._utils.files import PathLike, read_archive, write_archive
from jaxhmm.polya.locator import Locator
from jaxhmm.polya.model import SiteModel
from jaxhmm.polya.network import Network
from jaxhmm.polya.scorer import MAX_ORDER, Weights
from jaxhmm.polya.utr import EVIDENCE, UTR, Prior

KIND = "poly(A) model"
FOLDER = Path(__file__).with_name("models")
BUILT_IN = ("arabidopsis", "arabidopsis-neural", "maize")
_LAYERS = ("motifs", "layers", "biases", "readout")
_PRIORS = ("annotated", "bare")


def load(model: PathLike) -> SiteModel:
    """Read a poly(A) model.

    Args:
        model: "arabidopsis", "arabidopsis-neural" or "maize", or a file that `save` wrote.

    Returns:
        The model.

    Example:
        >>> jh.polya.load("maize")
        SiteModel(FUE NUE CE-L YA CE-R, order 3, threshold 4.08)
    """
    path = FOLDER / f"{model}.jaxhmm" if model in BUILT_IN else model
    if not os.path.exists(path):
        raise FileNotFoundError(f"the model {str(model)!r} is neither a file nor one of {', '.join(BUILT_IN)}")
    header, arrays = read_archive(path, KIND)
    try:
        names = tuple(header["names"])
        weights = Weights(
            arrays["background"],
            tuple(arrays[f"signal{m}"] for m in range(len(names))),
            arrays["spacers"],
            tuple(arrays[f"gap{m}"] for m in range(len(names) - 1)),
            _network(header, arrays) if "readout" in arrays else None,
            arrays.get("ending"),
        )
        _check(weights, arrays)
        anchor, seen = names.index(header["anchor"]), arrays.get("seen", np.zeros(0, np.uint32))
        utr = _utr(header["utr"], arrays) if "utr" in header else None
        locator = _locator(arrays) if "locator_motifs" in arrays else None
        return SiteModel(weights, names, anchor, float(header["threshold"]), header["provenance"], utr, seen, locator)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a complete {KIND}: {error}") from None


def save(model: SiteModel, path: PathLike) -> None:
    """Write a model with its threshold and provenance.

    Args:
        model: From `load`, `fit` or `calibrate`.
        path: The file. It is replaced whole or not at all.

    Example:
        >>> jh.polya.save(jh.polya.load("maize"), "copy.jaxhmm")
    """
    weights = model.weights
    arrays = {"background": weights.background, "spacers": weights.spacers}
    arrays |= {f"signal{m}": signal for m, signal in enumerate(weights.signals)}
    arrays |= {f"gap{m}": gap for m, gap in enumerate(weights.gaps)}
    arrays |= {name: getattr(weights.network, name) for name in _LAYERS if weights.network}
    header: dict[str, object] = {
        "names": model.names,
        "anchor": model.names[model.anchor],
        "threshold": model.threshold,
    }
    header |= {"dilations": weights.network.dilations} if weights.network else {}
    arrays |= {"seen": model.seen} | ({} if weights.ending is None else {"ending": weights.ending})
    if model.locator:
        arrays |= {f"locator_{name}": layer for name, layer in model.locator._asdict().items()}
    if model.utr:
        described: dict[str, object] = {"reach": model.utr.reach}
        header["utr"] = described
        for name in _PRIORS:
            prior = getattr(model.utr, name)
            described[name] = {"intron": prior.intron, "ends": len(prior.ends)}
            arrays |= {f"{name}_trust": prior.trust, f"{name}_length": prior.length}
            arrays |= {f"{name}_end{k}": table for k, table in enumerate(prior.ends)}
    write_archive(path, KIND, {**header, "provenance": dict(model.provenance)}, arrays)


def _network(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Network:
    dilations = checks.integers("dilations", header["dilations"])
    checks.shape("dilations", dilations, (len(arrays["layers"]),))
    return Network(**{name: jnp.asarray(arrays[name]) for name in _LAYERS}, dilations=dilations)


def _locator(arrays: dict[str, np.ndarray]) -> Locator:
    for name, layer in Locator.initial(np.random.default_rng(0))._asdict().items():
        checks.shape(f"locator_{name}", arrays[f"locator_{name}"], layer.shape)
    return Locator(*(arrays[f"locator_{name}"] for name in Locator._fields))


def _utr(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> UTR:
    priors = []
    for name in _PRIORS:
        trust, length = arrays[f"{name}_trust"], arrays[f"{name}_length"]
        ends = tuple(arrays[f"{name}_end{k}"] for k in range(header[name]["ends"]))
        checks.shape(f"{name}_trust", trust, (EVIDENCE,))
        if any(table.ndim != 2 or len(table) != 2 or np.any(np.diff(table[0]) <= 0) for table in (length, *ends)):
            raise ValueError(f"the tables of {name} must be increasing distances with their values")
        priors.append(Prior(trust, float(header[name]["intron"]), length, ends))
    return UTR(int(header["reach"]), *priors)


def _check(weights: Weights, arrays: dict[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        if not np.all(array < np.inf if name.startswith("gap") else np.isfinite(array)):
            raise ValueError(f"{name} is not finite")
    shapes = {weights.background.shape, *(table.shape[1:] for table in (*weights.signals, weights.spacers))}
    if shapes != {(4 ** min(weights.order, MAX_ORDER), 4)} or len(weights.spacers) != len(weights.gaps):
        raise ValueError("the shapes of its tables disagree")
