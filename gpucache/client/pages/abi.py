"""Finds and describes the fields in which a contract contradicts the facts. Any thread may call.

`register` takes the facts from an engine's tensors, and `gpucache engine-spike` from a server.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpucache.contract import EngineBlockContract, describe


@dataclass(frozen=True, slots=True)
class Difference:
    """A field with two values. A value is None where the field is unset."""

    field: str
    stated: Any
    found: Any


def differences(stated: EngineBlockContract, found: Mapping[str, Any]) -> list[Difference]:
    """Compare a contract with `found`, which holds only the fields whose values are known."""
    ours = describe(stated)
    pairs = {name: (ours[name], value) for name, value in found.items() if name != "extra"}
    if "extra" in found:
        for name in sorted({*stated.extra, *found["extra"]}):
            pairs[f"extra.{name}"] = (stated.extra.get(name), found["extra"].get(name))
    # The values are compared as text, because in Python True == 1.
    return [Difference(name, a, b) for name, (a, b) in pairs.items() if _shown(a) != _shown(b)]


def explain(found: Sequence[Difference], statement: str, reality: str) -> str:
    return "; ".join(
        f"{each.field} is {_shown(each.stated):.200} in {statement} "
        f"but {_shown(each.found):.200} in {reality}"
        for each in found
    )


def _shown(value: object) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
