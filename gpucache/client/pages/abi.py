"""Where a stated block ABI contradicts a real one, field by field. Any thread.

`register` finds the real one in an engine's tensors, and `gpucache engine-spike` on a server.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpucache.contract import EngineBlockContract, describe


@dataclass(frozen=True, slots=True)
class Difference:
    field: str
    stated: Any
    found: Any  # either is None where the field is unset


def differences(stated: EngineBlockContract, found: Mapping[str, Any]) -> list[Difference]:
    """`found` holds those of a contract's fields that are known."""
    ours = describe(stated)
    pairs = {name: (ours[name], value) for name, value in found.items() if name != "extra"}
    if "extra" in found:
        for name in sorted({*stated.extra, *found["extra"]}):
            pairs[f"extra.{name}"] = (stated.extra.get(name), found["extra"].get(name))
    # As text, since in Python True == 1.
    return [Difference(name, a, b) for name, (a, b) in pairs.items() if _shown(a) != _shown(b)]


def explain(found: Sequence[Difference], statement: str, reality: str) -> str:
    return "; ".join(
        f"{each.field} is {_shown(each.stated):.200} in {statement} "
        f"but {_shown(each.found):.200} in {reality}"
        for each in found
    )


def _shown(value: object) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
