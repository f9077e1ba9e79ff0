"""Saving and loading models and the states of streams. Nothing is pickled, and loading runs no code from the file."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxhmm import checks, durations, emissions, files, parameters, transitions
from jaxhmm.files import PathLike
from jaxhmm.fit.online import blocks, processes, stream
from jaxhmm.fit.online.learner import Learner
from jaxhmm.fit.online.schedule import Clock, Plan, Schedule
from jaxhmm.fit.online.state import State
from jaxhmm.frames import Frame
from jaxhmm.models import HMM, HSMM, FilterState, Model, sharding
from jaxhmm.models.data import Batch

KINDS = {"model": Model, "stream": State, "filter": FilterState}
# These names, and the names of each type's fields, are part of the format.
TYPES: dict[str, Any] = {
    **{kind.__name__: kind for kind in (HMM, HSMM, FilterState)},
    **{
        f"online.{kind.__name__}": kind for kind in (State, Learner, Clock, Plan, Schedule, Frame, Batch, blocks.Blocks)
    },
    **{f"online.{kind.__name__}": kind for kind in (stream.Stream, stream.Sums, stream.Summary, processes.SemiMarkov)},
    **{
        f"{module.__name__.removeprefix('jaxhmm.')}.{name}": getattr(module, name)
        for module in (durations, emissions, transitions)
        for name in module.__all__
        if isinstance(getattr(module, name), type)
    },
}
NAMES = {kind: name for name, kind in TYPES.items()}


def save(path: PathLike, value: Model | State | FilterState, *, extra: Mapping[str, Any] | None = None) -> None:
    """Write a model, a state of online EM or a filter's state. The file is replaced whole or not at all.

    `extra` is anything that JSON can hold. `jaxhmm.store.extra` reads it back.
    """
    kind = next((name for name, base in KINDS.items() if isinstance(value, base)), None)
    if kind is None:
        hint = "; pass its .model" if hasattr(value, "model") else ""
        raise TypeError(f"save takes a model, an online.State or a FilterState, got {type(value).__name__}{hint}")
    arrays: dict[str, np.ndarray] = {}
    header = {"value": _encode(sharding.to_host(value), "value", arrays), "extra": json.loads(json.dumps(extra or {}))}
    files.write_archive(path, kind, header, arrays)


def load(path: PathLike, *, types: Iterable[type] = (), like: Any = None) -> Any:
    """What `save` wrote.

    Args:
        types: The classes of any families of your own.
        like: A value of the same structure, from which to take those classes and what no file can hold: functions,
            such as a network's activations or a stream's `step_sizes`.
    """
    header, arrays = files.read_archive(path, *KINDS)
    floats = [x for name, x in arrays.items() if x.dtype.kind == "f" and not name.startswith("value.schedule")]
    if header["kind"] != "model" and any(x.dtype != checks.float_type(x) for x in floats):
        raise ValueError(f"{path} holds a float64 {header['kind']}, which needs jax_enable_x64 to go on exactly")
    known = TYPES | {f"user.{kind.__name__}": kind for kind in types}
    try:
        value = _Decoder(known, arrays).decode(header["value"], "value", like)
        if not isinstance(value, KINDS[header["kind"]]):
            raise TypeError(f"it does not hold a {header['kind']}")
        if isinstance(value, Model) and not value.stacked:
            _check(value)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    return value


def extra(path: PathLike) -> dict[str, Any]:
    """The `extra` that was saved with a value."""
    return files.read_archive(path, *KINDS)[0].get("extra", {})


def _encode(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    value = value.item() if isinstance(value, np.integer | np.bool_) else value  # an option, not a parameter
    if eqx.is_array(value):
        arrays[name] = np.asarray(value)
        return {"array": name}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, eqx.Module) or hasattr(value, "_fields"):
        fields = parameters.fields(value) if isinstance(value, eqx.Module) else value._asdict()
        kind = NAMES.get(type(value), f"user.{type(value).__name__}")
        return {"type": kind, "fields": {key: _encode(x, f"{name}.{key}", arrays) for key, x in fields.items()}}
    if isinstance(value, list | tuple):
        return {type(value).__name__: [_encode(x, f"{name}.{i}", arrays) for i, x in enumerate(value)]}
    if isinstance(value, dict):
        return {"dict": _encode(tuple(value.items()), name, arrays)}
    return {"unsaved": type(value).__name__}


@dataclasses.dataclass
class _Decoder:
    types: dict[str, Any]
    arrays: dict[str, np.ndarray]

    def decode(self, node: Any, name: str, like: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if "array" in node:
            return jax.device_put(self.arrays[node["array"]])
        if "type" in node:
            kind = self.types.get(node["type"], type(like) if node["type"] == f"user.{type(like).__name__}" else None)
            if kind is None:
                raise ValueError(f"{name} is a {node['type']}; pass that class in types=, or a value with it as like=")
            fields = {
                key: self.decode(x, f"{name}.{key}", getattr(like, key, None)) for key, x in node["fields"].items()
            }
            if hasattr(kind, "_fields"):
                return kind(**fields)
            if set(fields) != {field.name for field in dataclasses.fields(kind)}:
                raise ValueError(f"{name} has the fields {sorted(fields)}, which are not those of {kind.__name__}")
            return parameters.assemble(kind, fields)
        if "unsaved" in node:
            if like is None:
                raise ValueError(
                    f"{name} was a {node['unsaved']}, which no file can hold; pass a value that has it as like="
                )
            return like
        if "dict" in node:
            return dict(self.decode(node["dict"], name, tuple(like.items()) if isinstance(like, dict) else None))
        kind = list if "list" in node else tuple
        likes = dict(enumerate(like)) if isinstance(like, kind) else {}
        return kind(self.decode(x, f"{name}.{i}", likes.get(i)) for i, x in enumerate(node[kind.__name__]))


def _check(value: Any) -> None:
    """The checks of each constructor, innermost first."""
    for part in jax.tree.leaves(value, is_leaf=lambda x: x is not value and isinstance(x, parameters.Parameters)):
        if isinstance(part, parameters.Parameters):
            _check(part)
    value.__check_init__()
