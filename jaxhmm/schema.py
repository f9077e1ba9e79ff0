"""The names under which saved files know each type, and the way from older versions of the format to this one.

These names, and the names of each type's fields, are part of the format. A class can be renamed or moved freely, as
long as it keeps its entry here. A change to its fields needs a new version, and a step in `upgraded`.
"""

from typing import Any

from jaxhmm import durations, emissions, transitions
from jaxhmm.fit.online import blocks, learner, processes, schedule, state, stream
from jaxhmm.frames import Frame
from jaxhmm.models import HMM, HSMM, FilterState
from jaxhmm.models.data import Batch

TYPES: dict[str, Any] = {
    "HMM": HMM,
    "HSMM": HSMM,
    "FilterState": FilterState,
    "online.Batch": Batch,
    "online.Blocks": blocks.Blocks,
    "online.Clock": schedule.Clock,
    "online.Frame": Frame,
    "online.Learner": learner.Learner,
    "online.Pending": blocks.Pending,
    "online.Plan": schedule.Plan,
    "online.Record": learner.Record,
    "online.Schedule": schedule.Schedule,
    "online.SemiMarkov": processes.SemiMarkov,
    "online.State": state.State,
    "online.Stream": stream.Stream,
    "online.Summary": stream.Summary,
    "online.Sums": stream.Sums,
    **{  # the families go by their public names
        f"{module.__name__.removeprefix('jaxhmm.')}.{name}": getattr(module, name)
        for module in (durations, emissions, transitions)
        for name in module.__all__
        if isinstance(getattr(module, name), type)
    },
}
NAMES = {kind: name for name, kind in TYPES.items()}


def upgraded(node: Any, version: int) -> Any:
    """A file's `value`, as the present version would have written it."""
    if version > 1 or not isinstance(node, dict | list):
        return node
    if isinstance(node, list):
        return [upgraded(x, version) for x in node]
    node = {key: upgraded(x, version) for key, x in node.items()}
    if node.get("type") == "online.Schedule" and node["fields"]["average"] is True:
        node["fields"]["average"] = "parameters"
    if node.get("type") in ("emissions.Regression", "transitions.Logistic"):
        node["fields"]["columns"] = None
    if node.get("type") == "transitions.Stationary":
        node["fields"]["period"] = 1
    if node.get("type") == "online.Blocks":
        rows, plan = node["fields"]["pending"]["tuple"]
        active = rows["fields"]["lengths"]
        rows["fields"] = {name: rows["fields"][name] for name in ("y", "inputs", "allowed")}
        node["fields"]["pending"] = {"type": "online.Pending", "fields": {"rows": rows, "active": active, "plan": plan}}
    return node
