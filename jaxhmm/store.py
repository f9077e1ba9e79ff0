"""Saving and loading models and the states of streams. Nothing is pickled, and loading runs no code from the file."""

import copy
import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxhmm import parameters, precision, schema
from jaxhmm._utils import files
from jaxhmm._utils.files import PathLike
from jaxhmm.fit.online.state import State
from jaxhmm.models import FilterState, Model, sharding

KINDS = {"model": Model, "stream": State, "filter": FilterState}


def save(path: PathLike, value: Model | State | FilterState, *, extra: Mapping[str, Any] | None = None) -> None:
    """Write a model, a state of online EM or a filter's state. The file is replaced whole or not at all.

    Args:
        path: The file.
        value: What to save. One that `load` would refuse is refused here.
        extra: Anything that JSON can hold. `jaxhmm.store.extra` reads it back.

    Example:
        >>> jh.save("model.jaxhmm", jh.HMM([1.0], [[1.0]], jh.emissions.Poisson([2.0])))
    """
    kind = next((name for name, base in KINDS.items() if isinstance(value, base)), None)
    if kind is None:
        hint = "; pass its .model" if hasattr(value, "model") else ""
        raise TypeError(f"save takes a model, an online.State or a FilterState, got {type(value).__name__}{hint}")
    arrays: dict[str, np.ndarray] = {}
    value = sharding.to_host(value)
    header = {"value": _encode(value, "value", arrays), "extra": json.loads(json.dumps(extra or {}))}
    try:
        _restore(header | {"kind": kind, "version": files.VERSION}, arrays, (), value)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} was not written, since it could not be loaded again: {error}") from None
    files.write_archive(path, kind, header, arrays)


def load(path: PathLike, *, types: Iterable[type] = (), like: Any = None) -> Any:
    """Read what `save` wrote.

    Args:
        path: The file.
        types: The classes of any families of your own.
        like: A value of the same structure, from which to take those classes and what no file can hold: functions,
            such as a network's activations or a stream's `step_sizes`.

    Returns:
        The model, the state of online EM or the filter's state.

    Example:
        >>> jh.save("model.jaxhmm", jh.HMM([1.0], [[1.0]], jh.emissions.Poisson([2.0])))
        >>> jh.load("model.jaxhmm").emissions.rate.tolist()
        [2.0]
    """
    header, arrays = files.read_archive(path, *KINDS)
    try:
        return _restore(header, arrays, types, like)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None


def extra(path: PathLike) -> dict[str, Any]:
    """The `extra` that was saved with a value.

    Args:
        path: A file that `save` wrote.

    Returns:
        The mapping, which is empty if there was none.

    Example:
        >>> model = jh.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], jh.emissions.Poisson([1.0, 9.0]))
        >>> jh.save("model.jaxhmm", model, extra={"site": 3})
        >>> jh.store.extra("model.jaxhmm")
        {'site': 3}
    """
    return files.read_archive(path, *KINDS)[0].get("extra", {})


def _restore(header: dict[str, Any], arrays: dict[str, np.ndarray], types: Iterable[type], like: Any) -> Any:
    known = schema.TYPES | {f"user.{kind.__name__}": kind for kind in types}
    value = _Decoder(known, arrays).decode(schema.upgraded(header["value"], header["version"]), "value", like)
    if not isinstance(value, KINDS[header["kind"]]):
        raise TypeError(f"it does not hold a {header['kind']}")
    if not isinstance(value, Model) or value.stacked:  # float64 is kept, so that a stream goes on exactly
        return jax.tree.map(lambda x: jax.device_put(x) if eqx.is_array(x) and not precision.is_wide(x) else x, value)
    for part in parameters.parts(value):
        parameters.check(copy.copy(part))
    return precision.narrowed(value, value.dtype)


def _encode(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    value = value.item() if isinstance(value, np.integer | np.bool_) else value  # an option, not a parameter
    if eqx.is_array(value):
        arrays[name] = np.asarray(value)
        if arrays[name].dtype.kind not in "biufc":
            raise ValueError(f"{name} has the type {value.dtype}, which a file cannot hold; use float32")
        return {"array": name}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, eqx.Module) or hasattr(value, "_fields"):
        fields = parameters.fields(value) if isinstance(value, eqx.Module) else value._asdict()
        kind = schema.NAMES.get(type(value), f"user.{type(value).__name__}")
        return {"type": kind, "fields": {key: _encode(x, f"{name}.{key}", arrays) for key, x in fields.items()}}
    if isinstance(value, list | tuple):
        return {
            "list" if isinstance(value, list) else "tuple": [
                _encode(x, f"{name}.{i}", arrays) for i, x in enumerate(value)
            ]
        }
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
            return self.arrays[node["array"]]
        if "type" in node:
            kind = self.types.get(node["type"], type(like) if node["type"] == f"user.{type(like).__name__}" else None)
            if kind is None:
                raise ValueError(f"{name} is a {node['type']}; pass that class in types=, or a value with it as like=")
            fields = {
                key: self.decode(x, f"{name}.{key}", getattr(like, key, None)) for key, x in node["fields"].items()
            }
            if hasattr(kind, "_fields"):
                return kind(**fields)
            if fields.get("grows") is None and "grows" in kind.__dataclass_fields__:  # version 1 had no such field
                fields["grows"] = False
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
